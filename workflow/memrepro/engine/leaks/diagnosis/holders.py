"""Compares two heap snapshots, and describes each object that grew between them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from memrepro.engine.leaks.diagnosis.capacity import find_length_and_capacity
from memrepro.engine.leaks.diagnosis.heap_snapshot import HeapNode
from memrepro.engine.leaks.diagnosis.references import ANY_ITEM
from memrepro.schema.leak import Holder, LeakCause

MAX_HOLDERS = 20
_EMPTY_NODE = HeapNode()
_REPEATED_LABELS = re.compile(r"([.\[].*?)\1{2,}.*")


@dataclass(frozen=True)
class HolderGrowth:
    holder: Holder
    overhead_bytes_per_step: float
    """The part of `rate` that is object overhead, which a snapshot only estimates."""
    has_new_objects: bool
    """False for a single tensor or string that became larger, as a batch of varying size may."""

    @property
    def rate(self) -> float:
        return self.holder.bytes_per_step or 0


@dataclass
class _HolderDelta:
    """The change in a holder's containers, and in their children whose object count changed."""

    containers: list[HeapNode] = field(default_factory=list)
    bytes_by_node: list[tuple[int, HeapNode]] = field(default_factory=list)
    object_count: int = 0
    item_count: int = 0
    graph_node_count: int = 0
    overhead_bytes: int = 0
    total_bytes: int = 0

    def add_node(self, node: HeapNode, baseline: HeapNode) -> None:
        overhead_bytes = node.overhead_bytes - baseline.overhead_bytes
        total_bytes = node.data_bytes - baseline.data_bytes + overhead_bytes
        self.object_count += node.object_count - baseline.object_count
        self.graph_node_count += node.graph_node_count - baseline.graph_node_count
        self.overhead_bytes += overhead_bytes
        self.total_bytes += total_bytes
        if node is not _EMPTY_NODE:
            self.bytes_by_node.append((total_bytes, node))

    def add_subtree(self, node: HeapNode, baseline: HeapNode) -> None:
        self.add_node(node, baseline)
        for child, child_baseline in _pair_children(node, baseline):
            self.add_subtree(child, child_baseline)


def _pair_children(node: HeapNode, baseline: HeapNode) -> Iterator[tuple[HeapNode, HeapNode]]:
    for label in sorted(node.children.keys() | baseline.children.keys()):
        yield node.children.get(label, _EMPTY_NODE), baseline.children.get(label, _EMPTY_NODE)


def compare_snapshots(root: HeapNode, baseline_root: HeapNode, steps: int) -> list[HolderGrowth]:
    """Return the growth over `steps`, largest first. Paths that differ by an index are merged."""
    deltas: dict[str, _HolderDelta] = defaultdict(_HolderDelta)
    stack = [pair for pair in _pair_children(root, baseline_root) if _EMPTY_NODE not in pair]
    while stack:
        node, baseline = stack.pop()
        changed_pairs = []
        for child, child_baseline in _pair_children(node, baseline):
            if child is not _EMPTY_NODE and child.object_count == child_baseline.object_count:
                stack.append((child, child_baseline))
            else:
                changed_pairs.append((child, child_baseline))
        sizes = node.data_bytes, node.overhead_bytes
        if changed_pairs or sizes != (baseline.data_bytes, baseline.overhead_bytes):
            delta = deltas[mask_indices(format_path(node))]
            delta.containers.append(node)
            delta.item_count += node.item_count - baseline.item_count
            delta.add_node(node, baseline)
            for child, child_baseline in changed_pairs:
                delta.add_subtree(child, child_baseline)
    largest = sorted(deltas.items(), key=lambda pair: (-pair[1].total_bytes, pair[0]))[:MAX_HOLDERS]
    return [
        _build_holder_growth(path, delta, steps) for path, delta in largest if delta.total_bytes > 0
    ]


def _build_holder_growth(masked_path: str, delta: _HolderDelta, steps: int) -> HolderGrowth:
    paths = {format_path(node) for node in delta.containers}
    named_nodes = list(dict.fromkeys(map(_find_named_ancestor, delta.containers)))
    # A dict's hash table grows in jumps, and does not indicate what the dict contains.
    items = [
        pair for pair in delta.bytes_by_node if pair[0] > 0 and pair[1] not in delta.containers
    ]
    candidates = items if items and delta.item_count > 0 else delta.bytes_by_node
    _, largest_node = max(candidates, key=lambda pair: pair[0])
    size = largest_node.last_size
    cause: LeakCause | None = None
    contents = describe_object(largest_node.last_object, plural=largest_node is not named_nodes[0])
    if delta.graph_node_count > 0:
        cause = "graph"
        graph_node_count = sum(node.graph_node_count for _, node in delta.bytes_by_node)
        contents += f" with an autograd graph of {graph_node_count:,} nodes"
    elif size.view_bytes is not None:
        cause = "view"
        contents += f": {size.view_bytes:,} B views of {size.data_bytes:,} B storages"
    elif size.is_shared:
        cause = "shared"
        contents += " in shared memory"
    item_count = sum(node.item_count for node in delta.containers) or None
    capacity, full_bytes = None, None
    limits = [
        find_length_and_capacity(node.last_object, node.label[1:], node.owner)
        for node in named_nodes
    ]
    if delta.item_count > 0 and all(limits):
        item_count, capacity = map(sum, zip(*filter(None, limits), strict=True))
        full_bytes = round(sum(map(_sum_subtree_bytes, named_nodes)) / item_count * capacity)
    holder = Holder(
        path=paths.pop() if len(paths) == 1 else masked_path,
        type=get_type_name(named_nodes[0].last_object),
        count=item_count,
        contents=contents,
        bytes_per_step=round(delta.total_bytes / steps, 1),
        cause=cause,
        capacity=capacity,
        full_bytes=full_bytes,
    )
    has_new_objects = delta.object_count > 0 or delta.graph_node_count > 0
    return HolderGrowth(holder, delta.overhead_bytes / steps, has_new_objects)


def find_largest_container(root: HeapNode) -> Holder | None:
    """Find the container with the most Python objects, which forked workers copy as they read."""
    nodes = (node for node in _iter_subtree(root) if node.label == ANY_ITEM)
    items = max(nodes, key=lambda node: node.object_count, default=_EMPTY_NODE)
    if not (container := items.parent):
        return None
    return Holder(
        path=format_path(container),
        type=get_type_name(container.last_object),
        count=container.item_count,
        contents=describe_object(items.last_object, plural=True),
        cause="copy_on_write",
        full_bytes=_sum_subtree_bytes(container),
    )


def mask_indices(path: str) -> str:
    return re.sub(r"\[\d+\]", ANY_ITEM, path)


def format_path(node: HeapNode) -> str:
    """Return a Python expression for `node`, cut before a repetition such as `.next.next.next`."""
    labels, node = [], _find_named_ancestor(node)
    while node.parent:
        labels.append(node.label)
        node = node.parent
    return _REPEATED_LABELS.sub("", "".join(reversed(labels))).removeprefix(".") or labels[-1][1:]


def get_type_name(obj: Any) -> str:
    cls = type(obj)
    # Other modules are omitted: the workload's is imported under a name that its author never sees.
    is_qualified = cls.__module__ in ("itertools", "functools", "collections")
    return f"{cls.__module__}.{cls.__name__}" if is_qualified else cls.__name__


def describe_object(obj: Any, plural: bool) -> str:
    """Return a description such as `float32 tensors of shape (4, 32)`."""
    bases, suffix = {base.__name__ for base in type(obj).__mro__}, "s" if plural else ""
    noun = "tensor" if "TensorBase" in bases else "array" if "ndarray" in bases else None
    if noun is None or getattr(obj, "is_nested", False):
        return f"{get_type_name(obj)} object{suffix}"
    dtype = str(obj.dtype).removeprefix("torch.")
    device = " on the GPU" if getattr(obj, "is_cuda", False) else ""
    return f"{dtype} {noun}{suffix} of shape {tuple(obj.shape)}{device}"


def _find_named_ancestor(node: HeapNode) -> HeapNode:
    """Skip unnamed nodes, such as the list inside an `itertools.cycle`, and pandas internals."""
    while (parent := node.parent) and parent.parent:
        if not node.label.startswith(".<") and not _is_inside_pandas(parent):
            break
        node = parent
    return node


def _is_inside_pandas(node: HeapNode | None) -> bool:
    while node and not type(node.last_object).__module__.startswith("pandas"):
        node = node.parent
    return node is not None


def _iter_subtree(node: HeapNode) -> Iterator[HeapNode]:
    yield node
    for child in node.children.values():
        yield from _iter_subtree(child)


def _sum_subtree_bytes(root: HeapNode) -> int:
    return sum(node.data_bytes + node.overhead_bytes for node in _iter_subtree(root))

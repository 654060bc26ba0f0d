"""Finds the objects that hold the memory when an allocation has failed."""

import traceback
from collections.abc import Iterator
from functools import cache
from types import FrameType, TracebackType

from memrepro.engine.leaks.diagnosis import heap_snapshot, holders, references
from memrepro.engine.leaks.diagnosis.heap_snapshot import HeapNode
from memrepro.schema.peak import FailureHolder, HolderCause

MAX_HOLDERS = 8
MIN_HOLDER_FRACTION = 0.02
# A dict is reported by one of its keys if that holds this fraction of its bytes.
_DOMINANT_FRACTION = 0.9


def find_failure_holders(
    error: BaseException, step: object, include_host: bool
) -> list[FailureHolder]:
    """Return the largest holders. The frames that `error` unwound are alive in its traceback.

    It runs without a fork, since the process exits afterwards.
    """
    unwound_frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in unwound_frames if not heap_snapshot.is_profiler_frame(frame)]
    tracebacks = [
        (f".{type(earlier).__name__}.__traceback__", earlier.__traceback__)
        for earlier in _iter_earlier_errors(error)
    ]
    root = heap_snapshot.take_snapshot(step, frames, include_host, False, tracebacks)
    min_bytes = max(1, round(MIN_HOLDER_FRACTION * _sum_data_bytes(root)))
    sizes: dict[HeapNode, int] = {}
    for node in root.children.values():
        _collect_holders(node, min_bytes, sizes, is_in_module=False)
    largest = sorted(sizes, key=lambda node: -sizes[node])[:MAX_HOLDERS]
    return [_build_holder(node, sizes) for node in largest]


def _iter_earlier_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions whose `except` clauses were running."""
    visited_ids = {id(error)}
    while (context := error.__context__) and id(context) not in visited_ids:
        visited_ids.add(id(error := context))
        yield context


@cache
def _sum_data_bytes(node: HeapNode) -> int:
    return node.data_bytes + sum(map(_sum_data_bytes, node.children.values()))


def _has_base(node: HeapNode, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(node.last_object).__mro__)


def _is_indivisible(node: HeapNode) -> bool:
    """Whether `node` is reported as a whole, and not by its attributes or items."""
    if references.get_length(node.last_object) is None:
        names = "TensorBase", "ndarray", "Optimizer", "BaseException", "traceback"
        return _has_base(node, *names)
    min_bytes = _DOMINANT_FRACTION * _sum_data_bytes(node)
    return not any(
        label.startswith(("['", ".")) and _sum_data_bytes(child) >= min_bytes
        for label, child in node.children.items()
    )


def _collect_holders(
    node: HeapNode, min_bytes: int, sizes: dict[HeapNode, int], is_in_module: bool
) -> int:
    """Add the holders at and below `node` to `sizes`. Return the bytes that none of them has."""
    remaining_bytes = _sum_data_bytes(node)
    if remaining_bytes < min_bytes or (is_in_module and _has_base(node, "Parameter")):
        return remaining_bytes
    is_module = _has_base(node, "Module")
    if not _is_indivisible(node):
        remaining_bytes = node.data_bytes + sum(
            _collect_holders(child, min_bytes, sizes, is_in_module or is_module)
            for child in node.children.values()
        )
    # A model's submodules are in the attribution already, so only the outermost is a holder.
    if remaining_bytes < min_bytes or (is_in_module and is_module) or node.label.startswith(".<"):
        return remaining_bytes
    sizes[node] = remaining_bytes
    return 0


def _build_holder(node: HeapNode, sizes: dict[HeapNode, int]) -> FailureHolder:
    descendants = [node]  # each is the largest child of the previous one
    while children := [child for child in descendants[-1].children.values() if child not in sizes]:
        largest_child = max(children, key=_sum_data_bytes)
        if _sum_data_bytes(largest_child) <= descendants[-1].data_bytes:
            break
        descendants.append(largest_child)
    leaf, variable = descendants[-1], node
    contents = holders.describe_object(leaf.last_object, plural=leaf is not node)
    cause: HolderCause | None = None
    if _has_base(node, "Module", "Optimizer"):
        contents = "its state" if _has_base(node, "Optimizer") else "its parameters and gradients"
    elif leaf.graph_node_count:
        cause, contents = "graph", f"{contents} with an autograd graph"
    elif leaf.last_size.view_bytes is not None:
        cause, contents = "view", f"{contents} viewing a larger storage"
    if any(type(descendant.last_object) is TracebackType for descendant in descendants):
        cause, contents = "traceback", "the variables of a failed call"
    while variable.parent and variable.parent.parent:
        variable = variable.parent
    is_local = type(variable.owner) is FrameType
    return FailureHolder(
        path=holders.format_path(node),
        function=variable.owner.f_code.co_qualname if is_local else None,
        type=holders.get_type_name(node.last_object),
        count=node.item_count or None,
        contents=contents,
        bytes=sizes[node],
        cause=cause,
    )

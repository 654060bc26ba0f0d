"""Traverses a process's objects from the workload's variables, and sums their bytes by path.

An object belongs to the first path that reaches it, so nothing is counted twice. The traversal
touches every object and may use much memory, so it only ever runs in a temporary fork.
"""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from threading import get_ident
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from memrepro.engine.instrumentation.user_code import get_library_filename, get_user_filename
from memrepro.engine.leaks.diagnosis import references
from memrepro.engine.leaks.diagnosis.references import get_attributes, iter_references
from memrepro.engine.leaks.diagnosis.sizes import ZERO_SIZE, ObjectSize, ObjectSizer

# A deeper object, such as the tail of a linked list, is counted at its ancestor of this depth.
MAX_PATH_DEPTH = 24
MIN_BULK_ITEMS = 10_000
_ATOMIC_TYPES = frozenset({int, float, bool, complex, str, bytes, CodeType})


@dataclass(slots=True, eq=False)
class HeapNode:
    """All the objects at one path, such as `metric.preds[*]`."""

    object_count: int = 0
    item_count: int = 0
    graph_node_count: int = 0
    data_bytes: int = 0
    overhead_bytes: int = 0
    children: dict[str, "HeapNode"] = field(default_factory=dict)
    label: str = ""
    parent: "HeapNode | None" = None
    depth: int = 0
    owner: Any = None
    """The object, function, frame or module in which `label` is a name."""
    last_object: Any = None
    last_size: ObjectSize = ZERO_SIZE

    def ensure_child(self, label: str) -> "HeapNode":
        if label not in self.children:
            self.children[label] = HeapNode(label=label, parent=self, depth=self.depth + 1)
        return self.children[label]

    def add_size(self, size: ObjectSize) -> None:
        self.data_bytes += size.data_bytes
        self.overhead_bytes += size.overhead_bytes

    def dump_totals(self) -> Any:
        """Return the subtree's counts and sizes, without its objects, for `marshal`."""
        counts = self.object_count, self.item_count, self.graph_node_count
        children = {label: child.dump_totals() for label, child in self.children.items()}
        return (*counts, self.data_bytes, self.overhead_bytes), children


def load_totals(totals: Any, children: dict[str, Any]) -> HeapNode:
    """Rebuild a tree from the result of `HeapNode.dump_totals`."""
    node = HeapNode(*totals)
    node.children = {label: load_totals(*child) for label, child in children.items()}
    return node


def list_running_frames() -> list[FrameType]:
    """List this thread's frames and then the others'. Call it before forking, which drops those.

    Each stack is listed outermost first, because outer frames are the same in every snapshot.
    """
    innermost_frames = sys._current_frames()
    frames: list[FrameType] = []
    for innermost_frame in (innermost_frames.pop(get_ident()), *innermost_frames.values()):
        frames += reversed([frame for frame, _ in walk_stack(innermost_frame)])
    return [frame for frame in frames if not is_profiler_frame(frame)]


def take_snapshot(
    step: object,
    frames: list[FrameType],
    include_host: bool,
    include_libraries: bool,
    other_roots: Iterable[tuple[str, Any]] = (),
) -> HeapNode:
    """Start from `step` (None for a script) and `frames`. `include_libraries` takes about 1 s."""
    if include_libraries:
        gc.unfreeze()
    all_objects = gc.get_objects() if include_libraries else []
    with ExitStack() as stack:
        if "torch" in sys.modules:
            from memrepro.engine.compat import torch_internals

            stack.enter_context(torch_internals.disable_torch_function())
        walker = _HeapWalker(include_host)
        walker.visit_user_variables(step, frames)
        walker.visit_roots(other_roots)
        if include_libraries:
            walker.visit_libraries(all_objects)
        walker.visit_autograd_graphs()
    return walker.root


class _HeapWalker:
    def __init__(self, include_host: bool) -> None:
        self.root = HeapNode()
        self._include_host, self._include_libraries = include_host, False
        self._sizer = ObjectSizer(include_host)
        self._visited: dict[int, Any] = {}  # keeps each object alive, so that no id is reused
        self._grad_fns: list[tuple[HeapNode, Any]] = []

    def visit_user_variables(self, step: Any, frames: list[FrameType]) -> None:
        if type(step) is MethodType:
            self._traverse_edges(step.__func__, [(".self", step.__self__)])
            step = step.__func__
        if type(step) is FunctionType:
            self._visited[id(step)] = step
            self._traverse_edges(step, iter_references(step))
            self._visit_globals(step.__globals__)
        elif step is not None:
            self._traverse_edges(None, [(".step", step)])
        self._visit_globals(get_attributes(sys.modules["__main__"]))
        for frame in frames:
            if get_user_filename(frame.f_code.co_filename):
                self._visit_globals(frame.f_globals)
                self._traverse_edges(frame, iter_references(frame))
        self._traverse_edges(None, (("", module) for module in list(sys.modules.values())))
        for frame in frames:
            # In a library's frame, the class name identifies an object better than `self`.
            variables = frame.f_locals.items() if frame.f_locals is not frame.f_globals else ()
            named = ((type(obj).__name__ if key == "self" else key, obj) for key, obj in variables)
            self._traverse_edges(frame, ((f".{name}", obj) for name, obj in named))

    def visit_roots(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._traverse_edges(None, roots)

    def visit_libraries(self, all_objects: list[Any]) -> None:
        self._include_libraries = True
        self._traverse_edges(None, (("", module) for module in list(sys.modules.values())))
        # The rest have no name: only C code, or an expression being evaluated, refers to them.
        referenced_ids = set(map(id, gc.get_referents(*all_objects)))
        self._traverse_edges(
            None, (("", obj) for obj in all_objects if id(obj) not in referenced_ids)
        )

    def visit_autograd_graphs(self) -> None:
        """Oldest first, so that a running mean gets its graph and not the loss that used it."""
        if not self._grad_fns:
            return
        from memrepro.engine.compat.torch_internals import get_sequence_number

        for node, grad_fn in sorted(self._grad_fns, key=lambda pair: get_sequence_number(pair[1])):
            graph_node_count, size = self._sizer.measure_graph(grad_fn)
            node.graph_node_count += graph_node_count
            node.add_size(size)

    def _visit_globals(self, namespace: dict[str, Any]) -> None:
        if _is_user_file(namespace.get("__file__")) and id(namespace) not in self._visited:
            self._visited[id(namespace)] = namespace
            names = [name for name in namespace if not name.startswith("__")]
            self._traverse_edges(namespace, ((f".{name}", namespace[name]) for name in names))

    def _traverse_edges(self, owner: Any, edges: Iterable[tuple[str, Any]]) -> None:
        """Visit `edges`, which `owner` holds, breadth-first, to find each shortest path."""
        queue = deque([(self.root, owner, edges)])
        while queue:
            parent, owner, edges = queue.popleft()
            # A variable that a helper function closes over is reported by its name in `setup`.
            is_helper = parent.depth == 1 and type(owner) is FunctionType
            for label, obj in edges:
                if id(obj) in self._visited:
                    continue
                is_closure = is_helper and label[1:] in owner.__code__.co_freevars
                scope = self.root if is_closure and label not in self.root.children else parent
                if not (node := self._resolve_node(scope, label, obj)):
                    continue
                self._visited[id(obj)] = obj
                size = self._sizer.measure_object(obj)
                node.owner, node.last_object, node.last_size = owner, obj, size
                node.object_count += 1
                node.add_size(size)
                if type(obj) in _ATOMIC_TYPES:
                    continue
                node.item_count += references.get_length(obj) or 0
                if self._sizer.is_tensor(obj) and (grad_fn := _get_grad_fn(obj)):
                    self._grad_fns.append((node, grad_fn))
                if type(obj) in (list, tuple) and self._try_bulk_count(node, obj):
                    continue
                untracked = self._sizer.iter_untracked_references(obj)
                queue.append((node, obj, chain(iter_references(obj), untracked)))

    def _try_bulk_count(self, node: HeapNode, items: Any) -> bool:
        """Count `items` at once if they are many numbers or strings, such as a dataset's index."""
        if len(items) < MIN_BULK_ITEMS or not _ATOMIC_TYPES.issuperset(map(type, items)):
            return False
        distinct_items = dict(zip(map(id, items), items, strict=True)).values()
        child = node.ensure_child(references.ANY_ITEM)
        child.last_object = items[-1]
        child.object_count += len(distinct_items)
        child.overhead_bytes += sum(map(sys.getsizeof, distinct_items)) if self._include_host else 0
        return True

    def _resolve_node(self, parent: HeapNode, label: str, obj: Any) -> HeapNode | None:
        """Return the node of `obj`, or None to skip it. Modules and classes are below the root."""
        cls: type = type(obj)
        if obj is None or _is_profiler_class(cls) or (cls is FrameType and is_profiler_frame(obj)):
            return None
        if issubclass(cls, ModuleType):
            name = str(get_attributes(obj).get("__name__"))
            if _is_profiler_module(name) or not (self._include_libraries or _is_user_module(name)):
                return None
            self._visited[id(get_attributes(obj))] = get_attributes(obj)
            return self.root.ensure_child(f".{name}")
        if issubclass(cls, type):
            module = str(get_attributes(obj).get("__module__"))
            name = type.__dict__["__qualname__"].__get__(obj).rpartition("<locals>.")[2]
            if _is_user_module(module):
                return self.root.ensure_child(f".{name}")
            is_included = self._include_libraries and not _is_profiler_module(module)
            return self.root.ensure_child(f".{module}.{name}") if is_included else None
        if parent.depth >= MAX_PATH_DEPTH:
            return parent
        return parent.ensure_child(label or f".<{cls.__name__}>")


def _get_grad_fn(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base has since been modified in place
        return None


def _is_profiler_module(name: str) -> bool:
    return name.partition(".")[0] == "memrepro" and not name.startswith("memrepro.experiments")


def is_profiler_frame(frame: FrameType) -> bool:
    return _is_profiler_module(str(frame.f_globals.get("__name__")))


@cache
def _is_profiler_class(cls: type) -> bool:
    return _is_profiler_module(str(get_attributes(cls).get("__module__")))


@cache
def _is_user_module(name: str) -> bool:
    return _is_user_file(get_attributes(sys.modules.get(name)).get("__file__"))


def _is_user_file(filename: object) -> bool:
    if not isinstance(filename, str) or not filename.startswith("/"):
        return False
    # Exclude libraries first: `get_user_filename` would query the file system for thousands.
    return get_library_filename(filename) is None and bool(get_user_filename(filename))

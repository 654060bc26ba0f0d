"""The bytes that a single object retains. Data that several objects share is counted once."""

import mmap
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from memrepro.engine.leaks.diagnosis.references import ANY_ITEM, References, get_attributes

# What the libraries allocate in addition to the data, measured with torch 2.14 and NumPy 2.4.
TENSOR_OVERHEAD_BYTES, ARRAY_OVERHEAD_BYTES, GRAPH_NODE_BYTES = 400, 130, 580
# The CUDA allocator's record of a block, in host memory.
DEVICE_BLOCK_BYTES = 350
# A view is reported if its storage is at least this many times its size.
MIN_STORAGE_TO_VIEW_RATIO = 2
_GC_HEADER_BYTES = 16
_TPFLAGS_HEAPTYPE, _TPFLAGS_HAVE_GC = 1 << 9, 1 << 14


@dataclass(frozen=True)
class ObjectSize:
    data_bytes: int = 0
    """The contents of a tensor, an array or a buffer, which are known exactly."""
    overhead_bytes: int = 0
    """All other memory, which is estimated."""
    view_bytes: int | None = None
    """For a small view of a large storage, the size of the view."""
    is_shared: bool = False


ZERO_SIZE = ObjectSize()


class ObjectSizer:
    """Without `include_host`, only data on the GPU is counted."""

    def __init__(self, include_host: bool) -> None:
        self._include_host = include_host
        self._counted_addresses = {0}
        self._counted_graph_nodes: set[Any] = set()
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())

    def is_tensor(self, obj: Any) -> bool:
        return issubclass(type(obj), self._tensor_type)

    def measure_object(self, obj: Any) -> ObjectSize:
        cls: Any = type(obj)
        if self.is_tensor(obj):
            return self._measure_tensor(obj)
        if not self._include_host:
            return ZERO_SIZE
        if np.ndarray in cls.__mro__:
            return self._measure_array(np.asarray(obj))
        if cls is mmap.mmap:
            return ObjectSize(0 if obj.closed else len(obj))
        if _is_arrow_type(cls):
            return _build_view_size(obj.get_total_buffer_size(), obj.nbytes, ARRAY_OVERHEAD_BYTES)
        size = _find_builtin_sizeof(cls)(obj)
        size += _GC_HEADER_BYTES if cls.__flags__ & _TPFLAGS_HAVE_GC else 0
        size += sys.getsizeof(attributes) if (attributes := get_attributes(obj)) else 0
        return ObjectSize(size) if cls in (bytes, bytearray, str) else ObjectSize(0, size)

    def iter_untracked_references(self, obj: Any) -> References:
        """Yield the references of `obj` that `gc.get_referents` does not report."""
        if self.is_tensor(obj):
            if (obj.is_leaf or obj.retains_grad) and obj.grad is not None:
                yield ".grad", obj.grad
        elif issubclass(type(obj), np.ndarray) and (array := np.asarray(obj)).dtype == object:
            yield from ((ANY_ITEM, item) for item in array.flat)

    def measure_graph(self, grad_fn: Any) -> tuple[int, ObjectSize]:
        """Return the count and size of the nodes behind `grad_fn` that no earlier call counted."""
        from memrepro.engine.compat.torch_internals import iter_saved_tensors

        node_count = data_bytes = overhead_bytes = 0
        stack = [grad_fn]
        while stack:
            if (node := stack.pop()) is None or node in self._counted_graph_nodes:
                continue
            self._counted_graph_nodes.add(node)
            node_count += 1
            # A leaf's node refers to it as `variable`, and a custom Function has `ctx` attributes.
            attributes = (getattr(node, "variable", None), *get_attributes(node).values())
            tensors = (*iter_saved_tensors(node), *filter(self.is_tensor, attributes))
            for size in map(self._measure_tensor, tensors):
                data_bytes += size.data_bytes
                overhead_bytes += size.overhead_bytes if size.data_bytes else 0
            stack += (next_node for next_node, _ in node.next_functions)
        overhead_bytes += node_count * GRAPH_NODE_BYTES if self._include_host else 0
        return node_count, ObjectSize(data_bytes, overhead_bytes)

    def _claim_address(self, address: int) -> bool:
        """Mark `address` as counted. Return False if it is null or was counted before."""
        is_new = address not in self._counted_addresses
        self._counted_addresses.add(address)
        return is_new

    def _measure_tensor(self, tensor: Any) -> ObjectSize:
        host_bytes = TENSOR_OVERHEAD_BYTES + object.__sizeof__(tensor) if self._include_host else 0
        with suppress(RuntimeError):  # sparse tensors and wrapper subclasses have no storage
            storage = tensor.untyped_storage()
            if (tensor.is_cuda or self._include_host) and self._claim_address(storage.data_ptr()):
                if tensor.is_cpu and storage.is_shared():
                    page_count = -(-storage.nbytes() // mmap.PAGESIZE)
                    return ObjectSize(page_count * mmap.PAGESIZE, host_bytes, is_shared=True)
                host_bytes += DEVICE_BLOCK_BYTES if tensor.is_cuda and self._include_host else 0
                return _build_view_size(storage.nbytes(), tensor.nbytes, host_bytes)
        return ObjectSize(0, host_bytes)

    def _measure_array(self, array: Any) -> ObjectSize:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if self.is_tensor(owner.base):
            data_bytes = self._measure_tensor(owner.base).data_bytes
        else:
            is_new = self._claim_address(owner.__array_interface__["data"][0])
            data_bytes = owner.nbytes if is_new else 0
        overhead_bytes = ARRAY_OVERHEAD_BYTES + object.__sizeof__(array)
        return _build_view_size(data_bytes, array.nbytes, overhead_bytes)


def _build_view_size(storage_bytes: int, view_bytes: int, overhead_bytes: int) -> ObjectSize:
    is_small_view = storage_bytes >= max(MIN_STORAGE_TO_VIEW_RATIO * view_bytes, 1024)
    return ObjectSize(storage_bytes, overhead_bytes, view_bytes if is_small_view else None)


@cache
def _is_arrow_type(cls: type) -> bool:
    return hasattr(cls, "get_total_buffer_size") and cls.__module__.startswith("pyarrow")


@cache
def _find_builtin_sizeof(cls: type) -> Any:
    """Return `__sizeof__` of the nearest built-in base. An override may count the contents too."""
    return next(base for base in cls.__mro__ if not base.__flags__ & _TPFLAGS_HEAPTYPE).__sizeof__

"""Associates values with storages, and creates CPU views of storages."""

import weakref
from contextlib import AbstractContextManager

import torch

from memrepro.engine.backends.cpu.allocator_hooks import get_allocator_hooks
from memrepro.engine.compat.torch_internals import get_tensor_storage_id

Layout = tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
"""The dtype, storage offset, shape and strides of a tensor."""


class StorageMap[Value]:
    """A weak mapping that is keyed by a tensor's storage, so views share an entry."""

    reference_count = 0
    """The number of live storages in all instances."""

    def __init__(self) -> None:
        self.entries: dict[int | None, Value] = {}
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def get(self, tensor: torch.Tensor) -> Value | None:
        return self.entries.get(get_tensor_storage_id(tensor))

    def pop(self, tensor: torch.Tensor) -> Value | None:
        return self.entries.pop(get_tensor_storage_id(tensor), None)

    def put(self, tensor: torch.Tensor, value: Value) -> None:
        if (key := get_tensor_storage_id(tensor)) is None:
            return
        self.entries[key] = value
        if key not in self._references:
            storage = tensor.untyped_storage()
            self._references[key] = weakref.ref(storage, lambda _: self._remove_entry(key))
            StorageMap.reference_count += 1

    def list_items(self) -> list[tuple[torch.UntypedStorage, Value]]:
        items = ((ref(), self.entries.get(key)) for key, ref in list(self._references.items()))
        return [(key, value) for key, value in items if key is not None and value is not None]

    def _remove_entry(self, key: int) -> None:
        self.entries.pop(key, None)
        del self._references[key]
        StorageMap.reference_count -= 1


def get_layout(tensor: torch.Tensor) -> Layout:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()


def create_view(storage: torch.UntypedStorage, layout: Layout) -> torch.Tensor:
    """Return a CPU tensor over `storage` that is writable in and out of inference mode."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=layout[0], device="cpu").set_(storage, *layout[1:])


def create_host_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return a zeroed CPU storage with the size of the storage of `tensor`."""
    size_bytes = tensor.untyped_storage().nbytes()
    with exclude_host_allocations():
        return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()


def exclude_host_allocations() -> AbstractContextManager[None]:
    """A real run does not make the block's allocations, so the host's peak omits them."""
    return get_allocator_hooks().pause_logging()

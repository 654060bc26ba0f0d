"""Keeps torch's caching allocator in one state while iterations are skipped.

While it is frozen, new tensors come straight from the stub's `cudaMalloc`, and the blocks of old
ones are held. Afterwards each surviving new tensor takes over the block of its predecessor, which
is freed when it is. So the allocator continues as if the skipped iterations had not happened.
"""

import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import islice

import torch

from memrepro.engine.compat import cuda_internals, torch_internals

from ..stub.loader import STUB

_BLOCK_BYTES = 512
_SLOT_BITS = 42  # as in stub.c
_UNLIMITED_BYTES = 2**60
# The script's references are counted in each iteration for this many of the newest held storages.
_MAX_POLLED_STORAGES = 64


@dataclass(slots=True)
class Site:
    """Shared by the tensors of one iteration, whose signature is known only at its end."""

    signature: int = 0
    tensor_count: int = 0


@dataclass(slots=True, eq=False)
class _Entry:
    reference: "weakref.ref[torch.UntypedStorage]"
    site: Site
    ordinal: int
    size_bytes: int
    block: torch.UntypedStorage | None = None
    """For a storage that bypassed the allocator, the block that represents it there."""

    @property
    def role(self) -> tuple[int, int, int]:
        return self.site.signature, self.ordinal, self.size_bytes


class FrozenAllocator:
    """Call its methods with torch's function modes disabled."""

    def __init__(self) -> None:
        self.is_frozen = False
        self.tracked_bytes = 0
        """The size of the live storages that were passed to `track_tensor`."""
        self._entries: dict[int, _Entry] = {}
        self._held: dict[_Entry, torch.UntypedStorage] = {}
        self._polled_ids: list[int] = []
        self._held_gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._substitute_gradients: dict[torch.Tensor, torch.Tensor] = {}
        self._used_bytes, self._limit_bytes, self._slot_cursor = map(
            STUB.get_variable, ("used_bytes", "limit_bytes", "slot_cursor")
        )
        self._original_stub_values = 0, 0

    def track_tensor(self, tensor: torch.Tensor, storage_id: int, site: Site) -> int:
        """Follow the storage of `tensor`, which the script's code received. Return its size."""
        storage = tensor.untyped_storage()
        if (size_bytes := storage.nbytes()) and storage_id not in self._entries:
            reference = weakref.ref(storage, lambda _: self._remove_entry(storage_id))
            self._entries[storage_id] = _Entry(reference, site, site.tensor_count, size_bytes)
            site.tensor_count += 1
            self.tracked_bytes += size_bytes
        return size_bytes

    def _remove_entry(self, storage_id: int) -> None:
        entry = self._entries.pop(storage_id)
        self.tracked_bytes -= entry.size_bytes
        if entry.block is not None:
            self._used_bytes.value += entry.size_bytes  # `cudaFree` subtracts it
            entry.block = None

    def estimate_tracked_block_bytes(self) -> int:
        """Return the size of the tracked storages, with an allowance for rounding."""
        return self.tracked_bytes + _BLOCK_BYTES * len(self._entries)

    def count_live_tensors(self) -> int:
        """Return the number of tracked storages that the script still references."""
        return len(self._entries) - sum(map(cuda_internals.is_storage_unused, self._polled_ids))

    def compute_state(self) -> int:
        """Return a hash of all that decides where the allocator puts later tensors."""
        roles = {
            (storage if entry.block is None else entry.block).data_ptr(): entry.role
            for entry in list(self._entries.values())
            if (storage := entry.reference()) is not None
        }
        segments = sorted(cuda_internals.list_segments(), key=lambda segment: segment["address"])
        # The stub reuses no address, and only the order of the segments matters.
        slots = list(dict.fromkeys(segment["address"] >> _SLOT_BITS for segment in segments))
        slot_ranks = {slot: rank for rank, slot in enumerate(slots)}
        state: list[object] = []
        for segment in segments:
            slot, offset = divmod(segment["address"], 1 << _SLOT_BITS)
            state += slot_ranks[slot], offset, segment["stream"], segment["segment_pool_id"]
            state += [
                (b["size"], b["requested_size"], b["state"], roles.get(b["address"]))
                if b["state"] != "inactive"
                else b["size"]
                for b in segment["blocks"]
            ]
        return hash(tuple(state))

    def freeze(self, parameters: list[torch.Tensor]) -> None:
        """Hold the tracked storages, and the gradients of `parameters`."""
        storages = ((entry, entry.reference()) for entry in list(self._entries.values()))
        self._held = {entry: storage for entry, storage in storages if storage is not None}
        newest = islice(reversed(self._held.values()), _MAX_POLLED_STORAGES)
        self._polled_ids = list(map(torch_internals.get_storage_id, newest))
        self._held_gradients = {p: p.grad for p in parameters if p.grad is not None}
        self._original_stub_values = self._limit_bytes.value, self._slot_cursor.value
        self._limit_bytes.value = _UNLIMITED_BYTES
        torch.cuda.memory.caching_allocator_enable(False)
        self.is_frozen = True

    def assign_gradients(self, parameters: list[torch.Tensor]) -> None:
        """Give `parameters` gradients, as a backward pass would."""
        held, substitutes = self._held_gradients, self._substitute_gradients
        for parameter in parameters:
            if parameter.grad is None:
                gradient = held.get(parameter)
                if gradient is None and (gradient := substitutes.get(parameter)) is None:
                    gradient = substitutes[parameter] = torch.empty_like(parameter)
                parameter.grad = gradient

    def thaw(self) -> None:
        """Allocate a block for each new tensor without a predecessor. That may not fit."""
        self.is_frozen, self._polled_ids = False, []
        torch.cuda.memory.caching_allocator_enable(True)
        self._limit_bytes.value, self._slot_cursor.value = self._original_stub_values
        parameters = [p for p, grad in self._substitute_gradients.items() if p.grad is grad]
        self._held_gradients, self._substitute_gradients = {}, {}
        for parameter in parameters:
            parameter.grad = None
        for entry in self._transfer_blocks():
            entry.block = torch.UntypedStorage(entry.size_bytes, device="cuda")
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)

    def _transfer_blocks(self) -> list[_Entry]:
        """Release the held storages. Return the new entries that received no block."""
        free_blocks: dict[tuple[int, int, int], deque[torch.UntypedStorage]] = defaultdict(deque)
        held, self._held = self._held, {}
        for entry, storage in held.items():
            if cuda_internals.is_storage_unused(torch_internals.get_storage_id(storage)):
                free_blocks[entry.role].append(storage if entry.block is None else entry.block)
        unmatched = []
        for entry in list(self._entries.values()):
            if entry not in held:
                self._used_bytes.value -= entry.size_bytes  # its block counts instead
                if blocks := free_blocks.get(entry.role):
                    entry.block = blocks.popleft()
                    # The block outlives the entry of its own storage, if it has one.
                    self._untrack_storage(entry.block)
                else:
                    entry.block = torch.UntypedStorage(0)
                    unmatched.append(entry)
        return unmatched

    def _untrack_storage(self, storage: torch.UntypedStorage) -> None:
        if (storage_id := torch_internals.get_storage_id(storage)) in self._entries:
            entry = self._entries[storage_id]
            self._remove_entry(storage_id)
            entry.reference = weakref.ref(storage)  # this cancels the callback

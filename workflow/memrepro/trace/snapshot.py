"""Collects an allocator's history, and exports it in the format of PyTorch's memory viewer."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memrepro.common.files import ENGINE_PREFIX
from memrepro.trace.events import Frame

Entry = dict[str, Any]
MAX_ENTRIES = 300_000
_PICKLE_PROTOCOL = 4  # the viewer's unpickler rejects 5
# The viewer reads addresses as JavaScript numbers, and the virtual GPU's exceed their precision.
_MAX_EXACT_ADDRESS, _SLOT_BYTES, _SEGMENT_ALIGNMENT = 2**53, 2**42, 2**21
_SIGNS_BY_ACTION = {"alloc": 1, "free_completed": -1}


class SnapshotRecorder:
    """Of a history over `MAX_ENTRIES`, it keeps the part that leads up to the peak or a failure."""

    def __init__(self) -> None:
        self._live_bytes = self._peak_bytes = 0
        self._batch: list[Entry] = []
        self._recent_batches: deque[list[Entry]] = deque()
        self._recent_entry_count = 0
        self._is_batch_needed = self._is_truncated = False
        self._selected_batches: list[list[Entry]] = []
        self._selected_segments: list[Entry] = []
        self._frames_by_stack: dict[tuple[Frame, ...], list[Entry]] = {}
        self._host_blocks: dict[object, Entry] = {}
        self._next_host_address = _SEGMENT_ALIGNMENT

    def _get_frames(self, stack: Iterable[Frame]) -> list[Entry]:
        """Equal stacks share one list, which the pickle then stores once."""
        if (key := tuple(stack)) not in self._frames_by_stack:
            self._frames_by_stack[key] = [
                {"filename": filename, "line": line, "name": name}
                for filename, line, name in key
                if not filename.startswith(ENGINE_PREFIX)
            ]
        return self._frames_by_stack[key]

    def add_entry(self, entry: Mapping[str, Any], stack: Iterable[Frame] = ()) -> None:
        """Add an entry of the CUDA allocator's history."""
        self._batch.append({**entry, "frames": self._get_frames(stack)})
        self._live_bytes += _SIGNS_BY_ACTION.get(entry["action"], 0) * entry.get("size", 0)
        if self._live_bytes > self._peak_bytes or entry["action"] == "oom":
            self._peak_bytes, self._is_batch_needed = max(self._peak_bytes, self._live_bytes), True

    def add_host_block(self, key: object, size: int, stack: Iterable[Frame]) -> None:
        """Host memory has no cache, so each block is a segment of its own."""
        fields = {"addr": self._next_host_address, "size": size, "stream": 0}
        self._next_host_address += size
        self.add_entry(fields | {"action": "segment_alloc"})
        self.add_entry(fields | {"action": "alloc"}, stack)
        self._host_blocks[key] = self._batch[-1]

    def remove_host_block(self, key: object) -> None:
        entry = self._host_blocks.pop(key)
        for action in ("free_requested", "free_completed", "segment_free"):
            self.add_entry(entry | {"action": action})

    def end_batch(self, segments: Sequence[Entry] | None) -> None:
        """`segments` is the CUDA allocator's state after the entries so far; None on the host."""
        batches = self._recent_batches
        batches.append(self._batch)
        self._recent_entry_count += len(self._batch)
        while self._recent_entry_count > MAX_ENTRIES and len(batches) > 1:
            self._recent_entry_count -= len(batches.popleft())
            self._is_truncated = True
        if self._is_batch_needed or not self._is_truncated:
            self._selected_batches = list(batches)
            self._selected_segments = (
                [*map(_build_host_segment, self._host_blocks.values())]
                if segments is None
                else [*map(self._copy_segment, segments)]
            )
        self._batch, self._is_batch_needed = [], False

    def _copy_segment(self, segment: Entry) -> Entry:
        def copy_frames(item: Entry) -> Entry:
            stack = ((f["filename"], f["line"], f["name"]) for f in item.get("frames", ()))
            return item | {"frames": self._get_frames(stack)}

        return copy_frames(segment) | {"blocks": [*map(copy_frames, segment["blocks"])]}

    def dump_pickle(self) -> bytes | None:
        """Call this once, after the last batch. Return None if there was no entry."""
        if not (entries := [entry for batch in self._selected_batches for entry in batch]):
            return None
        segments = [segment | {"device": 0} for segment in self._selected_segments]
        _compact_addresses([*_iter_address_fields(entries, segments)])
        snapshot = {"segments": segments, "device_traces": [entries]}
        return pickle.dumps(snapshot, _PICKLE_PROTOCOL)


def _build_host_segment(entry: Entry) -> Entry:
    address, size = entry["addr"], entry["size"]
    block = {"address": address, "size": size, "requested_size": size, "frames": entry["frames"]}
    return {
        "address": address,
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "blocks": [block | {"state": "active_allocated"}],
    }


def _iter_address_fields(
    entries: list[Entry], segments: list[Entry]
) -> Iterator[tuple[Entry, str, int]]:
    """Yield each dict that has an address, with that key and the size of its range."""
    yield from ((entry, "addr", entry["size"]) for entry in entries if "addr" in entry)
    for segment in segments:
        yield segment, "address", segment["total_size"]
        yield from ((block, "address", block["size"]) for block in segment["blocks"])


def _compact_addresses(fields: list[tuple[Entry, str, int]]) -> None:
    """Move the virtual GPU's address slots next to each other, in their order."""
    fields = [field for field in fields if field[0][field[1]] >= _MAX_EXACT_ADDRESS]
    extents: dict[int, int] = {}
    for item, key, size in fields:
        slot, offset = divmod(item[key], _SLOT_BYTES)
        extents[slot] = max(extents.get(slot, 0), offset + size)
    bases, next_base = {}, _SEGMENT_ALIGNMENT
    for slot, extent in sorted(extents.items()):
        bases[slot] = next_base
        next_base += (extent // _SEGMENT_ALIGNMENT + 1) * _SEGMENT_ALIGNMENT
    for item, key, _ in fields:
        slot, offset = divmod(item[key], _SLOT_BYTES)
        item[key] = bases[slot] + offset

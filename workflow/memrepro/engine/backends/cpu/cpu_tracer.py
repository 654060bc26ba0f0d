"""Traces the CPU allocators of torch and NumPy, in all threads, in one order.

memray records the events in a file. Unlike a dispatch mode it changes no code path, and unlike
torch's profiler it sees every thread.
"""

import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pickle import dump, load  # by name, as `pickle.load` is wrapped to find the workload's arrays
from typing import IO, Any

import memray
import numpy as np
from memray import AllocatorType

from memrepro.engine.backends.cpu.allocator_hooks import get_allocator_hooks
from memrepro.engine.compat import native
from memrepro.engine.instrumentation.origins import find_origin
from memrepro.engine.instrumentation.user_code import find_user_line
from memrepro.errors import UserError
from memrepro.trace import events
from memrepro.trace.events import AllocationTracer, Event, MarkerEvent
from memrepro.trace.memory_tracker import MemoryTracker

PYMALLOC_ALLOCATORS = {
    AllocatorType[f"PYMALLOC_{name}"] for name in ("MALLOC", "CALLOC", "REALLOC")
}
# Libraries allocate small tables as they are imported. Up to this total, they are not counted.
MAX_IMPORT_ALLOCATION_BYTES = 2**20
# Requests for these sizes always fail. They log the position of a marker, and the end of a read.
_MARKER_SENTINEL, _END_SENTINEL = 2**63, 2**63 + 1
_MAX_MARKERS_IN_MEMORY = 2048
# Without a depth, memray drops as many outer frames as were on the stack when it started.
MAX_STACK_DEPTH = 10_000
_MAX_HEAP_BYTES = 2**40


def _create_storage_error(cause: object) -> UserError:
    return UserError(
        f"cannot write the allocation log in {tempfile.gettempdir()}: {cause}. Free some space "
        "there, set TMPDIR to a larger directory, or raise `ulimit -f`."
    )


class MemrayCapture:
    """A memray tracker that writes to an unlinked file, so that a crash leaves nothing behind."""

    def __init__(
        self,
        file_format: memray.FileFormat = memray.FileFormat.ALL_ALLOCATIONS,
        trace_python_allocators: bool = True,
    ) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        path = f"/proc/self/fd/{self._file.fileno()}"
        self.tracker = memray.Tracker(
            destination=memray.FileDestination(path, overwrite=True, compress_on_exit=False),
            trace_python_allocators=trace_python_allocators,
            memory_interval_ms=3_600_000,
            file_format=file_format,
        )

    def open_reader(self) -> memray.FileReader:
        """Return a reader for the records so far. The tracker may still be running."""
        # The file ends in zero padding, which memray would skip with a system call for each byte.
        descriptor = self._file.fileno()
        end, tail = os.fstat(descriptor).st_size, b""
        while end and not tail:
            start = max(0, end - 2**16)
            tail = os.pread(descriptor, end - start, start).rstrip(b"\0")
            end = start + len(tail)
        try:
            with tempfile.TemporaryFile(buffering=0) as copy:
                while copy.tell() < end:
                    os.sendfile(copy.fileno(), descriptor, copy.tell(), end - copy.tell())
                return memray.FileReader(f"/proc/self/fd/{copy.fileno()}")
        except OSError as error:
            raise _create_storage_error(error.strerror or error) from None


class _MarkerQueue:
    """A queue that spills to a file, so that the markers of a long step use no memory."""

    def __init__(self) -> None:
        self.recent: deque[MarkerEvent] = deque()
        self.lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._batch_count = 0
        self._write_error: str | None = None
        self._spilled: Iterator[MarkerEvent] = iter(())

    def spill_to_file(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                batch = [self.recent.popleft() for _ in range(len(self.recent))]
                dump((list(map(type, batch)), list(map(tuple, batch))), self._file)
                self._batch_count += 1
            except OSError as error:
                self._write_error = error.strerror or str(error)
                raise _create_storage_error(self._write_error) from None
            finally:
                self.lock.release()

    def pop_markers(self) -> Iterator[MarkerEvent]:
        """Oldest first. Hold `lock` while iterating."""
        if self._write_error:  # the workload may have caught what `spill_to_file` raised
            raise _create_storage_error(self._write_error)
        if self._file:
            self._spilled = chain(self._spilled, _load_markers(self._file, self._batch_count))
            self._file, self._batch_count = None, 0
        return chain(self._spilled, iter(self.recent.popleft, None))


def _load_markers(file: IO[bytes], batch_count: int) -> Iterator[MarkerEvent]:
    with file:
        file.seek(0)
        for _ in range(batch_count):
            yield from map(tuple.__new__, *load(file))


class CpuTracer(AllocationTracer):
    def __init__(self) -> None:
        self._hooks = get_allocator_hooks()
        self._capture = MemrayCapture(trace_python_allocators=False)
        self._markers = _MarkerQueue()
        self._log_marker_sentinel = self._hooks.create_request_logger(_MARKER_SENTINEL)
        self._lines_by_stack_id: dict[int, str] = {}
        self._origins_by_stack_id: dict[int, events.Origin] = {}
        self._read_record_count = self._unread_end_count = 0
        self._is_recording = False
        self._array_addresses: set[int] = set()
        self._pending_frees: list[int] = []
        self._importing_threads: set[int] = set()
        self._import_allocations: dict[int, int] = {}
        self._heap_start = native.get_heap_end()

    def __enter__(self) -> None:
        try:
            self._hooks.start_tracker(self._capture.tracker)
        except RuntimeError as error:
            if "Failed to write" not in str(error):
                raise
            raise _create_storage_error(error) from None
        self._is_recording = True
        # A forked process shares the log files, and must not write to them.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_recording", False))

    def __exit__(self, *_: object) -> None:
        if self._is_recording:
            self._log_end_sentinel()
            self._is_recording = False
            self._hooks.stop_tracker(self._capture.tracker)

    def _log_end_sentinel(self) -> None:
        self._unread_end_count += 1
        self._hooks.create_request_logger(_END_SENTINEL)()

    def add_marker(self, marker: MarkerEvent) -> None:
        if self._is_recording:
            recent = self._markers.recent
            recent.append(marker)
            self._log_marker_sentinel()
            if len(recent) > _MAX_MARKERS_IN_MEMORY:
                native.call_unprofiled(self._markers.spill_to_file)

    def read_events(self) -> Iterator[Event]:
        with self._markers.lock:
            if self._is_recording:
                self._log_end_sentinel()
            if self._unread_end_count:
                yield from self._decode_records(self._markers.pop_markers())

    def _decode_records(self, markers: Iterator[MarkerEvent]) -> Iterator[Event]:
        arrays, pending_frees = self._array_addresses, self._pending_frees
        importing, import_allocations = self._importing_threads, self._import_allocations
        torch_alloc, torch_free = int(AllocatorType.POSIX_MEMALIGN), int(AllocatorType.FREE)
        numpy_free, heap_start = int(AllocatorType.PYMALLOC_FREE), self._heap_start
        records = self._capture.open_reader().get_allocation_records()
        for count, record in enumerate(islice(records, self._read_record_count, None), 1):
            if not (address := record.address):
                if (size := record.size) == _MARKER_SENTINEL:
                    marker = next(markers)
                    if type(marker) is events.ImportEvent:
                        (importing.add if marker.is_start else importing.discard)(record.tid)
                    yield marker
                elif size != _END_SENTINEL:
                    yield events.AllocationFailed(size, record)
                else:
                    self._unread_end_count -= 1
                    if not self._unread_end_count:
                        self._read_record_count += count
                        return
            elif (allocator := record.allocator) == numpy_free and address in pending_frees:
                pending_frees.remove(address)
            elif allocator in (torch_free, numpy_free):
                if allocator == numpy_free:
                    arrays.discard(address)
                import_allocations.pop(address, None)
                yield address, 0, None
            else:
                size = record.size
                if address in arrays:
                    # memray logs NumPy's free afterwards, and another thread reused the address.
                    arrays.remove(address)
                    pending_frees.append(address)
                    yield address, 0, None
                if allocator != torch_alloc:
                    arrays.add(address)
                if self.heap_growth_bytes < address + size - heap_start < _MAX_HEAP_BYTES:
                    self.heap_growth_bytes = address + size - heap_start
                if importing and self._is_import_allocation(record):
                    import_allocations[address] = size
                else:
                    yield address, size, record
        raise _create_storage_error("it was cut short")

    def _is_import_allocation(self, record: Any) -> bool:
        available_bytes = MAX_IMPORT_ALLOCATION_BYTES - sum(self._import_allocations.values())
        return record.tid in self._importing_threads and record.size <= available_bytes

    def resolve_line(self, site: Any) -> str:
        if site.stack_id not in self._lines_by_stack_id:
            frames = ((file, line) for _, file, line in site.stack_trace(MAX_STACK_DEPTH))
            self._lines_by_stack_id[site.stack_id] = find_user_line(frames)
        return self._lines_by_stack_id[site.stack_id]

    def resolve_stack(self, site: Any) -> list[events.Frame]:
        return [(file, line, name) for name, file, line in site.stack_trace(MAX_STACK_DEPTH)]

    def resolve_origin(self, site: Any) -> events.Origin:
        if site.stack_id not in self._origins_by_stack_id:
            self._origins_by_stack_id[site.stack_id] = find_origin(self.resolve_stack(site))
        return self._origins_by_stack_id[site.stack_id]


def verify_allocator_hooks(library: str) -> None:
    """Raise `UserError` unless a test allocation by `library` appears in the trace."""
    tracer = CpuTracer()
    with tracer:
        if library == "torch":
            sys.modules["torch"].UntypedStorage(12_345)
        else:
            np.empty(12_345, np.uint8)
    memory_tracker = MemoryTracker()
    memory_tracker.replay_events(tracer.read_events())
    if list(memory_tracker.timeline.recent) != [0, 12_345, 0]:
        raise UserError(f"this build of {library} has an allocator that memrepro cannot trace.")

"""Bytes in use, by kind of memory. Unlike RSS, they exclude free pages that allocators cache."""

import os
import re
import resource
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from memrepro.engine.backends.base import Backend
from memrepro.engine.compat import native
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.leaks.sampling.child_usage import count_proc_entries
from memrepro.errors import UserError
from memrepro.host import procfs
from memrepro.schema.leak import MemoryKind

_PYMALLOC_STATS = re.compile(rb"bytes/arena += +([\d,]+).*?in allocated blocks += +([\d,]+)", re.S)
# A shared mapping with no file on disk: shm_open, memfd, System V or anonymous.
_SHARED_MAPPING = re.compile(rb"^(\w+)-(\w+) ...s .* /(?:dev/shm/|dev/zero|memfd:|SYSV)", re.M)
_DEFAULT_STACK_BYTES = 2 * 2**20


def get_thread_stack_bytes() -> int:
    """Return the address space that glibc maps for each thread."""
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return limit if limit > 0 else _DEFAULT_STACK_BYTES


class UsageReader:
    """Reads this process's metrics. Create it before `setup`: earlier arrays are not counted."""

    def __init__(self, backend: Backend) -> None:
        if not hasattr(native.libc, "mallinfo2"):
            raise UserError("a leak test needs glibc 2.33 or later. Run it in the image.")
        self._stats_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._backend = backend
        self._read_tensor_bytes: Callable[[], int] = lambda: 0
        self._max_thread_count = self._non_data_bytes = self._shared_bytes = 0
        import_hooks.call_when_imported("torch", self._start_counting_tensors)
        native.start_numpy_tracemalloc()

    def _start_counting_tensors(self) -> None:
        from memrepro.engine.compat import torch_internals

        self._read_tensor_bytes = torch_internals.enable_cpu_allocation_counter()

    def read_usage(self) -> dict[str, int]:
        arena_bytes, python_bytes = self._read_pymalloc_bytes()
        heap, status = native.read_heap_info(), procfs.read_status_sizes()
        tensor_bytes = self._read_tensor_bytes()
        array_bytes = tracemalloc.get_traced_memory()[0]
        arrow_bytes, arrow_malloc_bytes = _read_arrow_bytes()
        thread_count = count_proc_entries("self", "task")
        # glibc caches the stack of an exited thread for reuse.
        self._max_thread_count = max(self._max_thread_count, thread_count)
        stack_bytes = self._max_thread_count * get_thread_stack_bytes()
        allocator_bytes = heap.arena + heap.hblkhd + arena_bytes + arrow_bytes - arrow_malloc_bytes
        usage = self._backend.read_device_usage() | {
            "tensors": tensor_bytes,
            "arrays": array_bytes,
            "arrow": arrow_bytes,
            "python": python_bytes,
            "native": heap.uordblks + heap.hblkhd - tensor_bytes - array_bytes - arrow_malloc_bytes,
            "mapped": status["VmData"] - allocator_bytes - stack_bytes,
            "shared": self._read_shared_bytes(status["VmSize"] - status["VmData"]),
            "resident": status["RssAnon"] + status["RssShmem"],
            "free_heap": heap.fordblks,
            "descriptors": count_proc_entries("self", "fd"),
            "threads": thread_count,
        }
        for kind, size_bytes in self._backend.read_simulation_bytes().items():
            usage[kind] -= size_bytes
        return usage

    def get_fast_reader(self, kind: MemoryKind) -> Callable[[], int] | None:
        """Return a reader cheap enough to call at every line, if memray may miss `kind`."""
        readers: dict[MemoryKind, Callable[[], int]] = {
            "native": lambda: (heap := native.read_heap_info()).uordblks + heap.hblkhd,
            "arrow": lambda: _read_arrow_bytes()[0],
            "gpu_outside": lambda: self._backend.read_device_usage()["gpu_outside"],
        }
        return readers.get(kind)

    def _read_pymalloc_bytes(self) -> tuple[int, int]:
        """Return the size of pymalloc's arenas and the bytes in use, which CPython only prints."""
        stats_fd, stderr_fd = self._stats_file.fileno(), os.dup(2)
        os.lseek(stats_fd, 0, os.SEEK_SET)
        os.dup2(stats_fd, 2)
        try:
            sys._debugmallocstats()
        finally:
            os.dup2(stderr_fd, 2)
            os.close(stderr_fd)
        if not (match := _PYMALLOC_STATS.search(os.pread(stats_fd, 8192, 0))):
            return 0, 0  # with PYTHONMALLOC=malloc, every object is on the native heap
        return int(match[1].replace(b",", b"")), int(match[2].replace(b",", b""))

    def _read_shared_bytes(self, non_data_bytes: int) -> int:
        """Sum the shared mappings, touched or not. It is slow, so `non_data_bytes` keys a cache."""
        if non_data_bytes != self._non_data_bytes:
            ranges = _SHARED_MAPPING.findall(Path("/proc/self/maps").read_bytes())
            self._non_data_bytes = non_data_bytes
            self._shared_bytes = sum(int(end, 16) - int(start, 16) for start, end in ranges)
        return self._shared_bytes


def _read_arrow_bytes() -> tuple[int, int]:
    """Return the bytes that Arrow's memory pool has allocated, and the part from malloc."""
    if not hasattr(pyarrow := sys.modules.get("pyarrow"), "default_memory_pool"):
        return 0, 0
    pool = pyarrow.default_memory_pool()  # type: ignore[union-attr]
    size = pool.bytes_allocated()
    return size, size if pool.backend_name == "system" else 0

"""Connects memray's hooks to the allocators of torch and NumPy, and to nothing else.

By default a memray tracker hooks each `malloc` of each library. So one tracker is started while the
worker is still small, to read the addresses of its hooks. Later trackers see no libraries, and we
install the hooks: in libc10, whose only `posix_memalign` is the tensor allocator, and in NumPy's
data allocator, which gets the hooks that memray made for Python's allocator.
"""

import ctypes
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import memray

from memrepro.engine.compat import elf, native
from memrepro.engine.compat.patches import replace_attribute

# A C function that reads no argument, has no effect, and cannot fail.
_NO_OP_ADDRESS = ctypes.cast(native.libc.pthread_self, ctypes.c_void_p).value


class AllocatorHooks:
    """There is one for each process, because another thread may be inside a hook at any time."""

    def __init__(self) -> None:
        memray.set_log_level(logging.CRITICAL)  # type: ignore[attr-defined]
        torch = importlib.util.find_spec("torch")
        libc10 = Path(str(torch.origin)).parent / "lib" / "libc10.so" if torch else None
        # Loading libc10 takes milliseconds, and lets a workload import torch at any later time.
        self._torch_alloc_slots, torch_free_slots = (
            elf.find_got_slots(libc10, name) if libc10 else []
            for name in ("posix_memalign", "free")
        )
        self._torch_slots = self._torch_alloc_slots + torch_free_slots
        self._is_enabled, self._pause_count = False, 0
        self._loader_slots = elf.find_got_slots(Path(memray._memray.__file__), "dl_iterate_phdr")
        null_destination = memray.FileDestination(os.devnull, overwrite=True)
        # On its first start memray also looks up the real `malloc`, so it must see every library.
        with memray.Tracker(destination=null_destination, trace_python_allocators=True):
            self._torch_hooks = [slot.value for slot in self._torch_slots]
            self._numpy_hooks = native.get_python_allocator()
        self._torch_originals = [slot.value for slot in self._torch_slots]
        self._numpy_allocator = ctypes.pointer(native.get_numpy_allocator())
        self._numpy_originals = native.Allocator.from_buffer_copy(self._numpy_allocator[0])

    def create_request_logger(self, size: int) -> Callable[[], None]:
        """Return a function that logs a request for `size`, which no allocator must grant."""
        # Without `argtypes`, ctypes converts nothing on each call.
        malloc = ctypes.PYFUNCTYPE(None)(self._numpy_hooks.malloc)
        return partial(malloc, ctypes.c_void_p(self._numpy_hooks.ctx), ctypes.c_size_t(size))

    def start_tracker(self, tracker: memray.Tracker) -> None:
        with self._hide_libraries():
            tracker.__enter__()
        self._set_enabled(True)

    def stop_tracker(self, tracker: memray.Tracker) -> None:
        self._set_enabled(False)
        with self._hide_libraries():
            tracker.__exit__(None, None, None)

    @contextmanager
    def pause_logging(self) -> Iterator[None]:
        """Log no allocation of any thread inside the block. Frees are still logged."""
        self._pause_count += 1
        self._update_allocation_hooks()
        try:
            yield
        finally:
            self._pause_count -= 1
            self._update_allocation_hooks()

    def _update_allocation_hooks(self) -> None:
        if self._is_enabled:
            is_paused, numpy_allocator = self._pause_count > 0, self._numpy_allocator[0]
            targets = self._torch_originals if is_paused else self._torch_hooks
            for slot, target in zip(self._torch_alloc_slots, targets, strict=False):
                slot.value = target
            # NumPy's own functions ignore `ctx`, and their blocks come from malloc too.
            functions = self._numpy_originals if is_paused else self._numpy_hooks
            numpy_allocator.malloc, numpy_allocator.calloc = functions.malloc, functions.calloc

    def _set_enabled(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        targets = self._torch_hooks if is_enabled else self._torch_originals
        for slot, target in zip(self._torch_slots, targets, strict=True):
            slot.value = target
        self._numpy_allocator[0] = self._numpy_hooks if is_enabled else self._numpy_originals

    def _hide_libraries(self) -> ExitStack:
        """Make memray find no library to patch. Other code still sees all of them."""
        patches = ExitStack()
        for slot in self._loader_slots:
            patches.enter_context(replace_attribute(slot, "value", _NO_OP_ADDRESS))
        return patches


get_allocator_hooks = cache(AllocatorHooks)

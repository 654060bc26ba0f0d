"""The peak host memory of a GPU scenario: its CPU tensors, its arrays and torch's pinned blocks.

memray keeps a high-water mark in the process, so the cost does not grow with the step count. It
counts requested bytes and not pages, which a prediction leaves untouched.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import memray
import numpy as np
import torch

from memrepro.engine.backends.base import SendFields
from memrepro.engine.backends.cpu.allocator_hooks import get_allocator_hooks
from memrepro.engine.backends.cpu.cpu_tracer import MemrayCapture
from memrepro.engine.compat import patches
from memrepro.engine.instrumentation import import_hooks
from memrepro.schema.gpu import HostMemory

# The kernel refuses a single allocation that exceeds the machine's memory.
_MAX_PLACEHOLDER_BYTES = 2**30


def create_placeholders(size_bytes: int) -> list[object]:
    """Return untouched arrays that add `size_bytes` to memray's count while they are alive."""
    offsets = range(0, size_bytes, _MAX_PLACEHOLDER_BYTES)
    return [np.empty(min(size_bytes - n, _MAX_PLACEHOLDER_BYTES), np.uint8) for n in offsets]


class HostMemoryTracker:
    def __init__(self) -> None:
        self._hooks = get_allocator_hooks()
        self._is_tracking = False
        self._pinned_bytes = self._pinned_peak_bytes = 0
        self._placeholders: list[object] = []
        """Of `_pinned_bytes` in total."""

    @contextmanager
    def track_peak(self, send_fields: SendFields) -> Iterator[None]:
        """Send the field `host` on exit, also after an error."""
        capture, pid = MemrayCapture(memray.FileFormat.AGGREGATED_ALLOCATIONS, False), os.getpid()
        self._hooks.start_tracker(capture.tracker)
        threading.setprofile_all_threads(None)  # no stacks are needed, and they slow every call
        self._is_tracking = True
        try:
            with ExitStack() as stack:
                stack.enter_context(patches.intercept_calls(torch.Tensor, "pin_memory", self._pin))
                contexts, pause = import_hooks.library_import_contexts, self._hooks.pause_logging
                contexts.append(pause)
                stack.callback(contexts.remove, pause)
                yield
        finally:
            if os.getpid() == pid:
                self.update_pinned_bytes()
                self._is_tracking, self._placeholders = False, []
                self._hooks.stop_tracker(capture.tracker)
                peak_bytes = max(
                    capture.open_reader().metadata.peak_memory, self._pinned_peak_bytes
                )
                host = HostMemory(peak_bytes=peak_bytes, pinned_bytes=self._pinned_peak_bytes)
                send_fields({"host": host})

    def _pin(self, original_pin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The source is still alive here, so the peak includes both copies."""
        pinned = original_pin(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.update_pinned_bytes()
        return pinned

    def update_pinned_bytes(self) -> None:
        """Poll the pinned allocator, whose blocks are rounded up and cached when they are freed."""
        if self._is_tracking and (statistics := torch.cuda.host_memory_stats_as_nested_dict()):
            sizes = statistics["allocated_bytes"]
            self._pinned_peak_bytes = max(self._pinned_peak_bytes, sizes["peak"], sizes["current"])
            if sizes["current"] < self._pinned_bytes:
                self._placeholders, self._pinned_bytes = [], 0
            self._placeholders += create_placeholders(sizes["current"] - self._pinned_bytes)
            self._pinned_bytes = sizes["current"]

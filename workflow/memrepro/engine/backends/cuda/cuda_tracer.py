"""Traces torch's CUDA caching allocator, on a real or the virtual GPU."""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from memrepro.common.units import format_bytes
from memrepro.engine.backends.base import WORKSPACE_LINE
from memrepro.engine.backends.cuda import cublas_workspaces, managed_memory
from memrepro.engine.backends.cuda.allocator import CudaAllocator
from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import Order
from memrepro.engine.instrumentation.origins import find_origin, list_frames
from memrepro.engine.instrumentation.user_code import find_user_line, get_user_filename
from memrepro.errors import UserError
from memrepro.schema.caveat import Caveat
from memrepro.schema.record import RecordFields
from memrepro.trace.events import (
    AllocationFailed,
    AllocationTracer,
    CategoryEvent,
    Event,
    Frame,
    Origin,
)
from memrepro.trace.snapshot import SnapshotRecorder


@dataclass(slots=True)
class _Site:
    entry: Mapping[str, Any]
    backward_stack: list[Frame]
    is_workspace: bool = False

    def get_stack(self) -> list[Frame]:
        frames = self.entry.get("frames", ())
        stack = [(frame["filename"], frame["line"], frame["name"]) for frame in frames]
        return stack if _has_user_frame(stack) else stack + self.backward_stack


class CudaTracer(AllocationTracer):
    """Sizes are as requested, before rounding, so that they agree with arithmetic."""

    def __init__(self, allocator: CudaAllocator, recorder: SnapshotRecorder | None = None) -> None:
        self._allocator, self._recorder = allocator, recorder
        # The history cannot hold markers, so each is positioned by the allocator's call count.
        # A list is the stack that started a backward pass, and an int is a workspace's address.
        self._markers: deque[tuple[int, Event | list[Frame] | int]] = deque()
        self._backward_stack: list[Frame] = []
        self._sites: dict[int, _Site] = {}  # by address
        self._hooks = ExitStack()
        self._managed_bytes = 0

    def __enter__(self) -> None:
        self._call_count = self._allocator.count_calls()
        self._hooks.enter_context(self._allocator.history.record_for_tracer())
        self._hooks.enter_context(
            torch_internals.wrap_autograd_engine(self._run_backward, Order.TRACER)
        )
        self._hooks.enter_context(cublas_workspaces.install_hooks(self.add_marker))
        managed_memory.call_after_allocation(self._record_managed_allocation)

    def __exit__(self, *_: object) -> None:
        with self._hooks:
            self._peaks = self._allocator.read_peaks()

    def _run_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record the calling stack, because CUDA's backward thread lacks those frames."""
        if _has_user_frame(stack := list_frames(traceback.walk_stack(sys._getframe()))):
            self.add_marker(stack)
        return engine(*args, **kwargs)

    def _record_managed_allocation(self, address: int, size_bytes: int) -> None:
        self._managed_bytes += size_bytes
        stack = list_frames(traceback.walk_stack(sys._getframe()))
        self.add_marker((address, size_bytes, _Site({}, stack)))

    def add_marker(self, marker: Event | list[Frame] | int) -> None:
        self._markers.append((self._allocator.count_calls(), marker))

    def _pop_due_markers(self) -> Iterator[Event]:
        while self._markers and self._markers[0][0] <= self._call_count:
            _, marker = self._markers.popleft()
            if isinstance(marker, list):
                self._backward_stack = marker
            elif not isinstance(marker, int):
                yield marker
            elif marker in self._sites:
                self._sites.pop(marker).is_workspace = True
                yield CategoryEvent([(marker, "workspace")])

    def read_events(self) -> Iterator[Event]:
        for entry in self._allocator.history.take_tracer_entries():
            action, address = entry["action"], entry.get("addr", 0)
            if action in ("alloc", "free_requested", "oom"):
                yield from self._pop_due_markers()
                self._call_count += action != "oom"
            if self._recorder:
                has_stack = action in ("alloc", "oom", "segment_alloc", "segment_map")
                stack = _Site(entry, self._backward_stack).get_stack() if has_stack else ()
                self._recorder.add_entry(entry, stack)
            if action == "alloc":
                site = self._sites[address] = _Site(entry, self._backward_stack)
                yield address, entry["size"], site
            elif action == "free_completed":
                self._sites.pop(address, None)
                yield address, 0, None
            elif action == "oom":
                yield AllocationFailed(entry["size"], _Site(entry, self._backward_stack))
        if self._recorder:
            self._recorder.end_batch(self._allocator.history.segments)
        yield from self._pop_due_markers()

    def resolve_line(self, site: Any) -> str:
        if site.is_workspace:
            return WORKSPACE_LINE
        return find_user_line(frame[:2] for frame in site.get_stack())

    def resolve_stack(self, site: Any) -> list[Frame]:
        return list(site.get_stack())

    def resolve_origin(self, site: Any) -> Origin:
        return find_origin(site.get_stack())

    def get_record_fields(self, peak_bytes: int, _: Mapping[str, float]) -> RecordFields:
        if not (counter_peak_bytes := self._peaks.requested_peak_bytes):
            raise UserError(
                "the workload put nothing on the GPU. Give setup() a `device`, and use it."
            )
        notices = []
        if self._peaks.nvml and self._peaks.nvml.other_processes:
            notices.append(
                "Another process shared the GPU: times and NVML's device values include it."
            )
        if not 0 <= peak_bytes - counter_peak_bytes <= self._managed_bytes:
            notices.append(
                f"The allocator's counter peaked at {counter_peak_bytes} bytes, and its "
                f"history at {peak_bytes}. CUDA graphs can cause this."
            )
        caveats = _build_other_gpu_caveats(self._allocator.device_index)
        cuda = self._peaks.model_copy(update={"managed_bytes": self._managed_bytes or None})
        return {"cuda": cuda, "notices": notices, "caveats": caveats}


def _has_user_frame(stack: list[Frame]) -> bool:
    return any(get_user_filename(filename) for filename, _, _ in stack)


def _build_other_gpu_caveats(traced_index: int) -> list[Caveat]:
    other_indices = set(range(torch.cuda.device_count())) - {traced_index}
    if not (size := sum(map(torch.cuda.max_memory_allocated, other_indices))):
        return []
    text = f"leaves out {format_bytes(size)} on other GPUs; only cuda:{traced_index} is traced"
    return [Caveat(kind="other GPUs", direction="too low", text=text, bound_bytes=size)]

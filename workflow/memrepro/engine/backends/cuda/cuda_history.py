"""Shares the CUDA allocator's single history buffer between `CudaTracer` and the workload.

The tracer needs every event and clears the buffer on each read. The workload's calls to
`_record_memory_history` and `_snapshot` behave as if the tracer did not exist.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.compat import cuda_internals

Entry = dict[str, Any]
_DISABLED: dict[str, Any] = {"enabled": None}
_NATIVE_SOURCE = re.compile(r"\.(c|cc|cpp|cu|cuh|h|hpp|inc|tcc|S)$")

# Snapshot keys that are cleared with the buffer, in addition to `device_traces`.
_OTHER_TRACE_KEYS = ("external_annotations", "host_traces")


class SharedHistory:
    """Create one per process, before the workload is imported."""

    def __init__(self, device_index: int) -> None:
        self._device_index, self._is_tracing = device_index, False
        self._user_settings = _DISABLED
        # Entries of the workload's that were drained from the buffer, by device index or by key.
        self._user_entries: dict[int | str, deque[Entry]] = defaultdict(deque)
        self._tracer_entries: list[Entry] = []
        self.segments: list[Entry] = []
        """The allocator's state after the last of the tracer's entries."""
        cuda_internals.intercept_history(self._set_user_settings, self._take_user_snapshot)

    @contextmanager
    def record_for_tracer(self) -> Iterator[None]:
        self._drain_buffer()
        self._tracer_entries, self._is_tracing = [], True
        self._restart_recording()
        try:
            yield
        finally:
            self._drain_buffer()
            self._is_tracing = False
            self._restart_recording()

    def take_tracer_entries(self) -> list[Entry]:
        """Return the entries for the traced device since the previous call."""
        if self._is_tracing:
            self._drain_buffer()
            self._restart_recording()
        entries, self._tracer_entries = self._tracer_entries, []
        return entries

    def _restart_recording(self) -> None:
        """Clear the buffer, and record what either the workload or the tracer needs."""
        settings = self._user_settings
        if self._is_tracing:
            settings = settings if settings["enabled"] else {"stacks": "python"}
            context = "all" if settings.get("context") == "all" else "alloc"
            overridden = ("max_entries", "skip_actions", "record_cuda")
            settings = {name: value for name, value in settings.items() if name not in overridden}
            settings |= {"enabled": "all", "context": context}
        cuda_internals.record_history(**_DISABLED)
        cuda_internals.record_history(**settings)

    def _drain_buffer(self) -> None:
        """Copy the buffer to its readers. `_restart_recording` must follow."""
        if not self._is_tracing and not self._user_settings["enabled"]:
            return
        snapshot = cuda_internals.take_snapshot()
        if self._is_tracing:
            entries = snapshot["device_traces"][self._device_index]
            self.segments = [s for s in snapshot["segments"] if s["device"] == self._device_index]
            has_native_frames = self._user_settings.get("stacks") == "all"
            self._tracer_entries += (
                map(_drop_native_frames, entries) if has_native_frames else entries
            )
        for key, trace in _get_traces(snapshot).items():
            self._user_entries[key] = self._merge_user_entries(key, trace)

    def _merge_user_entries(self, key: int | str, trace: list[Entry]) -> deque[Entry]:
        """Return what the buffer `key` would hold under the workload's settings alone."""
        settings = self._user_settings
        if not settings["enabled"] or (isinstance(key, int) and not settings.get("record_cuda", 1)):
            return deque()
        max_entries = max(settings["max_entries"], 1) if settings["enabled"] == "all" else 1
        skipped_actions = settings.get("skip_actions") or ()
        entries = deque(self._user_entries[key], max_entries)
        entries.extend(entry for entry in trace if entry.get("action") not in skipped_actions)
        return entries

    def _set_user_settings(self, settings: dict[str, Any]) -> None:
        self._drain_buffer()
        try:
            cuda_internals.record_history(**settings)  # raises if `settings` are invalid
            self._user_settings = settings if settings["enabled"] else _DISABLED
            if settings["clear_history"] or not settings["enabled"]:
                self._user_entries.clear()
        finally:
            self._restart_recording()

    def _take_user_snapshot(self) -> dict[str, Any]:
        snapshot = cuda_internals.take_snapshot()
        for key, trace in _get_traces(snapshot).items():
            trace[:] = map(_drop_profiler_frames, self._merge_user_entries(key, trace))
        for segment in snapshot["segments"]:
            segment |= _drop_profiler_frames(segment)
            segment["blocks"] = list(map(_drop_profiler_frames, segment["blocks"]))
        return snapshot


def _get_traces(snapshot: dict[str, Any]) -> dict[int | str, list[Entry]]:
    other_traces = [(key, snapshot[key]) for key in _OTHER_TRACE_KEYS if key in snapshot]
    return dict([*enumerate(snapshot["device_traces"]), *other_traces])


def _drop_native_frames(entry: Entry) -> Entry:
    """Attribution would take the source file of a C++ frame for one of the workload's."""
    frames = [
        frame
        for frame in entry.get("frames", ())
        if frame["line"] > 0 and not _NATIVE_SOURCE.search(frame["filename"])
    ]
    return entry | {"frames": frames}


def _drop_profiler_frames(entry: Entry) -> Entry:
    if "frames" not in entry:
        return entry
    frames = entry["frames"]
    return entry | {
        "frames": [frame for frame in frames if not frame["filename"].startswith(ENGINE_PREFIX)]
    }

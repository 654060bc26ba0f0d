"""Tests whether torch's profiler holds a growth. No heap snapshot can see its native buffers."""

import sys
import weakref
from collections.abc import Generator
from typing import Any

from memrepro.engine.instrumentation import import_hooks, user_code
from memrepro.engine.leaks.detection.trend import BYTE_THRESHOLDS
from memrepro.engine.leaks.diagnosis.explanation import MIN_EXPLAINED_FRACTION
from memrepro.engine.leaks.diagnosis.source_lines import RunSteps
from memrepro.engine.leaks.sampling.memory_usage import UsageReader
from memrepro.schema.leak import Holder

BUFFER_KINDS = ("native", "mapped")


class ProfilerProbe:
    """Create it before the workload's setup runs."""

    def __init__(self, reader: UsageReader) -> None:
        self._reader = reader
        self._profiler: weakref.ref[Any] | None = None
        self.start_line: str | None = None
        """The user's line that last started a profiler."""
        import_hooks.call_when_imported("torch", self._install_hook)

    def _install_hook(self) -> None:
        from memrepro.engine.compat import torch_internals

        torch_internals.call_before_profiler_start(self._record_start)

    def _record_start(self, profiler: object) -> None:
        self._profiler = weakref.ref(profiler)
        self.start_line = user_code.find_known_line(user_code.walk_stack(sys._getframe()))

    def find_holder(
        self, run_steps: RunSteps, step_count: int, rate: float
    ) -> Generator[None, None, Holder | None]:
        """Pause a running profiler for `step_count` steps, and compare the growth with `rate`.

        `rate` is the bytes per step by which `BUFFER_KINDS` grew while it recorded.
        """
        if not self._profiler or not (profiler := self._profiler()):
            return None
        from memrepro.engine.compat import torch_internals

        if rate <= BYTE_THRESHOLDS.min_rate or not torch_internals.is_profiler_recording():
            return None
        with torch_internals.pause_profiler(profiler):
            initial_bytes = self._read_buffer_bytes()
            if not (completed_steps := (yield from run_steps(step_count))):
                return None
            paused_rate = (self._read_buffer_bytes() - initial_bytes) / completed_steps
        if (profiler_rate := rate - max(paused_rate, 0)) < MIN_EXPLAINED_FRACTION * rate:
            return None
        return Holder(
            path="torch.profiler",
            type=type(profiler).__name__,
            contents="events in its native buffer",
            bytes_per_step=round(profiler_rate, 1),
            cause="profiler",
        )

    def _read_buffer_bytes(self) -> int:
        usage = self._reader.read_usage()
        return sum(usage[kind] for kind in BUFFER_KINDS)

"""Keeps one run of a script within its budget, and says what the run left out."""

import sys
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager

from memrepro.common.units import format_bytes
from memrepro.engine.backends.base import RunSummary, WholeRun
from memrepro.engine.backends.cuda.allocator import CudaAllocator
from memrepro.engine.compat.torch_internals import disable_torch_function
from memrepro.engine.instrumentation.out_of_memory import is_oom
from memrepro.engine.instrumentation.user_code import (
    find_user_line,
    format_user_location,
    list_error_frames,
    walk_stack,
)
from memrepro.schema.caveat import Caveat
from memrepro.schema.options import Options
from memrepro.schema.record import subtract_margin

from ..caveats import PredictionAborted
from ..values.tracking import ValueTrackingMode
from . import budget
from .interception import Interceptor
from .plan import RunPlan
from .scheduler import Scheduler

_MIN_LEAK_STEPS = 16


class ScriptRun(WholeRun):
    def __init__(
        self, allocator: CudaAllocator, mode: ValueTrackingMode, options: Options, plan: object
    ) -> None:
        assert plan is None or isinstance(plan, RunPlan)
        self._allocator, self._has_budget = allocator, not options.whole_script
        self._scheduler: Scheduler = Scheduler(
            allocator, plan, self._has_budget, lambda: self._interceptor.updates.list_parameters()
        )
        self._scheduler.is_disabled = not options.skip_steps
        self._interceptor: Interceptor = Interceptor(mode, self._scheduler, self._check_progress)
        self._flush_events: Callable[[], None] = lambda: None
        self._stop_script: Callable[[], None] | None = None
        self._scheduler.before_thaw, self._flushed_work = self._prepare_thaw, 0
        self._allocated_bytes = array("q")  # after each step
        self._has_ended = self.is_interrupted = False

    def install_hooks(self) -> AbstractContextManager[None]:
        return self._interceptor.install_hooks()

    def set_flush_callback(self, flush_events: Callable[[], None]) -> None:
        self._flush_events = flush_events

    def _prepare_thaw(self) -> None:
        self._interceptor.drop_snapshots()
        self._flush_events()

    def enforce_budget(self, stop_script: Callable[[], None]) -> None:
        self._stop_script = stop_script

    @property
    def is_skipping(self) -> bool:
        return self._scheduler.frozen.is_frozen

    @property
    def should_stop(self) -> bool:
        return self._exceeds_budget(1)

    def _exceeds_budget(self, fraction: float) -> bool:
        scheduler = self._scheduler
        is_spent = scheduler.work.get_used_fraction(scheduler.is_second_run) > fraction
        return self._has_budget and (is_spent or scheduler.is_plan_complete)

    def _check_progress(self) -> None:
        self._flush_if_due()
        if self._stop_script and self._exceeds_budget(budget.STEP_OVERRUN_FACTOR):
            self.is_interrupted = True
            self._stop_script()

    def _flush_if_due(self) -> None:
        if not self.is_skipping:
            self._scheduler.count_allocations()
        if self._scheduler.work.total > self._flushed_work + budget.FLUSH_INTERVAL_WORK:
            self._flushed_work = self._scheduler.work.total
            self._flush_events()

    def end_step(self) -> None:
        self._scheduler.step_count += 1
        self._scheduler.work.total += budget.ITERATION_WORK
        self._allocated_bytes.append(self._scheduler.estimate_allocated_bytes())
        self._flush_if_due()

    def explain_late_error(self, error: BaseException) -> str | None:
        causes = [error, error.__cause__, error.__context__]
        has_oom = any(is_oom(cause) for cause in causes if cause)
        if has_oom or not self._has_budget or not isinstance(error, Exception | PredictionAborted):
            return None
        message = str(error).partition("\n")[0][:200]
        if isinstance(error, PredictionAborted):
            return message.rstrip(".")
        location = format_user_location(list_error_frames(error))
        return f"the script raised {type(error).__name__}({message!r}){location}"

    def finish(self, is_stopped: bool, unreached_functions: str | None) -> RunSummary:
        scheduler, truncation = self._scheduler, None
        if scheduler.is_plan_complete and scheduler.plan:
            truncation = scheduler.plan.truncation
        elif is_stopped:
            truncation = scheduler.step_count, self._describe_truncation(unreached_functions)
        self._end_run(truncation)
        with disable_torch_function():
            scheduler.thaw()
        step_count, text = truncation or (scheduler.step_count, None)
        return RunSummary(step_count, text, self._build_skipping_caveats())

    def _end_run(self, truncation: tuple[int, str] | None) -> None:
        if not self._has_ended:
            self._has_ended = True
            with disable_torch_function():
                needs_second_run = self._scheduler.end_run(truncation is not None)
            self._next_plan = self._scheduler.plan if needs_second_run else None
            if self._next_plan:
                self._next_plan.truncation = truncation

    def get_next_plan(self) -> object:
        self._end_run(None)
        return self._next_plan

    def _describe_truncation(self, unreached_functions: str | None) -> str:
        text = f"the script is too long to predict whole: {self._scheduler.step_count:,} steps"
        text += f" were covered, to {find_user_line(walk_stack(sys._getframe()))}"
        if leak := self._describe_leak():
            text += f"; {leak}"
        if unreached_functions:
            text += f"; these never ran: {unreached_functions}"
        return f"{text}; `whole_script` lifts the limit"

    def _describe_leak(self) -> str | None:
        """Compare the lowest allocated bytes of each quarter of the steps."""
        sizes, quarter = self._allocated_bytes, len(self._allocated_bytes) // 4
        if len(sizes) < _MIN_LEAK_STEPS:
            return None
        first, second, third, last = (min(sizes[i * quarter : (i + 1) * quarter]) for i in range(4))
        if not first < second < third < last:
            return None
        peaks, rate = self._allocator.read_peaks(), (last - second) / (2 * quarter)
        peak_bytes = max(peaks.allocated_peak_bytes, sizes[-1])
        step = len(sizes) + max(0, (peaks.capacity_bytes or 0) - peak_bytes) / rate
        return (
            f"each step leaves {format_bytes(round(rate))} behind, so the GPU runs out at about "
            f"step {int(float(f'{step:.2g}')):,}"
        )

    def _build_skipping_caveats(self) -> list[Caveat]:
        scheduler, bound_bytes = self._scheduler, None
        if scheduler.has_diverged:
            text = (
                "steps were skipped, but the script took another path when it ran again, as by a "
                "clock or an unseeded generator; `skip_steps: false` runs them all"
            )
        elif count := scheduler.approximate_count:
            text = (
                f"{count:,} batches that are no larger than one that ran were skipped, although "
                "they may fragment the allocator's cache"
            )
            # The allowance is one more step's memory. It needs no estimate of what torch releases.
            peaks = self._allocator.read_peaks()
            step_bytes = peaks.allocated_peak_bytes - min(self._allocated_bytes[1:], default=0)
            if peaks.reserved_peak_bytes + step_bytes <= subtract_margin(peaks.capacity_bytes or 0):
                bound_bytes = step_bytes
        else:
            return []
        return [
            Caveat(kind="skipped steps", direction="too low", text=text, bound_bytes=bound_bytes)
        ]

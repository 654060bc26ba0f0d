"""Gathers the evidence on a growth: the object that holds it and the line that allocates it."""

import gc
from collections.abc import Generator, Iterator
from functools import partial

from memrepro.engine.backends.base import Backend
from memrepro.engine.drivers.driver import Driver
from memrepro.engine.leaks.detection import trend
from memrepro.engine.leaks.detection.assessment import GPU_KINDS, HEAP_KINDS, Assessment
from memrepro.engine.leaks.diagnosis import conclusion, cycles, explanation, handles, source_lines
from memrepro.engine.leaks.diagnosis.holders import HolderGrowth
from memrepro.engine.leaks.diagnosis.snapshot_diff import HolderSearch
from memrepro.engine.leaks.diagnosis.source_lines import RunSteps, find_increasing_line
from memrepro.engine.leaks.diagnosis.torch_profiler import BUFFER_KINDS, ProfilerProbe
from memrepro.engine.leaks.sampling.gc_control import GcController, collect_garbage
from memrepro.engine.leaks.sampling.memory_usage import UsageReader
from memrepro.engine.leaks.sampling.samples import MAX_STEPS_BETWEEN_COLLECTIONS, SampleTable

# A script may end at any step, and a cache may be full by the end. So holders are also searched
# for during sampling, from each of these start steps to its end step.
EARLY_SEARCH_STEPS = {12: 28, 128: 160, 2048: 2112}
HOLDER_SEARCH_STEPS, LEAK_TRACE_STEPS, CYCLE_TRACE_STEPS = 32, 16, 3
# A holder is a Python object, so libraries are searched only if a kind that objects own grows.
MIN_OBJECT_BYTES_PER_STEP = 16
_OBJECT_KINDS = ("gpu", "tensors", "arrays", "arrow", "python", "shared")


class Investigation:
    """Create it before the workload's setup runs."""

    def __init__(
        self, backend: Backend, driver: Driver, reader: UsageReader, gc_controller: GcController
    ) -> None:
        self.evidence = conclusion.Evidence()
        self._search = HolderSearch(driver, gc_controller)
        self._backend, self._reader = backend, reader
        self._profiler = ProfilerProbe(reader)
        self._search_start_step = 0

    def run_early_search(self, samples: SampleTable) -> None:
        """Start or finish a holder search, if `EARLY_SEARCH_STEPS` has `samples.last_step`."""
        step, evidence = samples.last_step, self.evidence

        def is_growing(*metrics: str) -> bool:
            values = samples.get_series(*metrics).values
            last_half_growth = values[-1] - values[len(values) // 2]
            return bool(last_half_growth > trend.BYTE_THRESHOLDS.min_rate * step / 2)

        if step in EARLY_SEARCH_STEPS:
            include_children = is_growing("children")
            if include_children or is_growing(*GPU_KINDS, *HEAP_KINDS, "shared"):
                self._search_start_step = step
                self._search.take_baseline(include_children, include_libraries=False)
        elif step == EARLY_SEARCH_STEPS.get(self._search_start_step):
            growths = self._finish_search(step - self._search_start_step) or evidence.early_growths
            evidence.early_growths = evidence.latest_growths = growths

    def diagnose_growth(self, assessment: Assessment, run_steps: RunSteps) -> Iterator[None]:
        """Observe additional steps, which are not sampled, and update `evidence`."""
        if assessment.verdict == "cycle":
            collect_garbage()
            yield from run_steps(1)
            self.evidence.cycle = cycles.find_largest_cycle()
            yield from self._find_lines(assessment, run_steps)
        elif assessment.verdict in ("leak", "inconclusive") or assessment.epoch:
            yield from self._find_holders(assessment, partial(_run_steps_with_gc, run_steps))
        if assessment.verdict == "leak":
            yield from self._test_profiler(assessment, partial(_run_steps_with_gc, run_steps))
        if assessment.verdict == "leak" and not self.evidence.site.line:
            yield from self._find_lines(assessment, partial(_run_steps_with_gc, run_steps))

    def _finish_search(self, step_count: int) -> list[HolderGrowth]:
        diff, evidence = self._search.compare_with_baseline(step_count), self.evidence
        evidence.largest_container = diff.largest_container or evidence.largest_container
        evidence.snapshot_error = diff.error or evidence.snapshot_error
        return diff.growths

    def _find_holders(self, assessment: Assessment, run_steps: RunSteps) -> Iterator[None]:
        default_steps = max(HOLDER_SEARCH_STEPS, assessment.samples.last_step // 16)
        step_count, epoch = _choose_step_count(assessment, default_steps), assessment.epoch
        if epoch:
            step_count = max(min(step_count, epoch.steps // 3), 1)
        rates = [growth.rate for kind, growth in assessment.trends.items() if kind in _OBJECT_KINDS]
        # If an epoch ends during one search, it does not end during the next.
        attempts = [False] * (2 if epoch else 1)
        if epoch or max(rates) > MIN_OBJECT_BYTES_PER_STEP:
            attempts += [True] * len(attempts)
        child_growths: list[HolderGrowth] = []
        for include_libraries in attempts:
            collect_garbage()
            include_children = "children" in assessment.growing_kinds and not include_libraries
            self._search.take_baseline(include_children, include_libraries)
            if not (completed_steps := (yield from run_steps(step_count))):
                return
            collect_garbage()
            growths, rate = self._finish_search(completed_steps), assessment.main_process_rate
            self.evidence.latest_growths = growths + child_growths if include_libraries else growths
            if not rate or explanation.select_holders(growths, rate):
                return
            if not include_libraries:
                child_growths = [growth for growth in growths if growth.holder.in_child]

    def _test_profiler(self, assessment: Assessment, run_steps: RunSteps) -> Iterator[None]:
        step_count = _choose_step_count(assessment, HOLDER_SEARCH_STEPS)
        rate = assessment.classify_sum(*BUFFER_KINDS).rate
        if holder := (yield from self._profiler.find_holder(run_steps, step_count, rate)):
            self.evidence.profiler = holder
            if 2 * (holder.bytes_per_step or 0) > assessment.main_process_rate:
                self.evidence.site = source_lines.AllocationSite(self._profiler.start_line)

    def _find_lines(self, assessment: Assessment, run_steps: RunSteps) -> Iterator[None]:
        evidence, is_leak = self.evidence, assessment.verdict == "leak"
        steps = _choose_step_count(assessment, LEAK_TRACE_STEPS if is_leak else CYCLE_TRACE_STEPS)
        for handle_kind, growth in assessment.handle_trends.items():
            if growth.verdict == "leak":
                read_count = partial(handles.count_handles, handle_kind)
                line = yield from find_increasing_line(run_steps, steps, growth.rate, read_count)
                evidence.handle_lines[handle_kind] = line
        kind = assessment.fastest_kind
        rate = assessment.trends[kind].rate
        if kind == "children" or (is_leak and not assessment.main_process_rate):
            return
        if kind not in ("gpu_outside", "arrow"):
            evidence.site = yield from source_lines.find_allocation_site(
                self._backend, run_steps, steps, rate, kind, collect=is_leak
            )
        if evidence.site.line is None and (read_bytes := self._reader.get_fast_reader(kind)):
            line = yield from find_increasing_line(run_steps, steps, rate, read_bytes)
            evidence.site = source_lines.AllocationSite(line)


def _run_steps_with_gc(run_steps: RunSteps, step_count: int) -> Generator[None, None, int]:
    """Collect after each step, so that garbage does not accumulate while a leak is observed."""
    for completed_steps in range(step_count):
        if not (yield from run_steps(1)):
            return completed_steps
        gc.collect(1 if (completed_steps + 1) % MAX_STEPS_BETWEEN_COLLECTIONS else 2)
    return step_count


def _choose_step_count(assessment: Assessment, default_steps: int) -> int:
    """Return enough steps to include one of a leak's jumps, and too few to exhaust memory."""
    step_count, samples = default_steps, assessment.samples
    if assessment.verdict == "leak":
        series = samples.get_series(*assessment.growing_kinds)
        step_count = max(step_count, trend.find_max_gap_steps(series))
    return max(min(step_count, samples.last_step // 3), 1)

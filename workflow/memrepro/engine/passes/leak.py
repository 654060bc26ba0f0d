"""The leak test: samples memory between steps until the verdict is clear, then diagnoses it."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any

from memrepro.engine.backends.base import Backend
from memrepro.engine.drivers.driver import Driver, Pass
from memrepro.engine.instrumentation import out_of_memory, resource_limits
from memrepro.engine.leaks.detection import trend
from memrepro.engine.leaks.detection.assessment import GPU_KINDS, HEAP_KINDS, Assessment
from memrepro.engine.leaks.diagnosis.conclusion import build_record_fields
from memrepro.engine.leaks.diagnosis.investigation import Investigation
from memrepro.engine.leaks.sampling import schedule
from memrepro.engine.leaks.sampling.gc_control import GcController
from memrepro.engine.leaks.sampling.memory_usage import UsageReader
from memrepro.engine.leaks.sampling.samples import SampleTable
from memrepro.engine.passes.step_count import LIVE_BYTES_FRACTION
from memrepro.host import procfs
from memrepro.schema.leak import LeakStopReason
from memrepro.schema.record import Limits
from memrepro.schema.scenario import Scenario

# A step's work is the tensor and array bytes that it allocates or reads, plus this per allocation.
WORK_BYTES_PER_ALLOCATION = 32 * 1024
# A cache that is still filling looks like a leak, so even a clear leak is sampled up to this size.
CONFIRMATION_BYTES = 2**29


class LeakTest:
    """Create it before the workload's setup runs."""

    def __init__(
        self, scenario: Scenario, backend: Backend, driver: Driver, limits: Limits
    ) -> None:
        self._scenario, self._backend, self._limits = scenario, backend, limits
        self._reader, self._gc = UsageReader(backend), GcController()
        self._investigation = Investigation(backend, driver, self._reader, self._gc)
        self._runner = schedule.StepRunner(limits.timeout_seconds)
        self._initial_rss_bytes = _read_rss_bytes()

    def run(self, completed_step_count: int) -> Pass:
        try:
            return (yield from self._run_test())
        except Exception as error:
            step = completed_step_count + self._runner.started_step_count
            out_of_memory.attach_fields(error, step=step)
            raise

    def _run_test(self) -> Pass:
        evidence, work_bytes = self._investigation.evidence, 0.0
        with self._runner.interrupt_at_deadline():
            with suppress(schedule.StepsExhausted):
                work_bytes = yield from self._measure_step_work()
            plan = schedule.SamplingPlan.from_options(self._scenario.options, work_bytes)
            self._gc.disable_automatic_collection()
            trend.warm_up_numpy()
            samples = SampleTable(self._reader, plan.max_steps)
            try:
                evidence.stop_reason = yield from self._collect_samples(plan, samples)
            except schedule.StepsExhausted as error:
                evidence.stop_reason = error.reason
            assessment = Assessment(samples, self._backend, is_final=True)
            with suppress(schedule.StepsExhausted):
                yield from self._investigation.diagnose_growth(assessment, self._runner.run_steps)
        return build_record_fields(assessment, evidence)

    def _measure_step_work(self) -> Generator[None, None, float]:
        with (tracer := self._backend.create_tracer()):
            yield from self._runner.run_steps(1, schedule.SAMPLING_DEADLINE)
        # A plain tuple is an allocation or a deallocation, and any other event is a marker.
        events: Iterable[Any] = tracer.read_events()
        sizes = [event[1] for event in events if type(event) is tuple and event[1]]
        usage = self._reader.read_usage()
        read_bytes = LIVE_BYTES_FRACTION * (usage["tensors"] + usage.get("gpu", 0))
        return float(sum(sizes) + WORK_BYTES_PER_ALLOCATION * len(sizes) + read_bytes)

    def _collect_samples(
        self, plan: schedule.SamplingPlan, samples: SampleTable
    ) -> Generator[None, None, LeakStopReason]:
        used_bytes = _read_rss_bytes() - self._initial_rss_bytes + samples.initial_usage["children"]
        host_bytes, backend = self._limits.memory_bytes - used_bytes, self._backend
        headroom = schedule.ResourceHeadroom(samples, host_bytes, backend.read_free_device_bytes())
        step = 0
        for check_step in plan.iter_check_steps():
            while step < check_step:
                if not (yield from self._runner.run_steps(1, schedule.SAMPLING_DEADLINE)):
                    return "time"
                step += 1
                if samples.sample_if_due(step):
                    self._investigation.run_early_search(samples)
            if step >= plan.first_check_step and (reason := self._find_stop_reason(samples)):
                return reason
            if step < plan.max_steps and not headroom.can_double_run():
                return "room"
        return "steps"

    def _find_stop_reason(self, samples: SampleTable) -> LeakStopReason | None:
        assessment = Assessment(samples, self._backend, is_final=False)
        evidence = self._investigation.evidence
        if assessment.verdict != "leak":
            evidence.first_seen_step = None
            return None if assessment.verdict == "inconclusive" else "answer"
        evidence.first_seen_step = evidence.first_seen_step or samples.last_step
        # Copy-on-write growth slows down and its cause is known, so more steps only bias its rate.
        if assessment.has_copy_on_write_growth() and assessment.fastest_kind == "children":
            return "answer"
        # A prediction leaves the pages of large tensors untouched.
        host_metrics = ("resident",) if self._backend.computes_values else (*HEAP_KINDS, "mapped")
        growth_bytes = samples.get_growth(*host_metrics, "children", *GPU_KINDS)[-1]
        return "room" if growth_bytes > CONFIRMATION_BYTES else None


def _read_rss_bytes() -> int:
    """Return the resident memory that counts toward `memory_limit`."""
    overhead_bytes = int(resource_limits.get_counters().overhead_bytes)
    return procfs.get_unreclaimable_bytes(procfs.read_status_sizes()) - overhead_bytes

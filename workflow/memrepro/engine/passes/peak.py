"""The instrumented pass: the workload's import, setup and steps, under a tracer."""

import sys
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path

from memrepro.common.units import format_bytes
from memrepro.engine.backends.base import Backend, WholeRun
from memrepro.engine.drivers.driver import Driver, Pass, ScriptEnded
from memrepro.engine.drivers.script import ScriptDriver
from memrepro.engine.instrumentation import out_of_memory, resource_limits
from memrepro.engine.instrumentation.function_coverage import FunctionCoverage
from memrepro.engine.network import refusals
from memrepro.engine.passes import steadiness, step_count
from memrepro.engine.passes.instruments import Instruments
from memrepro.engine.passes.untracked_memory import ProcessMemoryBaseline
from memrepro.errors import UserError
from memrepro.schema.caveat import Caveat
from memrepro.schema.peak import Phase
from memrepro.schema.record import Coverage, RecordFields
from memrepro.schema.scenario import Scenario
from memrepro.trace.events import SetupCompleted, StepCompleted


class PeakPass:
    def __init__(self, scenario: Scenario, backend: Backend, driver: Driver) -> None:
        self._scenario, self._backend, self._driver = scenario, backend, driver
        self._is_script, self._is_peak_test = scenario.args is not None, scenario.test == "peak"
        self._steps_done = self._executed_step_count = self._optimizer_step_total = 0
        self._cycle_ends: list[int] = []
        self._caveats: list[Caveat] = []
        self._notices: list[str] = []
        self._stop_reason: str | None = None
        """The error that ended the workload after the steps that the peak covers."""
        self._truncation_text: str | None = None
        self._whole_run, self._skipped_step_count = backend.whole_run, 0
        self._function_coverage = FunctionCoverage()
        self.is_exhausted = False
        """Whether the workload has no more steps."""
        with resource_limits.exclude_overhead():
            self._instruments = Instruments(backend)
        self._tracer, self._tracker = self._instruments.tracer, self._instruments.memory_tracker

    def run(self) -> Pass:
        """Return the record's fields about the peak. Times in `rss` are absolute."""
        may_stop_script = (
            self._is_script and self._is_peak_test and not self._scenario.options.steps
        )
        with (
            self._instruments.install_hooks(),
            self._function_coverage.monitor() if may_stop_script else nullcontext(),
        ):
            baseline = ProcessMemoryBaseline()
            try:
                if self._whole_run:
                    self._whole_run.set_flush_callback(self._flush_events)
                yield from self._run_setup()
                yield from self._run_required_steps()
                if self._whole_run:
                    yield from self._run_remaining_steps(self._whole_run)
                # A leak test runs later steps itself.
                elif self._is_peak_test and not self._scenario.options.steps:
                    yield from self._run_extra_steps()
            except BaseException as error:
                self._attach_failure_attribution(error)
                raise
            self._add_growth_caveat()
            coverage = self._assess_coverage()
            fields = self._collect_process_memory_fields(baseline)
            self._add_notices(coverage)
        if self._is_script and self.is_exhausted and not self._tracker.peak_bytes:
            raise UserError(
                f"{Path(self._scenario.workload).name} defines no setup(), and as a script it "
                "made no tensor or array."
            )
        with resource_limits.exclude_overhead():
            return fields | self._build_record_fields() | {"coverage": coverage}

    def _run_setup(self) -> Generator[None, None, None]:
        with self._tracer.use_real_tensors():
            self._driver.load_workload()
        self._instruments.scan_objects(after_setup=True)
        yield
        self._instruments.scan_objects(after_setup=True)
        self._tracer.add_marker(SetupCompleted())

    def _run_step(self, should_scan: bool) -> Generator[None, None, None]:
        try:
            yield
        except StopIteration as stop:
            if not isinstance(stop, ScriptEnded):
                if not self._steps_done or self._scenario.options.steps:
                    raise
                self._notices.append(f"The workload had no more steps after {self._steps_done}.")
            self.is_exhausted = True
            return
        except BaseException as error:
            if self._steps_done and self._is_peak_test:
                self._stop_reason = refusals.explain_error(error)
            # The first tokens of a decoding loop say little about its peak.
            has_trained = self._steps_done >= step_count.MIN_STEPS and not self._driver.is_inferring
            if self._whole_run and has_trained:
                self._stop_reason = self._stop_reason or self._whole_run.explain_late_error(error)
            if not self._stop_reason:
                raise
            self.is_exhausted = True
            return
        if self._whole_run and self._whole_run.is_interrupted:
            return
        self._steps_done += 1
        if self._whole_run:
            self._whole_run.end_step()
            if self._whole_run.is_skipping:
                self._skipped_step_count += 1
                return
        self._executed_step_count += 1
        optimizer_step_counts = self._instruments.optimizer_step_counts
        if not optimizer_step_counts or sum(optimizer_step_counts) != self._optimizer_step_total:
            self._cycle_ends.append(self._steps_done)
        self._optimizer_step_total = sum(optimizer_step_counts)
        if should_scan:
            self._instruments.scan_objects()
        self._tracer.add_marker(StepCompleted())

    def _run_required_steps(self) -> Generator[None, None, None]:
        """Run the requested steps, or else enough for each optimizer to step twice."""
        instruments, requested_steps = self._instruments, self._scenario.options.steps
        runs_to_end = self._scenario.options.whole_script and not self._whole_run
        if self._is_script and self._is_peak_test and runs_to_end:
            requested_steps = requested_steps or sys.maxsize
        min_steps = requested_steps or step_count.MIN_STEPS
        runs_all_inference = self._is_peak_test and not (requested_steps or self._whole_run)
        counters = resource_limits.get_counters()
        while not self.is_exhausted and (
            self._steps_done < min_steps
            or (not requested_steps and self._is_optimizer_pending())
            or (runs_all_inference and self._driver.is_inferring)
        ):
            process_count = counters.processes_started
            yield from self._run_step(should_scan=self._steps_done in (0, min_steps - 1))
            self._step_starts_processes = counters.processes_started > process_count
        if self._steps_done != min_steps:
            instruments.scan_objects()
        instruments.replay_new_events()

    def _is_optimizer_pending(self) -> bool:
        counts = self._instruments.optimizer_step_counts
        return step_count.is_optimizer_step_pending(self._steps_done, counts)

    def _run_remaining_steps(self, whole_run: WholeRun) -> Generator[None, None, None]:
        """Follow a script to its end, or as far as the work budget allows."""
        assert isinstance(self._driver, ScriptDriver)
        whole_run.enforce_budget(self._driver.interrupt_step)
        is_unlimited = self._scenario.options.whole_script
        reserve_seconds = 0 if is_unlimited else resource_limits.get_remaining_seconds() / 2
        while not (self.is_exhausted or whole_run.should_stop):
            if not self._verify_headroom_or_add_caveat(reserve_seconds, reserve_bytes=0):
                break
            yield from self._run_step(should_scan=False)
        unreached_functions = self._function_coverage.format_unreached_functions()
        summary = whole_run.finish(not self.is_exhausted, unreached_functions)
        self._instruments.scan_objects()
        self._flush_events()
        self._steps_done, self._truncation_text = summary.step_count, summary.truncation_text
        self._caveats += summary.caveats

    def _flush_events(self) -> None:
        if self._skipped_step_count:
            self._tracer.add_marker(StepCompleted(self._skipped_step_count))
            self._skipped_step_count = 0
        self._instruments.replay_new_events()

    def _run_extra_steps(self) -> Generator[None, None, None]:
        """Run more steps while they are cheap, or while memory grows."""
        if self.is_exhausted:
            return
        skips_kernels = self._backend.skips_kernels and not self._is_script
        planned_steps = step_count.plan_step_count(self._tracker.step_totals, skips_kernels)
        if self._step_starts_processes:  # their work is not traced, and is never cheap
            planned_steps = step_count.MIN_STEPS
        reserve_seconds = resource_limits.get_remaining_seconds() / 2
        reserve_bytes = resource_limits.get_remaining_bytes() / 2
        while (check_step := self._choose_next_check(planned_steps)) > self._steps_done:
            while self._steps_done < check_step:
                if self.is_exhausted or not self._verify_headroom_or_add_caveat(
                    reserve_seconds, reserve_bytes
                ):
                    self._instruments.scan_objects()
                    self._instruments.replay_new_events()
                    return
                yield from self._run_step(should_scan=self._steps_done == check_step - 1)
            self._instruments.replay_new_events()

    def _choose_next_check(self, planned_steps: int) -> int:
        """Return the step after which to replay the events next. The current step means stop."""
        tracker, ends, totals = self._tracker, self._cycle_ends, self._tracker.step_totals
        next_check = step_count.choose_next_check_step(totals, planned_steps, tracker.peak_bytes)
        if next_check > self._steps_done or self._is_script:
            return next_check
        is_warming_up = 2 <= len(ends) < steadiness.MAX_WARMUP_CYCLES
        if is_warming_up and steadiness.explain_unsteadiness(totals, ends):
            return 2 * ends[-1] - ends[-2]  # the end of the next cycle, if that is still to come
        return next_check

    def _verify_headroom_or_add_caveat(self, reserve_seconds: float, reserve_bytes: float) -> bool:
        """Return whether both reserves remain, so that extra steps cannot exceed a limit."""
        if resource_limits.get_remaining_bytes() < reserve_bytes:
            option = "memory_limit"
        elif resource_limits.get_remaining_seconds() < reserve_seconds:
            option = "timeout"
        else:
            return True
        text = f"it stopped after {self._steps_done} steps to keep within `{option}`"
        self._add_caveat("cut short", f"{text}, and a later step may need more")
        return False

    def _assess_coverage(self) -> Coverage:
        """Also add the caveat `incomplete` if later steps may need more memory."""
        last_step = f"step {self._steps_done}"
        if self._stop_reason:
            text = f"{self._stop_reason} after {last_step}; what follows may need more"
            self._add_caveat("incomplete", text)
            return "partial"
        if self._truncation_text:
            self._add_caveat("incomplete", self._truncation_text)
            return "partial"
        if self.is_exhausted:
            return "whole run"
        if self._scenario.options.steps:
            return "requested steps"
        if not self._is_peak_test:
            return "partial"  # with no caveat, which would also apply to a predicted leak rate
        if self._is_script:
            text = f"the script was stopped after {last_step}, and may need more later"
            if functions := self._function_coverage.format_unreached_functions():
                text += f"; these never ran: {functions}"
            remedy = "`whole_script` runs it to its end, and `predict --gpu` predicts all of it"
            self._add_caveat("incomplete", f"{text}; {remedy}")
        elif reason := self._explain_unsteadiness():
            text = f"{reason}, so a step after {last_step} may need more"
            self._add_caveat("incomplete", f"{text}; `steps` sets how many to run")
        else:
            return "steady steps"
        return "partial"

    def _explain_unsteadiness(self) -> str | None:
        if any(caveat.kind in ("cut short", "still rising") for caveat in self._caveats):
            return "the run ended before its memory was known to be steady"
        if 0 in self._instruments.optimizer_step_counts:
            return "an optimizer has not stepped yet"
        return steadiness.explain_unsteadiness(self._tracker.step_totals, self._cycle_ends)

    def _add_growth_caveat(self) -> None:
        tracker = self._tracker
        rate = step_count.compute_growth_bytes_per_step(tracker.step_totals, tracker.peak_bytes)
        if rate and not (self.is_exhausted or self._whole_run) and self._is_peak_test:
            text = f"memory was still rising by {format_bytes(round(rate))} a step"
            # Steps after the requested ones are not an omission.
            bound_bytes = 0 if self._scenario.options.steps else None
            self._add_caveat("still rising", f"{text} after {self._steps_done} steps", bound_bytes)

    def _add_caveat(self, kind: str, text: str, bound_bytes: int | None = None) -> None:
        caveat = Caveat(kind=kind, direction="too low", text=text, bound_bytes=bound_bytes)
        self._caveats.append(caveat)

    def _add_notices(self, coverage: Coverage) -> None:
        categorizer, steps = self._instruments.categorizer, self._steps_done
        if categorizer and categorizer.unobserved_contexts:
            contexts = " or in ".join(sorted(categorizer.unobserved_contexts))
            self._notices.append(f"Activations that were saved in {contexts} may count as `other`.")
        if 0 in self._instruments.optimizer_step_counts:
            notice = f"An optimizer never stepped in {steps} steps, so it has no state here."
            self._notices.append(notice)
        if self._is_script and self._is_peak_test and coverage == "requested steps":
            self._notices.append(
                f"What the script does after step {steps} is not in the peak. "
                "`whole_script` measures it to its end."
            )

    def _attach_failure_attribution(self, error: BaseException) -> None:
        resource_limits.remove_memory_limit()
        if out_of_memory.is_oom(error):
            self._instruments.attach_failure_fields(error)

    def _collect_process_memory_fields(self, baseline: ProcessMemoryBaseline) -> RecordFields:
        """Return the fields `rss` and `mapped`, and add a caveat for untracked memory."""
        fields: RecordFields = {}
        if self._backend.computes_values:
            if rss := baseline.read_rss_usage():
                fields["rss"] = rss
            else:
                self._notices.append(
                    "RSS is not recorded: this kernel keeps no high-water mark that can be reset."
                )
        if external_buffers := self._instruments.external_buffers:
            mapped = fields["mapped"] = external_buffers.mapped_usage
            if self._is_peak_test:
                explained_bytes = self._tracer.heap_growth_bytes + (mapped.bytes if mapped else 0)
                self._caveats += baseline.build_untracked_memory_caveats(
                    self._tracker, explained_bytes
                )
        return fields

    def _build_record_fields(self) -> RecordFields:
        tracker = self._tracker
        late_bytes = tracker.late_upper_bound_bytes - tracker.peak_bytes
        if late_bytes > step_count.compute_tolerance_bytes(tracker.peak_bytes):
            text = "a library's buffers were only found afterwards, and may add"
            self._add_caveat("found late", f"{text} {format_bytes(late_bytes)}", late_bytes)
        fields = self._tracer.get_record_fields(tracker.peak_bytes, tracker.scratch_upper_bounds)
        phases = _build_phases(tracker.phase_peaks, tracker.phase_calls)
        # A script marks no phases, so its training stages are reported as phases.
        if self._is_script and tracker.stage_calls["backward"]:
            phases = _build_phases(tracker.stage_peaks, tracker.stage_calls) | phases
        return fields | {
            "metrics": self._driver.metrics,
            "steps": self._steps_done,
            "skipped_steps": self._steps_done - self._executed_step_count,
            "caveats": fields.get("caveats", []) + self._caveats,
            "notices": self._notices + fields.get("notices", []),
            "peak_bytes": tracker.peak_bytes,
            "setup_bytes": tracker.setup_bytes,
            "end_bytes": tracker.live_bytes,
            "attribution": self._instruments.compute_attribution(tracker),
            "timeline": tracker.timeline.get_points(),
            "phases": phases,
        }


def _build_phases(peaks: dict[str, int], calls: dict[str, int]) -> dict[str, Phase]:
    return {name: Phase(peak_bytes=peak, calls=calls[name]) for name, peak in peaks.items()}

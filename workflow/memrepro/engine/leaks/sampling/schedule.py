"""How long a leak test runs. The work per step decides, and elapsed time only as a last resort."""

import resource
import signal
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from memrepro.engine.instrumentation import resource_limits
from memrepro.engine.leaks.sampling.memory_usage import get_thread_stack_bytes
from memrepro.engine.leaks.sampling.samples import SampleTable
from memrepro.schema.leak import LeakStopReason
from memrepro.schema.options import Options

# A test does about this much work at most, within the step limits below.
MAX_WORK_BYTES = 64 * 2**30
# 1200 flat steps rule out a jump every 500. Expensive steps are assessed after fewer.
FIRST_CHECK_STEP, CHEAP_FIRST_CHECK_STEP = 300, 1200
MIN_STEP_LIMIT, MAX_STEP_LIMIT = 1200, 9600
MAX_THREADS, MAX_PROCESSES = 2000, 400
# Doubling the run and then searching for the holder take five times the last half's growth.
HEADROOM_FACTOR = 12
# The fractions of `timeout` at which sampling ends, diagnosis ends, and a step is interrupted.
SAMPLING_DEADLINE, DIAGNOSIS_DEADLINE, INTERRUPT_DEADLINE = 0.7, 0.85, 0.92
_ADDRESS_SPACE_METRICS = ("tensors", "arrays", "arrow", "python", "native", "mapped")


@dataclass(frozen=True)
class SamplingPlan:
    first_check_step: int
    max_steps: int

    @classmethod
    def from_options(cls, options: Options, work_bytes_per_step: float) -> "SamplingPlan":
        max_steps = MAX_STEP_LIMIT
        while max_steps > MIN_STEP_LIMIT and max_steps * work_bytes_per_step > MAX_WORK_BYTES:
            max_steps //= 2
        max_steps = options.max_leak_steps or max_steps
        is_cheap = CHEAP_FIRST_CHECK_STEP * work_bytes_per_step <= MAX_WORK_BYTES
        default_step = CHEAP_FIRST_CHECK_STEP if is_cheap else FIRST_CHECK_STEP
        first_check_step = options.leak_steps or min(default_step, max_steps)
        return cls(first_check_step, max(first_check_step, max_steps))

    def iter_check_steps(self) -> Iterator[int]:
        """Yield steps that about double. Those before `first_check_step` only check headroom."""
        step = self.first_check_step
        yield from (step >> shift for shift in range(step.bit_length() - 3, 0, -1))
        while step < self.max_steps:
            yield step
            step *= 2
        yield self.max_steps


class ResourceHeadroom:
    """The amount of each exhaustible resource that was available when sampling started."""

    def __init__(self, samples: SampleTable, host_bytes: int, device_bytes: int) -> None:
        self._samples = samples
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._available: dict[tuple[str, ...], float] = {
            ("resident", "children"): host_bytes,
            # `memory_limit` also applies to address space, touched or not.
            _ADDRESS_SPACE_METRICS: resource_limits.get_remaining_bytes(),
            ("descriptors",): max_descriptors - samples.initial_usage["descriptors"],
            ("threads",): min(MAX_THREADS, host_bytes // get_thread_stack_bytes()),
            ("processes",): MAX_PROCESSES,
            ("gpu", "gpu_outside"): device_bytes,
        }

    def can_double_run(self) -> bool:
        """Return whether a run twice as long fits, at the growth rate of its last half."""
        for metrics, available in self._available.items():
            growth = self._samples.get_series(*metrics).values
            # The minimum ignores transient spikes and short-lived workers.
            half, eighth = len(growth) // 2, max(len(growth) // 8, 1)
            recent_growth = growth[-eighth:].min() - growth[half - eighth : half].max()
            if recent_growth > 0 and HEADROOM_FACTOR * recent_growth > available - growth[-1]:
                return False
        return True


class StepsExhausted(BaseException):
    """Derives from BaseException, so that a workload's `except Exception` does not catch it."""

    def __init__(self, reason: LeakStopReason) -> None:
        self.reason = reason


class StepRunner:
    """Requests steps until a deadline, so that a slow test still ends with a verdict."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._last_step_seconds = 0.0
        self.started_step_count = 0
        self._stop_reason: LeakStopReason | None = None
        self._is_in_step = False

    def _get_seconds_until(self, deadline: float) -> float:
        return resource_limits.get_remaining_seconds() - (1 - deadline) * self._timeout_seconds

    def run_steps(
        self, step_count: int, deadline: float = DIAGNOSIS_DEADLINE
    ) -> Generator[None, None, int]:
        """Run up to `step_count` steps before `deadline`, and return how many ran."""
        for completed_steps in range(step_count):
            if self._stop_reason:
                raise StepsExhausted(self._stop_reason)
            if (remaining_seconds := self._get_seconds_until(deadline)) < self._last_step_seconds:
                return completed_steps
            try:
                self._is_in_step = True
                self.started_step_count += 1
                yield
            except StopIteration:  # a data loader is exhausted, or a script has ended
                self._stop_reason = "workload"
                raise StepsExhausted(self._stop_reason) from None
            finally:
                self._is_in_step = False
            self._last_step_seconds = remaining_seconds - self._get_seconds_until(deadline)
        return step_count

    @contextmanager
    def interrupt_at_deadline(self) -> Iterator[None]:
        """Raise `StepsExhausted` in a step that is still running at `INTERRUPT_DEADLINE`."""

        def handle_alarm(*_: object) -> None:
            # Profiler overhead postpones the deadline, so the timer may have to be rearmed.
            if (remaining_seconds := self._get_seconds_until(INTERRUPT_DEADLINE)) > 0:
                signal.setitimer(signal.ITIMER_REAL, remaining_seconds + 0.001)
            elif self._is_in_step:
                self._stop_reason = "time"
                raise StepsExhausted(self._stop_reason)

        if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:  # otherwise the workload uses it
            signal.signal(signal.SIGALRM, handle_alarm)
            handle_alarm()
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGALRM) is handle_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)

"""Finds the largest value of a parameter at which a workload fits."""

from collections.abc import Callable

from memrepro.errors import UserError
from memrepro.schema.config import Grid
from memrepro.schema.data import ParameterValue
from memrepro.schema.gpu import FitVerdict
from memrepro.schema.parameters import Signature
from memrepro.schema.record import (
    Record,
    compare_with_limit,
    decide_fit,
    is_close_call,
    subtract_margin,
)
from memrepro.schema.scenario import Outcome, Scenario

MAX_VALUE = 2**31
MAX_GROWTH_FACTOR = 64


def get_start_value(name: str, grid: Grid, signature: Signature | None) -> ParameterValue:
    """The first value of `name` to try: the one in `grid`, or its default, or 1."""
    start = grid.get(name, signature.get_literal_defaults().get(name, 1) if signature else 1)
    values = start if isinstance(start, list) else [start]
    if len(values) != 1 or not str(values[0]).isdecimal():
        raise UserError(f"--largest needs {name} to be one whole number, not {start!r}.")
    return max(1, int(str(values[0])))


def decide_trial(record: Record) -> FitVerdict | None:
    """On a GPU a close call does not fit. On a CPU the limit is `memory_limit`."""
    if record.environment.device == "cuda":
        return "does not fit" if is_close_call(record) else decide_fit(record)
    if record.status != "ok" or record.peak_bytes is None:
        return "does not fit" if record.status == "oom" else None
    return compare_with_limit(record, record.peak_bytes, record.limits.memory_bytes)


def is_accepted(record: Record) -> bool:
    """Whether the search accepts this trial."""
    return decide_trial(record) in ("fits", "may fit")


def _get_used_fraction(record: Record) -> float | None:
    """The peak as a fraction of the available memory; None if it does not fit."""
    if not is_accepted(record):
        return None
    if record.cuda and record.cuda.capacity_bytes:
        return record.cuda.allocated_peak_bytes / subtract_margin(record.cuda.capacity_bytes)
    return (record.peak_bytes or 0) / record.limits.memory_bytes


def search_largest(run_trial: Callable[[int], float | None], start: int) -> int:
    """A value that fits while the next does not, or 0 if 1 does not fit.

    `run_trial(value)` returns the fraction of memory used, or None if `value` does not fit.
    The search extrapolates from the two largest accepted values. After an overestimate it
    steps down with a doubling stride, and finally bisects.
    """
    accepted: list[tuple[int, float]] = []
    low, high, value, stride = 0, None, start, 1
    while True:
        if (fraction := run_trial(value)) is None:
            high = value
        else:
            accepted.append((low := value, fraction))
        if high == low + 1:
            return low
        if low >= MAX_VALUE:
            raise UserError(f"it still fits at {low:,}, so this parameter does not fill memory.")
        estimate = low * (2 if len(accepted) < 2 else MAX_GROWTH_FACTOR)
        if len(accepted) > 1 and (fraction_increase := accepted[-1][1] - accepted[-2][1]) > 0:
            estimate = min(
                estimate,
                low + int((1 - accepted[-1][1]) * (low - accepted[-2][0]) / fraction_increase),
            )
        if estimate <= low:
            estimate, stride = low + stride, 2 * stride
        if high is None:
            value = min(estimate, MAX_VALUE)
        elif estimate < high:
            value = estimate
        elif estimate <= high * 1.1:
            value, stride = max(high - max(stride, high // 50), (low + high) // 2), 2 * stride
        else:
            value = max(low + 1, min((low + high) // 2, 8 * low))


class _UndecidedTrial(Exception):
    """A trial failed, timed out or was skipped, so it gives no information about memory."""


def find_largest(
    run_scenario: Callable[[Scenario], Outcome], scenario: Scenario, name: str
) -> tuple[Scenario, Outcome]:
    """The trial at the largest `name` that fits, at 1 if none does, or that stopped the search."""
    trials: dict[int, tuple[Scenario, Outcome]] = {}

    def run_trial(value: int) -> float | None:
        # Only a failure at 1 is reported, so the others need no diagnosis.
        update = {"params": scenario.params | {name: value}, "is_trial": value > 1}
        trial = scenario.model_copy(update=update)
        trials[value] = trial, (outcome := run_scenario(trial))
        if outcome.record is None or outcome.record.status not in ("ok", "oom"):
            raise _UndecidedTrial
        return _get_used_fraction(outcome.record)

    try:
        largest_value = search_largest(run_trial, int(str(scenario.params[name])))
    except _UndecidedTrial:
        return trials.popitem()[1]
    # A host OOM bounds the search, but does not show that the GPU's limit was reached.
    next_record = trials[largest_value + 1][1].record
    if next_record and decide_trial(next_record) is None:
        return trials[largest_value + 1]
    return trials[max(1, largest_value)]

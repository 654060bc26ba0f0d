"""How much of a script a prediction covers. It is counted in work, and never by the clock."""

from dataclasses import dataclass

# One unit of work is one call of torch inside a model. The others are multiples of that.
SCRIPT_CALL_WORK, ALLOCATION_WORK, ITERATION_WORK = 6, 8, 30
STATE_VALUES_PER_WORK, INPUT_BYTES_PER_WORK = 20, 2048

# Of iterations that run: a shorter script is neither observed nor skipped, so it runs only once.
OBSERVATION_WORK, SKIPPING_WORK = 40_000, 160_000
MAX_EXACT_WORK, MAX_EXECUTED_WORK = 4_000_000, 8_000_000
MAX_TOTAL_WORK = 16_000_000
# A step may exceed the budget by this factor before the script is stopped inside it.
STEP_OVERRUN_FACTOR = 1.25
FLUSH_INTERVAL_WORK = 200_000


@dataclass(slots=True)
class Work:
    total: int = 0
    skipped: int = 0
    """The part of `total` that was spent in skipped iterations."""

    @property
    def executed(self) -> int:
        return self.total - self.skipped

    def get_used_fraction(self, is_second_run: bool) -> float:
        """A second run may repeat all of the first, besides what an exact result takes."""
        extra_work = MAX_EXACT_WORK * is_second_run
        return max(
            self.executed / (MAX_EXECUTED_WORK + extra_work),
            self.total / (MAX_TOTAL_WORK + 2 * extra_work),
        )

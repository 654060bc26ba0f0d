"""The result of `memrepro fit`."""

from memrepro.schema.changes import ChangeName, Cost
from memrepro.schema.data import FrozenModel
from memrepro.schema.record import Record


class Trial(FrozenModel):
    """One prediction, with a set of changes."""

    requested: dict[ChangeName, int | None]
    costs: list[Cost]
    """The distinct costs of `requested`, in increasing order."""
    gpu: str
    is_screening: bool
    """Whether it covers only the first steps."""
    record: Record | None
    error: str | None = None
    """Why there is no record."""


class FitResult(FrozenModel):
    trials: list[Trial]
    """In the order in which they ran. The first is the unchanged workload."""
    recommended: Record | None
    """The least costly trial that leaves headroom over the whole run."""
    nearest: Record | None = None
    """If none is recommended, the trial that needs the least memory."""
    other_gpu: Record | None = None
    """If one GPU of this kind is not enough, the trial on the smallest larger one that is."""

    @property
    def fits(self) -> bool:
        cuda = self.recommended and self.recommended.cuda
        return bool(cuda and cuda.fit == "fits")

    @property
    def records(self) -> list[Record]:
        """Every trial's record, with the recommended or else the nearest one last."""
        last = self.recommended or self.nearest
        records = [trial.record for trial in self.trials if trial.record]
        return sorted(records, key=lambda record: record is last)


def get_required_bytes(record: Record) -> int | None:
    """The peak or, after an OOM, the peak that the run would have had; None if it is unknown."""
    return record.failure.required_bytes if record.failure else record.peak_bytes

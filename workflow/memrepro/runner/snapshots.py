"""Validates and writes the file of `--snapshot`."""

from pathlib import Path

from memrepro.common.files import write_atomic
from memrepro.errors import UserError
from memrepro.schema.scenario import Outcome, Scenario


def request_snapshot(scenarios: list[Scenario], path: Path) -> list[Scenario]:
    """Return `scenarios` with recording enabled. Raise `UserError` if `path` cannot receive it."""
    if path.suffix not in (".pickle", ".pkl"):
        raise UserError(f"snapshot={path} must end in .pickle or .pkl.")
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"snapshot={path} must be a file in an existing directory.")
    if len(scenarios) > 1:
        raise UserError(f"a snapshot holds one scenario, and this sweep has {len(scenarios)}.")
    return [scenario.model_copy(update={"records_snapshot": True}) for scenario in scenarios]


def write_snapshot(outcome: Outcome, path: Path) -> Outcome:
    """Return `outcome` with a notice that says whether `path` was written."""
    if not (record := outcome.record):
        return outcome
    if outcome.snapshot:
        write_atomic(path, outcome.snapshot)
        notice = f"The snapshot is {path}. PyTorch's memory viewer opens it."
    else:
        notice = f"{path} was not written, since the run ended before its history was read."
    return outcome.update_record({"notices": [*record.notices, notice]})

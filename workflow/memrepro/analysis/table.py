"""Flattens a run into the tidy table from which claims and summary.csv are computed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from memrepro.analysis.results import ScenarioResult, list_results
from memrepro.schema.data import ParameterValue
from memrepro.schema.run import Run

SERIES_FIELDS: dict[str, Any] = {
    "timeline": True,
    "rss": {"timeline"},
    "leak": {"steps_read", "before_gc", "after_gc"},
}
"""The time series of a record, in the format of pydantic's `exclude`."""
_PER_MODULE_FIELDS = {"modules", "saved"}


def build_tidy_table(run: Run) -> pd.DataFrame:
    """One row per scenario, indexed by record path, and one column per dotted field path.

    The column `direction` is the combined direction of the caveats. Missing values are NaN.
    """
    quantities = [claim.quantity for claim in run.manifest.claims.values()]
    # A large model has thousands of modules, so they get columns only if a claim reads them.
    fields = " ".join(f"{quantity.field} {quantity.against_field}" for quantity in quantities)
    unused = {name for name in _PER_MODULE_FIELDS if f"attribution.{name}." not in fields}
    exclude = SERIES_FIELDS | {"inputs": True, "absent_modules": True, "attribution": unused}
    rows = [_build_row(result, exclude) for result in list_results(run)]
    # Without dtype=object, pandas converts an integer column with a missing value to float.
    table = pd.DataFrame(rows, index=[entry.path for entry, _ in run.results], dtype=object)
    return table.reindex(columns=table.columns.union(["peak_bytes", "direction"], sort=False))


def _build_row(result: ScenarioResult, exclude: dict[str, Any]) -> dict[str, ParameterValue]:
    entry, record = result
    fields = record.model_dump(exclude=exclude, exclude_none=True) if record else {}
    fields |= entry.model_dump(include={"experiment", "method", "scale", "gpu"})
    fields |= {"scenario": entry.name, "params": result.params, "status": result.status}
    fields["ranks"] = len(record.ranks) if record and record.ranks else None
    fields["applied"] = "+".join(record.applied) if record and record.changes else None
    fields.pop("changes", None)
    fields["direction"] = result.caveat_direction
    return dict(_flatten_fields(fields))


def _flatten_fields(value: Any, path: str = "") -> Iterator[tuple[str, ParameterValue]]:
    """Yield (dotted path, scalar) for `value`. Lists are skipped because their length varies."""
    if isinstance(value, dict | tuple):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten_fields(child, f"{path}.{name}" if path else str(name))
    elif value is not None and not isinstance(value, list):
        yield path, value

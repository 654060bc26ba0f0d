"""Builds a table cell from a record's field, with the bound sign that its caveats require."""

from collections.abc import Callable

from memrepro.analysis.results import ScenarioResult
from memrepro.common.units import format_bytes, format_number, format_rate, format_seconds
from memrepro.config.claim_fields import get_field_unit
from memrepro.formatting.bounds import BOUND_SIGNS, get_field_direction, is_affected_by_caveats
from memrepro.report.markup import Cell, Derivation

FAILURE_LABELS = {
    "oom": "out of GPU memory",
    "host oom": "out of host memory",
    "timeout": "timed out",
    "skipped": "skipped",
    "failed": "failed",
}
FORMATTERS: dict[str, Callable[[float], str]] = {
    "bytes": format_bytes,
    "rate": format_rate,
    "seconds": format_seconds,
    "number": format_number,
}


def format_field(field: str, value: float) -> str:
    """Format `value` in the unit that the dotted path `field` implies."""
    return FORMATTERS[get_field_unit(field)](value)


def build_number_cell(result: ScenarioResult, field: str, value: float | None) -> Cell:
    if value is None:
        return Cell()
    text = format_field(field, value)
    if is_affected_by_caveats(get_field_unit(field), result.entry.method):
        text = BOUND_SIGNS[get_field_direction(field, result.caveat_direction)] + text
    return Cell(text, value, [(result.entry.path, field)])


def build_failure_cell(result: ScenarioResult) -> Cell:
    text = FAILURE_LABELS.get(result.outcome, "no value")
    badge = "neutral" if result.outcome == "skipped" else "bad"
    return Cell(text, sources=[(result.entry.path, get_failure_field(result))], badge=badge)


def get_failure_field(result: ScenarioResult) -> str:
    return "status" if result.record and not result.record.reason else "reason"


def build_difference_cell(
    result: ScenarioResult, minuend: tuple[str, int], subtrahend: tuple[str, int]
) -> Cell:
    """Each operand is (field, bytes)."""
    size, fields = minuend[1] - subtrahend[1], (minuend[0], subtrahend[0])
    derivation = Derivation(f"{' minus '.join(fields)} is {size:,} bytes.")
    sources = [(result.entry.path, field) for field in fields]
    return Cell(format_bytes(size), size, sources, derivation=derivation)


def build_peak_cell(result: ScenarioResult) -> Cell:
    if result.peak_bytes is None:
        return build_failure_cell(result)
    return build_number_cell(result, "peak_bytes", result.peak_bytes)

"""Lays out what `measure`, `predict` and `leak` print for one scenario."""

from collections.abc import Iterator
from typing import NamedTuple

from memrepro.formatting.change_text import format_change_rows
from memrepro.formatting.gpu_text import format_device, format_rank_rows
from memrepro.formatting.record_text import format_detail_rows, format_summary, format_writes
from memrepro.schema.scenario import Outcome, Scenario


class OutputLine(NamedTuple):
    text: str
    is_bold: bool = False
    is_stderr: bool = False


def format_title(scenario: Scenario) -> str:
    assignments = (f"{name}={value}" for name, value in scenario.params.items())
    return " ".join([scenario.workload, *assignments])


def format_error(scenario: Scenario, outcome: Outcome) -> str:
    """The error of an `outcome` without a record, and what happened to the files that it wrote."""
    if outcome.writes is None:
        return str(outcome.error)
    return f"{outcome.error}\n{format_writes(outcome.writes, scenario.method)}"


def format_outcome(
    scenario: Scenario, outcome: Outcome, as_json: bool, search_result: str | None
) -> Iterator[OutputLine]:
    """With `as_json`, stdout has only the record. Otherwise `search_result` precedes the peak."""
    title, record = format_title(scenario), outcome.record
    if record is None:
        yield OutputLine(f"error: {title}:\n{format_error(scenario, outcome)}", is_stderr=True)
    elif as_json:
        yield OutputLine(record.model_dump_json())
        if record.reason:
            yield OutputLine(f"{title}: {format_summary(record)}", is_stderr=True)
        for label, text in format_change_rows(record):
            if label == "not applied":
                yield OutputLine(f"{title}: {label}: {text}", is_stderr=True)
        if writes := record.writes:
            yield OutputLine(f"{title}: {format_writes(writes, record.method)}", is_stderr=True)
    else:
        yield OutputLine(f"{title} [{format_device(record)}, image {record.environment.image}]")
        for text in filter(None, [search_result, format_summary(record)]):
            yield OutputLine(f"  {text}", is_bold=True)
        for label, text in (*format_detail_rows(record), *format_rank_rows(record)):
            yield OutputLine(f"  {label:<16} {text}")

"""Builds the cells that say where memory ran out, why, and what would lower a peak."""

from collections import defaultdict
from dataclasses import replace

from memrepro.analysis.results import ScenarioResult
from memrepro.common.units import format_bytes
from memrepro.formatting.cause_text import format_cause_rows
from memrepro.formatting.record_text import format_moment
from memrepro.report.content.cells import build_failure_cell
from memrepro.report.content.summaries import format_public_location
from memrepro.report.markup import Cell, Row, add_period, join_nonempty, redact_directories
from memrepro.schema.record import Record


def build_cause_cells(result: ScenarioResult, record: Record) -> Row:
    texts: dict[str, list[str]] = defaultdict(list)
    heading = ""
    for label, text in format_cause_rows(record):
        heading = label or heading  # an empty label continues the previous row
        texts[heading].append(add_period(redact_directories(text)))
    cells = {heading: Cell(" ".join(sentences)) for heading, sentences in texts.items()}
    return _build_failure_cells(result, record) | cells


def _build_failure_cells(result: ScenarioResult, record: Record) -> Row:
    if not (failure := record.failure):
        return {}
    moment = format_moment(failure.attribution, record) if failure.attribution else ""
    note = join_nonempty(", ", [moment, format_public_location(failure)])
    sources = [(result.entry.path, "failure")]
    row = {"failure": replace(build_failure_cell(result), sources=sources, note=note)}
    for heading, field in {"asked for": "asked_bytes", "in use": "alive_bytes"}.items():
        if size := getattr(failure, field):
            row[heading] = Cell(format_bytes(size), size, [(result.entry.path, f"failure.{field}")])
    return row

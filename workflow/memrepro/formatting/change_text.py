"""Formats the changes of `apply`: which took effect, and the edits that make them permanent."""

import textwrap
from collections.abc import Iterator

from memrepro.schema.changes import Edit, format_changes
from memrepro.schema.record import Record


def format_applied(record: Record, separator: str = ", ") -> str:
    counts = {name: record.changes[name].count for name in record.applied}
    return format_changes(counts, separator)


def format_change_clause(record: Record) -> str:
    """The qualifier of a peak for which changes were requested, or an empty string."""
    clause = f", with {format_applied(record)}" if record.applied else ""
    missing_names = [name for name in record.changes if name not in record.applied]
    return f"{clause}, without {' and '.join(missing_names)}" if missing_names else clause


def format_change_rows(record: Record) -> Iterator[tuple[str, str]]:
    if record.applied and record.peak_bytes is None:  # otherwise the summary names them
        yield "applied", format_applied(record)
    for name, report in record.changes.items():
        if report.reason:
            yield "not applied", f"{name}: {report.reason}"
        elif report.note:
            yield "notice", f"with {name}, {report.note}"


def _format_instruction(edit: Edit) -> str:
    file, _, number = (edit.line or "").rpartition(":")
    return {
        "insert before": f"in {file}, before line {number}, add",
        "insert after": f"in {file}, after line {number}, add",
        "set arguments": f"in {file}, line {number}, pass to {edit.target}",
        "replace": f"in {file}, line {number}, replace {' '.join((edit.target or '').split())} by",
        "set parameter": "set the parameter",
        "add flags": "add to the script's arguments",
        "set ranks": "start the script with",
    }[edit.action]


def format_edits(record: Record) -> Iterator[str]:
    """Each applied change's edits: an instruction, then the indented lines."""
    for name in record.applied:
        report = record.changes[name]
        for edit in report.edits:
            yield from ("", f"{name}: {_format_instruction(edit)}:")
            yield from textwrap.indent(edit.code, "    ").splitlines()
        if report.note:
            yield from ("", f"{name}: {report.note}.")

"""Formats a record as the HTML table that a notebook displays."""

from collections.abc import Iterator
from html import escape

from memrepro.common.units import format_breakdown, format_bytes, format_rate, format_seconds
from memrepro.formatting import bounds
from memrepro.formatting.change_text import format_applied, format_change_rows
from memrepro.formatting.verdict_text import list_fit_conditions
from memrepro.schema.caveat import combine_directions
from memrepro.schema.data import format_parameter_value
from memrepro.schema.record import Record, decide_fit

_ROW = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'


def format_record_html(record: Record) -> str:
    rows = (_ROW.format(escape(name), escape(text)) for name, text in _format_rows(record) if text)
    return f"<table>{''.join(rows)}</table>"


def _format_rows(record: Record) -> Iterator[tuple[str, str]]:
    sign, device = bounds.BOUND_SIGNS[combine_directions(record.caveats)], record.environment.gpu
    params = (f"{name}={format_parameter_value(value)}" for name, value in record.params.items())
    yield "parameters", ", ".join(params)
    yield "predicted for" if record.method == "predicted" else "measured on", device or "a CPU"
    yield "applied", format_applied(record) if record.applied else ""
    yield from (row for row in format_change_rows(record) if row[0] != "applied")
    if record.status != "ok":
        yield record.status, record.reason or "no result"
    elif leak := record.leak:
        sign = sign if bounds.is_affected_by_caveats("rate", record.method) else ""
        rate = format_rate(record.bytes_per_step or 0)
        yield "verdict", f"{record.verdict}, {sign}{rate}, over {leak.steps:,} steps"
        yield "held by", leak.holder or ""
    elif record.peak_bytes is not None:
        ranks = f", the largest of {len(record.ranks)} ranks" if len(record.ranks) > 1 else ""
        yield "peak", f"{sign}{format_bytes(record.peak_bytes)} over {record.steps:,} steps{ranks}"
        if record.attribution:
            yield "at the peak", format_breakdown(record.attribution.parts.items())
        if cuda := record.cuda:
            yield "allocated", sign + format_bytes(cuda.allocated_peak_bytes)
            capacity = f" of {format_bytes(cuda.capacity_bytes)}" if cuda.capacity_bytes else ""
            yield "reserved", sign + format_bytes(cuda.reserved_peak_bytes) + capacity
        yield "step time", format_seconds(record.time.median_seconds) if record.time else ""
    if verdict := decide_fit(record):
        yield "fit", ", ".join([verdict, *list_fit_conditions(record)])
    yield "not in the peak", bounds.format_excluded_memory([record])
    for caveat in record.caveats:
        yield bounds.CAVEAT_LABELS[caveat.direction], bounds.format_caveat(caveat)

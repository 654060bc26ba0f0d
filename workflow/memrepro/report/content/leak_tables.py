"""Builds the summary and the tables of a leak test."""

from dataclasses import replace
from itertools import accumulate
from typing import cast

from memrepro.analysis.results import ScenarioResult
from memrepro.analysis.sweeps import Sweep
from memrepro.common.units import format_bytes, format_rate
from memrepro.formatting.bounds import BOUND_SIGNS, is_affected_by_caveats
from memrepro.formatting.leak_summary import MEMORY_KIND_LABELS, is_gpu_only, summarize_leak
from memrepro.report import markup
from memrepro.report.content import summaries
from memrepro.report.content.cells import build_failure_cell, build_number_cell, build_peak_cell
from memrepro.report.markup import Cell, Derivation, Row, Table, join_nonempty, redact_directories
from memrepro.schema.caveat import combine_directions
from memrepro.schema.leak import LEAK_WARMUP_FRACTION, LeakResult, LeakVerdict, MemoryKind
from memrepro.schema.record import Record

_VERDICT_DEFINITIONS: dict[LeakVerdict, str] = {
    "none": "No leak. Every process grows by a few bytes per step, so its line may still rise: "
    "only growth above the run's detection limit counts.",
    "bounded": "Memory grows and then levels off, as a cache does.",
    "cycle": "Each step leaves reference cycles that only Python's garbage collector can free.",
    "leak": "Memory keeps growing, and a garbage collection does not free it.",
    "inconclusive": "The run could not distinguish a leak from bounded growth.",
}
_VERDICT_PHRASES: dict[LeakVerdict, str] = {
    "leak": "a leak in",
    "cycle": "cyclic garbage in",
    "inconclusive": "no conclusive result for",
    "bounded": "bounded growth in",
    "none": "no leak in",
}
# Within this fraction, the total and the rate times the steps agree after rounding.
_TOTAL_TOLERANCE = 0.02
_BADGES = {"none": "good", "leak": "bad", "cycle": "bad"}


def define_verdicts(sweeps: list[Sweep]) -> dict[str, str]:
    """The definition of each verdict that occurs in `sweeps`."""
    verdicts = {record.verdict for sweep in sweeps for record in sweep.records}
    return {verdict: text for verdict, text in _VERDICT_DEFINITIONS.items() if verdict in verdicts}


def get_control_verdict(sweep: Sweep, result: ScenarioResult) -> LeakVerdict | None:
    """The expected verdict if `result` is a control, and otherwise None."""
    return sweep.experiment.controls.get(result.variant or "")


def compute_growth_series(record: Record) -> list[tuple[int, int]]:
    """(step, bytes gained since the first step), summed over the kinds of memory."""
    totals = map(sum, zip(*_compute_growth_by_kind(record).values(), strict=False))
    return list(zip(record.leak.steps_read if record.leak else [], totals, strict=False))


def _compute_growth_by_kind(record: Record) -> dict[str, list[int]]:
    """The bytes gained at each sample. For a `cycle`, collected garbage accumulates."""
    if record.leak is None:
        return {}
    growth = {}
    for kind, sizes in record.leak.after_gc.items():
        if record.verdict == "cycle":
            pairs = zip(record.leak.before_gc[kind], sizes, strict=False)
            garbage = accumulate(before - after for before, after in pairs)
            sizes = [size + collected for size, collected in zip(sizes, garbage, strict=False)]
        if kind != "resident":  # it overlaps the others
            growth[kind] = [size - sizes[0] for size in sizes]
    return growth


def summarize_leaks(sweep: Sweep) -> str:
    labels: dict[LeakVerdict, list[str]] = {verdict: [] for verdict in _VERDICT_PHRASES}
    control_count, missed_controls = 0, []
    for result in sweep.results:
        label, record = sweep.format_label(result), result.record
        if expected := get_control_verdict(sweep, result):
            control_count += 1
            if not record or record.verdict != expected:
                missed_controls.append(label)
        elif record and record.verdict:
            labels[record.verdict].append(markup.add_note(label, _format_evidence(result, record)))
    clauses = "; ".join(
        f"{phrase} {markup.format_list(labels[verdict], 4)}"
        for verdict, phrase in _VERDICT_PHRASES.items()
        if labels[verdict]
    )
    sentences = [clauses and markup.format_sentence(f"{sweep.description}: there is {clauses}")]
    if control_count:
        controls = markup.format_count(control_count, "positive control")
        sentences.append(f"The test detected {control_count - len(missed_controls)} of {controls}.")
    if missed_controls:
        sentences.append(f"It missed {markup.format_list(missed_controls)}.")
    sentences.append(summaries.describe_failures(sweep.results))
    if is_affected_by_caveats("rate", sweep.method):
        sentences.append(summaries.explain_bound_signs([sweep]))
    return join_nonempty(" ", sentences)


def format_growth(record: Record) -> str:
    """As in `5 kB per step`, with a bound sign if the caveats of `record` affect its rate."""
    text = summarize_leak(record).growth
    if text[:1].isdigit() and is_affected_by_caveats("rate", record.method):
        return BOUND_SIGNS[combine_directions(record.caveats)] + text
    return text


def _format_observation(record: Record, growth: str) -> str:
    """As in `5 kB per step, still growing after 300 steps`. `growth` may be empty."""
    scope = "in GPU memory only" if is_gpu_only(record) else ""
    return join_nonempty(", ", [growth, summarize_leak(record).duration, scope])


def _format_evidence(result: ScenarioResult, record: Record) -> str:
    if not (leak := record.leak):
        return ""
    if record.verdict == "none":
        rate = build_number_cell(result, "bytes_per_step", record.bytes_per_step).text
        return f"{rate}, detection limit {format_rate(leak.detectable_bytes_per_step)}"
    text = _format_observation(record, format_growth(record))
    return f"{text}, held by {redact_directories(leak.holder)}" if leak.holder else text


def build_overview_tables(sweep: Sweep) -> list[Table]:
    """One table for the scenarios under test, and one for the controls."""
    rows: list[Row] = []
    control_rows: list[Row] = []
    for result in sweep.results:
        expected = get_control_verdict(sweep, result)
        row = {"scenario": Cell(sweep.format_label(result))} | _build_verdict_cells(
            result, expected
        )
        (control_rows if expected else rows).append(row)
    tables = [
        markup.build_table(markup.format_sentence(sweep.description), rows),
        markup.build_table(f"Positive controls ({sweep.description}).", control_rows),
    ]
    return [table for table in tables if table.rows]


def _build_verdict_cells(result: ScenarioResult, expected: LeakVerdict | None) -> Row:
    entry, record = result
    if not (record and record.verdict and record.leak):
        return {"verdict": build_failure_cell(result)}
    badge, note = _BADGES.get(record.verdict, "neutral"), ""
    if expected == record.verdict:
        badge, note = "neutral", "as expected"
    elif expected:
        badge, note = "bad", f"expected {expected}"
    rate = build_number_cell(result, "bytes_per_step", record.bytes_per_step)
    growth = format_growth(record)
    is_redundant = growth == rate.text.replace("/step", " per step")
    return {
        "verdict": Cell(record.verdict, None, [(entry.path, "verdict")], badge, note),
        "growth": replace(rate, note=_format_observation(record, "" if is_redundant else growth)),
        "total growth": _build_total_cell(record, entry.path),
        "held by": _build_holder_cell(record.leak, entry.path),
    }


def _build_total_cell(record: Record, record_path: str) -> Cell:
    if not (record.leak and (series := compute_growth_series(record))):
        return Cell()
    last_step, total_bytes = series[-1]
    gains = {kind: sizes[-1] for kind, sizes in _compute_growth_by_kind(record).items()}
    samples = (
        "leak.after_gc, plus the garbage collected,"
        if record.verdict == "cycle"
        else "leak.after_gc"
    )
    text = f"From the first step to step {last_step:,}, {samples} grows by {total_bytes:,} bytes."
    operands = [(_label_kind(kind), size) for kind, size in gains.items() if size]
    is_mapped = 0 < total_bytes < 2 * gains.get("mapped", 0)
    notes = ["mostly address space" if is_mapped else "", _explain_total(record, series, gains)]
    return Cell(
        format_bytes(total_bytes),
        total_bytes,
        [(record_path, "")],
        note=join_nonempty("; ", notes),
        derivation=Derivation(text, operands),
    )


def _label_kind(kind: str) -> str:
    return MEMORY_KIND_LABELS.get(cast(MemoryKind, kind), kind)


def _explain_total(record: Record, series: list[tuple[int, int]], gains: dict[str, int]) -> str:
    """Explain why the total differs from the rate times the steps; empty if they agree."""
    if record.leak is None or record.bytes_per_step is None:
        return ""
    rate, (last_step, total_bytes) = record.bytes_per_step, series[-1]
    excess_bytes = total_bytes - rate * (last_step - 1)
    if abs(excess_bytes) <= _TOTAL_TOLERANCE * abs(total_bytes):
        return ""
    warmup_steps = round(last_step * LEAK_WARMUP_FRACTION)
    step, warmup_bytes = max(
        (point for point in series if point[0] <= warmup_steps), default=series[0]
    )
    if (warmup_bytes - rate * (step - 1)) / excess_bytes > 0.5:
        size = format_bytes(warmup_bytes)
        return f"{size} of it in the first {step:,} steps, which the rate omits as warm-up"
    uncounted = {
        kind: gains.get(kind, 0)
        for kind, growth in record.leak.holders.items()
        if record.verdict in ("leak", "cycle") and growth.verdict != record.verdict
    }
    if sum(uncounted.values()) / excess_bytes > 0.5:
        label = _label_kind(max(uncounted, key=lambda kind: abs(uncounted[kind])))
        size = format_bytes(sum(uncounted.values()))
        return f"{size} of it in other memory ({label}), which the rate omits"
    return "it grew unevenly, and the rate is a fitted slope"


def _build_holder_cell(leak: LeakResult, record_path: str) -> Cell:
    contents = MEMORY_KIND_LABELS[leak.held_in] if leak.held_in else ""
    if leak.held_by:
        contents = f"{leak.held_by[0].type}: {leak.held_by[0].contents}"
    if not leak.holder:
        return Cell(contents)
    return Cell(
        redact_directories(leak.holder), None, [(record_path, "leak.holder")], note=contents
    )


def build_evidence_cells(result: ScenarioResult, record: Record) -> Row:
    if not (leak := record.leak):
        return {}
    path, limit = result.entry.path, leak.detectable_bytes_per_step
    interval = " to ".join(map(format_bytes, leak.interval))
    return {
        "99% interval, per step": Cell(interval, leak.interval[0], [(path, "leak.interval")]),
        "detectable": Cell(format_rate(limit), limit, [(path, "leak.detectable_bytes_per_step")]),
        "allocated at": Cell(redact_directories(leak.line or "")),
        "peak of the first steps": build_peak_cell(result) if record.peak_bytes else Cell(),
    }

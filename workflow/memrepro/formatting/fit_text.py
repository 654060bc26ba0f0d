"""Lays out the tables that compare predictions: `memrepro fit`'s trials, and several GPUs."""

from collections.abc import Iterable, Iterator, Sequence

from memrepro.common.units import format_bytes
from memrepro.formatting.bounds import BOUND_SIGNS, CAVEAT_LABELS, format_caveat
from memrepro.formatting.cause_text import list_remedies
from memrepro.formatting.change_text import format_applied, format_change_clause, format_edits
from memrepro.formatting.gpu_text import format_device, format_fit
from memrepro.formatting.outcome_text import OutputLine, format_title
from memrepro.formatting.record_text import format_summary
from memrepro.formatting.verdict_text import list_fit_conditions
from memrepro.schema.caveat import combine_directions
from memrepro.schema.changes import format_changes
from memrepro.schema.fit import FitResult, Trial, get_required_bytes
from memrepro.schema.record import Record, decide_fit
from memrepro.schema.scenario import Outcome, Scenario

_NO_VALUE = "-"
_HEADROOM_SIGNS = BOUND_SIGNS | {"too low": "≤ ", "too high": "≥ "}


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[OutputLine]:
    """A row's last cell sets no width, so a short row can end in a long text."""
    for row in rows:
        widths = (
            max(len(other[index]) for other in rows if index < len(other) - 1)
            for index in range(len(row) - 1)
        )
        yield OutputLine("  " + "   ".join([*map(str.ljust, row, widths), row[-1]]))


def _format_peak(record: Record, is_screening: bool = False) -> str:
    if (required_bytes := get_required_bytes(record)) is None:
        return _NO_VALUE
    failure = record.failure
    direction = failure.required_direction if failure else combine_directions(record.caveats)
    if is_screening:  # later steps can only raise it
        direction = "too low" if direction in (None, "too low") else "either"
    return BOUND_SIGNS[direction] + format_bytes(required_bytes)


def _format_verdict(record: Record) -> str:
    return ", ".join([str(decide_fit(record)), *list_fit_conditions(record)])


def _explain_missing_verdict(record: Record | None, error: str | None) -> str | None:
    if record is None:
        return f"error: {str(error).splitlines()[-1]}"
    return None if decide_fit(record) else format_summary(record)


def _build_trial_row(trial: Trial) -> list[str]:
    record = trial.record
    label = format_changes(trial.requested, ", ") if trial.requested else "(unchanged)"
    if (reason := _explain_missing_verdict(record, trial.error)) or record is None:
        return [label, str(reason)]
    for name, report in record.changes.items():
        if report.status == "not applicable":
            subject = "" if len(record.changes) == 1 else f"{name} "
            return [label, f"{subject}does not apply: {report.reason}"]
    if trial.requested:
        counts = {name: record.changes[name].count or n for name, n in trial.requested.items()}
        label = format_changes(counts, ", ")
    cost = ", ".join(trial.costs) if trial.requested else _NO_VALUE
    return [label, _format_peak(record, trial.is_screening), _format_verdict(record), cost]


def _format_caveats(records: Iterable[Record]) -> Iterator[OutputLine]:
    caveats = (caveat for record in records for caveat in record.caveats)
    texts = (f"  {CAVEAT_LABELS[c.direction]}: {format_caveat(c)}" for c in caveats)
    return map(OutputLine, dict.fromkeys(texts))


def format_fit_result(scenario: Scenario, result: FitResult) -> Iterator[OutputLine]:
    baseline = result.trials[0]
    assert baseline.record
    yield OutputLine(f"{format_title(scenario)} [{format_device(baseline.record)}]")
    if len(result.trials) == 1:
        text = f"no change is needed: {format_summary(baseline.record)}"
        yield OutputLine(
            f"  {text if result.recommended else format_summary(baseline.record)}", True
        )
        if verdict := format_fit(baseline.record):
            yield OutputLine(f"  {verdict}")
        yield from _format_caveats([baseline.record])
        return
    if baseline.record.reason:
        yield OutputLine(f"  {baseline.record.reason}")
    # A trial of the whole run replaces the one that screened the same changes.
    trials = {format_changes(t.requested): t for t in result.trials if t.gpu == baseline.gpu}
    yield OutputLine("")
    header = ["change", "peak", "verdict", "cost"]
    yield from _format_table([header, *map(_build_trial_row, trials.values())])
    yield OutputLine("")
    yield from _format_conclusion(result)


def _find_trial(result: FitResult, record: Record) -> Trial:
    return next(trial for trial in result.trials if trial.record is record)


def _format_conclusion(result: FitResult) -> Iterator[OutputLine]:
    if record := result.recommended:
        text = f"recommended: {format_applied(record)}; {format_fit(record)}"
        yield OutputLine(f"  {text}", is_bold=True)
        yield from _format_caveats([record])
        if "activation_offload" in record.applied and record.host:
            yield OutputLine(f"  it pins {format_bytes(record.host.pinned_bytes)} of host memory")
        if "eval_offload" in record.applied and record.host:
            yield OutputLine(f"  it needs {format_bytes(record.host.peak_bytes)} of host memory")
    elif nearest := result.nearest:
        trial = _find_trial(result, nearest)
        variant = (
            f"with {format_changes(trial.requested, ', ')}" if trial.requested else "unchanged"
        )
        capacity = format_bytes((nearest.cuda and nearest.cuda.capacity_bytes) or 0)
        text = "no change makes it fit"
        if get_required_bytes(nearest):
            peak = _format_peak(nearest, trial.is_screening)
            text += f". At best, {variant}, it needs {peak} of {capacity}"
        yield OutputLine(f"  {text}", is_bold=True)
        yield from (OutputLine(f"  {remedy}") for remedy in list_remedies(nearest))
    if other := result.other_gpu:
        name = _find_trial(result, other).gpu
        variant = f"with {format_applied(other)}" if other.applied else "unchanged"
        yield OutputLine(f"  on --gpu {name}, {variant}, it {format_fit(other)}")
    elif not record:
        yield OutputLine("  no single GPU of the catalog was found to be large enough")
    if edited := record or other:
        yield from (OutputLine(f"  {line}".rstrip()) for line in format_edits(edited))


def format_gpu_table(results: Sequence[tuple[Scenario, Outcome]]) -> Iterator[OutputLine]:
    """One row for each of `results`, which differ only in their GPU."""
    yield OutputLine(format_title(results[0][0]))
    rows = [["GPU", "capacity", "peak", "headroom", "verdict"]]
    for scenario, outcome in results:
        name, record = str(scenario.options.gpu), outcome.record
        reason = _explain_missing_verdict(record, outcome.error)
        if reason or not record or not record.cuda or not record.cuda.capacity_bytes:
            rows.append([name, str(reason)])
            continue
        capacity_bytes, headroom = record.cuda.capacity_bytes, _NO_VALUE
        if record.status == "ok":
            sign = _HEADROOM_SIGNS[combine_directions(record.caveats)]
            headroom = sign + format_bytes(capacity_bytes - record.cuda.reserved_peak_bytes)
        verdict = _format_verdict(record) + format_change_clause(record)
        rows.append([name, format_bytes(capacity_bytes), _format_peak(record), headroom, verdict])
    yield from _format_table(rows)
    records = [outcome.record for _, outcome in results if outcome.record]
    yield from _format_caveats(records)
    notices = (notice for record in records for notice in record.notices)
    yield from (OutputLine(f"  notice: {notice}") for notice in dict.fromkeys(notices))

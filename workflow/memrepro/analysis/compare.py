"""Compares two runs scenario by scenario, and classifies each difference."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from memrepro.analysis.causes import (
    diff_inputs,
    diff_parameters,
    diff_settings,
    format_differences,
    list_causes,
)
from memrepro.analysis.results import ScenarioResult, list_results, make_param_key
from memrepro.common.units import parse_size
from memrepro.errors import UserError
from memrepro.schema.caveat import combine_directions
from memrepro.schema.leak import LeakVerdict
from memrepro.schema.record import Record
from memrepro.schema.run import ManifestEntry, Run

MIN_RELATIVE_CHANGE, NOISE_STANDARD_DEVIATIONS = 0.1, 3
MAX_CANDIDATES = 100
"""How many unmatched scenarios are searched for the one with the most similar parameters."""
ResultPair = tuple[ScenarioResult, ScenarioResult]
Finding = Literal["regression", "improvement", "changed", "slower", "faster"]


class Tolerance(NamedTuple):
    """The largest difference at which two byte counts are considered equal."""

    absolute_bytes: int = 1024
    fraction: float = 0.001

    def is_close(self, before: int, after: int) -> bool:
        return abs(after - before) <= self.absolute_bytes + self.fraction * before

    def __str__(self) -> str:
        relative = f" + {100 * self.fraction:g}%" if self.fraction else ""
        return f"{self.absolute_bytes} bytes{relative}"


def parse_tolerance(text: str) -> Tolerance:
    """`text` is a size, or a percentage, which is added to the default `absolute_bytes`."""
    if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", text):
        return Tolerance(fraction=float(match[1]) / 100)
    with suppress(ValueError):
        if (size := parse_size(text)) is not None:
            return Tolerance(size, 0)
    raise UserError(f"--tolerance: expected a percentage (5%) or a size (10MB), got {text!r}.")


class Difference(NamedTuple):
    metric: str
    field: str
    """The dotted path of `metric` in a record, which also determines its unit."""
    before: float | str
    after: float | str
    finding: Finding


class Change(NamedTuple):
    old_entry: ManifestEntry
    new_entry: ManifestEntry
    difference: Difference
    causes: list[str]
    """The inputs and settings in which the two scenarios differ."""


class Comparison(NamedTuple):
    run_names: tuple[str, str]
    tolerance: Tolerance
    matched_count: int
    no_result_count: int
    """The number of matched scenarios that have a result in neither run."""
    byte_pairs: list[tuple[int, int]]
    """(before, after) for each byte count that both runs have."""
    timed_count: int
    """The number of scenarios with several timing samples in both runs."""
    changes: list[Change]
    unmatched: list[list[ScenarioResult]]
    """The scenarios that only the old run has, then those that only the new run has."""
    unmatched_parameters: dict[str, list[str]]
    """By label, how an unmatched scenario of the new run differs from the nearest old one."""
    environment_differences: dict[str, tuple[str, str]]

    @property
    def has_regression(self) -> bool:
        return any(change.difference.finding == "regression" for change in self.changes)


def compare_runs(old_run: Run, new_run: Run, tolerance: Tolerance | None = None) -> Comparison:
    tolerance = tolerance or Tolerance()
    run_names = old_run.manifest.name, new_run.manifest.name
    pairs, unmatched = _match_scenarios(list_results(old_run), list_results(new_run))
    unmatched_parameters = _explain_unmatched(*unmatched)
    if not pairs:
        examples = (
            f" {label} differs in {', '.join(texts)}."
            for label, texts in unmatched_parameters.items()
        )
        raise UserError(
            f"{' and '.join(run_names)} have no scenario in common. "
            "Scenarios match on experiment, method, scale, parameters and a prediction's GPU."
            + next(examples, "")
        )
    changes = [
        Change(old.entry, new.entry, difference, list_causes(old, new))
        for old, new in pairs
        for difference in _find_differences(old, new, tolerance)
    ]
    changes.sort(key=lambda change: get_args(Finding).index(change.difference.finding))
    records = [(old.record, new.record) for old, new in pairs if old.record and new.record]
    return Comparison(
        run_names=run_names,
        tolerance=tolerance,
        matched_count=len(pairs),
        no_result_count=sum(not (old.has_result or new.has_result) for old, new in pairs),
        byte_pairs=[values for pair in records for _, _, values in _pair_byte_metrics(*pair)],
        timed_count=sum(_estimate_timing_noise(*pair) is not None for pair in records),
        changes=changes,
        unmatched=unmatched,
        unmatched_parameters=unmatched_parameters,
        environment_differences=_diff_environments(pairs),
    )


def _match_scenarios(
    old_results: list[ScenarioResult], new_results: list[ScenarioResult]
) -> tuple[list[ResultPair], list[list[ScenarioResult]]]:
    """Match on all parameters, then on the configured ones: a failed scenario has no defaults."""
    pairs = []
    for include_defaults in (True, False):
        old_by_key = {_make_match_key(old, include_defaults): old for old in old_results}
        for new in new_results:
            if old := old_by_key.get(_make_match_key(new, include_defaults)):
                pairs.append((old, new))
        old_paths, new_paths = ({pair[side].entry.path for pair in pairs} for side in (0, 1))
        old_results = [old for old in old_results if old.entry.path not in old_paths]
        new_results = [new for new in new_results if new.entry.path not in new_paths]
    return pairs, [old_results, new_results]


def _make_match_key(result: ScenarioResult, include_defaults: bool) -> object:
    params = result.params if include_defaults else result.entry.params
    return _get_sweep_key(result), make_param_key(params, sorted(params))


def _get_sweep_key(result: ScenarioResult) -> object:
    entry = result.entry
    return entry.experiment, entry.method, entry.scale, entry.gpu


def _list_byte_metrics(record: Record) -> Iterator[tuple[str, str, int | None]]:
    """Yield (metric, field, bytes)."""
    yield "peak", "peak_bytes", record.peak_bytes
    yield "setup", "setup_bytes", record.setup_bytes
    for name, phase in record.phases.items():
        yield f"{name} peak", f"phases.{name}.peak_bytes", phase.peak_bytes
    if cuda := record.cuda:
        yield "allocated", "cuda.allocated_peak_bytes", cuda.allocated_peak_bytes
        yield "reserved", "cuda.reserved_peak_bytes", cuda.reserved_peak_bytes


def _pair_byte_metrics(old: Record, new: Record) -> Iterator[tuple[str, str, tuple[int, int]]]:
    new_bytes = {field: size for _, field, size in _list_byte_metrics(new)}
    for metric, field, before in _list_byte_metrics(old):
        if before is not None and (after := new_bytes.get(field)) is not None:
            yield metric, field, (before, after)


def _estimate_timing_noise(old: Record, new: Record) -> float | None:
    """The difference in seconds that sampling noise can explain; None for single samples."""
    spreads = [record.time.spread_seconds for record in (old, new) if record.time]
    known = [spread for spread in spreads if spread is not None]
    return NOISE_STANDARD_DEVIATIONS * math.hypot(*known) if len(known) == 2 else None


def _classify_change(is_worse: bool) -> Finding:
    return "regression" if is_worse else "improvement"


def _find_differences(
    old: ScenarioResult, new: ScenarioResult, tolerance: Tolerance
) -> Iterator[Difference]:
    outcomes = old.outcome, new.outcome
    if old.outcome != new.outcome:
        is_decisive = "ok" in outcomes and "skipped" not in outcomes
        finding = _classify_change(old.outcome == "ok") if is_decisive else "changed"
        yield Difference("status", "status", *outcomes, finding)
    elif old.record and new.record and old.outcome == "ok":
        yield from _find_peak_differences(old.record, new.record, tolerance)
        yield from _find_leak_differences(old.record, new.record)
        yield from _find_time_differences(old.record, new.record)


def _find_peak_differences(old: Record, new: Record, tolerance: Tolerance) -> Iterator[Difference]:
    # Record formats differ in which runs they call incomplete; that must not hide a regression.
    old_direction, new_direction = (
        combine_directions(caveat for caveat in record.caveats if caveat.kind != "incomplete")
        for record in (old, new)
    )
    for metric, field, (before, after) in _pair_byte_metrics(old, new):
        if not tolerance.is_close(before, after):
            is_decisive = metric != "setup" and old_direction == new_direction
            finding = _classify_change(after > before) if is_decisive else "changed"
            yield Difference(metric, field, before, after, finding)
    old_texts, new_texts = _describe_coverage(old), _describe_coverage(new)
    for field, old_text in old_texts.items():
        if old_text != new_texts[field]:
            yield Difference(field, field, old_text, new_texts[field], "changed")


def _describe_coverage(record: Record) -> dict[str, str]:
    caveats = {f"{caveat.kind} ({caveat.direction})" for caveat in record.caveats}
    names = {"caveats": sorted(caveats), "phases": sorted(record.phases)}
    return {field: ", ".join(values) or "none" for field, values in names.items()}


def _find_leak_differences(old: Record, new: Record) -> Iterator[Difference]:
    if not (old.verdict and new.verdict and old.leak and new.leak):
        return
    worst_first = get_args(LeakVerdict)
    before, after = old.bytes_per_step or 0, new.bytes_per_step or 0
    if old.verdict != new.verdict:
        finding = _classify_change(worst_first.index(new.verdict) < worst_first.index(old.verdict))
        yield Difference("leak verdict", "verdict", old.verdict, new.verdict, finding)
    elif old.verdict in ("leak", "cycle") and abs(after - before) > MIN_RELATIVE_CHANGE * abs(
        before
    ):
        (old_low, old_high), (new_low, new_high) = old.leak.interval, new.leak.interval
        if new_low > old_high or new_high < old_low:
            finding = _classify_change(after > before)
            yield Difference("leak rate", "bytes_per_step", before, after, finding)


def _find_time_differences(old: Record, new: Record) -> Iterator[Difference]:
    if old.time and new.time and (noise := _estimate_timing_noise(old, new)) is not None:
        before, after = old.time.median_seconds, new.time.median_seconds
        if abs(after - before) > max(noise, MIN_RELATIVE_CHANGE * before):
            finding: Finding = "slower" if after > before else "faster"
            yield Difference("time", "time.median_seconds", before, after, finding)


def _diff_environments(pairs: list[ResultPair]) -> dict[str, tuple[str, str]]:
    """Map each setting or input that differs within any of `pairs` to its old and new values."""
    values: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for pair in pairs:
        for name, (before, after) in (diff_settings(*pair) | diff_inputs(*pair)).items():
            values[name][0].add(before)
            values[name][1].add(after)
    return {
        name: (", ".join(sorted(old_values)), ", ".join(sorted(new_values)))
        for name, (old_values, new_values) in sorted(values.items())
    }


def _explain_unmatched(
    old_results: list[ScenarioResult], new_results: list[ScenarioResult]
) -> dict[str, list[str]]:
    """Map the label of each of `new_results` to the parameters in which its counterpart differs."""
    old_by_label = {old.entry.label: old for old in old_results}
    explanations = {}
    for new in new_results:
        sweep = [
            old
            for old in old_results[:MAX_CANDIDATES]
            if _get_sweep_key(old) == _get_sweep_key(new)
        ]
        candidates = [old_by_label[new.entry.label]] if new.entry.label in old_by_label else sweep
        if differences := min(
            (diff_parameters(old, new) for old in candidates), key=len, default={}
        ):
            explanations[new.entry.label] = list(format_differences(differences))
    return explanations

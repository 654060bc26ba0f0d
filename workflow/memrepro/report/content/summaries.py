"""Generates the sentences that describe a run and its peaks. All values come from the records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from memrepro.analysis.fits import LinearFit, fit_lines
from memrepro.analysis.results import ScenarioResult, format_param_key, group_results
from memrepro.analysis.sweeps import Sweep
from memrepro.common.units import format_bytes, format_number
from memrepro.formatting import bounds
from memrepro.formatting.bounds import BOUND_SIGNS, CAVEAT_VERB_PHRASES, format_excluded_memory
from memrepro.formatting.record_text import format_location, format_moment
from memrepro.formatting.verdict_text import list_fit_conditions
from memrepro.report import markup
from memrepro.report.content.cells import FAILURE_LABELS, build_peak_cell, get_failure_field
from memrepro.report.markup import Sources, format_list, join_nonempty, redact_directories
from memrepro.schema.peak import AllocationFailure, Attribution
from memrepro.schema.record import Record, decide_fit
from memrepro.schema.run import Run

MAX_GROUPS = 3
ISOLATION_WARNINGS = {
    "unpinned": "Unpinned: these results come from a Python outside the pinned image.",
    "pinned but not contained": "Pinned but not contained: the image's Python and libraries ran "
    "directly on the host, outside a container.",
}


def list_isolation_issues(records: Iterable[Record]) -> list[str]:
    """The keys of `ISOLATION_WARNINGS` that apply to any of `records`."""
    issues = {
        "unpinned" if record.environment.image == "none" else "pinned but not contained"
        for record in records
        if record.environment.image == "none" or not record.environment.contained
    }
    return [issue for issue in ISOLATION_WARNINGS if issue in issues]


def list_run_isolation_issues(run: Run) -> list[str]:
    issues = list_isolation_issues(record for _, record in run.results if record)
    return issues or (["unpinned"] if run.manifest.image == "none" else [])


def format_provenance(run: Run) -> str:
    """The dates and git commits of the records. Records of format 1 have neither."""
    records = [record for _, record in run.results if record]
    dates = sorted({record.date for record in records if record.date})
    if not dates:
        return "The records give no date or commit."
    text = f"Made on {dates[0]}" if len(dates) == 1 else f"Made from {dates[0]} to {dates[-1]}"
    commits = [
        commit.rstrip("+")[:10] + (" with uncommitted changes" if "+" in commit else "")
        for commit in sorted({record.commit for record in records if record.commit})
    ]
    if not commits:
        return f"{text}, with no git commit."
    return f"{text}, at commit {format_list(commits, 3)}."


def format_failure_counts(results: Iterable[ScenarioResult]) -> str:
    """As in `2 timed out and 1 failed`; empty if all of `results` completed."""
    counts = Counter(FAILURE_LABELS.get(result.outcome) for result in results)
    return format_list(
        [f"{counts[text]} {text}" for text in FAILURE_LABELS.values() if counts[text]]
    )


def format_result_counts(sweeps: list[Sweep]) -> str:
    """As in `6 measured on a CPU and 2 predicted for the t4 GPU`."""
    counts = Counter(s.basis for s in sweeps for result in s.results if result.has_result)
    return format_list([f"{count:,} {basis}" for basis, count in counts.items()])


def describe_failures(results: Iterable[ScenarioResult]) -> str:
    counts = format_failure_counts(results)
    return counts and f"Without a result: {counts}."


def format_failure_reason(result: ScenarioResult) -> str:
    """The record's `reason`, or the last line of the traceback if there is no record."""
    entry, record = result
    text = record.reason if record else (entry.error or "").strip().rpartition("\n")[2]
    return redact_directories(text or "")


def collect_warnings(sweeps: list[Sweep]) -> dict[str, Sources]:
    """Map each distinct failure, caveat and notice to the records that have it."""
    sources = defaultdict(list)
    for result in (result for sweep in sweeps for result in sweep.results):
        for text, field in dict(_list_warnings(result)).items():
            sources[redact_directories(text)].append((result.entry.path, field))
    return dict(sources)


def _list_warnings(result: ScenarioResult) -> Iterator[tuple[str, str]]:
    """Yield (text, field)."""
    if label := FAILURE_LABELS.get(result.outcome):
        label = label[0].upper() + label[1:]
        yield join_nonempty(": ", [label, format_failure_reason(result)]), get_failure_field(result)
    if not (record := result.record):
        return
    is_peak_only = record.leak and not bounds.is_affected_by_caveats("rate", record.method)
    for caveat in record.caveats:
        label = bounds.CAVEAT_LABELS[caveat.direction].capitalize()
        if is_peak_only:
            label = f"The peak {CAVEAT_VERB_PHRASES[caveat.direction]}"
        sign = BOUND_SIGNS[caveat.direction].strip()
        yield f"{label} ({sign}): {bounds.format_caveat(caveat)}", "caveats"
    for notice in record.notices:
        yield f"Notice: {notice}", "notices"


def explain_bound_signs(sweeps: list[Sweep]) -> str:
    directions = {result.caveat_direction for sweep in sweeps for result in sweep.results}
    return " ".join(
        f"A value after {BOUND_SIGNS[direction]}{phrase}."
        for direction, phrase in CAVEAT_VERB_PHRASES.items()
        if direction in directions
    )


def format_rank_counts(records: Iterable[Record]) -> str:
    """As in `2 or 4 ranks`; empty if each of `records` has one process."""
    counts = sorted({len(record.ranks) for record in records if len(record.ranks) > 1})
    return f"{' or '.join(map(str, counts))} ranks" if counts else ""


def describe_exclusions(sweeps: list[Sweep]) -> str:
    """State what the peaks of `sweeps` exclude: other ranks, mapped data and child processes."""
    records = [record for sweep in sweeps for record in sweep.records]
    sentences = []
    if ranks := format_rank_counts(records):
        sentences.append(f"With {ranks}, a peak is the largest rank's.")
    if excluded := format_excluded_memory(records):
        labels = dict.fromkeys(
            (format_param_key(key) or sweep.name) + (f", {sweep.description}" if sweeps[1:] else "")
            for sweep in sweeps
            for key, line in sweep.lines.items()
            if format_excluded_memory(record for _, record in line)
        )
        sentences.append(f"Not in the peak: up to {excluded} ({format_list(list(labels), 3)}).")
    return " ".join(sentences)


def format_peak_moment(result: ScenarioResult) -> str:
    """As in `in train, backward pass, step 2`, with as much of that as the record has."""
    if not (record := result.record) or result.peak_bytes is None:
        return ""
    text = format_moment(record.attribution, record) if record.attribution else ""
    # An inner phase is entered more often than the phase that contains it.
    phases = sorted(record.phases.items(), key=lambda item: item[1].calls)
    text = text or "/".join(name for name, phase in phases if phase.peak_bytes == record.peak_bytes)
    return f"in {text}" if text and not text.startswith(("after step", "before step")) else text


def format_public_location(source: Attribution | AllocationFailure | None) -> str:
    return redact_directories(format_location(source)) if source else ""


def format_crossover(fit: LinearFit) -> str:
    """The line's position relative to the baseline, as in `below from layers ≈ 25`."""
    assert fit.crossover
    side, x = fit.crossover.side.removesuffix(" with"), fit.crossover.x
    extent = "throughout" if x is None else f"from {fit.sweep.x_param} ≈ {format_number(x)}"
    return f"{side} {extent}" + ("" if fit.crossover.is_exact else ", by approximate values")


def format_slope(fit: LinearFit) -> str:
    return BOUND_SIGNS[None if fit.is_exact else "either"] + format_bytes(fit.bytes_per_x)


def summarize_peaks(sweep: Sweep) -> str:
    completed = [result for result in sweep.results if result.peak_bytes is not None]
    if not completed:
        failures = format_failure_counts(sweep.results)
        return f"No scenario has a result ({sweep.description}): {failures}."
    if len(sweep.lines) == 1:
        text = _describe_line(sweep, sorted(completed, key=sweep.get_x))
    else:
        text = "; ".join(_describe_rankings(sweep, completed))
    sentences = [markup.format_sentence(f"{sweep.description}: {text}")]
    fits = list(fit_lines(sweep))
    for fit in fits if len(fits) <= 2 * MAX_GROUPS else []:
        if fit.crossover and fit.crossover.side == "below" and fit.crossover.x is not None:
            position = format_crossover(fit).replace(
                "below", f"below {sweep.experiment.baseline}", 1
            )
            sentences.append(f"{format_param_key(fit.line_key)} is {position}.")
    sentences += [describe_failures(sweep.results), explain_bound_signs([sweep])]
    return join_nonempty(" ", [*sentences, describe_exclusions([sweep])])


def _describe_line(sweep: Sweep, line: list[ScenarioResult]) -> str:
    def format_point(result: ScenarioResult) -> str:
        location = f" at {sweep.format_label(result)}" if sweep.x_param else ""
        return markup.add_note(build_peak_cell(result).text + location, format_peak_moment(result))

    if len(line) == 1:
        return f"the peak is {format_point(line[0])}"
    return f"the peak goes from {format_point(line[0])} to {format_point(line[-1])}"


def _describe_rankings(sweep: Sweep, results: list[ScenarioResult]) -> Iterator[str]:
    """Rank the peaks within each group of `results` that differ only in their variant."""
    if sweep.x_param:
        # Compare at the largest x among those at which the most lines have a result.
        counts = Counter(map(sweep.get_x, results))
        x = max(counts, key=lambda x: (counts[x], x))
        results = [result for result in results if sweep.get_x(result) == x]
    fixed_params = sweep.swept_params[1:] if sweep.swept_params[0] == "variant" else []
    if not fixed_params or len(group_results(results, fixed_params)) > MAX_GROUPS:
        fixed_params = [sweep.x_param] if sweep.x_param else []
    varying_params = [name for name in sweep.swept_params if name not in fixed_params]
    for key, group in group_results(results, fixed_params).items():
        labels_by_peak = defaultdict(list)
        for result in sorted(group, key=lambda result: result.peak_bytes or 0):
            label = format_param_key(result.make_key(varying_params))
            labels_by_peak[build_peak_cell(result).text].append(label)
        text = _format_ranking(labels_by_peak, sweep.experiment.baseline)
        yield f"with {format_param_key(key)}, {text}" if key else text


def _format_ranking(labels_by_peak: dict[str, list[str]], baseline: str | None) -> str:
    """The keys of `labels_by_peak` are formatted sizes in ascending order."""
    min_peak, *larger_peaks = labels_by_peak
    verb = "need" if len(labels_by_peak[min_peak]) > 1 else "needs"
    smallest = f"{format_list(labels_by_peak[min_peak], 3)} {verb}"
    if not larger_peaks:
        return f"{smallest} {min_peak}"
    *middle_peaks, max_peak = larger_peaks
    largest = format_list(labels_by_peak[max_peak], 3)
    if not middle_peaks:
        return f"{smallest} {min_peak}, and {largest} {max_peak}"
    text = f"{smallest} the least ({min_peak}) and {largest} the most ({max_peak})"
    baseline_peak = next((peak for peak in middle_peaks if baseline in labels_by_peak[peak]), None)
    return f"{text}, against {baseline_peak} for {baseline}" if baseline_peak else text


def format_fit_conditions(results: list[ScenarioResult]) -> str:
    """The qualifiers of the GPU fit verdicts of `results`, such as `for 2 steps`."""
    records = [record for _, record in results if record and decide_fit(record)]
    conditions = dict.fromkeys(text for record in records for text in list_fit_conditions(record))
    if len(records) > 1 and "a close call" in conditions:
        del conditions["a close call"]
        conditions["with a close call"] = None
    return ", ".join(conditions)


def format_fit_count(results: list[ScenarioResult]) -> str:
    """How many of `results` fit their GPU; for a single result, `yes`, `may fit` or `no`."""
    counts = Counter(filter(None, (decide_fit(record) for _, record in results if record)))
    if not counts:
        return ""
    if len(results) == 1:
        return "yes" if counts["fits"] else "may fit" if counts["may fit"] else "no"
    undecided = f", and {counts['may fit']} may fit" if counts["may fit"] else ""
    return f"{counts['fits']} of {counts.total()}{undecided}"


def _format_fitting_scenarios(sweep: Sweep) -> str:
    """As in `fits n=1 and may fit n=2`."""
    verdicts = [(result, result.record and decide_fit(result.record)) for result in sweep.results]
    clauses = []
    for verdict in ("fits", "may fit"):
        if not (results := [result for result, actual in verdicts if actual == verdict]):
            continue
        if len(results) == len(sweep.results):
            scenarios = "all of them" if len(results) > 1 else "it"
        elif len(results) > MAX_GROUPS:
            scenarios = f"{len(results)} of {len(sweep.results)}"
        else:
            scenarios = format_list([sweep.format_label(result) for result in results])
        clauses.append(markup.add_note(f"{verdict} {scenarios}", format_fit_conditions(results)))
    if clauses:
        return " and ".join(clauses)
    if all(verdict for _, verdict in verdicts):
        return "fits none"
    return "fits none that has a result" if format_fit_count(sweep.results) else "has no result"


def summarize_gpu_fit(sweeps: list[Sweep]) -> str:
    """State which scenarios fit on the GPU of each of `sweeps`."""
    clauses = "; ".join(f"the {sweep.gpu} {_format_fitting_scenarios(sweep)}" for sweep in sweeps)
    results = (result for sweep in sweeps for result in sweep.results)
    failures = describe_failures(result for result in results if not format_fit_count([result]))
    return join_nonempty(" ", [f"Predicted: {clauses}.", failures, describe_exclusions(sweeps)])

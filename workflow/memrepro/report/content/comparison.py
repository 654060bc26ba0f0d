"""Formats a comparison of two runs as sentences and tables."""

from memrepro.analysis.compare import Change, Comparison
from memrepro.report.content.cells import format_field
from memrepro.report.markup import (
    Cell,
    Derivation,
    Row,
    Table,
    build_table,
    escape_markdown,
    format_count,
    format_list,
    format_markdown_table,
    join_nonempty,
    redact_directories,
)

REFERENCE_NOTICE = (
    "The reference is someone else's measurements, shipped for comparison. "
    "None of this run's figures, tables or verdicts uses them."
)
NO_COMMON_SCENARIOS = "This run and the reference have no scenario in common."
RUN_LABELS = ("reference", "this run")
_BADGES = {"regression": "bad", "improvement": "good"}


def summarize_comparison(comparison: Comparison) -> list[str]:
    """One sentence each for the verdict, the byte counts and the times."""
    changes, pairs = comparison.changes, comparison.byte_pairs
    regressed = {entry.path for _, entry, diff, _ in changes if diff.finding == "regression"}
    verdict = f"Regression in {len(regressed)} of" if regressed else "No regression in"
    identical_count = sum(before == after for before, after in pairs)
    close_count = sum(comparison.tolerance.is_close(*pair) for pair in pairs)
    time_count = sum(change.difference.metric == "time" for change in changes)
    return [
        f"{verdict} {comparison.matched_count} scenarios in common.",
        f"Exact values: {identical_count} of {len(pairs)} identical to the byte, "
        f"{close_count - identical_count} more within {comparison.tolerance}, "
        f"{len(pairs) - close_count} different.",
        f"Times: {time_count} of {comparison.timed_count} with several samples differ by more "
        "than their spread. A time alone is never a regression.",
    ]


def summarize_match(comparison: Comparison) -> str:
    """State whether this run matches the reference, and which scenarios were not compared."""
    missing_count, extra_count = map(len, comparison.unmatched)
    counts = {
        "only in the reference": missing_count,
        "only in this run": extra_count,
        "without a result in both runs": comparison.no_result_count,
    }
    omitted = format_list([f"{count} {text}" for text, count in counts.items() if count])
    return join_nonempty(" ", [_format_match(comparison), omitted and f"Not compared: {omitted}."])


def _format_match(comparison: Comparison) -> str:
    """Times are ignored, since they depend on the machine and its load."""
    compared_count = comparison.matched_count - comparison.no_result_count
    if changes := [change for change in comparison.changes if change.difference.metric != "time"]:
        changed = format_count(len({change.new_entry.path for change in changes}), "scenario")
        causes = list(dict.fromkeys(cause for change in changes for cause in change.causes))
        text = f"This run does not match the reference in {changed} of {comparison.matched_count}."
        return f"{text} The runs differ in {_format_causes(causes)}."
    if not compared_count:
        return "No scenario has a result that could be compared with the reference."
    pairs = comparison.byte_pairs
    identical_count = sum(before == after for before, after in pairs)
    scope = " in part" if comparison.unmatched[0] else ""
    rest = f" and the rest within {comparison.tolerance}" if identical_count < len(pairs) else ""
    return (
        f"This run matches the reference{scope}: {format_count(compared_count, 'scenario')}, "
        f"with {identical_count} of {len(pairs)} values identical to the byte{rest}."
    )


def _build_change_row(change: Change, labels: tuple[str, str]) -> Row:
    metric, field, before, after, finding = change.difference
    row = {"scenario": Cell(change.new_entry.label), "metric": Cell(metric)}
    paths = f"{labels[0]}/{change.old_entry.path}", change.new_entry.path
    for label, path, value in zip(labels, paths, (before, after), strict=True):
        text, number = (
            (value, None) if isinstance(value, str) else (format_field(field, value), value)
        )
        row[label] = Cell(text, number, [(path, field)])
    row["change"] = Cell()
    if before and not isinstance(before, str) and not isinstance(after, str):
        sources = [(path, field) for path in reversed(paths)]
        derivation = Derivation("This run's value divided by the reference's, minus 1.")
        row["change"] = Cell(
            f"{after / before - 1:+.1%}", after / before, sources, derivation=derivation
        )
    row["finding"] = Cell(finding, badge=_BADGES.get(finding, ""))
    return row | {"differs in": Cell("" if metric == "time" else _format_causes(change.causes))}


def _format_causes(causes: list[str]) -> str:
    return redact_directories(format_list(causes, 4)) or "no recorded input or setting"


def build_comparison_tables(comparison: Comparison, labels: tuple[str, str]) -> list[Table]:
    """`labels` names the old and the new run. The first also prefixes the old record paths."""
    parameters = comparison.unmatched_parameters
    rows_by_caption = {
        "Changes": [_build_change_row(change, labels) for change in comparison.changes],
        "Environment and input differences": [
            {"property": Cell(name), labels[0]: Cell(before), labels[1]: Cell(after)}
            for name, (before, after) in comparison.environment_differences.items()
        ],
        "Unmatched scenarios": [
            {"scenario": Cell(entry.label), "only in": Cell(label)}
            | {"differs in": Cell(redact_directories(format_list(parameters.get(entry.label, []))))}
            for label, results in zip(labels, comparison.unmatched, strict=True)
            for entry, _ in results
        ],
    }
    return [build_table(caption, rows) for caption, rows in rows_by_caption.items() if rows]


def render_comparison(comparison: Comparison, labels: tuple[str, str] = ("A", "B")) -> str:
    """Markdown with padded columns, so that it is also readable in a terminal."""
    old_name, new_name = map(escape_markdown, comparison.run_names)
    tables = build_comparison_tables(comparison, labels)
    blocks = [
        f"# {new_name} ({labels[1]}) against {old_name} ({labels[0]})",
        "\n".join(f"- {sentence}" for sentence in summarize_comparison(comparison)),
        *(f"## {table.caption}\n\n{format_markdown_table(table)}" for table in tables),
    ]
    return "\n\n".join(blocks) + "\n"

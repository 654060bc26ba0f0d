"""Renders summary.csv and claims.csv: unformatted values, with bytes as integers."""

import re
from collections.abc import Iterable

import pandas as pd

from memrepro.analysis.claims import ClaimResult
from memrepro.analysis.fits import fit_lines
from memrepro.analysis.results import list_results
from memrepro.analysis.sweeps import group_sweeps
from memrepro.report.content import claim_tables, summaries
from memrepro.report.markup import escape_csv, redact_directories
from memrepro.schema.run import Run

# In column order: a pattern for columns of the tidy table, and their name in summary.csv.
SUMMARY_COLUMNS = {
    r"(experiment|scenario)": r"\1",
    r"(params\..+)": r"\1",
    r"(method|scale|status|ranks)": r"\1",
    r"environment\.(device|gpu|image|contained)": r"\1",
    r"((?:peak|setup|end)_bytes)": r"\1",
    r"direction": "caveat_direction",
    r"(caveats)": r"\1",
    r"attribution\.(parts\.\w+)": r"\1_bytes",
    r"(phases\..+\.(?:peak_bytes|seconds))": r"\1",
    r"((?:cuda|host|mapped|children)\.\w+)": r"\1",
    r"time\.median_seconds": "step_seconds",
    r"time\.(spread_seconds)": r"\1",
    r"(metrics\..+)": r"\1",
    r"(verdict|bytes_per_step)": r"\1",
    r"leak\.interval\.0": "leak.low_bytes_per_step",
    r"leak\.interval\.1": "leak.high_bytes_per_step",
    r"(leak\.(?:steps|detectable_bytes_per_step|held_in|holder|line))": r"\1",
    r"(fit\.\w+)": r"\1",
    r"(reason|notices|record)": r"\1",
    r"(coverage|failure\.device|applied)": r"\1",
}
_REQUIRED_COLUMNS = (
    *("experiment", "scenario", "method", "scale", "status", "environment.device"),
    *("environment.image", "setup_bytes", "end_bytes", "time.median_seconds"),
    *("time.spread_seconds", "verdict", "bytes_per_step"),
)
CLAIM_COLUMNS = (
    *("claim", "text", "source", "conditions", "relation", "published", "tolerance", "ours"),
    *("caveat_direction", "method", "scale", "gpu", "verdict", "reason", "records"),
)


def render_summary_csv(run: Run, table: pd.DataFrame) -> str:
    """The main columns of the tidy `table`. Each row also has the linear fit of its line."""
    extra_rows: dict[str, dict[str, object]] = {}
    for result in list_results(run):
        entry, record = result
        extra_rows[entry.path] = {
            "reason": summaries.format_failure_reason(result),
            "caveats": record and redact_directories("; ".join(c.text for c in record.caveats)),
            "notices": record and redact_directories("; ".join(record.notices)),
            "record": record and entry.path,
        }
    sweeps = (sweep for sweeps in group_sweeps(run).values() for sweep in sweeps)
    for fit in (fit for sweep in sweeps for fit in fit_lines(sweep)):
        for row in (extra_rows[path] for path in fit.record_paths):
            row |= {"fit.x": fit.sweep.x_param, "fit.bytes_per_x": round(fit.bytes_per_x, 3)}
            if fit.crossover:
                row |= {"fit.side": fit.crossover.side, "fit.crossover_x": fit.crossover.x}
    extra_table = pd.DataFrame(list(extra_rows.values()), index=list(extra_rows), dtype=object)
    table = table.drop(columns="reason", errors="ignore").join(extra_table)
    table = table.reindex(columns=list(dict.fromkeys([*_REQUIRED_COLUMNS, *table.columns])))
    names = {
        column: match.expand(template)
        for pattern, template in SUMMARY_COLUMNS.items()
        for column in table.columns
        if (match := re.fullmatch(pattern, column, re.DOTALL))
    }
    return _format_csv(table[list(names)].rename(columns=names))


def render_claims_csv(results: Iterable[ClaimResult]) -> str:
    rows = [
        {
            "claim": result.name,
            **result.claim.model_dump(include=set(CLAIM_COLUMNS)),
            "published": _narrow_to_int(result.claim.expected),
            "ours": result.estimate and _narrow_to_int(result.estimate.value),
            "caveat_direction": result.estimate and result.estimate.direction,
            "method": result.sweep and result.sweep.method,
            "scale": result.sweep and result.sweep.scale,
            "gpu": result.sweep and result.sweep.gpu,
            "verdict": result.verdict,
            "reason": claim_tables.format_reason(result),
            "records": " ".join(dict.fromkeys(path for path, _ in result.sources)),
        }
        for result in results
    ]
    return _format_csv(pd.DataFrame(rows, columns=list(CLAIM_COLUMNS), dtype=object))


def _narrow_to_int(value: float) -> float:
    return int(value) if float(value).is_integer() else value


def _format_csv(table: pd.DataFrame) -> str:
    # `DataFrame.map` would convert an integer column with a missing value to float.
    rows = [[escape_csv(value) for value in row] for row in table.to_numpy()]
    escaped = pd.DataFrame(rows, columns=table.columns, dtype=object)
    return escaped.to_csv(index=False, lineterminator="\r\n")

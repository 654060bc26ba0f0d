"""Renders the LaTeX files. They need only the packages booktabs and graphicx."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from memrepro.analysis.claims import ClaimResult
from memrepro.analysis.fits import fit_lines
from memrepro.analysis.results import format_param_key, group_results, list_results
from memrepro.analysis.sweeps import (
    Sweep,
    select_gpu_comparison,
    select_reported_sweeps,
    select_validation_sweeps,
)
from memrepro.common.units import format_bytes, format_number, format_seconds
from memrepro.report import markup
from memrepro.report.content import claim_tables, peak_tables, summaries
from memrepro.report.content.cells import FAILURE_LABELS, build_number_cell, build_peak_cell
from memrepro.report.markup import Cell, Row, Table
from memrepro.report.sections import ReportContent, Section
from memrepro.report.writers.templating import create_environment
from memrepro.schema.config import Claim, Config
from memrepro.schema.data import format_parameter_value
from memrepro.schema.run import Manifest

MAX_ROWS, MAX_VARIANTS, MAX_CLAIMS, MAX_FILES = 36, 8, 8, 12
# Of claims.tex on a page of the class `article`: lines in a table, and characters in a line.
_MAX_CLAIM_LINES, _WIDE_COLUMN_LENGTH, _NARROW_COLUMN_LENGTH = 40, 24, 14
_MAX_REASON_LENGTH = 300


class _Key(str):
    """A label or a macro key. LaTeX never typesets it, so `escape_tex` must not change it."""


def _escape_key(text: str) -> _Key:
    return _Key(re.sub(r"[^\w.,=/-]", lambda match: f"+{ord(match[0]):02X}", text))


def _render_template(name: str, **variables: object) -> str:
    """In a template, `<< x >>` is an escaped expression and `<% %>` is a statement."""
    environment = create_environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        finalize=lambda value: value if isinstance(value, _Key) else markup.escape_tex(str(value)),
    )
    environment.filters.update(
        escape_key=_escape_key, truncate_middle=markup.truncate_middle, wrap=textwrap.wrap
    )
    return environment.get_template(name).render(variables)


def render_summary_tex(content: ReportContent) -> str:
    floats = [
        _build_float(section.name + suffix, subject, tables, section, content)
        for section in content.sections
        for suffix, subject, tables in _list_floats(section)
        if not suffix or any(table.rows for table in tables)
    ]
    return _render_template("summary.tex", floats=floats)


def _list_floats(section: Section) -> Iterator[tuple[str, str, list[Table]]]:
    """Yield (label suffix, subject of the caption, tables) for each float of `section`."""
    first, sweeps = section.sweeps[0], select_reported_sweeps(section.sweeps)
    if first.experiment.test == "leak":
        yield "", "Each verdict, and the growth after garbage collection.", section.tables
        return
    subject = "Peak memory of tensors and arrays."
    if any(sweep.is_on_gpu for sweep in sweeps):
        subject += " On a GPU it is the bytes requested, before the allocator's rounding."
    yield "", subject, list(map(_build_peak_table, sweeps))
    if gpu_sweeps := select_gpu_comparison(sweeps):
        yield "/gpus", "What fits which GPU.", [peak_tables.build_gpu_comparison_table(gpu_sweeps)]
    subject = "The least-squares slope of the peak"
    if any(fit.crossover for sweep in section.sweeps for fit in fit_lines(sweep)):
        subject += f", and its crossover with {first.experiment.baseline} (interpolated)"
    yield "/fits", f"{subject}.", list(map(peak_tables.build_growth_table, sweeps))
    subject = "Peaks on the GPU: bytes requested, allocated, and reserved, which must fit."
    shortened = list(map(_shorten_sweep, sweeps))
    yield (
        "/gpu",
        subject,
        peak_tables.build_table_per_sweep(shortened, peak_tables.build_gpu_fit_cells),
    )
    yield "/ranks", "Each rank's peak by category.", list(map(peak_tables.build_rank_table, sweeps))
    tables = [
        peak_tables.build_prediction_error_table(_shorten_sweep(first), sweep)
        for sweep in select_validation_sweeps(section.sweeps)
        if sweep.is_on_gpu
    ]
    yield "/predicted", "Peaks measured on a GPU, and their predictions.", tables


def _shorten_sweep(sweep: Sweep) -> Sweep:
    """If `sweep` is too long for a page, keep only the first and last scenario of each line."""
    if len(sweep.results) <= MAX_ROWS // 2:
        return sweep
    endpoints = (line[:1] + line[1:][-1:] for line in sweep.lines.values())
    return replace(sweep, results=[result for pair in endpoints for result in pair])


def _build_peak_table(sweep: Sweep) -> Table:
    """One column per variant if `sweep` has an `x_param`, and otherwise one row per scenario."""
    if not (sweep.x_param and 1 < len(group_results(sweep.results, ["variant"])) <= MAX_VARIANTS):
        return peak_tables.build_scenario_table(sweep)
    rows = [
        {name: Cell(format_parameter_value(value)) for name, _, value in key}
        | {f"{result.variant or 'null'} ": build_peak_cell(result) for result in results}
        for key, results in group_results(sweep.results, sweep.swept_params[1:]).items()
    ]
    return peak_tables.build_sweep_table(sweep, rows)


def _build_float(
    label: str, subject: str, tables: list[Table], section: Section, content: ReportContent
) -> dict[str, object]:
    """Give `tables` one caption, drop rows without a result, and truncate them to fit a page."""
    caption = [markup.add_period(section.title), subject]
    original_count = _count_rows(tables)
    tables = [table for table in map(_drop_rows_without_result, tables) if table.rows]
    row_count, max_rows = _count_rows(tables), MAX_ROWS - 3 * len(tables[1:])
    if dropped_count := original_count - row_count:
        caption.append(f"Omitted: {markup.format_count(dropped_count, 'row')} with no result.")
    if any(cell.note for table in tables for row in table.rows for cell in row):
        max_rows //= 2  # a note takes an extra line
    if row_count > max_rows:
        tables = [replace(t, rows=t.rows[: max(1, max_rows // len(tables))]) for t in tables]
        caption.append(f"{_count_rows(tables)} of {row_count} rows are shown; summary.csv has all.")
    sweeps = select_reported_sweeps(section.sweeps)
    caption += [summaries.explain_bound_signs(sweeps), summaries.describe_exclusions(sweeps)]
    caption += content.warnings
    return {"label": label, "caption": markup.join_nonempty(" ", caption), "tables": tables}


def _count_rows(tables: list[Table]) -> int:
    return sum(len(table.rows) for table in tables)


def _drop_rows_without_result(table: Table) -> Table:
    """Running out of memory and not fitting are results. Being skipped and failing are not."""
    result_texts = FAILURE_LABELS["oom"], FAILURE_LABELS["host oom"], "no"
    rows = [
        dict(zip(table.header, row, strict=True))
        for row in table.rows
        if any(cell.number is not None or cell.text in result_texts for cell in row)
    ]
    return markup.build_table(table.caption, rows)


def _build_claim_rows(content: ReportContent) -> Iterator[tuple[ClaimResult, Row, str]]:
    """Yield each claim's result, its cells, and the settings that test it."""
    for result in content.claim_results:
        settings = _format_settings(content.run.manifest, None if result.estimate else result.claim)
        yield result, claim_tables.build_claim_row(result), settings


def render_claims_tex(content: ReportContent) -> str:
    caption = " ".join([claim_tables.summarize_verdicts(content.claim_results), *content.warnings])
    pages = _paginate_claims(list(map(claim_tables.build_claim_row, content.claim_results)))
    return _render_template(
        "claims.tex", pages=pages, caption=caption, max_reason_length=_MAX_REASON_LENGTH
    )


def _paginate_claims(rows: list[Row]) -> list[list[Row]]:
    """A float cannot break across pages, and longtable does not work in two columns."""
    pages: list[list[Row]] = []
    for row in rows:
        if (
            not pages
            or len(pages[-1]) == MAX_CLAIMS
            or sum(map(_count_lines, [*pages[-1], row])) > _MAX_CLAIM_LINES
        ):
            pages.append([])
        pages[-1].append(row)
    return pages


def _count_lines(row: Row) -> int:
    """Estimate the height of a claim's `row`. Its published value is never the tallest cell."""
    claim, estimate, verdict = row["claim"], row["this run"], row["verdict"]
    columns = (
        (_WIDE_COLUMN_LENGTH, claim.text, claim.note),
        (_NARROW_COLUMN_LENGTH, estimate.text, estimate.note),
        (_WIDE_COLUMN_LENGTH, verdict.text_with_note, row["reason"].text[:_MAX_REASON_LENGTH]),
    )
    return max(
        sum(len(textwrap.wrap(text, length)) for text in texts) for length, *texts in columns
    )


def render_macros_tex(content: ReportContent) -> str:
    return _render_template("macros.tex", macros=dict(_list_macros(content)))


def _list_macros(content: ReportContent) -> Iterator[tuple[str, str]]:
    for claim_result in content.claim_results:
        prefix, claim = f"claim/{claim_result.name}", claim_result.claim
        yield f"{prefix}/verdict", claim_result.verdict
        yield f"{prefix}/published", claim_tables.build_published_cell(claim).text_with_note
        if claim.conditions:
            yield f"{prefix}/conditions", claim.conditions
        if claim_result.sweep:
            yield f"{prefix}/ours", claim_tables.build_estimate_cell(claim_result).text
            yield f"{prefix}/basis", claim_result.sweep.description
    for section in content.sections:
        for fit in (fit for sweep in section.sweeps for fit in fit_lines(sweep)):
            gpu = f"-{fit.sweep.gpu}" if fit.sweep in select_gpu_comparison(section.sweeps) else ""
            line = ",".join(format_param_key((param,)) for param in fit.line_key)
            name = f"{section.name}/{fit.sweep.method}-{fit.sweep.scale}{gpu}/{line}".rstrip("/")
            yield f"slope/{name}", summaries.format_slope(fit)
            if fit.crossover and fit.crossover.x is not None:
                sign = "" if fit.crossover.is_exact else "≈ "
                yield f"crossover/{name}", sign + format_number(fit.crossover.x)
    for result in list_results(content.run):
        name, record = result.entry.label, result.record
        yield f"peak/{name}", build_peak_cell(result).text
        for metric, cell in peak_tables.build_gpu_peak_cells(result).items():
            yield f"{metric}/{name}", cell.text
        if record and record.time:
            yield f"time/{name}", format_seconds(record.time.median_seconds)
        if record and record.verdict:
            yield f"verdict/{name}", record.verdict
            yield (
                f"rate/{name}",
                build_number_cell(result, "bytes_per_step", record.bytes_per_step).text,
            )


def _format_settings(manifest: Manifest, untested_claim: Claim | None = None) -> str:
    """The `--config` arguments that repeat the run, or that would test `untested_claim`."""
    scale = (untested_claim and untested_claim.scale) or manifest.scale
    device = (untested_claim and untested_claim.device) or manifest.device
    is_default_image = manifest.image == Config.model_fields["image"].default
    return f"scale={scale} device={device}" + (
        "" if is_default_image else f" image={manifest.image}"
    )


def render_appendix_tex(content: ReportContent, record_bytes: int) -> str:
    """`record_bytes` is the total size of the run's record files."""
    results = content.run.results
    records = [record for _, record in results if record]
    environments = [record.environment for record in records]
    data_files = {
        (PurePosixPath(name).name, sha256[:12])
        for record in records
        for name, sha256 in record.inputs.items()
        if not name.endswith(".py") and re.fullmatch("[0-9a-f]{64}", sha256)
    }
    max_rss = max((record.rss.high_water_bytes for record in records if record.rss), default=0)
    measured = [record for record in records if record.method == "measured"]
    max_reserved = max((r.cuda.reserved_peak_bytes for r in measured if r.cuda), default=0)
    gpu_environments = [record.environment for record in measured if record.environment.gpu]
    seconds_by_title = {
        section.title: sum(r.wall_seconds for sweep in section.sweeps for r in sweep.records)
        for section in content.sections
    }
    return _render_template(
        "appendix.tex",
        content=content,
        manifest=content.run.manifest,
        methods=[entry.method for entry, _ in results],
        failure_count=len(results) - sum(record.status == "ok" for record in records),
        cpus=sorted({env.cpu for env in environments}),
        gpus=sorted({f"{env.gpu} (driver {env.driver})" for env in gpu_environments}),
        virtual_gpus=sorted({entry.gpu for entry, _ in results if entry.gpu}),
        provenance=summaries.format_provenance(content.run),
        threads=max((env.threads for env in environments), default=1),
        max_rss=max_rss and format_bytes(max_rss),
        max_reserved=max_reserved and format_bytes(max_reserved),
        versions=sorted({" ".join(item) for env in environments for item in env.versions.items()}),
        image_ids=sorted({env.image_id[:12] for env in environments if env.image_id}),
        data_files=sorted(data_files)[:MAX_FILES],
        omitted_file_count=max(0, len(data_files) - MAX_FILES),
        models=sorted({(model.name, model.revision[:12]) for r in records for model in r.models}),
        disk_usage=format_bytes(float(f"{record_bytes:.2g}")),
        total_duration=format_seconds(sum(seconds_by_title.values())),
        durations={title: format_seconds(seconds) for title, seconds in seconds_by_title.items()},
        settings=_format_settings(content.run.manifest),
        claims=list(_build_claim_rows(content)),
    )

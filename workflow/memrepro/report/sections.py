"""Assembles summaries, tables and figures into the content that all output formats share."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from memrepro.analysis.claims import ClaimResult, evaluate_claims
from memrepro.analysis.sweeps import (
    Sweep,
    group_sweeps,
    select_gpu_comparison,
    select_reported_sweeps,
    select_validation_sweeps,
)
from memrepro.analysis.table import build_tidy_table
from memrepro.report.content import cause_tables, leak_tables, module_tables, peak_tables, summaries
from memrepro.report.figures.builders import build_figures
from memrepro.report.figures.specs import Figure
from memrepro.report.markup import Sources, Table
from memrepro.schema.run import Run


class CollapsibleBlock(NamedTuple):
    title: str
    tables: list[Table]
    figure: Figure | None = None
    help: str = ""
    glossary: Mapping[str, str] = {}


class Section(NamedTuple):
    """The content for one experiment."""

    name: str
    title: str
    question: str
    answer: str
    note: str
    sweeps: list[Sweep]
    figure: Figure
    narrow_figure: Figure | None
    tables: list[Table]
    glossaries: dict[str, dict[str, str]]
    """The definitions of variants and of verdicts, by heading."""
    warnings: dict[str, Sources]
    details: list[CollapsibleBlock]


class ReportContent(NamedTuple):
    run: Run
    claim_results: list[ClaimResult]
    sections: list[Section]
    isolation_issues: list[str]

    @property
    def warnings(self) -> list[str]:
        return [summaries.ISOLATION_WARNINGS[issue] for issue in self.isolation_issues]


def build_content(run: Run) -> ReportContent:
    claim_results = list(evaluate_claims(run, build_tidy_table(run)))
    sections = [_build_section(run, sweeps) for sweeps in group_sweeps(run).values() if sweeps]
    return ReportContent(run, claim_results, sections, summaries.list_run_isolation_issues(run))


def _build_section(run: Run, sweeps: list[Sweep]) -> Section:
    name, experiment = sweeps[0].name, sweeps[0].experiment
    figures = build_figures(run.manifest, name, sweeps)
    by_suffix = {figure.name.removeprefix(experiment.figure or name): figure for figure in figures}
    variants = {result.variant for sweep in sweeps for result in sweep.results}
    glossaries = {"Variants": {k: v for k, v in experiment.variants.items() if k in variants}}
    if experiment.test == "leak":
        question = "Does memory keep growing from step to step?"
        answer = leak_tables.summarize_leaks(sweeps[0])
        tables = [table for sweep in sweeps for table in leak_tables.build_overview_tables(sweep)]
        glossaries["Verdicts"] = leak_tables.define_verdicts(sweeps)
        evidence = peak_tables.build_table_per_sweep(sweeps, leak_tables.build_evidence_cells)
        details = [CollapsibleBlock("Evidence for each verdict", evidence)]
    else:
        question = "How much memory does it need?"
        answer, tables = _build_peak_overview(sweeps)
        details = list(_build_peak_details(sweeps, by_suffix))
    return Section(
        name=name,
        title=experiment.title or name,
        question=experiment.question or question,
        answer=answer,
        note=experiment.note or "",
        sweeps=sweeps,
        figure=by_suffix[""],
        narrow_figure=by_suffix.get("_narrow"),
        tables=tables,
        glossaries={heading: terms for heading, terms in glossaries.items() if terms},
        warnings=summaries.collect_warnings(sweeps),
        details=[block for block in map(_drop_empty, details) if block.tables or block.figure],
    )


def _drop_empty(block: CollapsibleBlock) -> CollapsibleBlock:
    """Remove tables without rows, and a placeholder figure, which has no caption."""
    figure = block.figure if block.figure and block.figure.caption else None
    return block._replace(tables=[table for table in block.tables if table.rows], figure=figure)


def _define_categories(block: CollapsibleBlock) -> CollapsibleBlock:
    headings = {heading for table in block.tables for heading in table.header}
    definitions = peak_tables.CATEGORY_DEFINITIONS.items()
    return block._replace(glossary={name: text for name, text in definitions if name in headings})


def _rank_sweep(sweep: Sweep) -> tuple[int, ...]:
    """The sort key by which a section's answer prefers paper scale, a GPU and measurements."""
    count = sum(result.peak_bytes is not None for result in sweep.results)
    return count > 0, sweep.scale == "paper", sweep.is_on_gpu, sweep.method == "measured", count


def _build_peak_overview(sweeps: list[Sweep]) -> tuple[str, list[Table]]:
    """Return a section's `answer` and `tables`."""
    reported, gpu_sweeps = select_reported_sweeps(sweeps), select_gpu_comparison(sweeps)
    primary = max(reported, key=_rank_sweep)
    reported.sort(key=lambda sweep: sweep is not primary)
    answer = summaries.summarize_peaks(primary)
    tables = [
        peak_tables.build_overview_table(sweep) for sweep in reported if sweep not in gpu_sweeps
    ]
    if gpu_sweeps:
        tables.insert(0, peak_tables.build_gpu_comparison_table(gpu_sweeps))
        gpu_answer = summaries.summarize_gpu_fit(gpu_sweeps)
        answer = f"{answer} {gpu_answer}" if primary.method == "measured" else gpu_answer
    return answer, tables


def _build_peak_details(
    sweeps: list[Sweep], figures: dict[str, Figure]
) -> Iterator[CollapsibleBlock]:
    """`figures` is indexed by the suffix of each figure's name."""
    reported = select_reported_sweeps(sweeps)

    def build_block(
        title: str, build_cells: peak_tables.CellBuilder, suffix: str = "", help: str = ""
    ) -> CollapsibleBlock:
        tables = peak_tables.build_table_per_sweep(reported, build_cells)
        return CollapsibleBlock(title, tables, figures.get(suffix) if suffix else None, help)

    yield CollapsibleBlock("All peaks", list(map(peak_tables.build_peak_table, reported)))
    yield build_block("Causes and remedies", cause_tables.build_cause_cells)
    yield build_block(
        "On the GPU: requested, allocated and reserved",
        peak_tables.build_gpu_fit_cells,
        help="Requested is the size of the tensors, and is the peak shown elsewhere. "
        "Allocated adds the allocator's rounding, as torch.cuda.max_memory_allocated does. "
        "Reserved is what torch obtained from the GPU, which is what must fit.",
    )
    yield _define_categories(
        build_block("Peak by category", peak_tables.build_category_cells, "_attribution")
    )
    tables = module_tables.build_module_tables(reported)
    yield _define_categories(CollapsibleBlock("Peak by module", tables, figures.get("_modules")))
    tables = list(map(peak_tables.build_rank_table, reported))
    yield _define_categories(CollapsibleBlock("Peak by rank", tables))
    yield build_block("Peak by phase", peak_tables.build_phase_cells)
    yield build_block("Memory not in the peak", peak_tables.build_excluded_memory_cells)
    yield build_block("Time", peak_tables.build_time_cells, "_time")
    yield build_block(
        "Memory over time",
        peak_tables.build_rss_cells,
        "_timeline",
        "Resident memory is the operating system's view of the process. It also counts library "
        "code and allocator caches, so it can rank the variants differently from the peak.",
    )
    validations = select_validation_sweeps(sweeps)
    tables = [peak_tables.build_prediction_error_table(sweeps[0], sweep) for sweep in validations]
    figure = figures.get("_predicted_vs_measured")
    yield CollapsibleBlock("Prediction against measurement", tables, figure)
    yield build_block("Metrics of the last step", peak_tables.build_metric_cells)

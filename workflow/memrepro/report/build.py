"""Writes a run's HTML page, Markdown files and LaTeX files. The figures must already exist."""

from pathlib import Path

from memrepro.analysis.compare import compare_runs
from memrepro.common.files import write_atomic
from memrepro.errors import UserError
from memrepro.report.content.claim_tables import list_verdict_lines
from memrepro.report.content.comparison import summarize_match
from memrepro.report.outputs import COMPARISON_FILE
from memrepro.report.sections import build_content
from memrepro.report.writers import latex_files, markdown_files, page
from memrepro.schema.run import Run, load_run


def write_report(run: Run, run_directory: Path, reference_directory: Path | None) -> list[str]:
    """Return the verdicts on the claims and on the run in `reference_directory`, as lines."""
    reference = load_run(reference_directory) if reference_directory else None
    comparison, match_lines = None, []
    if reference:
        try:
            comparison = compare_runs(reference, run)
            match_lines = [summarize_match(comparison)]
        except UserError as error:  # user-defined experiments may share no scenario with it
            match_lines = [f"This run cannot be compared with the reference: {error}"]
    content = build_content(run)
    record_paths = [run_directory / entry.path for entry, record in run.results if record]
    record_bytes = sum(path.stat().st_size for path in record_paths)
    texts = {
        "summary.md": markdown_files.render_summary_markdown(content),
        "summary.tex": latex_files.render_summary_tex(content),
        "claims.md": markdown_files.render_claims_markdown(content),
        "claims.tex": latex_files.render_claims_tex(content),
        "macros.tex": latex_files.render_macros_tex(content),
        "appendix.tex": latex_files.render_appendix_tex(content, record_bytes),
        "report.html": page.render_page(content, run_directory / "figures", reference, comparison),
    }
    if reference:
        texts[COMPARISON_FILE] = markdown_files.render_comparison_markdown(comparison)
    else:
        (run_directory / COMPARISON_FILE).unlink(missing_ok=True)
    for name, text in texts.items():
        write_atomic(run_directory / name, text)
    return [*list_verdict_lines(content.claim_results), *match_lines]

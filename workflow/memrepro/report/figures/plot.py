"""Writes the figure files of one experiment."""

from pathlib import Path

from memrepro.analysis.sweeps import group_sweeps
from memrepro.common.files import write_atomic
from memrepro.report.figures.builders import build_figures
from memrepro.report.figures.draw import render_figure
from memrepro.report.outputs import list_figure_files, list_optional_figure_names
from memrepro.schema.run import Run


def write_figures(run: Run, experiment: str, run_directory: Path) -> None:
    """`run.results` may omit the scenarios of other experiments."""
    figures = build_figures(run.manifest, experiment, group_sweeps(run)[experiment])
    omitted = set(list_optional_figure_names(run.manifest, experiment)) - {f.name for f in figures}
    for file in list_figure_files(omitted):
        (run_directory / file).unlink(missing_ok=True)
    for figure in figures:
        for extension, content in render_figure(figure).items():
            write_atomic(run_directory / "figures" / f"{figure.name}.{extension}", content)

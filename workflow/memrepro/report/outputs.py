"""The names of a report's files, computed from the manifest before anything is measured.

The Snakefile declares them as outputs, so this module must not import pandas or matplotlib.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from memrepro.errors import UserError
from memrepro.schema.data import format_parameter_value
from memrepro.schema.run import Manifest

CSV_FILES = ("summary.csv", "claims.csv")
REPORT_FILES = (
    *("report.html", "summary.md", "summary.tex", "claims.md", "claims.tex"),
    *("macros.tex", "appendix.tex"),
)
COMPARISON_FILE = "comparison.md"  # written only if there is a reference run
FIGURE_FORMATS = ("pdf", "png")
FIGURE_GLOBS = tuple(f"figures/*.{extension}" for extension in FIGURE_FORMATS)


def list_figure_names(manifest: Manifest) -> dict[str, list[str]]:
    """Each experiment's figure names. A required figure without data is a placeholder."""
    sweep_keys = defaultdict(set)
    for entry in manifest.scenarios:
        sweep_keys[entry.experiment].add((entry.method, entry.scale, entry.gpu))
    figure_names: dict[str, list[str]] = {}
    experiment_by_figure: dict[str, str] = {}
    for name, experiment in manifest.experiments.items():
        is_measured = ("measured", manifest.scale, None) in sweep_keys[name]
        has_validation = is_measured and any(
            (method, scale) == ("predicted", manifest.scale)
            and (not gpu or manifest.device == "cuda")
            for method, scale, gpu in sweep_keys[name]
        )
        panel_count = len(sweep_keys[name] - {("predicted", manifest.scale, None)})
        suffixes = ["", "_narrow"] if panel_count > 1 or experiment.test == "leak" else [""]
        if experiment.test == "peak":
            suffixes += ["_attribution", "_modules", "_timeline"]
            suffixes += ["_time"] if is_measured and experiment.repeats else []
            suffixes += ["_predicted_vs_measured"] if has_validation else []
        figure_names[name] = [(experiment.figure or name) + suffix for suffix in suffixes]
        for figure in figure_names[name]:
            if experiment_by_figure.setdefault(figure, name) != name:
                raise UserError(
                    f"The experiments {experiment_by_figure[figure]} and {name} both have a figure "
                    f"called {figure}. Give one of them another `figure`."
                )
    return figure_names


def list_optional_figure_names(manifest: Manifest, experiment: str) -> list[str]:
    """The figures that are written only with data, since a workload may have no modules."""
    settings = manifest.experiments[experiment]
    return [f"{settings.figure or experiment}_modules"] if settings.test == "peak" else []


def list_figure_files(names: Iterable[str]) -> list[str]:
    return [f"figures/{name}.{extension}" for name in names for extension in FIGURE_FORMATS]


def assign_variant_colors(manifest: Manifest) -> dict[str, dict[str, int]]:
    """Map each experiment and variant to a palette index.

    A variant keeps the index from the first experiment that has it. This is the only way in which
    an experiment's figures depend on other experiments.
    """
    variants: dict[str, dict[str, None]] = {name: {} for name in manifest.experiments}
    for entry in manifest.scenarios:
        if "variant" in entry.params:
            variants[entry.experiment][format_parameter_value(entry.params["variant"])] = None
    colors: dict[str, int] = {}
    for names in variants.values():
        used_indices = {colors[name] for name in names if name in colors}
        free_indices = (index for index in count() if index not in used_indices)
        colors |= {name: next(free_indices) for name in names if name not in colors}
    return {key: {name: colors[name] for name in names} for key, names in variants.items()}

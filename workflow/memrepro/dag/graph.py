"""The jobs of a run and their output files, as a pure function of the manifest."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Literal

from memrepro.report import outputs
from memrepro.schema.data import FrozenModel
from memrepro.schema.run import MANIFEST_NAME, Manifest

Stage = Literal["measure", "predict", "aggregate", "plot", "report"]


class Job(FrozenModel):
    name: str
    """The name of its rule."""
    stage: Stage
    experiment: str | None = None
    labels: list[str]
    """The scenarios whose records it writes or reads."""
    outputs: list[str]
    optional_outputs: list[str] = []
    """Whether these are written depends on the records, so its rule cannot declare them."""

    @property
    def produces_records(self) -> bool:
        return self.stage in ("measure", "predict")


def get_output_directory(manifest: Manifest) -> str:
    return f"results/{manifest.name}"


def build_jobs(manifest: Manifest, batch_size: int, has_reference: bool) -> dict[str, Job]:
    """Return the jobs by name. With `has_reference`, the report job also writes a comparison."""
    jobs: dict[str, Job] = {}

    def add_job(
        name: str,
        stage: Stage,
        experiment: str | None,
        labels: list[str],
        files: list[str],
        optional_files: Sequence[str] = (),
    ) -> None:
        while name in jobs:  # e.g. the second batch of `a`, and an experiment named `a_2`
            name += "_"
        directory = get_output_directory(manifest)
        jobs[name] = Job(
            name=name,
            stage=stage,
            experiment=experiment,
            labels=labels,
            outputs=[f"{directory}/{file}" for file in files if file not in optional_files],
            optional_outputs=[f"{directory}/{file}" for file in optional_files],
        )

    experiment_labels, sweeps = defaultdict(list), defaultdict(list)
    for entry in manifest.scenarios:
        experiment_labels[entry.experiment].append(entry.label)
        sweeps[entry.experiment, entry.method, entry.scale, entry.gpu].append(entry)
    # One worker runs a whole batch, so that its scenarios share the import of torch.
    for (experiment, method, scale, gpu), entries in sweeps.items():
        stage: Stage = "measure" if method == "measured" else "predict"
        name = f"measure_{experiment}" if stage == "measure" else f"predict_{experiment}_{scale}"
        name += f"_{gpu}" if gpu and manifest.experiments[experiment].gpus else ""
        for number, batch in enumerate(batched(entries, batch_size), 1):
            suffix = f"_{number}" if len(entries) > batch_size else ""
            labels = [entry.label for entry in batch]
            add_job(name + suffix, stage, experiment, labels, [entry.path for entry in batch])
    labels = [entry.label for entry in manifest.scenarios]
    add_job("aggregate", "aggregate", None, labels, [MANIFEST_NAME, *outputs.CSV_FILES])
    for experiment, names in outputs.list_figure_names(manifest).items():
        optional_names = outputs.list_optional_figure_names(manifest, experiment)
        files = map(outputs.list_figure_files, (names, optional_names))
        add_job(f"plot_{experiment}", "plot", experiment, experiment_labels[experiment], *files)
    comparison_files = [outputs.COMPARISON_FILE] if has_reference else []
    add_job("report", "report", None, labels, [*outputs.REPORT_FILES, *comparison_files])
    return jobs


def build_shorthands(jobs: dict[str, Job]) -> dict[str, list[str]]:
    """Map `<stage>` and `<stage>_<experiment>` to the outputs of all the matching `jobs`."""
    shorthands: dict[str, list[str]] = defaultdict(list)
    for job in jobs.values():
        for name in (job.stage, f"{job.stage}_{job.experiment}") if job.experiment else ():
            if name not in jobs:
                shorthands[name] += job.outputs
    return dict(shorthands)

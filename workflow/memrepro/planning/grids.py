"""Turns a config into scenarios. A pure function of the config and the workloads' signatures."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from memrepro.common.files import hash_json
from memrepro.config import gpu_catalog, secrets
from memrepro.config.launch_commands import parse_workload
from memrepro.errors import UserError, format_unknown_name, reject_misspelling
from memrepro.schema import parameters
from memrepro.schema.config import Experiment, Grid, Scale
from memrepro.schema.data import Device, Method, ParameterValue
from memrepro.schema.run import ManifestEntry
from memrepro.schema.scenario import Scenario

PlannedScenario = tuple[ManifestEntry, Scenario]
_Sweep = tuple[Method, Scale, str | None]
"""The method, the scale and the GPU to predict for."""


def _get_grid(experiment: Experiment, scale: Scale) -> Grid:
    return experiment.params | (experiment.paper if scale == "paper" else experiment.small)


def _get_change_axis(experiment: Experiment) -> Grid:
    """A swept `apply` is a parameter of the manifest's entries, but never reaches the workload."""
    return {"apply": list(experiment.apply)} if len(experiment.apply) > 1 else {}


def _list_sweeps(experiment: Experiment, scale: Scale, run_gpu: str | None) -> list[_Sweep]:
    """`run_gpu` is the catalog GPU that models the run's device, or None for the CPU."""
    sweeps: list[_Sweep] = []
    if experiment.predict != "only":
        sweeps.append(("measured", scale, None))
    has_cross_check = (
        experiment.predict is True and experiment.test == "peak" and (run_gpu or scale != "paper")
    )
    if has_cross_check:
        sweeps.append(("predicted", scale, run_gpu))
    if experiment.predict and experiment.gpus:
        sweeps += [("predicted", "paper", gpu) for gpu in experiment.gpus]
    elif experiment.predict and not (
        has_cross_check
        and (scale == "paper" or (not experiment.gpu and experiment.small == experiment.paper))
    ):
        sweeps.append(("predicted", "paper", experiment.gpu))
    return list(dict.fromkeys(sweeps))


def plan_scenarios(
    experiments: Mapping[str, Experiment], scale: Scale, device: Device, twin: str | None = None
) -> list[PlannedScenario]:
    """Expand `experiments`. `twin` is the catalog name of the run's GPU, for predictions."""
    is_cuda = device == "cuda"
    sweeps = {
        name: _list_sweeps(experiment, scale, (twin or experiment.gpu) if is_cuda else None)
        for name, experiment in experiments.items()
    }
    grids = (
        _get_grid(experiments[name], sweep[1]) | _get_change_axis(experiments[name])
        for name in sweeps
        for sweep in sweeps[name]
    )
    parameters.check_scenario_count(sum(map(parameters.count_combinations, grids)))
    planned: list[PlannedScenario] = []
    for name, experiment in experiments.items():
        try:
            _validate_experiment(experiment)
            planned += _iter_scenarios(name, experiment, sweeps[name], device)
        except UserError as error:
            raise UserError(f"config: experiments.{name}: {error}") from None
    return planned


def _validate_experiment(experiment: Experiment) -> None:
    for gpu in filter(None, [experiment.gpu, *experiment.gpus]):
        gpu_catalog.get_gpu(gpu)
    if experiment.gpus and not experiment.predict:
        raise UserError("`gpus` are the GPUs to predict for. Set `predict` too.")
    grid = experiment.params | experiment.small | experiment.paper
    if "apply" in grid and _get_change_axis(experiment):
        raise UserError("`apply` is swept as an option, so no parameter can have that name.")
    if experiment.x and experiment.x not in grid:
        raise UserError(f"x: {format_unknown_name('parameter', experiment.x, grid)}")
    variants = grid.get("variant")
    # A sweep may omit its baseline, so only a likely misspelling is an error.
    if experiment.baseline and isinstance(variants, list):
        reject_misspelling("baseline", experiment.baseline, variants)
    if experiment.predict and experiment.test == "leak" and not (experiment.gpu or experiment.gpus):
        raise UserError(
            "a leak test can be predicted only for a GPU. Set `gpu`, or remove `predict`."
        )
    for path in experiment.inputs:
        if not Path(path).exists():
            raise UserError(f"inputs: {path} does not exist.")


def _iter_scenarios(
    name: str, experiment: Experiment, sweeps: list[_Sweep], device: Device
) -> Iterator[PlannedScenario]:
    command = parse_workload(experiment.workload)
    workload = Path(os.path.normpath(command.file or command.target))
    signature = parameters.parse_signature(workload) if command.file else None
    args = (experiment.args or []) if command.is_script(experiment.args) else None
    signature = signature if args is None else None
    may_use_gpu = parameters.may_use_gpu(workload, signature)
    if experiment.gpus and not may_use_gpu:
        raise UserError(f"gpus: {workload} neither takes `device` nor names cuda.")
    for method, scale, sweep_gpu in sweeps:
        grid, gpu = _get_grid(experiment, scale), sweep_gpu if may_use_gpu else None
        on_gpu = gpu or (method == "measured" and device == "cuda" and may_use_gpu)
        is_configured_gpu = gpu and gpu == experiment.gpu and not experiment.gpus
        update = {"gpu": gpu, "gpu_memory": experiment.gpu_memory if is_configured_gpu else None}
        options = experiment.extract_options().model_copy(update=update)
        change_axis = _get_change_axis(experiment)
        swept = sorted(
            (key for key, values in (grid | change_axis).items() if isinstance(values, list)),
            key=lambda key: (key != "variant", key),
        )
        combinations = [
            params | changes
            for params in secrets.expand_grid(grid, signature, experiment.secrets)
            for changes in parameters.expand_grid(change_axis, None)
        ]
        suffix = f".predicted-{scale}" if method == "predicted" else ""
        suffix += f"-{gpu}" if gpu and experiment.gpus else ""
        for params, stem in zip(combinations, _generate_names(combinations, swept), strict=True):
            stem += suffix
            entry = ManifestEntry(
                experiment=name, name=stem, method=method, scale=scale, params=params, gpu=gpu
            )
            params = dict(params)
            changes = params.pop("apply") if change_axis else next(iter(experiment.apply), None)
            scenario = Scenario(
                workload=str(workload),
                launch=command.launch,
                # With the defaults, so that setting one explicitly keeps the key.
                params=secrets.get_public_defaults(signature) | params if signature else params,
                args=args,
                test=experiment.test,
                method=method,
                device="cuda" if on_gpu else "cpu",
                options=options.select_changes(None if changes is None else str(changes)),
                gpu_spec=gpu_catalog.get_gpu(gpu) if gpu else None,
                inputs=sorted([*experiment.inputs, *filter(None, [command.config_file])]),
            )
            yield entry, scenario


def _generate_names(combinations: list[dict[str, ParameterValue]], swept: list[str]) -> list[str]:
    """Name files after the `swept` values. A sanitized or duplicate name gets a hash."""

    def format_name(params: dict[str, ParameterValue]) -> str:
        parts = [f"{params[key]}" if key == "variant" else f"{key}={params[key]}" for key in swept]
        name = "-".join(parts) if parts else "default"
        sanitized = re.sub(r"^\W|^$|[^\w.=+-]|\.predicted", "_", name, flags=re.ASCII)[:120]
        return sanitized if sanitized == name else f"{sanitized}-{hash_json(params)[:8]}"

    names = list(map(format_name, combinations))
    name_counts = Counter(map(str.lower, names))  # some file systems ignore case
    return [
        stem if name_counts[stem.lower()] == 1 else f"{stem}-{hash_json(params)[:8]}"
        for stem, params in zip(names, combinations, strict=True)
    ]

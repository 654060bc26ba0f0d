"""Runs one workload's sweep without the workflow: in this Python, or in a project's image."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from memrepro.common.files import PROJECT_DIRECTORY
from memrepro.config import gpu_catalog, secrets
from memrepro.config.launch_commands import expand_launch_command, parse_workload
from memrepro.config.loader import validate_model
from memrepro.errors import UserError
from memrepro.host.machine import choose_device, count_usable_cores
from memrepro.provision import cuda_stub, datasets, launcher
from memrepro.provision.mounts import find_mount_directories, find_scenario_mounts
from memrepro.provision.requirements import (
    check_torch,
    find_required_datasets,
    get_gpu_requirements,
)
from memrepro.runner import snapshots, workers
from memrepro.runner.largest import find_largest, get_start_value
from memrepro.schema import parameters
from memrepro.schema.changes import NO_CHANGES
from memrepro.schema.config import Experiment, Grid
from memrepro.schema.data import Device
from memrepro.schema.options import Settings
from memrepro.schema.scenario import Outcome, Scenario, Sweep

CommandName = Literal["measure", "predict", "leak"]
SendSweep = Callable[[Sweep], Iterator[Outcome]]


def get_default_image() -> str:
    """The default image in the `.venv` that `./reproduce` creates; `none` in any other Python."""
    return "cuda13" if Path(sys.prefix, "memrepro.stamp").exists() else "none"


def run_sweep(
    command: CommandName,
    workload: str | Path,
    grid: Grid,
    options: Mapping[str, Any],
    largest: str | None = None,
    args: list[str] | None = None,
    cores: int | None = None,
    snapshot: Path | None = None,
) -> Iterator[tuple[Scenario, Outcome]]:
    """Run each scenario of `grid` with the unvalidated `options`, on at most `cores` cores.

    `workload` is a file or a launch command.
    With `largest`, yield for each the trial at the largest value of that parameter that fits.
    """
    with open_sweep(command, workload, grid, options, largest, args) as (scenarios, send_sweep):
        if snapshot:
            scenarios = snapshots.request_snapshot(scenarios, snapshot)
        results: Iterator[tuple[Scenario, Outcome]]
        if largest:
            run_one = partial(run_scenario, send_sweep)
            results = (find_largest(run_one, scenario, largest) for scenario in scenarios)
        else:
            outcomes = send_sweep(Sweep(scenarios=scenarios, cores=cores or count_usable_cores()))
            results = zip(scenarios, outcomes, strict=True)
        for scenario, outcome in results:
            yield scenario, snapshots.write_snapshot(outcome, snapshot) if snapshot else outcome


def run_scenario(send_sweep: SendSweep, scenario: Scenario) -> Outcome:
    return next(send_sweep(Sweep(scenarios=[scenario])))


@contextmanager
def open_sweep(
    command: CommandName,
    workload: str | Path,
    grid: Grid,
    options: Mapping[str, Any],
    largest: str | None,
    args: list[str] | None,
) -> Iterator[tuple[list[Scenario], SendSweep]]:
    """Yield the scenarios that `run_sweep` would run, and a worker that can run them or others."""
    gpu_names = gpu_catalog.parse_gpu_names(str(options["gpu"])) if options.get("gpu") else []
    if len(gpu_names) > 1 and options.get("gpu_memory"):
        raise UserError("gpu_memory describes one GPU, so it cannot be given with several.")
    options = {**options, "gpu": gpu_names[0]} if gpu_names else options
    settings = validate_model(Settings, {"image": get_default_image(), **options})
    if settings.image != "none" and not (PROJECT_DIRECTORY / "containers").is_dir():
        raise UserError("an image belongs to a project. Use the memrepro in its .venv.")
    launch_command = parse_workload(str(workload))
    experiment = expand_launch_command(
        Experiment.model_construct(
            workload=str(workload), args=args, **dict(settings.extract_options())
        )
    )
    is_script = launch_command.is_script(args)
    workload = launch_command.file or Path(launch_command.target)
    signature = None if is_script else parameters.parse_signature(workload)
    device = _select_device(command, settings, parameters.may_use_gpu(workload, signature))
    if largest:
        grid = {**grid, largest: get_start_value(largest, grid, signature)}
    experiment, secret_values = secrets.extract_secrets(
        experiment.model_copy(update={"params": grid})
    )
    settings = settings.model_copy(update={"env": settings.env | launch_command.env})
    scenarios = [
        Scenario(
            workload=str(workload),
            launch=launch_command.launch,
            params=params,
            args=(experiment.args or []) if is_script else None,
            test="leak" if command == "leak" else "peak",
            method="predicted" if command == "predict" or settings.gpu else "measured",
            device=device,
            gpu_spec=gpu_catalog.get_gpu(gpu) if gpu else None,
            options=experiment.extract_options()
            .select_changes(changes)
            .model_copy(update={"gpu": gpu}),
        )
        for params in secrets.expand_grid(experiment.params, signature, experiment.secrets)
        for changes in settings.apply or [NO_CHANGES]
        for gpu in [*gpu_names] or [None]  # type: ignore[list-item]
    ]
    check_torch(settings.image, scenarios)
    for name, directory in find_required_datasets(scenarios).items():
        datasets.download_dataset(name, directory, settings.data_url)
    with _open_worker(settings, scenarios, device, os.environ | secret_values) as send_sweep:
        yield scenarios, send_sweep


def _select_device(command: CommandName, settings: Settings, may_use_gpu: bool) -> Device:
    if settings.gpu:
        gpu_catalog.get_gpu(settings.gpu)
        if command == "measure":
            raise UserError(f"gpu={settings.gpu} is a virtual GPU. Use predict, not measure.")
        if settings.device == "cpu":
            raise UserError("give either a gpu to predict for or device=cpu, not both.")
        return "cuda"
    if settings.gpu_memory:
        raise UserError("gpu_memory needs a GPU to predict for. Name it with --gpu.")
    on_cpu = command == "predict" or (settings.device == "auto" and not may_use_gpu)
    requirements = get_gpu_requirements(PROJECT_DIRECTORY, settings.image)
    return choose_device("cpu" if on_cpu else settings.device, requirements)


@contextmanager
def _open_worker(
    settings: Settings, scenarios: list[Scenario], device: Device, environment: Mapping[str, str]
) -> Iterator[SendSweep]:
    """Yield a function that runs a sweep in a worker, with secrets from `environment`."""
    mounts = [] if settings.image == "none" else find_scenario_mounts(scenarios)
    if settings.gpu:
        mounts, stub_env = [*mounts, cuda_stub.ensure_stub()], cuda_stub.get_environment()
        command, env = launcher.build_worker_command(settings, mounts, False, stub_env)
    else:
        command, env = launcher.build_worker_command(settings, mounts, device == "cuda")

    def send_sweep(sweep: Sweep) -> Iterator[Outcome]:
        expanded = [
            secrets.expand_references(scenario, environment) for scenario in sweep.scenarios
        ]
        worker.write_line(sweep.model_copy(update={"scenarios": expanded}).model_dump_json())
        for scenario in sweep.scenarios:
            if not (line := worker.read_line()):
                launcher.raise_worker_exit_error(settings.image, worker.process.wait())
            yield secrets.redact_outcome(Outcome.model_validate_json(line), scenario, environment)

    with workers.acquire_worker(command, env, scenarios[0]) as worker:
        yield send_sweep


def rebuild_report(run_directory: Path) -> None:
    image, run_directory = get_default_image(), run_directory.resolve()
    mounts = find_mount_directories([run_directory])
    command, env = launcher.build_worker_command(Settings(image=image), mounts, gpu=False)
    if status := subprocess.call([*command, "memrepro.report.rebuild", run_directory], env=env):
        launcher.raise_worker_exit_error(image, status)

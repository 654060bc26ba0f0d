"""The side effects of a run: the project lock, the plan file, the environment and the summary."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memrepro.cache.state import lock_project
from memrepro.common.files import PROJECT_DIRECTORY, write_atomic
from memrepro.dag import setup_parts, staleness
from memrepro.dag.planner import build_plan
from memrepro.dag.run_plan import PLAN_PATH, JobSummary, RunPlan, get_summary_path, read_plan
from memrepro.dag.run_spec import RunSpec
from memrepro.dag.snakemake_api import Invocation
from memrepro.errors import UserError
from memrepro.planning.manifest import get_current_commit
from memrepro.provision import apptainer, network
from memrepro.provision.cache import log_status
from memrepro.provision.mounts import find_scenario_mounts


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print the error and exit with status 2. Snakemake would print a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        log_status(f"error: {error}")
        os._exit(2)


@exit_on_error()
def start_run(spec: RunSpec, invocation: Invocation) -> RunPlan:
    """Lock the project, plan the run, force its stale jobs and export the jobs' environment."""
    plan = _start_main_process(spec, invocation) if invocation.is_main else read_plan()
    for experiment, values in spec.secrets.items():
        for name, variable in spec.get_secret_variables(experiment).items():
            os.environ[variable] = values[name]
    if invocation.executes_jobs and spec.config.image != "none":
        os.environ.update(network.prepare_download_env())
    if plan.software.contained:
        binary = apptainer.get_apptainer_path(PROJECT_DIRECTORY)
        os.environ["PATH"] = f"{binary.parent}{os.pathsep}{os.environ['PATH']}"
        mounts = find_scenario_mounts(spec.scenarios.values()) + network.list_cache_mounts()
        apptainer.apply_container_env(mounts, gpu=spec.manifest.device == "cuda")
    return plan


def _start_main_process(spec: RunSpec, invocation: Invocation) -> RunPlan:
    if invocation.executes_jobs:
        atexit.register(lock_project().release)
    forced_files = invocation.get_forced_files(list(spec.shorthands.values()))
    plan = build_plan(spec, invocation, forced_files)
    cached_records = staleness.find_cached_records(plan)
    stale_jobs = staleness.find_stale_jobs(plan, cached_records)
    invocation.force_files(forced_files | {job.outputs[0] for job in stale_jobs})
    commit = get_current_commit() if stale_jobs and invocation.executes_jobs else None
    stale_names = {job.name for job in stale_jobs}
    plan = plan.model_copy(update={"stale_jobs": stale_names, "commit": commit})
    if invocation.is_dry_run:
        atexit.register(_log_pending_scenarios, plan, invocation, cached_records)
    elif invocation.executes_jobs:
        if plan.software.contained:
            apptainer.ensure_apptainer(PROJECT_DIRECTORY)  # Snakemake needs it before any rule runs
        for part, marker in spec.setup_markers.items():
            if not setup_parts.is_ready(part, spec.config.image):
                Path(marker).unlink(missing_ok=True)
        if "report" in plan.stale_jobs:  # with --touch, the job succeeds without replacing it
            plan.conclusion_path.unlink(missing_ok=True)
        write_atomic(PLAN_PATH, plan.model_dump_json())
        atexit.register(_finish_run, plan, invocation)
    return plan


def _list_requested_labels(plan: RunPlan, invocation: Invocation) -> list[str]:
    outputs = invocation.get_dag_outputs()
    return [label for label in plan.scenarios if str(plan.get_record_path(label)) in outputs]


def _log_pending_scenarios(plan: RunPlan, invocation: Invocation, cached: dict[str, Path]) -> None:
    labels = [label for label in _list_requested_labels(plan, invocation) if label not in cached]
    for label in labels:
        log_status(f"would measure {label}")
    log_status(f"would measure {len(labels)} in all")


@exit_on_error()
def _finish_run(plan: RunPlan, invocation: Invocation) -> None:
    """Remove the failure placeholders, and print the summary if every job ran."""
    paths = filter(Path.exists, map(get_summary_path, plan.jobs.values()))
    summaries = [JobSummary.model_validate_json(path.read_bytes()) for path in paths]
    failed_labels = [label for summary in summaries for label in summary.failed_labels]
    for label in failed_labels:
        plan.get_record_path(label).unlink(missing_ok=True)
    if not invocation.has_succeeded():
        return
    measured_count = sum(len(summary.measured_labels) for summary in summaries)
    uncached_count = measured_count + len(failed_labels)
    reused_count = len(_list_requested_labels(plan, invocation)) - uncached_count
    is_requested = plan.jobs["report"].outputs[0] in invocation.get_dag_outputs()
    if (is_requested or not plan.stale_jobs) and plan.conclusion_path.exists():
        status = plan.conclusion_path.read_text()
        failure = "failed, and the report marks them as missing"
    else:
        status = f"The report in {plan.output_directory}/ is not up to date. A full run builds it."
        failure = "failed"
    print(f"measured {measured_count}, reused {reused_count}\n{status}", flush=True)
    if failed_labels:
        raise UserError(f"{len(failed_labels)} {failure}: {', '.join(failed_labels[:10])}")

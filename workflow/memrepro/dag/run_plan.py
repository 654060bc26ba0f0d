"""The plan that the main process writes for a run's jobs, and the summaries they write back."""

from pathlib import Path

from memrepro.cache.keys import Software
from memrepro.cache.state import STATE_DIRECTORY, WORK_DIRECTORY
from memrepro.dag.graph import Job, get_output_directory
from memrepro.errors import UserError
from memrepro.host.bootstrap import IMAGE_LABEL_PATH
from memrepro.host.machine import GpuRequirements
from memrepro.schema.data import FrozenModel
from memrepro.schema.run import Manifest, get_record_path
from memrepro.schema.scenario import Scenario

PLAN_PATH = WORK_DIRECTORY / "plan.json"


class RunPlan(FrozenModel):
    manifest: Manifest
    """Its entries have no `sha256` yet."""
    scenarios: dict[str, Scenario]
    """By label."""
    jobs: dict[str, Job]
    software: Software
    reference: Path | None
    gpu_requirements: GpuRequirements | None
    data_url: str | None
    commit: str | None = None
    forced_labels: set[str] = set()
    """The scenarios to run even if the store has their records."""
    stale_jobs: set[str] = set()
    cluster_id: str | None = None
    """On a cluster, the hash of the settings that select its nodes."""
    owner_pid: int | None = None
    """The Snakemake process, if the jobs run on its machine. They exit when it does."""

    @property
    def output_directory(self) -> Path:
        return Path(get_output_directory(self.manifest))

    @property
    def conclusion_path(self) -> Path:
        """The last lines of a run. The report job stores them, as a later run may skip that job."""
        return STATE_DIRECTORY / "stamps" / self.manifest.name / "conclusion.txt"

    def get_record_path(self, label: str) -> Path:
        return self.output_directory / get_record_path(label)


class JobSummary(FrozenModel):
    """The outcome of a measure or predict job, for the run's summary."""

    measured_labels: list[str] = []
    failed_labels: list[str] = []


class FailurePlaceholder(FrozenModel):
    """Replaces a failed scenario's record during the run, since a job must write every output."""

    error: str


def get_summary_path(job: Job) -> Path:
    return WORK_DIRECTORY / "summaries" / f"{job.name}.json"


def read_plan() -> RunPlan:
    return RunPlan.model_validate_json(PLAN_PATH.read_bytes())


def load_job(name: str) -> tuple[RunPlan, Job]:
    """Return the plan and its job `name`. Raise `UserError` outside the plan's image."""
    plan, label_path = read_plan(), Path(IMAGE_LABEL_PATH)
    is_in_image = label_path.exists() and plan.software.libraries in label_path.read_text()
    if plan.manifest.image != "none" and not is_in_image:
        raise UserError(
            f"this job is not running in the image {plan.manifest.image}. "
            "Pass --use-singularity, or set image=none."
        )
    return plan, plan.jobs[name]

"""Finds the jobs that must run, by file content.

Snakemake's own triggers use modification times, and miss changes such as an edited import.
"""

import json
from pathlib import Path

from memrepro.cache.keys import list_code_files
from memrepro.cache.state import STATE_DIRECTORY
from memrepro.cache.store import RecordStore
from memrepro.common.files import PACKAGE_DIRECTORY, hash_files, hash_json, write_atomic
from memrepro.dag.graph import Job
from memrepro.dag.run_plan import RunPlan
from memrepro.engine.filesystem.fingerprints import compute_fingerprint
from memrepro.host.machine import Machine
from memrepro.report.outputs import COMPARISON_FILE, FIGURE_GLOBS, assign_variant_colors
from memrepro.schema.run import MANIFEST_NAME

_REPORTING_CODE = (
    *("analysis", "report", "dag", "formatting", "schema", "common"),
    "config/claim_fields.py",
)


def find_cached_records(plan: RunPlan) -> dict[str, Path]:
    """Map each label to its reusable record in the store, if it has one."""
    store = RecordStore(plan.software)
    # A login node cannot inspect the compute nodes, so it uses those that earlier jobs registered.
    nodes = _list_known_nodes(plan) if plan.cluster_id else [None]
    records = {}
    for label, scenario in plan.scenarios.items():
        paths = [path for node in nodes if (path := store.find_record(scenario, node))]
        if paths and label not in plan.forced_labels:
            output_hash = _hash_record(plan, label) if len(paths) > 1 else None
            records[label] = next((path for path in paths if path.stem == output_hash), paths[0])
    return records


def _hash_record(plan: RunPlan, label: str) -> str:
    return compute_fingerprint(str(plan.get_record_path(label)))


def register_node(plan: RunPlan, machine: Machine) -> None:
    text = machine.model_dump_json()
    write_atomic(STATE_DIRECTORY / "nodes" / str(plan.cluster_id) / f"{hash_json(text)}.json", text)


def _list_known_nodes(plan: RunPlan) -> list[Machine | None]:
    files = sorted((STATE_DIRECTORY / "nodes" / str(plan.cluster_id)).glob("*.json"))
    return [Machine.model_validate_json(file.read_bytes()) for file in files]


def find_stale_jobs(plan: RunPlan, cached_records: dict[str, Path]) -> list[Job]:
    """Return the jobs whose records differ from `cached_records`, or whose stamp is outdated."""
    hashes = {label: _hash_record(plan, label) for label in plan.scenarios}
    current_labels = {label for label, path in cached_records.items() if path.stem == hashes[label]}
    code_digest = _hash_reporting_code()

    def is_stale(job: Job) -> bool:
        if not current_labels.issuperset(job.labels):
            return True
        if job.produces_records:
            return False
        if job.stage == "aggregate" and find_orphaned_outputs(plan):
            return True
        if job.stage == "report" and not plan.conclusion_path.exists():
            return True
        path = _get_stamp_path(plan, job)
        stamp = _compute_stamp(plan, job, hashes, code_digest)
        return not path.exists() or path.read_text() != stamp

    return list(filter(is_stale, plan.jobs.values()))


def find_orphaned_outputs(plan: RunPlan) -> list[Path]:
    """Return the records and figures in the output directory that no job of `plan` writes."""
    outputs = {
        output for job in plan.jobs.values() for output in job.outputs + job.optional_outputs
    }
    patterns = ("scenarios/*/*.json", *FIGURE_GLOBS, COMPARISON_FILE)
    paths = (path for pattern in patterns for path in plan.output_directory.glob(pattern))
    return [path for path in paths if str(path) not in outputs]


def write_stamp(plan: RunPlan, job: Job) -> None:
    """Record the hashes of the inputs and outputs of a reporting `job`."""
    hashes = {label: _hash_record(plan, label) for label in job.labels}
    stamp = _compute_stamp(plan, job, hashes, _hash_reporting_code())
    write_atomic(_get_stamp_path(plan, job), stamp)


def _hash_reporting_code() -> str:
    return hash_files(PACKAGE_DIRECTORY, list_code_files(_REPORTING_CODE))


def _get_stamp_path(plan: RunPlan, job: Job) -> Path:
    return STATE_DIRECTORY / "stamps" / plan.manifest.name / f"{job.name}.json"


def _compute_stamp(plan: RunPlan, job: Job, hashes: dict[str, str], code_digest: str) -> str:
    manifest = plan.manifest
    settings: list[object] = [manifest.model_dump_json()]
    if job.experiment:
        experiments = {job.experiment: manifest.experiments[job.experiment]}
        entries = [entry for entry in manifest.scenarios if entry.experiment == job.experiment]
        subset = manifest.model_copy(update={"experiments": experiments, "scenarios": entries})
        colors = assign_variant_colors(manifest)[job.experiment]
        settings = [subset.model_dump_json(exclude={"claims", "citation"}), colors]
    elif job.stage == "report" and plan.reference:
        settings.append(compute_fingerprint(str(plan.reference / MANIFEST_NAME)))
    record_hashes = [hashes[label] for label in job.labels]
    input_hash = hash_json([settings, record_hashes, code_digest, plan.software.libraries])
    paths = job.outputs + job.optional_outputs
    return json.dumps([input_hash, {path: compute_fingerprint(path) for path in paths}])

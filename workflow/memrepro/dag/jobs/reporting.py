"""The jobs that turn records into tables, figures and the HTML report."""

import hashlib
import os
import threading
import time
from contextlib import suppress

import psutil
from pydantic import ValidationError

from memrepro.analysis.results import list_results
from memrepro.cache.input_validation import check_consistent_inputs, format_weight_mismatches
from memrepro.common.files import write_atomic
from memrepro.dag import staleness
from memrepro.dag.graph import Job
from memrepro.dag.run_plan import FailurePlaceholder, RunPlan, load_job
from memrepro.host.machine import is_alive
from memrepro.schema.record import Record
from memrepro.schema.run import MANIFEST_NAME, ManifestEntry, Run, load_run, parse_record


def main(job_name: str) -> None:
    plan, job = load_job(job_name)
    if plan.owner_pid:
        owner = psutil.Process(plan.owner_pid)
        threading.Thread(target=_exit_with_owner, args=[owner], daemon=True).start()
    run = _read_run(plan, job)
    records = _list_records(run)
    check_consistent_inputs(records)
    # Each stage imports only its own libraries, which are slow to load.
    if job.stage == "aggregate":
        from memrepro.report.aggregate import write_csv_files

        _remove_orphaned_outputs(plan)
        entries = [entry for entry, _ in run.results]
        manifest = plan.manifest.model_copy(update={"scenarios": entries})
        text = manifest.model_dump_json(indent=1) + "\n"
        write_atomic(plan.output_directory / MANIFEST_NAME, text)
        write_csv_files(run, plan.output_directory)
    elif job.experiment:
        from memrepro.report.figures.plot import write_figures

        write_figures(run, job.experiment, plan.output_directory)
    else:
        from memrepro.report.build import write_report

        verdict_lines = write_report(run, plan.output_directory, plan.reference)
        write_atomic(
            plan.conclusion_path, "\n".join([_describe_outputs(plan, run), *verdict_lines])
        )
        if plan.reference and any(record.models for record in records):
            for line in format_weight_mismatches(records, _list_records(load_run(plan.reference))):
                print(f"warning: {line}")
    staleness.write_stamp(plan, job)
    print(*(f"Wrote {output}" for output in job.outputs), sep="\n")


def _describe_outputs(plan: RunPlan, run: Run) -> str:
    methods = [result.entry.method for result in list_results(run) if result.has_result]
    count = methods.count("predicted")
    note = f" ({count} of the {len(methods)} results are predictions)" if count else ""
    return f"The results are in {plan.output_directory}/{note}. Open report.html there."


def _list_records(run: Run) -> list[Record]:
    return [record for _, record in run.results if record]


def _read_run(plan: RunPlan, job: Job) -> Run:
    def read_result(entry: ManifestEntry) -> tuple[ManifestEntry, Record | None]:
        path = plan.get_record_path(entry.label)
        data = path.read_bytes()
        if data.startswith(b'{"error"'):
            with suppress(ValidationError):
                error = FailurePlaceholder.model_validate_json(data).error
                return entry.model_copy(update={"error": error}), None
        sha256 = hashlib.sha256(data).hexdigest()
        return entry.model_copy(update={"sha256": sha256}), parse_record(data, path)

    labels = set(job.labels)
    entries = [entry for entry in plan.manifest.scenarios if entry.label in labels]
    return Run(plan.manifest, list(map(read_result, entries)))


def _remove_orphaned_outputs(plan: RunPlan) -> None:
    for path in staleness.find_orphaned_outputs(plan):
        path.unlink()
        if path.parent.parent.name == "scenarios" and not any(path.parent.iterdir()):
            path.parent.rmdir()


def _exit_with_owner(owner: psutil.Process) -> None:
    while is_alive(owner):
        time.sleep(0.1)
    os._exit(1)

"""Loads the output of `--json` as a run, so that `memrepro compare` can read it."""

import re
from pathlib import Path, PurePath

from memrepro.analysis.results import format_param_key, make_param_key
from memrepro.errors import UserError
from memrepro.schema.changes import format_changes
from memrepro.schema.config import Citation
from memrepro.schema.record import Record
from memrepro.schema.run import (
    MAX_JSON_BYTES,
    Manifest,
    ManifestEntry,
    Run,
    check_json_size,
    parse_record,
)


def load_printed_run(path: Path) -> Run:
    """`path` is a file with one JSON record per line."""
    entries: dict[str, ManifestEntry] = {}
    records = []
    with path.open("rb") as stream:
        lines = iter(lambda: stream.readline(MAX_JSON_BYTES + 1), b"")
        for line_number, line in enumerate(lines, 1):
            source = f"{path}, line {line_number},"
            if check_json_size(line, source).strip():
                records.append(parse_record(line, source))
    if not records:
        raise UserError(f"{path} contains no record. Did the command that wrote it fail?")
    for entry in map(_make_manifest_entry, records):
        if entries.setdefault(entry.path, entry) is not entry:
            raise UserError(f"{path} contains {entry.label} twice. Remove one of the records.")
    manifest = Manifest(
        name=str(path),
        scale="small",
        device=records[0].environment.device,
        image=records[0].environment.image,
        experiments={},
        claims={},
        citation=Citation(),
        scenarios=list(entries.values()),
    )
    return Run(manifest, list(zip(entries.values(), records, strict=True)))


def _make_manifest_entry(record: Record) -> ManifestEntry:
    # Only the file name identifies a workload, since two checkouts have different directories.
    workload = re.sub(r"\W", "_", PurePath(record.workload).stem)[:70]
    params = record.params | ({"args": " ".join(record.args)} if record.args else {})
    if record.changes:
        params["apply"] = format_changes({name: r.count for name, r in record.changes.items()})
    gpu = record.environment.gpu if record.method == "predicted" else None
    name = format_param_key(make_param_key(params, params)) or "default"
    return ManifestEntry(
        experiment=f"{workload}.leak" if record.test == "leak" else workload,
        name=f"{name} (predicted for {gpu or 'a CPU'})" if record.method == "predicted" else name,
        method=record.method,
        scale="small",
        params=params,
        gpu=gpu,
    )

"""Packs a run, and everything needed to repeat it, into one deterministic ZIP."""

import gzip
import hashlib
import io
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path

from memrepro.bundle import metadata, privacy
from memrepro.bundle.citation import normalize_citation
from memrepro.bundle.seal import (
    BLANK_SEAL,
    CHECKSUMS_NAME,
    MAX_FILE_COUNT,
    MAX_INDEX_BYTES,
    format_checksums,
    write_seal,
)
from memrepro.bundle.skeleton import EXECUTABLE, find_files, find_skeleton_files
from memrepro.common import repository
from memrepro.common.files import CONFIG_NAMES, hash_file
from memrepro.config.launch_commands import parse_workload
from memrepro.engine.filesystem.fingerprints import (
    ABSENT,
    TORCH_HOME_PREFIX,
    compute_fingerprint,
    describe_file,
    is_description,
)
from memrepro.errors import UserError
from memrepro.provision import datasets
from memrepro.provision.cache import log_status
from memrepro.provision.image import compute_image_id, ensure_image, get_archive_path
from memrepro.report import outputs
from memrepro.schema.run import MANIFEST_NAME, Run, get_reference_path, load_run

ARCHIVE_ROOT = "memrepro-artifact"
_REPORT_PATTERNS = (
    *outputs.FIGURE_GLOBS,
    *outputs.CSV_FILES,
    *outputs.REPORT_FILES,
    outputs.COMPARISON_FILE,
)
_LICENSE_PATTERNS = (
    *(
        f"{name}{suffix}"
        for name in ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]", "COPYING", "NOTICE", "UNLICENSE")
        for suffix in ("", ".md", ".rst", ".txt", ".LESSER", "-[A-Z]*")
    ),
    "LICENSES/*.txt",
)
_CHUNK_BYTES, _OVERLAP_BYTES = 2**23, 2**14
_INDEX_ENTRY_BYTES = 96  # exceeds a checksum line or a ZIP directory entry, without the name
_RERUN_HINT = "Run the workflow again, then bundle."


def write_bundle(project: Path, run_directory: Path, output: Path, with_image: bool) -> None:
    project, run = project.resolve(), load_run(run_directory)
    manifest = run.manifest
    _check_image(project, run, with_image)
    results = find_files(run_directory, (MANIFEST_NAME, *_REPORT_PATTERNS))
    results |= {entry.path: run_directory / entry.path for entry, record in run.results if record}
    reference = get_reference_path(Path("results"), manifest.scale, manifest.device)
    inputs = _collect_inputs(project, run)
    # A workload may have a config.yaml of its own.
    config_name = CONFIG_NAMES[0 if CONFIG_NAMES[-1] in inputs else -1]
    licenses = find_files(project, _LICENSE_PATTERNS)
    citation = normalize_citation(manifest.citation, _read_declared_license(project))
    files: dict[str, Path | bytes] = {
        **find_skeleton_files(project),
        **licenses,
        **inputs,
        **{f"{reference}/{name}": path for name, path in results.items()},
        **metadata.generate_metadata_files(run, citation, config_name, list(licenses)),
    }
    _check_index_size(files)
    secrets = {name for experiment in manifest.experiments.values() for name in experiment.secrets}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", output.parent) as directory:
            temporary_path = Path(directory, "bundle.zip")
            with zipfile.ZipFile(temporary_path, "w") as archive:
                check_privacy = privacy.create_privacy_check(project, secrets)
                checksums = _add_files(archive, files, check_privacy)
                if with_image:
                    name = get_archive_path(project, manifest.image).relative_to(project).as_posix()
                    image = ensure_image(project, manifest.image)
                    checksums[name] = _add_image(archive, name, image, Path(directory, "image"))
                archive.writestr(_create_member(CHECKSUMS_NAME), format_checksums(checksums))
                archive.comment = BLANK_SEAL
            write_seal(temporary_path)
            temporary_path.replace(output)
    except OSError as error:
        message = f"Could not write {output}: {error}. Check the path and the disk."
        raise UserError(message) from None


def _read_declared_license(project: Path) -> object:
    keys = ("project", "license")
    return repository.read_pyproject(project, *keys, "text") or repository.read_pyproject(
        project, *keys
    )


def _check_index_size(names: Collection[str]) -> None:
    """Apply the limits of `verify_bundle`. 2 entries are reserved for checksums and the image."""
    index_bytes = sum(_INDEX_ENTRY_BYTES + len(name.encode()) for name in names)
    if len(names) + 2 > MAX_FILE_COUNT or index_bytes > MAX_INDEX_BYTES:
        raise UserError(
            f"the run uses {len(names):,} files, and a bundle is limited to {MAX_FILE_COUNT:,} "
            f"files and an index of {MAX_INDEX_BYTES:,} bytes. Let the workload read an archive."
        )


def _check_image(project: Path, run: Run, with_image: bool) -> None:
    name = run.manifest.image
    if name == "none":
        if with_image:
            raise UserError("This run used image=none, so it has no image to bundle.")
        return
    image_ids = {record.environment.image_id for _, record in run.results if record}
    if image_ids - {None, compute_image_id(project, name)}:
        raise UserError(f"The locks or the recipe of {name} changed after this run. {_RERUN_HINT}")


def _collect_inputs(project: Path, run: Run) -> dict[str, Path]:
    """The workloads and their inputs by name. Raise `UserError` if one changed since `run`."""
    # A workload that failed has no record, and a file that a scenario overwrote has no hash.
    files = (parse_workload(item.workload).file for item in run.manifest.experiments.values())
    recorded_inputs = {(str(file), "") for file in files if file}
    if repository.list_declared_source_roots(project):  # a rerun finds the packages through it
        recorded_inputs.add((repository.PYPROJECT_NAME, ""))
    for record in (record for _, record in run.results if record):
        for name, state in record.inputs.items():
            if state != ABSENT:
                recorded_inputs.add((name, "" if name in record.rewritten else state))
    downloads = {
        datasets.get_directory(name) / file
        for name in datasets.NAMES
        for file in ("", *datasets.FILE_NAMES)
    }
    input_paths, private_names = {}, set()
    for recorded_name, state in sorted(recorded_inputs):
        name = os.path.normpath(recorded_name)
        path = project / name
        has_outside_prefix = recorded_name.startswith(("/", "../", "~"))
        is_outside = has_outside_prefix or not path.resolve().is_relative_to(project)
        is_download = Path(name) in downloads or name.startswith(TORCH_HOME_PREFIX)
        if is_download or (is_outside and is_description(state)):
            continue
        if privacy.is_private(name):
            private_names.add(name)
        elif is_outside:
            raise UserError(
                f"The run read {recorded_name}, which is outside the project or named by an "
                "absolute path, so a bundle could not rerun it. Copy it in and give a relative "
                f"path. {_RERUN_HINT}"
            )
        elif not path.is_dir():  # the files used in a directory are recorded separately
            compute_state = describe_file if is_description(state) else compute_fingerprint
            if not path.is_file() or (state and compute_state(str(path)) != state):
                raise UserError(f"{name} was changed or deleted after the run. {_RERUN_HINT}")
            input_paths[name] = path
    if private_names:
        log_status(f"Left out, as such files hold secrets: {', '.join(sorted(private_names)[:10])}")
    return input_paths


def _create_member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(f"{ARCHIVE_ROOT}/{name}")  # dated 1980, regardless of the file's mtime
    member.external_attr = (stat.S_IFREG | (0o755 if name == EXECUTABLE else 0o644)) << 16
    member.compress_type = zipfile.ZIP_STORED if name.endswith(".gz") else zipfile.ZIP_DEFLATED
    return member


def _add_files(
    archive: zipfile.ZipFile,
    files: dict[str, Path | bytes],
    check_privacy: Callable[[str, bytes], None],
) -> dict[str, str]:
    checksums = {}
    for name, file in sorted(files.items()):
        member, sha256, tail = _create_member(name), hashlib.sha256(), b""
        member.file_size = file.stat().st_size if isinstance(file, Path) else len(file)
        with (
            file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as source,
            archive.open(member, "w") as target,
        ):
            while chunk := source.read(_CHUNK_BYTES):
                check_privacy(name, tail + chunk)  # a private string may span two chunks
                target.write(chunk)
                sha256.update(chunk)
                tail = chunk[-_OVERLAP_BYTES:]
        checksums[name] = sha256.hexdigest()
    return checksums


def _add_image(archive: zipfile.ZipFile, name: str, image: Path, tar_path: Path) -> str:
    """Add the image as a tar file, since many ZIP readers lose symbolic links."""

    def strip_metadata(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        entry.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
        return entry

    log_status("Packing the image, which takes a few minutes.")
    with (
        tar_path.open("wb") as stream,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        tar.add(image, ".", filter=strip_metadata)
    with (
        tar_path.open("rb") as source,
        archive.open(_create_member(name), "w", force_zip64=True) as target,
    ):
        shutil.copyfileobj(source, target)
    return hash_file(tar_path)

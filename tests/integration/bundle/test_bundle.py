import json
import os
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import unpack_bundle

from memrepro.bundle.init import create_project
from memrepro.bundle.pack import ARCHIVE_ROOT, write_bundle
from memrepro.bundle.verify import open_run, verify_bundle
from memrepro.common.files import hash_file, write_atomic
from memrepro.errors import UserError
from memrepro.provision import image
from memrepro.schema.config import Citation, Config, Experiment
from memrepro.schema.record import Environment, Limits, Record
from memrepro.schema.run import MANIFEST_NAME, Manifest, ManifestEntry, load_run

WORKLOAD = "workloads/example.py"
RECORD = "results/reference/small-cpu/scenarios/example/one.json"
DOWNLOAD = "data/mnist/t10k-labels-idx1-ubyte.gz"


def write_run(project, inputs=None):
    input_hashes = {
        name: hash_file(project / name) for name in (WORKLOAD, "data/own.txt", DOWNLOAD)
    }
    target = {"image": "cuda13", "device": "cpu"}
    record = Record(
        status="ok",
        method="measured",
        test="peak",
        workload=WORKLOAD,
        params={},
        steps=2,
        environment=Environment(
            contained=True,
            **target,
            image_id=image.compute_image_id(project, "cuda13"),
            cpu="x",
            threads=1,
            seed=0,
            versions={},
        ),
        limits=Limits(memory_bytes=1, timeout_seconds=1),
        inputs=input_hashes | {"absent.txt": "absent"} | (inputs or {}),
        peak_bytes=4096,
    )
    directory = project / "results/mine"
    write_atomic(file := directory / "scenarios/example/one.json", record.model_dump_json())
    entry = ManifestEntry(
        experiment="example",
        name="one",
        method="measured",
        scale="small",
        params={},
        sha256=hash_file(file),
    )
    params = {"width": [1, 2], "rate": 1e-3, "mode": "off", "code": "010", "limit": None}
    manifest = Manifest(
        **target,
        name="mine",
        scale="small",
        experiments={"example": Experiment(workload=WORKLOAD, params=params, memory_limit="1 GiB")},
        claims={},
        citation=Citation(title="Mémoire: a study", authors=["Lovelace, Ada", "The Lab"]),
        scenarios=[entry],
    )
    write_atomic(directory / MANIFEST_NAME, manifest.model_dump_json())
    for name in ("report.html", "figures/example.pdf"):
        write_atomic(directory / name, name)


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "prójèct one"
    create_project(directory, minimal=True)
    for name in ("data/own.txt", DOWNLOAD):
        write_atomic(directory / name, name)
    write_run(directory)
    return directory


def pack_run(project, with_image=False):
    output = project / "dist/bundle.zip"
    write_bundle(project, project / "results/mine", output, with_image)
    return output


def test_bundle_is_independent_of_path_mtime_and_unrelated_files(project, tmp_path):
    first = pack_run(project).read_bytes()
    moved = project.rename(tmp_path / "elsewhere")
    for name in (".env", "notes.py", "envs/.secret.in", "docs/todo.txt", "workloads/unused.py"):
        write_atomic(moved / name, "unrelated")
    for name in (
        "workflow/memrepro/__pycache__/cli.pyc",
        "results/mine/scenarios/example/old.json",
    ):
        write_atomic(moved / name, "unrelated")
    (moved / "docs/link.md").symlink_to(__file__)
    for path in moved.rglob("*"):
        if not path.is_symlink():
            os.utime(path, (1e9, 1e9))
            path.chmod(0o700)
    assert pack_run(moved).read_bytes() == first


def test_unpacked_bundle_contains_run_config_and_metadata(project):
    archive = pack_run(project)
    directory, run = unpack_bundle(archive), load_run(project / "results/mine")
    assert verify_bundle(archive) == verify_bundle(directory) == []
    assert open_run(archive) == open_run(directory) == open_run(project / "results/mine") == run
    with zipfile.ZipFile(archive) as zipped:
        assert zipped.getinfo(f"{ARCHIVE_ROOT}/reproduce").external_attr >> 16 == 0o100755
    subprocess.run(["sha256sum", "--quiet", "--check", "SHA256SUMS"], cwd=directory, check=True)
    assert [path.name for path in (directory / "data").iterdir()] == ["own.txt"]
    assert (directory / "results/reference/small-cpu/figures/example.pdf").is_file()

    config = Config.model_validate(YAML(typ="safe", pure=True).load(directory / "config.yaml"))
    assert (config.device, config.scale, config.run) == ("cpu", "small", None)
    assert config.experiments == run.manifest.experiments
    assert list(config.experiments["example"].params)[:2] == ["width", "rate"]
    cff = YAML(typ="safe").load(directory / "CITATION.cff")
    assert cff["authors"] == [
        {"family-names": "Lovelace", "given-names": "Ada"},
        {"name": "The Lab"},
    ]
    assert json.loads((directory / ".zenodo.json").read_text())["title"] == "Mémoire: a study"


def test_every_corrupted_byte_is_detected(project):
    for name in ("workflow", "docs", "profiles"):
        shutil.rmtree(project / name, ignore_errors=True)
    for path in (*project.glob("envs/*"), *project.glob("[A-Zpr]*")):
        if path.name in ("cuda13.lock", "base.conda.lock"):
            path.write_text("")
        elif path.is_file():
            path.unlink()
    write_run(project)
    archive = pack_run(project)
    intact = archive.read_bytes()
    assert verify_bundle(archive) == []
    undetected_offsets = []
    with archive.open("r+b", buffering=0) as stream:
        for offset, byte in enumerate(intact):
            os.pwrite(stream.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
            undetected_offsets += [] if verify_bundle(archive) else [offset]
            os.pwrite(stream.fileno(), bytes([byte]), offset)
    assert undetected_offsets == []


def test_a_damaged_member_is_named_and_its_run_is_not_read(project):
    archive = pack_run(project)
    data = bytearray(archive.read_bytes())
    data[data.index(RECORD.encode()) + len(RECORD) + 40] ^= 0xFF
    archive.write_bytes(data)
    assert verify_bundle(archive) == [f"damaged: {RECORD}"]
    with pytest.raises(UserError, match=r"one\.json"):
        open_run(archive)


def test_generated_files_are_the_only_extra_files_allowed(project):
    directory = unpack_bundle(pack_run(project))
    for name in (".venv/x", "results/small-cpu/run.json", "workloads/__pycache__/x.pyc", DOWNLOAD):
        write_atomic(directory / name, "made by a run")
    assert verify_bundle(directory) == []
    (directory / WORKLOAD).unlink()
    write_atomic(directory / RECORD, "{}")
    write_atomic(directory / "workloads/torch.py", "")
    expected = [f"damaged: {RECORD}", f"missing: {WORKLOAD}", "extra: workloads/torch.py"]
    assert verify_bundle(directory) == expected


@pytest.mark.parametrize(
    ("text", "description"),
    [
        ("/home/ada/notes", "home directory"),
        ("gpu-17.lab.example", "host's name"),
        ("by alovelace2.", "user name"),
        ("s3cr3t-value", "LAB_TOKEN"),
    ],
)
def test_private_strings_are_rejected(project, monkeypatch, text, description):
    for name, value in {
        "HOME": "/home/ada",
        "LOGNAME": "alovelace2",
        "LAB_TOKEN": "s3cr3t-value",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-17")
    pack_run(project).unlink()
    write_atomic(project / "results/mine/report.html", text)
    with pytest.raises(UserError, match=f"report.html holds .*{description}") as raised:
        pack_run(project)
    assert "s3cr3t" not in str(raised.value)
    assert list((project / "dist").iterdir()) == []


@pytest.mark.parametrize("name", [WORKLOAD, "data/own.txt", "envs/cuda13.lock"])
def test_input_changed_after_the_run_is_rejected(project, name):
    write_atomic(project / name, "edited")
    with pytest.raises(UserError, match=r"changed.*Run the workflow again"):
        pack_run(project)


@pytest.mark.parametrize("name", ["../outside.txt", "link.txt", "{}/outside.txt"])
def test_input_outside_the_project_is_rejected(project, name):
    write_atomic(outside := project.parent / "outside.txt", "x")
    (project / "link.txt").symlink_to(outside)
    write_run(project, {name.format(project.parent): hash_file(outside)})
    with pytest.raises(UserError, match="outside the project"):
        pack_run(project)


def test_bundled_image_is_used_without_a_build(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "author"))
    monkeypatch.setattr(image, "check_disk_space", lambda *_: None)
    monkeypatch.setattr(
        "memrepro.provision.rootfs.build_rootfs", lambda *_: pytest.fail("it was built")
    )
    image_directory = image.get_image_path(project, "cuda13")
    write_atomic(image_directory / "usr/bin/sh", "a program")
    (image_directory / "usr/bin/sh").chmod(0o700)
    (image_directory / "bin").symlink_to("usr/bin")
    first = pack_run(project, with_image=True).read_bytes()
    os.utime(image_directory / "usr/bin/sh", (1e9, 1e9))
    archive = pack_run(project, with_image=True)
    assert archive.read_bytes() == first
    assert verify_bundle(archive) == []

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "reviewer"))
    unpacked = image.ensure_image(unpack_bundle(archive), "cuda13")
    assert unpacked.is_relative_to(tmp_path / "reviewer")
    assert (unpacked / "bin").readlink() == Path("usr/bin")
    assert os.access(unpacked / "bin/sh", os.X_OK)

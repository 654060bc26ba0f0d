"""A workload sees its own writes, and the user's files never do."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from file_operations import create_tree, describe_tree, run_operations
from support import (
    BIN,
    IMAGE,
    UNDER_DEBUGGER,
    WORKLOADS,
    collect_records,
    format_sweep,
    run_cli,
    write_file,
)

# No program can set a change time back, so these also show a write that was undone.
METADATA = ("st_mode", "st_mtime_ns", "st_ctime_ns", "st_nlink")
# Runs a command in a user namespace that may create no further one.
WITHOUT_NAMESPACES = [
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    *('echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"),
]
TRAINING_SCRIPT = """
    import os, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    os.makedirs("out/logs", exist_ok=True)
    for step in range(5):
        model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()
        with open("out/logs/steps.txt", "a") as log:
            log.write(f"{step}\\n")
        torch.save(step, "last.tmp")
        os.replace("last.tmp", "last.pt")
"""


def run_natively(root, seed, monkeypatch):
    """What the kernel itself gives for the same operations, on a tree of its own."""
    create_tree(root)
    monkeypatch.chdir(root)
    previous_umask = os.umask(0o022)
    try:
        return json.loads(json.dumps(run_operations(root, seed)))
    finally:
        os.umask(previous_umask)


def run_mixes(directory, prefix, image, seeds):
    create_tree(directory / "tree")
    shutil.copy(WORKLOADS / "file_operations.py", directory)
    before = describe_tree(directory, METADATA)
    command = [
        *prefix,
        BIN / "memrepro",
        "measure",
        "file_operations.py",
        format_sweep("seed", seeds),
    ]
    result = subprocess.run(
        [*command, f"--image={image}", "--device=cpu", "--cores=1", "--", "tree", "{seed}"],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    for kept_directory in re.findall(r" went to (\S+), not", result.stdout):
        shutil.rmtree(kept_directory)
    assert result.returncode == 0, result.stderr
    assert describe_tree(directory, METADATA) == before
    return [json.loads(line) for line in re.findall(r"^observed (.*)$", result.stderr, re.M)]


@pytest.mark.parametrize(
    ("prefix", "image", "seeds"),
    [
        ([], IMAGE, range(12)),
        ([], "none", range(12, 18)),
        (WITHOUT_NAMESPACES, IMAGE, range(18, 24)),
    ],
    ids=["image", "no image", "no namespaces"],
)
def test_random_writes_behave_natively_and_change_nothing(
    tmp_path, monkeypatch, prefix, image, seeds
):
    if prefix and subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot create a user namespace")
    observed = run_mixes(tmp_path / "isolated", prefix, image, seeds)
    assert observed == [run_natively(tmp_path / str(seed), seed, monkeypatch) for seed in seeds]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_without_ptrace_every_write_is_refused(tmp_path):
    for observed in run_mixes(tmp_path, UNDER_DEBUGGER, "none", range(3)):
        assert {result for name, _, result in observed["results"] if name == "write"} == {"failed"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_without_ptrace_temporary_and_writable_files_work_and_a_refusal_is_explained(tmp_path):
    write_file(
        tmp_path / "w.py",
        """
        import tempfile
        def setup(path: str):
            tempfile.NamedTemporaryFile().write(b"x")
            return lambda: open(path, "w").write("written")
        """,
    )
    (tmp_path / "out").mkdir()
    arguments = ["measure", "w.py", "path=out/a,b", "--writable=out", "--image=none", "--steps=1"]
    command = [*UNDER_DEBUGGER, BIN / "memrepro", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "out/a").read_text() == "written" and not (tmp_path / "b").exists()
    assert result.returncode == 2 and result.stderr.count("forbids ptrace") == 1


@pytest.fixture
def trained(tmp_path):
    """A directory that holds the results of an earlier training run."""
    write_file(tmp_path / "train.py", TRAINING_SCRIPT)
    write_file(tmp_path / "last.pt", "trained")
    return tmp_path


def test_a_prediction_ignores_writable_and_keeps_nothing(trained):
    before = describe_tree(trained, METADATA)
    arguments = "--gpu=t4", "--writable=.", "--whole-script", f"--image={IMAGE}"
    result = run_cli("predict", "train.py", *arguments, cwd=trained)
    assert "its writes to last.pt, out/logs/steps.txt were dropped\n" in result.stdout
    assert describe_tree(trained, METADATA) == before


def test_a_script_that_ran_to_its_end_keeps_its_files_apart(trained):
    before = describe_tree(trained, METADATA)
    [record] = collect_records("measure", "train.py", "--whole-script", cwd=trained)
    kept_directory = Path(record["writes"]["kept_directory"])
    assert (kept_directory / "out/logs/steps.txt").read_text() == "0\n1\n2\n3\n4\n"
    assert set(describe_tree(kept_directory)) == {
        "last.pt",
        "out",
        "out/logs",
        "out/logs/steps.txt",
    }
    shutil.rmtree(kept_directory)
    assert describe_tree(trained, METADATA) == before


def test_writable_paths_alone_are_written(trained):
    arguments = "--writable=out/logs", "--writable=last.pt", "--steps=3", "--repeats=0"
    [record] = collect_records("measure", "train.py", *arguments, cwd=trained)
    assert (trained / "out/logs/steps.txt").read_text() == "0\n1\n"
    assert (trained / "last.pt").read_bytes().startswith(b"PK")  # torch.save writes a ZIP
    assert sorted(path.name for path in trained.iterdir()) == ["last.pt", "out", "train.py"]
    assert record["writes"] is None


def test_a_prediction_adds_downloads_but_no_other_cache_entry(tmp_path):
    directories = {"HF_HOME": "hf", "TORCH_HOME": "torch", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    environment = {name: str(tmp_path / directory) for name, directory in directories.items()}
    downloads = ["hf/hub/models--a--b/blobs/new", "hf/datasets/downloads/new", "torch/hub/new"]
    others = ["hf/hub/models--a--b/blobs/old", "hf/datasets/processed/new", "inductor/new"]
    write_file(tmp_path / others[0], "original")
    write_file(
        tmp_path / "w.py",
        f"""
        from pathlib import Path
        import torch
        def setup():
            for path in map(Path, {downloads + others}):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("predicted")
            return lambda: torch.ones(1, device="cuda")
        """,
    )
    collect_records("predict", "w.py", "--gpu=t4", "--steps=1", cwd=tmp_path, env=environment)
    files = {
        str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.glob("*/**/[no][el][wd]")
    }
    assert files == dict.fromkeys(downloads, "predicted") | {others[0]: "original"}


def test_a_compiler_cache_that_contains_the_project_hides_nothing_of_it(tmp_path):
    write_file(tmp_path / "data.txt", "1000")
    script = write_file(
        tmp_path / "project/train.py",
        """
        import numpy as np
        np.save("weights.npy", np.zeros(int(open("../data.txt").read())))
        """,
    )
    arguments = f"--env=TRITON_CACHE_DIR={tmp_path}", "--image=none", "--device=cpu", "--json"
    environment = {"MEMREPRO_CACHE": str(tmp_path / "cache")}
    result = run_cli("measure", script.name, *arguments, cwd=script.parent, env=environment)
    record = json.loads(result.stdout)
    assert record["attribution"]["lines"][0]["where"] == "train.py:2"
    assert any(name.endswith("/data.txt") for name in record["inputs"])
    assert (Path(record["writes"]["kept_directory"]) / "weights.npy").is_file()


def test_sockets_and_shared_memory_work_and_nothing_is_left_behind(tmp_path):
    scratch = tmp_path / ("scratch" * 15)  # longer than a socket's address
    scratch.mkdir()
    shared_name = f"/dev/shm/test-{os.getpid()}"
    write_file(
        tmp_path / "w.py",
        f"""
        import multiprocessing, socket
        def setup():
            open("{shared_name}", "w").write("x")
            name = "s" * 100  # too long for an address once it is redirected
            server = socket.create_server(name, family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect(name)
            values = multiprocessing.Manager().list([4, 3])
            return lambda: {{"sum": sum(values)}}
        """,
    )
    [record] = collect_records(
        "measure", "w.py", "--steps=1", cwd=tmp_path, env={"TMPDIR": str(scratch)}
    )
    assert record["metrics"] == {"sum": 7}
    assert sorted(describe_tree(tmp_path)) == [scratch.name, "w.py"]
    assert not Path(shared_name).exists()


def test_ranks_see_each_others_writes(tmp_path):
    write_file(
        tmp_path / "w.py",
        """
        import os, torch.distributed as dist
        def setup():
            rank = int(os.environ["RANK"])
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            open(f"rank{rank}", "w").write(str(rank + 1))
            dist.barrier()
            return lambda: {"sum": sum(int(open(f"rank{r}").read()) for r in (0, 1))}
        """,
    )
    [record] = collect_records(
        "measure", "w.py", "--ranks=2", "--steps=1", "--repeats=0", cwd=tmp_path
    )
    assert record["metrics"] == {"sum": 3}
    assert list(describe_tree(tmp_path)) == ["w.py"]

"""A record is stale when any file that it used has changed, however it used it, and only then."""

import json
import os
import random
import shutil
import subprocess
import time
import zipfile

import psutil
import pytest
import readers
from support import BIN, WORKLOADS, collect_records, wait_until, write_file


def test_random_changes_are_detected_for_every_access_method(project):
    shutil.copy(WORKLOADS / "readers.py", project.root / "w")
    project.configure(
        {"e": {"workload": "w/readers.py", "params": {"access": list(readers.ACCESS_METHODS)}}}
    )
    rng, sizes = random.Random(12), dict.fromkeys(readers.ACCESS_METHODS, 1000)
    half = rng.sample(readers.ACCESS_METHODS, len(readers.ACCESS_METHODS) // 2)
    for access in readers.ACCESS_METHODS:
        readers.write_size(project.root, access, 1000)
    project.run("measure")
    for iteration, changed in enumerate([half, set(readers.ACCESS_METHODS) - set(half)]):
        for access in changed:
            readers.write_size(project.root, access, sizes[access] + 1000)
            sizes[access] += 1000
        write_file(project.root / f"w/unrelated{iteration}.py", "")
        assert project.run("measure").measured_labels == {
            f"e/access={access}" for access in changed
        }
        assert project.read_peaks() == {
            f"e/access={access}": size for access, size in sizes.items()
        }
    for access in rng.sample(readers.ACCESS_METHODS, 6):
        readers.write_size(project.root, access, 1000)
        sizes[access] = 1000
    project.run("measure")
    assert project.read_peaks() == {f"e/access={access}": size for access, size in sizes.items()}


def test_a_workload_that_writes_its_own_files_is_reused_and_bundles(project):
    write_file(
        project.root / "w/writes.py",
        """
        import os, tempfile, zoneinfo, numpy as np, pandas
        from pathlib import Path
        def setup(n: int):
            if not os.path.exists("cache.txt"):
                Path("cache.txt").write_text("1000")
            size = int(Path("cache.txt").read_text())
            os.makedirs("logs", exist_ok=True)
            os.mkdir(f"logs/version_{len(os.listdir('logs'))}")
            resumed = Path("resume.txt").read_text() if os.path.exists("resume.txt") else ""
            Path("resume.txt").write_text(resumed + "again")
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "x").exists()
            def step():
                Path("checkpoint").write_text(str(n))
                np.empty(size * int(Path("checkpoint").read_text()), dtype=np.uint8)
            return step
        """,
    )
    project.configure({"e": {"workload": "w/writes.py", "params": {"n": [100, 200, 300]}}})
    first_run = project.run()
    assert first_run.counts == (3, 0)
    assert (
        "e/n=100: its writes to cache.txt, checkpoint, resume.txt were dropped" in first_run.output
    )
    assert not (project.root / "cache.txt").exists()
    assert project.run().counts == (0, 3)
    assert "The bundle is" in project.run_command("bundle")
    write_file(project.root / "cache.txt", "3000")
    assert project.run("measure").counts == (3, 0)
    assert project.read_peaks()["e/n=200"] == pytest.approx(600_000, abs=1024)
    assert project.run("measure").counts == (0, 3)


def test_large_input_is_hashed_once_and_a_change_with_the_same_mtime_is_detected(project, tmp_path):
    large = project.root / "large.bin"
    large.write_bytes(bytes(2**21))
    write_file(
        project.root / "w/opens.py", "def setup(n: int): return lambda: open('large.bin', 'rb')"
    )
    project.configure({"e": {"workload": "w/opens.py", "params": {"n": [1, 2]}}})
    time.sleep(2)  # a hash is cached only once the file's ctime is 2 seconds old
    project.run("measure")
    audit_hook = """
        import sys
        sys.addaudithook(lambda e, a: e == "open" and "large.bin" in str(a[0]) and print("OPENED"))
    """
    write_file(tmp_path / "audit/sitecustomize.py", audit_hook)
    env = {"PYTHONPATH": str(tmp_path / "audit")}
    assert "OPENED" not in project.run("-n", env=env).output
    before = large.stat()
    with large.open("r+b") as file:
        file.write(b"1")
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    output = project.run("-n", env=env).output
    assert (output.count("OPENED"), "would measure 2 in all" in output) == (1, True)


def test_signals_never_interrupt_a_traced_call_and_no_process_outlives_its_scenario(tmp_path):
    file = write_file(
        tmp_path / "ticks.py",
        """
        import os, signal, subprocess
        def setup():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            missed = sum(not os.path.exists(__file__) for _ in range(5000))
            signal.setitimer(signal.ITIMER_REAL, 0)
            return lambda: {"missed": missed, "daemon": daemon.pid}
        """,
    )
    [record] = collect_records("measure", file, "--steps=1", "--repeats=0")
    assert record["metrics"]["missed"] == 0
    wait_until(lambda: not is_alive(int(record["metrics"]["daemon"])), seconds=10)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_without_ptrace_python_reads_are_recorded_with_a_notice(project):
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=reboot", "--output=/dev/null"]
    argv = [BIN / "memrepro", "measure", "w/reader.py", "--json", "--image", "none"]
    record = json.loads(subprocess.check_output([*strace, *argv], cwd=project.root))
    assert set(record["inputs"]) == {"w/reader.py", "w/extra.txt"}
    assert "only those that Python opened" in record["notices"][-1]


def test_secrets_reach_the_workload_and_no_stored_file(project):
    write_file(
        project.root / "w/needs.py",
        """
        import os
        from pathlib import Path
        def setup(fail: bool):
            tokens = os.environ["HF_TOKEN"], os.environ["LAB_PASS"], Path(".env").read_text()
            if fail:
                raise PermissionError(f"refused {tokens[:2]}")
            return lambda: {"length": len("".join(tokens)) + int(os.environ["EOS_TOKEN"])}
        """,
    )
    secrets = {"config": "hf_fromtheconfig", "shell": "from-the-shell", "file": "KEY=from-a-file"}
    write_file(project.root / ".env", secrets["file"])
    write_file(project.root / "repo/.git/config", secrets["file"])
    write_file(project.root / "repo/data.txt", "public")
    experiment = {"workload": "w/needs.py", "params": {"fail": [False, True]}, "inputs": ["repo"]}
    env = {"HF_TOKEN": secrets["config"], "EOS_TOKEN": 2}
    project.configure({"e": experiment}, env=env, secrets=["LAB_PASS"])
    output = project.run("--printshellcmds", ok=False, env={"LAB_PASS": secrets["shell"]}).output
    record = project.read_records()["e/fail=False"]
    assert record["metrics"] == {"length": len("".join(secrets.values())) + 2}
    assert record["environment"]["variables"] == {"EOS_TOKEN": "2"}
    assert "Left out, as such files hold secrets: .env" in project.run_command("bundle")
    with zipfile.ZipFile(project.root / "results/small-cpu.zip") as bundle:
        assert "memrepro-artifact/repo/data.txt" in bundle.namelist()
        contents = [bundle.read(name) for name in bundle.namelist()]
    for directory in (project.results, project.root / ".memrepro", project.root / ".snakemake"):
        contents += [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    for secret in secrets.values():
        encodings = secret.encode(), secret.encode().hex().encode()
        assert not any(
            encoding in text for encoding in encodings for text in [*contents, output.encode()]
        )

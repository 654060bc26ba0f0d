"""No failure loses a finished measurement, and the same command completes the run."""

import os
import signal
import subprocess

import psutil
import pytest
from support import SUMMARY_CSV, wait_until, write_file

GATE = ".memrepro/gate"  # nothing in that directory counts as a scenario's input
GATED = """
    import os, time, numpy as np
    def setup(n: int):
        if n == 2 and os.path.exists(".memrepro/gate"):
            with open("pid.partial", "w") as file:
                file.write(str(os.getpid()))
            os.rename("pid.partial", "pid")
            while os.path.exists(".memrepro/gate"):
                time.sleep(0.02)
        return lambda: np.empty(1000 * n, dtype=np.uint8)
"""
PEAKS = {f"gated/n={n}": 1000 * n for n in (1, 2, 3)}


def start_blocked_run(project, *arguments, **settings):
    """Start a run, and return it and its scenario's process once the second scenario blocks."""
    write_file(project.root / "w/gated.py", GATED)
    experiment = {"workload": "w/gated.py", "params": {"n": [1, 2, 3]}, "writable": "pid"}
    project.configure({"gated": experiment}, **settings)
    write_file(project.root / GATE, "")
    process = project.start(*arguments)
    wait_until((project.root / "pid").exists)
    return process, psutil.Process(int((project.root / "pid").read_text()))


@pytest.mark.parametrize("fault", ["ctrl-c", "snakemake", "worker", "scenario"])
def test_killed_run_resumes(project, fault):
    targets = [] if fault == "ctrl-c" else ["measure"]
    process, scenario = start_blocked_run(project, *targets)
    if fault == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        {"snakemake": process, "worker": scenario.parent(), "scenario": scenario}[fault].kill()
    process.communicate(timeout=60)
    assert process.returncode != 0
    wait_until(lambda: not project.list_processes(), seconds=10)
    (project.root / GATE).unlink()
    assert project.run(*targets).counts == ((1, 2) if fault == "scenario" else (2, 1))
    assert project.read_peaks() == PEAKS


def test_a_second_run_waits_for_the_first(project):
    first, _ = start_blocked_run(project, "measure")
    second = project.start("measure")
    assert any("Another run" in line for line in second.stdout)
    (project.root / GATE).unlink()
    assert "measured 3, reused 0" in first.communicate()[0]
    assert "measured 0, reused 3" in second.communicate()[0]
    assert project.read_peaks() == PEAKS


def test_two_cores_never_run_two_scenarios(project):
    write_file(
        project.root / "w/exclusive.py",
        """
        import os, time
        def setup(n: int):
            os.mkdir("busy")
            time.sleep(1.5)
            os.rmdir("busy")
            return lambda: None
        """,
    )
    experiment = {"workload": "w/exclusive.py", "params": {"n": [1, 2]}, "writable": "busy"}
    project.configure({"exclusive": experiment}, batch_size=1)
    assert project.run("measure", "--cores", "2").counts == (2, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="a small disk needs a mount")
def test_run_resumes_after_a_full_disk(project):
    store = project.root / ".memrepro/store"
    store.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", store], check=True)
    try:
        project.configure({"block": {"workload": "w/block.py", "params": {"a": [1, 2, 3]}}})
        assert "No space left on device" in project.run(ok=False).output
        subprocess.run(["mount", "-o", "remount,size=1m", store], check=True)
        assert project.run("measure").counts == (2, 1)
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)


def test_failed_workload_never_reports_its_previous_result(project):
    project.configure({"reader": {"workload": "w/reader.py"}, "block": {"workload": "w/block.py"}})
    write_file(project.root / "w/extra.txt", "86753")
    project.run(SUMMARY_CSV)
    assert "87253" in (project.results / "summary.csv").read_text()
    write_file(project.root / "w/extra.txt", "eight")
    write_file(project.root / "w/sizes.py", "UNIT = 3000")
    broken = project.run(ok=False)
    assert "1 failed" in broken.output
    assert project.read_peaks() == {"block/default": 3000}
    assert "87253" not in (project.results / "summary.csv").read_text()
    assert "invalid literal for int()" in (project.results / "report.html").read_text()
    assert project.run("measure", ok=False).counts == (0, 1)


def test_raising_a_limit_reruns_only_the_scenarios_it_stopped(project):
    write_file(
        project.root / "w/demanding.py",
        """
        import time, numpy as np
        def setup(need: str):
            time.sleep(3 if need == "time" else 0)
            return lambda: np.empty(3 * 10**8 if need == "memory" else 1, dtype=np.uint8)
        """,
    )
    needs = ["memory", "nothing", "time"]
    demanding = {"demanding": {"workload": "w/demanding.py", "params": {"need": needs}}}

    def run_with_limits(**limits):
        project.configure(demanding, **limits)
        measured = project.run("measure").measured_labels
        return len(measured), [
            project.read_records()[f"demanding/need={need}"]["status"] for need in needs
        ]

    assert run_with_limits(memory_limit="100 MB", timeout=2) == (3, ["oom", "ok", "timeout"])
    assert run_with_limits(memory_limit="1 GB", timeout=2) == (1, ["ok", "ok", "timeout"])
    assert run_with_limits(memory_limit="1 GB", timeout=60) == (1, ["ok", "ok", "ok"])
    assert run_with_limits(memory_limit="100 MB", timeout=2) == (0, ["oom", "ok", "timeout"])

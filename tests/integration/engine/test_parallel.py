"""A sweep uses several cores, and gives the same results as on one."""

import json
import re
import subprocess
import sys
from itertools import combinations

import psutil
import pytest
from support import (
    BIN,
    EXACT_FIELDS,
    IMAGE,
    WORKLOADS,
    collect_records,
    format_sweep,
    run_cli,
    wait_until,
    write_file,
)

from memrepro.host.machine import is_alive

# Each step logs its start and end times. With --steps=1, every step but the first is timed.
LOGGING_WORKLOAD = """
import itertools, os, socket, time

def setup(n: int, action: str = "none"):
    steps = itertools.count()

    def step():
        start = time.monotonic()
        if n > 1 and action == "increment":
            count = int(open("count").read())
        if n > 1 and action == "listen":
            server = socket.create_server(f"\\0{os.getcwd()[-99:]}", family=socket.AF_UNIX)
        buffer = b"x" * 400_000_000 if n > 1 and action == "allocate" else None
        time.sleep(0.4)
        if n > 1 and action == "increment":
            open("count", "w").write(str(count + 1))
        os.write(2, f"ran {n} {next(steps)} {start} {time.monotonic()}\\n".encode())

    return step
"""
INDICES = range(6)


def find_overlaps(output):
    """Return the pairs of (scenario, step) that ran at the same time, according to `output`."""
    entries = re.findall(r"^ran (\d+) (\d+) (\S+) (\S+)$", output, re.M)
    assert {int(n) for n, *_ in entries} == set(INDICES), output
    spans = [((int(n), int(step)), float(start), float(end)) for n, step, start, end in entries]
    return [(a[0], b[0]) for a, b in combinations(spans, 2) if a[1] < b[2] and b[1] < a[2]]


@pytest.fixture
def measure_overlaps(tmp_path):
    def run_sweep(*arguments, source=LOGGING_WORKLOAD):
        write_file(tmp_path / "w.py", source)
        arguments = format_sweep("n", INDICES), "--steps=1", "--json", "--image", IMAGE, *arguments
        result = run_cli("measure", "w.py", *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        records = [json.loads(line) for line in result.stdout.splitlines()]
        assert [(r["params"]["n"], r["status"]) for r in records] == [(n, "ok") for n in INDICES]
        return find_overlaps(result.stderr)

    return run_sweep


@pytest.mark.parametrize(("command", "flag"), [("measure", "--repeats=1"), ("predict", "--gpu=t4")])
def test_results_equal_those_of_one_core(command, flag):
    arguments = WORKLOADS / "models.py", "model=mlp,gru,transformer", "width=16,32", "--steps=2"
    serial, parallel = (collect_records(command, *arguments, flag, f"--cores={n}") for n in (1, 3))
    assert len(serial) == 6
    other_fields = "cuda", "inputs", "absent_modules", "caveats", "notices", "environment"
    for field in (*EXACT_FIELDS, *other_fields):
        assert [record[field] for record in parallel] == [record[field] for record in serial]


def test_untimed_steps_overlap_but_timed_steps_run_alone(measure_overlaps):
    overlaps = measure_overlaps("--cores=3", "--repeats=1")
    assert overlaps
    assert all(step == other_step == 0 for (_, step), (_, other_step) in overlaps)


@pytest.mark.parametrize("flags", [["--cores=1"], ["--cores=3", "--threads=2"]])
def test_core_limit_is_respected(measure_overlaps, flags):
    assert not measure_overlaps(*flags, "--repeats=0")


def test_waiting_for_the_timing_lock_does_not_count_toward_the_timeout(tmp_path):
    write_file(
        tmp_path / "w.py",
        """
        import time
        def setup(n: int):
            durations = iter([0, 2 * bool(n)])
            return lambda: time.sleep(next(durations))
        """,
    )
    arguments = "n=0,1,2,3", "--steps=1", "--repeats=1", "--cores=3", "--timeout=3.5"
    records = collect_records("measure", "w.py", *arguments, cwd=tmp_path)
    assert [record["status"] for record in records] == ["ok"] * 4


def test_scenario_near_its_timeout_runs_alone(measure_overlaps):
    source = LOGGING_WORKLOAD.replace("sleep(0.4)", "sleep(1.2 if n in (1, 2) else 0.1)")
    assert not measure_overlaps("--repeats=0", "--cores=2", "--timeout=2.4", source=source)


def test_scenarios_that_write_the_same_file_are_independent(measure_overlaps, tmp_path):
    write_file(tmp_path / "count", "0")
    assert measure_overlaps("action=increment", "--cores=3", "--repeats=0")
    assert (tmp_path / "count").read_text() == "0"


def test_no_write_to_a_writable_file_is_lost_or_repeated(measure_overlaps, tmp_path):
    write_file(tmp_path / "count", "0")
    assert not measure_overlaps("action=increment", "--cores=3", "--repeats=0", "--writable=count")
    assert (tmp_path / "count").read_text() == "4"


def test_scenarios_that_bind_the_same_address_run_serially(measure_overlaps):
    assert not measure_overlaps("action=listen", "--cores=3", "--repeats=0")


def test_background_thread_never_overlaps_another_scenarios_timed_step(measure_overlaps):
    source = """
        import itertools, os, threading, time

        def log_forever(n):
            while True:
                os.write(2, f"ran {n} 0 {time.monotonic()} {time.monotonic() + 1e-6}\\n".encode())
                time.sleep(0.02)

        def setup(n: int):
            steps = itertools.count()
            if n > 1:
                threading.Thread(target=log_forever, args=[n], daemon=True).start()

            def step():
                start = time.monotonic()
                time.sleep(0.3)
                os.write(2, f"ran {n} {next(steps)} {start} {time.monotonic()}\\n".encode())

            return step
    """
    overlaps = measure_overlaps("--repeats=1", "--cores=3", source=source)
    assert not [(a, b) for a, b in overlaps if a[0] != b[0] and (a[1] or b[1])]


def test_scenarios_that_exceed_their_slots_memory_run_alone(tmp_path):
    write_file(tmp_path / "w.py", LOGGING_WORKLOAD)
    low_memory_script = """
        from memrepro.engine.worker import pool, supervisor
        from memrepro.schema.scenario import Scenario

        assert pool.get_available_memory_bytes()
        pool.get_available_memory_bytes = lambda: 1_200_000_000
        common = {"test": "peak", "method": "measured", "device": "cpu"}
        common |= {"workload": "w.py", "options": {"steps": 1, "repeats": 0}}
        sweep = [Scenario(params={"n": n, "action": "allocate"}, **common) for n in range(6)]
        outcomes = dict(pool.run_sweep(supervisor.Supervisor(None), sweep, cores=2))
        assert [outcomes[n].record.status for n in range(6)] == ["ok"] * 6
    """
    file = write_file(tmp_path / "main.py", low_memory_script)
    result = subprocess.run([sys.executable, file], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not find_overlaps(result.stderr)


def test_no_process_outlives_a_killed_command(tmp_path):
    source = "import time\ndef setup(n: int): return lambda: time.sleep(600 * n)\n"
    write_file(tmp_path / "w.py", source)
    arguments = "measure", "w.py", "n=0,1,2", "--steps=1", "--cores=2", "--image=none"
    with subprocess.Popen([BIN / "memrepro", *arguments], cwd=tmp_path) as command:
        root = psutil.Process(command.pid)
        # The worker and two pool processes, a tracer for each, and two scenarios.
        wait_until(lambda: sum(map(is_alive, root.children(recursive=True))) >= 8)
        descendants = root.children(recursive=True)
        command.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=20)


def test_workflow_uses_snakemakes_cores(project):
    write_file(project.root / "w.py", LOGGING_WORKLOAD)
    project.configure({"e": {"workload": "w.py", "params": {"n": list(INDICES)}}}, steps=1)
    result = project.run("measure", "--cores", "2")
    assert result.counts == (6, 0)
    assert find_overlaps(result.output)

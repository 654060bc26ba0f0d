"""Calls of the Python functions share a worker, and give the results that a new one would."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import IMAGE, write_file

import memrepro
from memrepro.host.machine import is_alive

WORKLOAD = """
import os, sys, time
import numpy as np
import sizes

def setup(factor: int = 1, seconds: float = 0):
    def step():
        print("step started", flush=True)
        time.sleep(seconds)
        np.empty(factor * sizes.SIZE + int(os.environ.get("EXTRA_BYTES", 0)), np.uint8)
        return {"worker": os.getppid(), "has_autograd": "autograd" in sys.modules}
    return step
"""
CALLER = """
import os, sys, time, memrepro

def get_worker(**params):
    record = memrepro.measure("w.py", params, steps=1, repeats=0, image=sys.argv[1])
    assert record.peak_bytes == 1000
    return int(record.metrics["worker"])
"""


def write_workload(directory, size=1000):
    write_file(directory / "w.py", WORKLOAD)
    write_file(directory / "sizes.py", f"SIZE = {size}\n")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    write_workload(tmp_path / "first")
    monkeypatch.chdir(tmp_path / "first")
    return tmp_path / "first"


def run_measure(workload="w.py", image=IMAGE, **keywords):
    """Return the peak and the worker's pid."""
    record = memrepro.measure(workload, steps=1, repeats=0, image=image, **keywords)
    return record.peak_bytes, int(record.metrics["worker"])


def start_caller(source):
    command = [sys.executable, "-c", CALLER + source, IMAGE]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    deadline = time.monotonic() + 30
    while is_alive(process):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_reused_worker_sees_edits_and_survives_a_workload_error(directory):
    peak_bytes, worker = run_measure()
    assert (peak_bytes, run_measure(factor=2)) == (1000, (2000, worker))
    write_file(directory / "sizes.py", "SIZE = 3000\n")
    assert run_measure() == (3000, worker)
    write_file(directory / "w.py", "def setup(): raise KeyError\n")
    with pytest.raises(memrepro.UserError, match="KeyError"):
        run_measure()
    write_file(directory / "w.py", WORKLOAD.replace("factor * ", "2 * "))
    assert run_measure() == (6000, worker)


def test_a_changed_variable_directory_or_source_root_takes_effect(directory, monkeypatch):
    run_measure()
    monkeypatch.setenv("EXTRA_BYTES", "7")
    assert run_measure()[0] == 1007
    write_workload(second := directory.with_name("second"), size=2000)
    monkeypatch.chdir(second)
    assert run_measure()[0] == 2007
    (second / "sizes.py").unlink()
    write_file(second / "src/sizes.py", "SIZE = 3000\n")
    assert run_measure()[0] == 3007


def test_an_import_does_not_make_its_directory_an_input():
    record = memrepro.measure("w.py", steps=1, repeats=0, image=IMAGE)
    assert {"w.py", "sizes.py"} <= record.inputs.keys()
    assert "." not in record.inputs


def test_a_replaced_directory_is_mounted_again(directory):
    for size in (1000, 2000):
        shutil.rmtree(outside := directory.with_name("outside"), ignore_errors=True)
        write_workload(outside, size)
        assert run_measure(outside / "w.py")[0] == size


def test_a_library_preloaded_for_one_workload_is_not_loaded_for_the_next(directory):
    write_file(directory / "other.py", "import autograd\n" + WORKLOAD)
    for file, expected in (("other.py", 1), ("w.py", 0)):
        record = memrepro.measure(file, steps=1, repeats=0, image=IMAGE)
        assert record.metrics["has_autograd"] == expected


def test_the_libraries_of_a_function_are_preloaded():
    def setup():
        is_preloaded = "autograd" in sys.modules
        import autograd

        return lambda: {"is_preloaded": is_preloaded and bool(autograd), "worker": os.getppid()}

    first, second = (memrepro.measure(setup, steps=1, repeats=0).metrics for _ in range(2))
    assert first == second
    assert first["is_preloaded"]


def test_threads_get_their_own_workers_which_outlive_them():
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(lambda n: run_measure(factor=n, seconds=0.3), (1, 2)))
    peaks, workers = zip(*results, strict=True)
    assert peaks == (1000, 2000)
    assert len(set(workers)) == 2
    assert run_measure()[1] in workers


def test_a_worker_that_was_killed_while_idle_is_replaced():
    worker = psutil.Process(run_measure()[1])
    worker.kill()
    wait_for_exit(worker)
    assert run_measure()[0] == 1000


def test_a_fork_starts_its_own_worker_and_a_killed_caller_leaves_none():
    source = """
worker = get_worker()
if not os.fork():
    sys.exit(get_worker() == worker)
assert os.wait()[1] == 0 and get_worker() == worker
print(worker, flush=True)
time.sleep(100)
"""
    with start_caller(source) as caller:
        worker = psutil.Process(int(caller.stdout.readline()))
        caller.kill()
        wait_for_exit(worker)


def test_an_interrupted_call_does_not_affect_the_next():
    source = """
try:
    get_worker(seconds=100, factor=2)
except KeyboardInterrupt:
    print(get_worker())
"""
    with start_caller(source) as caller:
        assert "step started\n" in iter(caller.stderr.readline, "")
        caller.send_signal(signal.SIGINT)
        output, errors = caller.communicate(timeout=60)
    assert caller.returncode == 0, errors
    assert not psutil.pid_exists(int(output))

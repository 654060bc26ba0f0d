"""The rows of the benchmark's table, and the clocks that fill them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from memrepro.common.units import format_bytes, format_number
from memrepro.host import procfs

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Row(NamedTuple):
    description: str
    value: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


class CommandResult(NamedTuple):
    stdout: str
    seconds: float
    memory_bytes: int
    """The most that any one process held, but for files' pages. 0 if it was not watched."""


def format_seconds(seconds: float) -> str:
    """Always in seconds, so that the rows can be compared."""
    return f"{format_number(seconds)} s"


def run_command(
    command: Sequence[object],
    directory: Path,
    sample_memory: bool = False,
    max_status: int = 0,
    **env: str,
) -> CommandResult:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as errors:
        start, arguments, max_bytes = time.perf_counter(), list(map(str, command)), 0
        process = subprocess.Popen(
            arguments, cwd=directory, env=ONE_THREAD | env, stdout=stdout, stderr=errors
        )
        while sample_memory and process.poll() is None:
            for pid in (process.pid, *procfs.list_descendants(process.pid)):
                max_bytes = max(
                    max_bytes,
                    procfs.get_unreclaimable_bytes(procfs.read_process_sizes(pid, "status")),
                )
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        status, seconds = process.wait(), time.perf_counter() - start
        stdout.seek(0)
        errors.seek(0)
        if not 0 <= status <= max_status:
            sys.exit(f"{arguments[0]} failed:\n{stdout.read()[-2000:]}{errors.read()}")
        return CommandResult(stdout.read(), seconds, max_bytes)


def read_stdout(command: Sequence[object], directory: Path, **env: str) -> str:
    return run_command(command, directory, **env).stdout


def time_api_calls(name: str, file: Path, calls: list[dict], directory: Path) -> list[float]:
    """The seconds of `memrepro.<name>(file, **keywords)` for each of `calls`, in one process."""
    command = sys.executable, Path(__file__).with_name("api_calls.py"), name, file
    return list(map(float, read_stdout([*command, json.dumps(calls)], directory).split()))


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_alternately(*calls: Callable[[], object], runs: int = 3) -> list[float]:
    """The median seconds of each. They take turns, so that a slow minute falls on all of them."""
    rounds = [list(map(time_call, calls)) for _ in range(runs)]
    return list(map(median, zip(*rounds, strict=True)))


def format_speedup(
    description: str, seconds: float, peer: str, peer_seconds: float, min_ratio: float | None
) -> Row:
    ratio = peer_seconds / seconds
    values = description, format_seconds(seconds), f"{peer} {format_seconds(peer_seconds)}"
    target = () if min_ratio is None else (f"{min_ratio:g}×", ratio >= min_ratio)
    return Row(*values, f"{format_number(ratio)}× as fast", *target)


def format_slowdown(
    description: str, seconds: float, baseline: str, baseline_seconds: float, max_ratio: float
) -> Row:
    ratio = seconds / baseline_seconds
    values = description, format_seconds(seconds), f"{baseline} {format_seconds(baseline_seconds)}"
    return Row(*values, f"{ratio:.2f}× as long", f"{max_ratio:g}×", ratio <= max_ratio)


def format_scaling(description: str, usual: CommandResult, large: CommandResult) -> Row:
    time, memory = large.seconds / usual.seconds, large.memory_bytes / usual.memory_bytes
    large_text, usual_text = (
        f"{format_seconds(run.seconds)}, {format_bytes(run.memory_bytes)}" for run in (large, usual)
    )
    ratio = f"{time:.1f}× the time, {memory:.1f}× the memory"
    return Row(description, large_text, usual_text, ratio, "10×", max(time, memory) <= 10)

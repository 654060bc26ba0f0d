"""The virtual GPU's speed, beside torch's MemTracker on fake tensors."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from rows import (
    CommandResult,
    Row,
    format_scaling,
    format_slowdown,
    format_speedup,
    run_command,
    time_api_calls,
)
from support import BIN, format_sweep

from memrepro.common.units import format_bytes
from memrepro.config import gpu_catalog

HERE = Path(__file__).parent
LLAMA = HERE / "llama.py"
TRACK = sys.executable, HERE / "mem_tracker.py"
SMALL = {"width": 768, "layers": 12, "length": 1024}


def run_prediction(
    directory: Path, *arguments: object, command: str = "predict", **env: str
) -> CommandResult:
    """Outside the image, where the peers run. Exit status 1 is a run that may not fit."""
    words = BIN / "memrepro", command, "--image=none", "--json", *arguments
    return run_command(words, directory, sample_memory=True, max_status=1, **env)


def benchmark_sweeps(directory: Path) -> Iterator[Row]:
    for description, fixed, name, values in [
        ("a 7B Llama", {}, "length", [512, 1024, 2048, 3072, 4096]),
        ("a 134M Llama", SMALL, "batch", [1, 3, 6, 12, 24]),
    ]:
        grid = [fixed | {name: value} for value in values]
        arguments = *(f"{key}={value}" for key, value in fixed.items()), format_sweep(name, values)
        result = run_prediction(directory, LLAMA, *arguments, "--gpu=h200", "--steps=2")
        peer = run_command([*TRACK, "sweep", json.dumps(grid)], directory, sample_memory=True)
        yield format_speedup(
            f"five predictions of {description}", result.seconds, "MemTracker", peer.seconds, 10
        )
        options = {"gpu": "h200", "steps": 2, "image": "none"}
        calls = [params | options for params in (SMALL | {"layers": 1}, *grid)]
        _, *seconds = time_api_calls("predict", LLAMA, calls, directory)
        yield format_speedup(
            "without imports, on one core", sum(seconds), "MemTracker", float(peer.stdout), 50
        )
        peer_memory = f"MemTracker {format_bytes(peer.memory_bytes)}"
        yield Row("host memory", format_bytes(result.memory_bytes), peer_memory)


def benchmark_largest(directory: Path) -> Iterator[Row]:
    result = run_prediction(directory, LLAMA, "--gpu=h200", "--steps=2", "--largest=batch")
    peer = run_command([*TRACK, "largest", gpu_catalog.get_gpu("h200").free_bytes], directory)
    description = "`--largest batch` for a 7B Llama"
    yield format_speedup(description, result.seconds, "bisecting MemTracker", peer.seconds, 10)


def benchmark_fit(directory: Path) -> Iterator[Row]:
    arguments = LLAMA, "batch=2", "--gpu=a100-80gb"
    search, single = (run_prediction(directory, *arguments, command=c) for c in ("fit", "predict"))
    yield format_slowdown(
        "`fit` for a 7B Llama", search.seconds, "one prediction", single.seconds, 5
    )


def benchmark_compilation(directory: Path) -> Iterator[Row]:
    """Both start with empty compiler caches. Inductor keeps its own in TMPDIR."""
    for name in ("virtual", "cpu"):
        (directory / name).mkdir()
    script = HERE / "compiled.py"
    result = run_prediction(
        directory, script, "--gpu=h100", "--", "cuda", TMPDIR=str(directory / "virtual")
    )
    peer = run_command([sys.executable, script, "cpu"], directory, TMPDIR=str(directory / "cpu"))
    description = "a compiled Transformer's prediction"
    yield format_slowdown(description, result.seconds, "compiling for the CPU", peer.seconds, 0.5)


def benchmark_generation(directory: Path) -> Iterator[Row]:
    short, long = (
        run_prediction(directory, HERE / "generate.py", "--gpu=h100", "--", token_count)
        for token_count in (40, 400)
    )
    assert json.loads(long.stdout)["coverage"] == "whole run"
    yield format_slowdown("400 generated tokens on an H100", long.seconds, "40", short.seconds, 3)
    yield Row(
        "host memory",
        format_bytes(long.memory_bytes),
        f"40 {format_bytes(short.memory_bytes)}",
        target="under 2 GB",
        met=long.memory_bytes < 2e9,
    )


def benchmark_whole_run(directory: Path) -> Iterator[Row]:
    """Without skipping, the time for 50,000 steps is extrapolated from 50 and 550."""

    def predict_steps(step_count: int, *flags: str) -> CommandResult:
        script = HERE / "long_training.py"
        return run_prediction(directory, script, "--gpu=t4", *flags, "--", step_count)

    short, long = predict_steps(5000), predict_steps(50_000)
    few, many = (predict_steps(count, "--no-skip-steps") for count in (50, 550))
    records = [json.loads(result.stdout) for result in (long, many)]
    assert records[0]["coverage"] == "whole run" and records[0]["cuda"] == records[1]["cuda"]
    seconds = few.seconds + (many.seconds - few.seconds) * (50_000 - 50) / 500
    description = "50,000 steps of a Transformer and one evaluation"
    yield format_speedup(description, long.seconds, "no skipping, extrapolated", seconds, 25)
    yield format_scaling("50,000 against 5,000 steps", short, long)

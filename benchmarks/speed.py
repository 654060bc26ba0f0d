"""The commands' times, each beside its peer or its baseline."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import peers
from rows import (
    Row,
    format_slowdown,
    format_speedup,
    run_command,
    time_alternately,
    time_api_calls,
    time_call,
)
from support import BIN, IMAGE, WORKLOADS, collect_records, format_sweep

from memrepro.common.units import format_bytes

HERE = Path(__file__).parent
WIDTHS = list(range(16, 1016))
MEASURE = BIN / "memrepro", "measure", "--json", "--device=cpu"
STEPS = {
    "mlp": "an instrumented step of an MLP",
    "transformer": "of a Transformer",
    "cnn": "of a CNN",
    "autograd": "of HIPS autograd",
    "gru": "of a GRU, with 15,000 tiny saved tensors",
}


def benchmark_api_calls(directory: Path) -> Iterator[Row]:
    """The calls differ in a parameter, so no result can be reused."""
    for name, options in ("predict", {"gpu": "l4"}), ("measure", {"device": "cpu"}):
        calls = [{"width": width, "image": str(IMAGE)} | options for width in (256, 512)]
        first, second = time_api_calls(name, HERE / "small.py", calls, directory)
        yield format_slowdown(f"a second `memrepro.{name}`", second, "the first", first, 0.2)


def benchmark_sweep(directory: Path) -> Iterator[Row]:
    """Both run in this Python, as asv cannot enter the image."""
    for description, file in (
        ("one training step", "small.py"),
        ("a single allocation", "allocation.py"),
    ):
        (asv_directory := directory / Path(file).stem).mkdir()
        command = *MEASURE, HERE / file, format_sweep("width", WIDTHS), "--image=none"
        as_asv = *command, "--steps=1", "--repeats=0"
        grid = [{"width": width} for width in WIDTHS]
        asv = time_call(peers.prepare_asv(HERE / file, grid, asv_directory, file == "small.py"))
        two_cores, one_core = (
            run_command([*as_asv, f"--cores={count}"], asv_directory).seconds for count in (2, 1)
        )
        yield format_speedup(f"1,000 scenarios of {description}", two_cores, "asv", asv, 2)
        yield format_speedup("on one core", one_core, "asv", asv, None)


def _time_steps(*arguments: object) -> Iterator[tuple[dict, float, float]]:
    """For each scenario: six more instrumented steps, their replay included, and six bare ones."""
    rounds = [
        [
            collect_records(
                "measure", *arguments, f"--steps={steps}", f"--repeats={repeats}", "--cores=1"
            )
            for steps, repeats in ((2, 0), (8, 0), (2, 6))
        ]
        for _ in range(3)
    ]
    for index, record in enumerate(rounds[0][0]):
        added = (
            many[index]["wall_seconds"] - few[index]["wall_seconds"] for few, many, _ in rounds
        )
        bare = (timed[index]["time"]["median_seconds"] for *_, timed in rounds)
        yield record["params"], median(added) / 6, median(bare)


def benchmark_overhead(directory: Path) -> Iterator[Row]:
    for file in (HERE / "steps.py", WORKLOADS / "models.py"):
        shutil.copy(file, directory)
    for params, traced_seconds, bare in _time_steps(
        directory / "steps.py", format_sweep("variant", STEPS)
    ):
        target_ratio = 1.5 if params["variant"] == "gru" else 1.3
        yield format_slowdown(STEPS[params["variant"]], traced_seconds, "bare", bare, target_ratio)
    tiny = HERE / "tiny_operations.py"
    [(_, traced_seconds, bare)] = _time_steps(tiny)
    yield format_slowdown("of 100,000 operations on 4 numbers", traced_seconds, "bare", bare, 1.5)
    arguments = *MEASURE, tiny, "--steps=1", "--repeats=0", "--image=none"
    few, *more = (
        run_command([*arguments, f"operations={count}"], directory, sample_memory=True).memory_bytes
        for count in (1, 10**5, 10**6)
    )
    overhead_texts = [format_bytes(max(0, size - few)) for size in more]
    description = "our own memory for 100,000 of them"
    yield Row(
        description,
        overhead_texts[0],
        f"for a million {overhead_texts[1]}",
        "",
        "bounded",
        more[1] - more[0] < 2**24,
    )


def benchmark_script(directory: Path) -> Iterator[Row]:
    """memray only writes its log, which another command would have to read."""
    for steps in (50, 500):
        command = *MEASURE, HERE / "train.py", "--whole-script", f"--image={IMAGE}", "--", steps
        memray = BIN / "memray", "run", "--quiet", "--force", "-o", "log", HERE / "train.py", steps
        seconds, baseline_value = time_alternately(
            *(partial(run_command, arguments, directory) for arguments in (command, memray))
        )
        yield format_speedup(
            f"an unchanged script of {steps} steps", seconds, "`memray run`", baseline_value, 1
        )

"""Each job at its usual size and at ten times that. Time and memory may grow no faster."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from rows import CommandResult, Row, format_scaling, run_command
from support import BIN, IMAGE, write_file
from workflow_runs import create_test_project, run_snakemake

HERE = Path(__file__).parent
RANKS = """
import torch, torch.distributed as dist

def setup(device: str):
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256, device=device))
    return lambda: model(torch.ones(8, 256, device=device)).sum().backward()
"""


def _benchmark_commands(directory: Path) -> Iterator[Row]:
    ranks = write_file(directory / "ranks.py", RANKS)
    script, steps = ("measure", HERE / "train.py", "--whole-script"), "--max-leak-steps={0}"
    leak = "leak", HERE / "small.py", "width=64", "--leak-steps={0}", steps
    llama = HERE / "llama.py", "width=256", "length=1024", "layers={0}"
    for description, usual, arguments in [
        ("a script of {} steps", 100, (*script, "--device=cpu", "--", "{0}")),
        ("a leak test of {} steps", 1200, (*leak, "--device=cpu")),
        ("{} ranks, measured", 2, ("measure", ranks, "--ranks={0}", "--steps=2", "--device=cpu")),
        ("{} ranks, predicted", 64, ("predict", ranks, "--ranks={0}", "--gpu=h100")),
        ("{} isolated writes", 300, ("measure", HERE / "writes.py", "--device=cpu", "--", "{0}")),
        ("`fit` with {} layers", 4, ("fit", *llama, "batch=64", "--gpu=t4")),
        ("`--gpu all` with {} layers", 4, ("predict", *llama, "--gpu=all")),
    ]:
        command, *rest = arguments
        runs = [
            run_command(
                [BIN / "memrepro", command, f"--image={IMAGE}"]
                + [word.format(size) if isinstance(word, str) else word for word in rest],
                directory,
                sample_memory=True,
                max_status=1,
            )
            for size in (usual, 10 * usual)
        ]
        yield format_scaling(description.format(f"{10 * usual:,} against {usual:,}"), *runs)


def _time_workflow(directory: Path, scenarios: int) -> dict[str, CommandResult]:
    project = create_test_project(directory, minimal=True)
    write_file(
        project.root / "w.py", "import numpy\ndef setup(n: int): return lambda: numpy.empty(n)\n"
    )
    grid = {"n": list(range(1, scenarios + 1))}
    project.configure({"e": {"workload": "w.py", "params": grid}}, steps=2)
    env = {"PYTHONPATH": str(directory / "workflow")}
    records = {
        "the workflow": run_snakemake(directory, sample_memory=True),
        "nothing to do": run_snakemake(directory, sample_memory=True),
    }
    shutil.rmtree(project.results / "figures")
    return records | {
        "the report": run_command(
            [BIN / "memrepro", "report", project.results], directory, sample_memory=True, **env
        ),
        "the bundle": run_command(
            [BIN / "memrepro", "bundle"], directory, sample_memory=True, **env
        ),
    }


def benchmark_scaling(directory: Path) -> Iterator[Row]:
    yield from _benchmark_commands(directory)
    usual, large = (_time_workflow(directory / str(count), count) for count in (200, 2000))
    for description in usual:
        yield format_scaling(
            f"2,000 against 200 scenarios: {description}", usual[description], large[description]
        )

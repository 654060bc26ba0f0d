"""The workflow's times."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rows import (
    CommandResult,
    Row,
    format_seconds,
    format_slowdown,
    run_command,
    time_alternately,
)
from support import BIN, ROOT, Project, write_file

from memrepro.bundle.init import create_project

CPU = "--config", "device=cpu"


def create_test_project(directory: Path, minimal: bool) -> Project:
    create_project(directory, minimal)
    return Project(directory)


def run_snakemake(directory: Path, *arguments: str, sample_memory: bool = False) -> CommandResult:
    command = BIN / "snakemake", "--use-singularity", "--cores", "1", *arguments
    return run_command(command, directory, sample_memory, PATH=f"{BIN}:{os.environ['PATH']}")


def benchmark_default_run(directory: Path) -> Iterator[Row]:
    """In a new clone of the last commit. A dry run sets up its environment."""
    run_command(["git", "clone", "--quiet", ROOT, clone := directory / "clone"], ROOT)

    def time_reproduce(*arguments: object) -> float:
        return run_command([clone / "reproduce", *arguments], clone).seconds

    time_reproduce("-n", *CPU)
    whole, project = time_reproduce(*CPU), Project(clone)
    records = project.read_records().values()
    workload_seconds = sum(
        record["workload_seconds"] for record in records if record["method"] == "measured"
    )
    description = f"the default study of {len(records)} scenarios, on one core"
    yield format_slowdown(description, whole, "its measured workloads", workload_seconds, 1.3)

    # Without an input that exists, Snakemake would run `all` as a job, and take twice as long.
    write_file(directory / "empty/Snakefile", 'rule all:\n    input: "Snakefile"\n')
    idle, empty = time_alternately(
        lambda: time_reproduce(*CPU), lambda: run_snakemake(directory / "empty"), runs=5
    )
    yield format_slowdown("the same with nothing to do", idle, "an empty Snakefile", empty, 2)
    again = time_reproduce(*CPU, "fresh=depth/backprop-layers=2")
    yield format_slowdown("with one scenario to do again", again, "the whole run", whole, 0.1)
    shutil.rmtree(project.results / "figures")
    for arguments in ["report", project.results], ["bundle"], ["verify", f"{project.results}.zip"]:
        seconds = time_reproduce(*arguments)
        yield Row(f"`memrepro {arguments[0]}` of that run", format_seconds(seconds))


def benchmark_large_input(directory: Path) -> Iterator[Row]:
    projects = [create_test_project(directory / name, minimal=True) for name in ("large", "small")]
    for project, size in zip(projects, (5 * 10**9, 5), strict=True):
        write_file(project.root / "w.py", "def setup(n: int): return lambda: open('input', 'rb')\n")
        with (project.root / "input").open("wb") as file:
            file.truncate(size)
        project.configure({"e": {"workload": "w.py", "params": {"n": [1, 2, 3]}}})
        run_snakemake(project.root)
    large, small = time_alternately(
        *(partial(run_snakemake, project.root) for project in projects), runs=5
    )
    yield format_slowdown("nothing to do, with a 5 GB input", large, "without it", small, 2)

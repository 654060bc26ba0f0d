"""Calls memrepro as its users do: the commands of this environment, in the real image."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from memrepro.bundle.pack import ARCHIVE_ROOT

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ROOT / "tests/workloads"
EXPERIMENTS = ROOT / "workflow/memrepro/experiments"
BIN = Path(sys.executable).parent
# A machine that cannot run containers sets this to none.
IMAGE = os.environ.get("MEMREPRO_TEST_IMAGE", "cuda13")
# Set to 1, this adds the repetitions of a check that would take CI past its time limit.
IS_EXHAUSTIVE = os.environ.get("MEMREPRO_TEST_EXHAUSTIVE") == "1"
EXACT_FIELDS = (
    "status",
    "params",
    "peak_bytes",
    "setup_bytes",
    "end_bytes",
    "attribution",
    "timeline",
)
# As a target, this runs the measurements and `aggregate`, but not the slow plots or the report.
SUMMARY_CSV = "results/small-cpu/summary.csv"
UNDER_DEBUGGER = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=reboot", "-o/dev/null"]


def run_cli(*arguments, cwd=ROOT, env=None):
    return subprocess.run(
        [BIN / "memrepro", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )


def collect_records(command, file, *arguments, device="cpu", status=None, **keywords):
    location_flags = ["--image", IMAGE] + (["--device", device] if command != "predict" else [])
    result = run_cli(command, file, *arguments, "--json", *location_flags, **keywords)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    has_finding = any(record["status"] in ("oom", "timeout") for record in records)
    assert result.returncode in (status or (int(has_finding),)), result.stderr
    return records


def is_subset(old, new):
    if isinstance(old, dict):
        return all(key in new and is_subset(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_subset, old, new))
    return old == new


def format_sweep(name, values):
    return f"{name}={','.join(map(str, values))}"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def unpack_bundle(archive):
    """Return the root of the unpacked `archive`. Like a reviewer, prefer the system's unzip."""
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-q", archive], cwd=archive.parent, check=True)
    else:
        shutil.unpack_archive(archive, archive.parent)
    return archive.parent / ARCHIVE_ROOT


def find_line(path, text):
    [number] = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"{path.name}:{number}"


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within the timeout"
        time.sleep(0.05)


@dataclass
class RunResult:
    status: int
    output: str

    @property
    def counts(self):
        match = re.search(r"^measured (\d+), reused (\d+)$", self.output, re.M)
        assert match, self.output
        return int(match[1]), int(match[2])

    @property
    def measured_labels(self):
        return set(re.findall(r"^\[\d+/\d+\] (\S+): (?!reused|FAILED)", self.output, re.M))


@dataclass
class Project:
    """A project's directory, and the verbatim Snakemake command in it."""

    root: Path
    prefix: tuple = ()

    @property
    def results(self):
        return self.root / "results/small-cpu"

    def configure(self, experiments, **settings):
        config = {"device": "cpu", "image": IMAGE, "repeats": 0, **settings}
        YAML().dump(config | {"experiments": experiments}, self.root / "config.yaml")

    def start(self, *arguments, env=None):
        python_path = ":".join(filter(None, [os.getenv("PYTHONPATH"), f"{ROOT}/tests/startup"]))
        variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": python_path}
        return subprocess.Popen(
            [*self.prefix, BIN / "snakemake", "--use-singularity", "--cores", "1", *arguments],
            cwd=self.root,
            env=os.environ | variables | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, ok=True, env=None):
        process = self.start(*arguments, env=env)
        result = RunResult(output=process.communicate(timeout=400)[0], status=process.returncode)
        assert (result.status == 0) == ok, result.output
        return result

    def run_command(self, *arguments, status=0):
        """One of the commands that work on a project, with that project's own code."""
        result = run_cli(*arguments, cwd=self.root, env={"PYTHONPATH": str(self.root / "workflow")})
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    def read_records(self, directory=None):
        scenarios = (directory or self.results) / "scenarios"
        return {
            str(path.relative_to(scenarios).with_suffix("")): json.loads(path.read_text())
            for path in scenarios.glob("*/*.json")
        }

    def read_exact_fields(self, directory=None):
        records = self.read_records(directory).items()
        return {
            label: {field: record[field] for field in EXACT_FIELDS} for label, record in records
        }

    def read_peaks(self):
        return {label: record["peak_bytes"] for label, record in self.read_records().items()}

    def list_processes(self):
        """Whatever is still running in this directory."""
        every = psutil.process_iter(["cwd", "cmdline"])
        return [process for process in every if process.info["cwd"] == str(self.root)]

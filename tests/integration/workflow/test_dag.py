"""Snakemake's options behave as in any other workflow."""

import re
import subprocess

import pytest
from support import IMAGE, Project, write_file

from memrepro.common.files import get_cache_directory
from memrepro.provision.apptainer import find_system_apptainer

BLOCKS = {"block/a=1", "block/a=2"}
RESULTS = "results/small-cpu"


@pytest.fixture
def configured(project):
    block = {"workload": "w/block.py", "params": {"a": [1, 2]}}
    project.configure({"block": block, "reader": {"workload": "w/reader.py"}})
    return project


def parse_executed_rules(result):
    return set(re.findall(r"^(?:local)?rule (\S+):$", result.output, re.M))


def list_files(directory):
    return {path for path in directory.rglob("*") if ".snakemake" not in path.parts}


def test_dry_runs_write_and_download_nothing(configured, tmp_path):
    before = list_files(configured.root)
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    dry_run = configured.run("-n", env=env)
    assert parse_executed_rules(dry_run) >= {"measure_block", "aggregate", "plot_reader", "report"}
    assert "would measure 3 in all" in dry_run.output
    graph = configured.run("--dag", env=env).output
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    assert edges >= {("measure_block", "aggregate"), ("measure_block", "plot_block")}
    assert edges >= {("aggregate", "report"), ("plot_block", "report"), ("report", "all")}
    assert ("measure_reader", "plot_block") not in edges
    assert "good condition" in configured.run("--lint", env=env).output
    assert f"{RESULTS}/scenarios/block/a=2.json" in configured.run("--summary", env=env).output
    assert list_files(configured.root) == before
    assert not (tmp_path / "cache/memrepro").exists()


def test_targets_and_forcing(configured):
    figure = configured.run(f"{RESULTS}/figures/block.pdf")
    assert (figure.measured_labels, "not up to date" in figure.output) == (BLOCKS, True)
    until = configured.run("--until", "measure")
    assert until.measured_labels == {"reader/default"}
    assert parse_executed_rules(until) == {"measure_reader", "measure"}
    full_run = configured.run()
    assert parse_executed_rules(full_run) == {"aggregate", "plot_reader", "report", "all"}
    assert (
        "a=2: peak 2 kB"
        in (configured.root / ".memrepro/logs/small-cpu/measure_block.log").read_text()
    )

    assert configured.run("-f", f"{RESULTS}/scenarios/block/a=2.json").measured_labels == {
        "block/a=2"
    }
    forced_run = configured.run("-R", "measure_block")
    assert forced_run.measured_labels == BLOCKS
    assert parse_executed_rules(forced_run) == {
        "measure_block",
        "aggregate",
        "plot_block",
        "report",
        "all",
    }
    for arguments in (["-R", "measure"], ["-F"]):
        assert "would measure 3 in all" in configured.run("-n", *arguments).output
    replot = configured.run("-n", "-R", "plot")
    assert "would measure 0 in all" in replot.output
    assert parse_executed_rules(replot) >= {"plot_block", "plot_reader", "report"}
    idle_run = configured.run()
    assert ("Nothing to be done" in idle_run.output, idle_run.counts) == (True, (0, 3))


def test_predictions_run_in_parallel_and_measurements_exclusively(project):
    write_file(
        project.root / "w/barrier.py",
        """
        import os, sys, time
        def setup(partner: str):
            predicting = "torch" in sys.modules
            print("begin", predicting, flush=True)
            time.sleep(0.5)
            while predicting and not os.path.exists(".memrepro/both_started"):
                time.sleep(0.05)
            print("end", predicting, flush=True)
            return lambda: None
        """,
    )
    experiment = {"workload": "w/barrier.py", "predict": True, "timeout": 60}
    project.configure({name: experiment | {"params": {"partner": name}} for name in "ab"})
    process, events = project.start("--cores", "2", "--until", "measure", "predict"), ""
    for line in process.stdout:
        events += line if line.startswith(("begin ", "end ")) else ""
        if events.count("begin True") == 2:
            (project.root / ".memrepro/both_started").touch()
    assert process.wait() == 0
    assert events.count("begin False\nend False\n") == 2
    assert "begin True\nbegin True\n" in events


def test_snakefile_works_as_a_module(project, tmp_path):
    paper = Project(tmp_path / "paper")
    source = "import numpy\ndef setup(n: int): return lambda: numpy.empty(n)"
    write_file(paper.root / "alloc.py", source)
    write_file(
        paper.root / "Snakefile",
        f"""
        settings = {{"image": "{IMAGE}", "device": "cpu", "repeats": 0}}
        settings["experiments"] = {{"e": {{"workload": "alloc.py", "params": {{"n": [10, 20]}}}}}}

        module memrepro:
            snakefile: "{project.root}/Snakefile"
            config: settings

        use rule * from memrepro as memory_*

        rule paper:
            default_target: True
            input: "{RESULTS}/summary.csv", "{RESULTS}/figures/e.pdf"
            output: "paper.txt"
            shell: "cat {RESULTS}/summary.csv > {{output}}"
        """,
    )
    assert paper.run().counts == (2, 0)
    assert paper.read_peaks() == {"e/n=10": 80, "e/n=20": 160}
    write_file(
        paper.root / "alloc.py",
        source.replace("empty(n)", "empty(9 * n)"),
    )
    assert paper.run().counts == (2, 0)
    assert ",1440," in (paper.root / "paper.txt").read_text()
    assert "would measure 2 in all" in paper.run("-n", "-R", "memory_measure_e").output
    assert "Nothing to be done" in paper.run().output


# A process with no capabilities, in a user namespace that cannot create nested ones.
DENY_NAMESPACES = (
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all "$@"',
    "-",
)


@pytest.mark.skipif(IMAGE == "none", reason="not testing in an image")
def test_a_host_that_denies_user_namespaces_runs_the_images_own_python(project):
    if subprocess.run([*DENY_NAMESPACES, "true"]).returncode:
        pytest.skip("simulating such a host needs a user namespace")
    project.configure({"e": {"workload": "workloads/example.py"}})
    denied = Project(project.root, DENY_NAMESPACES)
    assert "Pinned but not contained: this host denies user namespaces" in denied.run().output
    outside, exact = project.read_records()["e/default"]["environment"], project.read_exact_fields()
    assert (outside["image"], outside["contained"]) == (IMAGE, False)
    assert "not contained" in (project.results / "report.html").read_text()
    assert project.run("measure").counts == (1, 0)
    inside = project.read_records()["e/default"]["environment"]
    assert (inside["image_id"], inside["contained"]) == (outside["image_id"], True)
    assert project.read_exact_fields() == exact


def test_paper_scale_is_predicted_for_the_named_gpu(project):
    write_file(
        project.root / "w/fills.py",
        """
        import torch
        def setup(size: int, device: str):
            return lambda: torch.empty(size, dtype=torch.uint8, device=device)
        """,
    )
    sizes = {"small": {"size": 1000}, "paper": {"size": [10**9, 10**11]}}
    project.configure({"e": {"workload": "w/fills.py", "predict": True, **sizes}}, gpu="T4")
    assert project.run().counts == (4, 0)
    records = project.read_records()
    fits, fails = (records[f"e/size={size}.predicted-paper"] for size in sizes["paper"]["size"])
    assert (fits["method"], fits["environment"]["gpu"]) == ("predicted", "t4")
    assert (fits["peak_bytes"], fails["status"]) == (10**9, "oom")
    assert records["e/default.predicted-small"]["environment"]["device"] == "cpu"
    assert project.run().counts == (0, 4)
    assert "would measure 2 in all" in project.run("-n", "--config", "gpu=h200").output
    assert "'h1000'" in project.run("--config", "gpu=h1000", ok=False).output

    catalog = project.root / "workflow/memrepro/config/gpu_catalog.toml"
    entry = re.search(r"(?ms)^\[gpus\.t4\]$.*?(?=^\[)", catalog.read_text())[0]
    catalog.write_text(catalog.read_text() + entry.replace("gpus.t4", "gpus.added"))
    assert "would measure 0 in all" in project.run("-n").output
    edited_entry = re.sub(r"(?m)^(memory\w* = )", r"\g<1>1", entry)
    catalog.write_text(catalog.read_text().replace(entry, edited_entry))
    assert "would measure 2 in all" in project.run("-n").output


@pytest.mark.skipif(
    IMAGE == "none" or bool(find_system_apptainer()), reason="needs a host without Apptainer"
)
def test_the_first_run_on_a_host_installs_apptainer(configured, tmp_path):
    cache = tmp_path / "cache/memrepro"
    cache.mkdir(parents=True)
    for name in ("images", "conda"):  # so that nothing is downloaded again
        (get_cache_directory() / name).mkdir(exist_ok=True)
        (cache / name).symlink_to(get_cache_directory() / name)
    result = configured.run("measure_reader", env={"XDG_CACHE_HOME": str(cache.parent)})
    assert "This host has no Apptainer. Installing it" in result.output
    assert configured.read_records()["reader/default"]["environment"]["contained"]

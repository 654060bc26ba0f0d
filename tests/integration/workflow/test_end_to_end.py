"""The shipped experiments at a tiny size, and the steps from a run to a reviewer's comparison."""

import functools
import json
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from support import EXPERIMENTS, ROOT, collect_records, run_cli, write_file

from memrepro.config.loader import read_yaml

FASHION = Path("/usr/share/datasets/fashion-mnist")
TINY = {"width": 64, "batch": 128, "train_images": 512, "test_images": 32, "eval_batch": 32}


def test_the_shipped_experiments_end_in_figures_tables_and_verdicts(project):
    config = read_yaml(ROOT / "config.yaml")
    experiments = config["experiments"]
    experiments["depth"] |= {"small": TINY | {"layers": [2, 3]}, "paper": {"layers": [2]}}
    experiments["evaluation"] |= {"small": TINY | {"eval_batch": [16, 32]}, "predict": False}
    experiments["lstm_leak"] |= {"max_leak_steps": 300}
    experiments["lstm_leak"]["small"] |= {"length": 10}
    experiments["rnn_gradient"]["params"] |= {"steps": [50]}
    experiments["memory_write"]["small"] = {"batch": 4, "dimension": 16, "repeat": 2}
    project.configure(experiments, claims=config["claims"], repeats=1)
    project.run()
    records = project.read_records()
    assert {record["status"] for record in records.values()} == {"ok"}
    for name in ("memory_vs_layers", "leak", "rnn_gradient", "memory_write"):
        assert (project.results / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (project.results / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    verdicts = {
        record["params"]["variant"]: record["verdict"]
        for record in records.values()
        if record["verdict"]
    }
    assert verdicts == {
        "unidirectional": "none",
        "bidirectional": "none",
        "planted": "leak",
        "undetached": "leak",
        "cycle": "cycle",
        "conv_cache": "bounded",
    }
    assert records["lstm_leak/planted"]["bytes_per_step"] == pytest.approx(74 * 1024, rel=0.1)
    peaks = project.read_peaks()
    assert peaks["rnn_gradient/manual_lean-steps=50"] < peaks["rnn_gradient/manual-steps=50"]
    assert "not tested" in (project.results / "claims.md").read_text()
    project.run("--report", "snakemake.html")
    assert "memory_vs_layers" in (project.root / "snakemake.html").read_text()


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_real_images_give_the_peaks_of_synthetic_ones():
    arguments = [f"{name}={value}" for name, value in TINY.items()]
    arguments += [
        "variant=backprop,base_ff,recurrent_ff",
        f"data=synthetic,{FASHION}",
        "--repeats=0",
    ]
    records = collect_records("measure", EXPERIMENTS / "depth.py", *arguments, "--steps=1")
    peaks = [record["peak_bytes"] for record in records]
    assert peaks[::2] == peaks[1::2]
    assert sum(name.endswith(".gz") for name in records[1]["inputs"]) == 4


def test_dataset_is_downloaded_before_any_measurement(project, tmp_path):
    write_file(project.root / "w/named.py", "def setup(data: str): return print")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    write_file(tmp_path / "mirror/mnist/train-images-idx3-ubyte.gz", "not the real file")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        experiments = {"e": {"workload": "w/named.py", "params": {"data": "mnist"}}}
        project.configure(experiments, data_url=f"http://127.0.0.1:{server.server_port}")
        output = project.run(ok=False).output
        server.shutdown()
    assert "does not match its checksum" in output
    assert "rule measure" not in output


def test_a_new_project_bundles_its_run_until_the_code_changes(project, tmp_path):
    project.configure({"block": {"workload": "w/block.py"}})
    assert project.run().counts == (1, 0)
    project.run_command("bundle", "-o", tmp_path / "paper.zip")
    assert run_cli("verify", tmp_path / "paper.zip").returncode == 0

    with (project.root / "workflow/memrepro/engine/backends/cpu/cpu_tracer.py").open("a") as code:
        code.write("CHANGED = True\n")
    assert "older than the code" in project.run_command("bundle", status=2)


def test_reference_run_loads_and_its_figures_rebuild_without_measuring(tmp_path):
    reference = ROOT / "results/reference/small-cpu"
    copy = tmp_path / "copy"
    shutil.copytree(reference / "scenarios", copy / "scenarios")
    shutil.copy(reference / "run.json", copy)
    assert run_cli("report", copy).returncode == 0
    assert (copy / "summary.csv").read_text() == (reference / "summary.csv").read_text()
    assert (copy / "figures/memory_vs_layers.png").is_file()

    def read_peak(name):
        return json.loads((copy / f"scenarios/depth/{name}.json").read_text())["peak_bytes"]

    assert read_peak("base_ff-layers=2") > read_peak("backprop-layers=2")
    assert read_peak("base_ff-layers=22") < read_peak("backprop-layers=22")

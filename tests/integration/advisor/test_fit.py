"""`memrepro fit`, `--apply` and several GPUs, through the commands and the Python functions."""

import csv
import json

import pytest
from pasting import paste_edits
from support import IMAGE, collect_records, run_cli, write_file

import memrepro

# The weights are 16 x 268 MB = 4.3 GB, and so are the gradients and each of Adam's two moments.
# Unless it is fused, Adam needs as much again. Each row of the batch saves 16 x 65.5 kB.
SCRIPT = """
    import sys
    import torch
    from torch import nn

    def build_block():
        return nn.Sequential(nn.Linear(8192, 8192), nn.GELU(), nn.Linear(8192, 8192), nn.GELU())

    model = nn.Sequential(*(build_block() for _ in range(8)))
    model.cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for row_count in (8, 8, 8, int(sys.argv[1])):
        optimizer.zero_grad()
        model(torch.ones(row_count, 8192, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    return write_file(tmp_path / "train.py", SCRIPT)


def test_fit_recommends_lines_that_fit_the_whole_run(script):
    """A fused optimizer gets past step 1, but only checkpointing makes room for the last batch."""
    original, flags = script.read_text(), ["--gpu=a10", "--gpu-memory=20GB", "--whole-script"]
    result = run_cli("fit", script, *flags, "--image", IMAGE, "--json", "--", 8192)
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert records[0]["failure"]["step"] == 1
    recommended = records[-1]
    assert recommended["applied"] == ["fused_optimizer", "checkpointing"]
    assert (recommended["cuda"]["fit"], recommended["coverage"]) == ("fits", "whole run")
    assert script.read_text() == original
    whole_runs = [record["applied"] for record in records if record["coverage"] == "whole run"]
    assert whole_runs == [recommended["applied"]]

    script.write_text(paste_edits(original, result.stderr).source)
    pasted = memrepro.fit(script, args=[8192], gpu="a10", gpu_memory="20GB", whole_script=True)
    assert pasted.fits
    assert len(pasted.records) == 1
    assert pasted.recommended.peak_bytes == recommended["peak_bytes"]


def test_a_change_is_applied_inside_a_compiled_model(script):
    compilation = 'model = torch.compile(model.cuda(), backend="aot_eager")'
    source = script.read_text().replace("model.cuda()", compilation)
    script.write_text(source.replace("(8, 8, 8, int(sys.argv[1]))", "[2**16]"))
    [record] = collect_records("predict", script, "--gpu=h100", "--apply=checkpointing")
    assert record["applied"] == ["checkpointing"]
    # Unchanged, the activations alone are 2 * 16 tensors of 2.1 GB.
    assert record["peak_bytes"] < 2 * 16 * 2**16 * 8192 * 4


def test_fit_names_a_larger_gpu_if_the_weights_do_not_fit(script):
    flags = ["--gpu=t4", "--gpu-memory=2GB", "--whole-script", "--image", IMAGE]
    result = run_cli("fit", script, *flags, "--", 8)
    assert result.returncode == 1, result.stderr
    assert "no change makes it fit" in result.stdout
    assert "21.5 GB" in result.stdout  # five times the weights
    assert "on --gpu a10, unchanged, it fits" in result.stdout


def test_several_gpus_give_one_table(script):
    flags = ["--gpu=t4,l4", "--gpu=h100", "--whole-script", "--image", IMAGE]
    result = run_cli("predict", script, *flags, "--", 8)
    assert result.returncode == 1, result.stderr
    rows = [line.split(maxsplit=1) for line in result.stdout.splitlines()[2:]]
    assert [(name, text.rpartition("   ")[2]) for name, text in rows] == [
        ("t4", "does not fit"),
        ("l4", "fits"),
        ("h100", "fits"),
    ]


def test_a_measurement_reports_only_the_changes_that_took_effect(tmp_path):
    workload = write_file(
        tmp_path / "w.py",
        """
        import torch

        def setup(batch: int = 600):
            model = torch.nn.Linear(1000, 1)
            optimizer = torch.optim.SGD(model.parameters())

            def step():
                optimizer.zero_grad()
                model(torch.ones(batch, 1000)).sum().backward()
                optimizer.step()

            return step
        """,
    )
    sweep = "apply=none,micro_batches=7+checkpointing+chunked_loss+expandable_segments"
    unchanged, changed = collect_records("measure", workload, sweep, "--repeats=0", "--steps=20")
    assert (unchanged["applied"], changed["applied"]) == ([], ["micro_batches"])
    assert changed["params"] == {"batch": 600}
    reports = changed["changes"]
    assert reports.pop("micro_batches")["count"] == 8  # the next divisor of 600
    assert [(r["status"], r["edits"]) for r in reports.values()] == [("not applicable", [])] * 3
    saving_bytes = unchanged["peak_bytes"] - changed["peak_bytes"]
    assert saving_bytes == pytest.approx((600 - 75) * 1000 * 4, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "--apply=checkpoint"], "Did you mean 'checkpointing'?"),
        (["predict", "--apply=micro_batches=1"], "micro_batches takes a count from 2"),
        (["predict", "--gpu=t4,l5"], "there is no GPU named 'l5'"),
        (["predict", "--gpu=all", "--gpu-memory=4GB"], "gpu_memory describes one GPU"),
        (["fit"], "fit needs exactly one GPU"),
    ],
)
def test_bad_input_is_a_one_line_error(script, arguments, message):
    result = run_cli(*arguments, script)
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_config_sweeps_apply_and_labels_a_change_that_does_not_apply(project):
    write_file(
        project.root / "w/mlp.py",
        """
        import torch
        from torch import nn

        def setup():
            model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(16)))
            return lambda: model(torch.ones(10_000, 8)).sum().backward()
        """,
    )
    apply = ["none", "checkpointing", "fused_optimizer"]
    project.configure({"ablation": {"workload": "w/mlp.py", "apply": apply, "steps": 2}})
    project.run("results/small-cpu/summary.csv")
    with (project.results / "summary.csv").open() as file:
        peaks = {row["params.apply"]: int(row["peak_bytes"]) for row in csv.DictReader(file)}
    assert peaks["fused_optimizer (not applied)"] == peaks["none"]
    # Of 16 activations, 3 segments' inputs and one segment's 4 remain.
    assert peaks["none"] - peaks["checkpointing"] == pytest.approx(9 * 320_000, abs=330_000)

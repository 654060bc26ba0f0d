"""Unmodified training scripts."""

import json

import pytest
from support import IMAGE, run_cli, write_file

SCRIPT = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=64)
parser.add_argument("--updates", type=int, default=10**6)
parser.add_argument("--device", default="cpu")
parser.add_argument("--leak", action="store_true")
args = parser.parse_args()
net = torch.nn.Sequential(torch.nn.Linear(50, 400), torch.nn.GELU(), torch.nn.Linear(400, 5))
net.to(args.device)
optimizer = torch.optim.AdamW(net.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
x, retained = torch.ones(args.batch, 50, device=args.device), []
try:
    for _ in range(args.updates):
        optimizer.zero_grad()
        for micro_batch in range(2):
            net(x).square().mean().backward()
        optimizer.step()
        schedule.step()
        if args.leak:
            retained.append(torch.ones(1000))
    torch.empty(10**7, dtype=torch.uint8)
except BaseException:
    open("interrupted", "w").close()
log = open("finished", "w")
log.write("yes")
"""
SETUP_FUNCTION = """
import torch
def setup(batch: int, device: str = "cpu"):
    net = torch.nn.Sequential(torch.nn.Linear(50, 400), torch.nn.GELU(), torch.nn.Linear(400, 5))
    net.to(device)
    optimizer, x = torch.optim.AdamW(net.parameters()), torch.ones(batch, 50, device=device)
    def step():
        optimizer.zero_grad()
        for micro_batch in range(2):
            net(x).square().mean().backward()
        optimizer.step()
    return step
"""


@pytest.fixture
def run_json(tmp_path):
    write_file(tmp_path / "train.py", SCRIPT)
    write_file(tmp_path / "setup_function.py", SETUP_FUNCTION)

    def run_command(command, file, *arguments, image=IMAGE):
        result = run_cli(command, file, "--json", "--image", image, *arguments, cwd=tmp_path)
        assert result.stdout, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run_command


@pytest.mark.parametrize(
    "command_line", [["measure"], ["predict"], ["predict", "--gpu=h100"]], ids=" ".join
)
def test_script_matches_its_setup_function_and_runs_no_handler_when_stopped(run_json, command_line):
    arguments = *command_line[1:], "batch=8,512", "--steps=3"
    scripts = run_json(
        command_line[0], "train.py", *arguments, "--", "--batch", "{batch}", "--device={device}"
    )
    for script, expected in zip(
        scripts, run_json(command_line[0], "setup_function.py", *arguments), strict=True
    ):
        for field in ("steps", "peak_bytes", "setup_bytes", "cuda"):
            assert script[field] == expected[field]
        for field in ("parts", "modules", "phase"):
            assert script["attribution"][field] == expected["attribution"][field]
        calls = {name: phase["calls"] for name, phase in script["phases"].items()}
        assert calls == {"forward": 6, "backward": 6, "update": 6}
        assert (
            script["phases"][script["attribution"]["phase"]]["peak_bytes"] == expected["peak_bytes"]
        )
        assert bool(script["time"]) == (command_line == ["measure"])
    assert scripts[1]["args"][:2] == ["--batch", "512"]
    assert scripts[1]["attribution"]["phase"] == "backward"
    assert [script["writes"] for script in scripts] == [None, None]  # no handler has run


def test_whole_script_runs_to_the_end(run_json, tmp_path):
    [record] = run_json(
        "measure", "train.py", "--whole-script", "--writable=.", "--", "--updates=200"
    )
    assert (record["steps"], record["notices"]) == (200, [])
    assert record["peak_bytes"] == record["end_bytes"] + 10**7
    assert (tmp_path / "finished").read_text() == "yes"


def test_script_without_an_optimizer_is_stopped(run_json, tmp_path):
    write_file(
        tmp_path / "manual_update.py",
        """
        import torch
        layer, x = torch.nn.Linear(100, 100, bias=False), torch.ones(100)
        while True:
            layer(x).sum().backward()
            layer.weight.data -= 0.1 * layer.weight.grad
            layer.zero_grad()
        """,
    )
    [record] = run_json("measure", "manual_update.py", "--steps=3", "--timeout=60")
    assert (record["steps"], record["setup_bytes"]) == (3, 40_400)
    # The weight, its gradient, the scaled gradient, x, and 0.1 as a float64 and a float32.
    assert record["peak_bytes"] == 3 * 40_000 + 400 + 8 + 4
    assert record["phases"]["update"]["peak_bytes"] == record["peak_bytes"]


def test_leak_in_a_script(run_json):
    [record] = run_json("leak", "train.py", "--max-leak-steps=300", "--", "--leak")
    assert record["verdict"] == "leak"
    assert record["bytes_per_step"] == pytest.approx(4000, rel=0.2)


def test_script_without_training_is_one_step_and_its_exit_code_is_reported(run_json, tmp_path):
    write_file(
        tmp_path / "sizes.py",
        "import sys, numpy\nnumpy.empty(5000, 'u1')\nsys.exit(int(sys.argv[1]))",
    )
    result = run_cli(
        "measure", "sizes.py", "code=0,3", "--image", IMAGE, "--", "{code}", cwd=tmp_path
    )
    assert "peak 5 kB (5,000 bytes) over 1 step" in result.stdout
    assert (result.returncode, "sizes.py exited with 3." in result.stderr) == (2, True)


FRAMEWORKS = """
import sys, torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(300, 200)
    def forward(self, x):
        return {"loss": self.layer(x).tanh().sum()}
rows = [{"x": torch.ones(300)}] * 4000
if sys.argv[1] == "lightning":
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
        def training_step(self, batch):
            return self.net(**batch)
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    trainer = lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=1)
    trainer.fit(Task(), torch.utils.data.DataLoader(rows, 8))
else:
    from transformers import Trainer, TrainingArguments
    Trainer(Net(), TrainingArguments("out", report_to="none"), train_dataset=rows).train()
"""


def test_lightning_and_the_transformers_trainer(run_json, tmp_path):
    write_file(tmp_path / "frameworks.py", FRAMEWORKS)
    arguments = "framework=lightning,transformers", "--steps=4", "--", "{framework}"
    records = run_json("measure", "frameworks.py", *arguments, image="none")
    for record, name in zip(records, ("net.layer", "layer"), strict=True):
        module_bytes, size = record["attribution"]["modules"][name], 4 * (300 * 200 + 200)
        assert (module_bytes["parameters"], module_bytes["optimizer"]) == (size, 2 * size + 2 * 4)
        assert (record["steps"], record["phases"]["backward"]["calls"]) == (4, 4)
        assert len(record["time"]["samples_seconds"]) == 5
    # The user's line of `fit` or `train` allocates the optimizer's state.
    for record, function in zip(records, ("_AutomaticOptimization.", "Trainer."), strict=True):
        assert next(iter(record["attribution"]["lines"][0]["functions"])).startswith(function)


def test_script_may_define_setup_and_read_outside_the_working_directory(tmp_path):
    size = write_file(tmp_path / "external/size.txt", "4321")
    write_file(
        tmp_path / "project/script.py",
        """
        import sys
        import numpy as np
        def setup(rank, world_size):
            np.random.seed(rank)
        setup(0, 1)
        size = int(open(sys.argv[-1].removeprefix("--size=")).read()) if sys.argv[1:] else 77
        retained = np.empty(size, np.uint8)
        """,
    )

    def measure_script(*arguments):
        result = run_cli(
            "measure", "script.py", "--json", "--image", IMAGE, *arguments, cwd=tmp_path / "project"
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert measure_script()["peak_bytes"] == 77
    record = measure_script("seed=3", "--", "{seed}", f"--size={size}")
    assert (record["peak_bytes"], record["environment"]["seed"]) == (4321, 3)

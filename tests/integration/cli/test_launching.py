"""Modules, launchers' command lines, and scripts whose data is missing."""

import json

import pytest
from support import IMAGE, run_cli, write_file

import memrepro

MODULE = """
import sys
import numpy as np
from ..sizes import UNIT
assert __name__ == "__main__" and sys.argv[0].endswith("train.py")
np.empty(int(sys.argv[1]) * UNIT, dtype=np.uint8)
"""
ACCELERATED = """
import sys, torch
from accelerate import Accelerator
accelerator = Accelerator()
print("settings", accelerator.num_processes, accelerator.mixed_precision,
      accelerator.gradient_accumulation_steps, accelerator.is_fsdp2, file=sys.stderr)
torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda")
"""
READER = """
import os, sys
import numpy as np
if sys.argv[1] == "open":
    np.memmap("corpus/train.bin", mode="r")
if not os.path.exists("images/labels.csv") and sys.argv[1] == "test":
    raise RuntimeError("Dataset not found.")
raise ValueError("another cause")
"""


def write_package(directory):
    write_file(directory / "pkg/__init__.py", "")
    write_file(directory / "pkg/sizes.py", "UNIT = 1000\n")
    write_file(directory / "pkg/cli/numpy.py", "raise ImportError('shadows the library')\n")
    write_file(directory / "pkg/cli/train.py", MODULE)


@pytest.mark.parametrize(
    "arguments",
    [
        "-m pkg.cli.train n=3 -- {n}",
        "pkg/cli/train.py -- 3",
        "n=3 -- python -u -m pkg.cli.train {n}",
    ],
)
def test_module_finds_its_relative_imports(tmp_path, arguments):
    write_package(tmp_path)
    flags = ["--json", "--image", IMAGE, "--device=cpu"]
    result = run_cli("measure", *flags, *arguments.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    record = json.loads(result.stdout)
    assert (record["workload"], record["peak_bytes"]) == ("pkg/cli/train.py", 3000)
    assert {"pkg/__init__.py", "pkg/sizes.py"} <= record["inputs"].keys()


def test_python_function_takes_a_command(tmp_path, monkeypatch):
    write_package(tmp_path)
    monkeypatch.chdir(tmp_path)
    options = {"image": IMAGE, "device": "cpu"}
    assert memrepro.measure("python -m pkg.cli.train {n}", n=4, **options).peak_bytes == 4000
    with pytest.raises(memrepro.UserError, match=r"no Python module pkg\.gone is in"):
        memrepro.measure(["-m", "pkg.gone"], **options)


def test_config_takes_a_command_and_hides_its_secrets(project):
    write_package(project.root)
    command = "python -m pkg.cli.train {n} --password tulip-and-rose-77"
    project.configure({"module": {"workload": command, "params": {"n": 5}}})
    project.run("--until", "aggregate")
    assert project.read_peaks() == {"module/default": 5000}
    assert not any("tulip" in path.read_text() for path in project.results.rglob("*.json"))


def test_accelerate_applies_its_config_and_options(tmp_path):
    write_file(tmp_path / "train.py", ACCELERATED)
    config = {"distributed_type": "FSDP", "num_processes": 4, "fsdp_config": {"fsdp_version": 2}}
    write_file(tmp_path / "fsdp.yaml", json.dumps(config | {"mixed_precision": "fp16"}))
    command = "accelerate launch --config_file fsdp.yaml --mixed_precision bf16 train.py 4096"
    flags = ["--json", "--image", IMAGE, "--gpu=h100"]
    result = run_cli("predict", *flags, "--", *command.split(), cwd=tmp_path)
    assert "settings 4 bf16 1 True" in result.stderr
    record = json.loads(result.stdout)
    assert [rank["peak_bytes"] for rank in record["ranks"]] == [4096] * 4
    assert "fsdp.yaml" in record["inputs"]


def test_missing_dataset_is_named(tmp_path):
    write_file(tmp_path / "train.py", READER)
    arguments = ["--image", IMAGE, "--device=cpu", "how=open,test,other", "--", "{how}"]
    errors = run_cli("measure", "train.py", *arguments, cwd=tmp_path).stderr.split("error: ")[1:]
    assert "did not find corpus/train.bin." in errors[0]
    assert "did not find images/labels.csv." in errors[1]
    assert ["only shapes matter" in error for error in errors] == [True, True, False]

"""Runs every command of the engineer's, the author's and the reviewer's guide, as written."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import IMAGE, ROOT, RunResult, write_file

from memrepro.bundle.pack import ARCHIVE_ROOT

# A sample of the batch saves 8 x 4 tensors of 4096 x 512 floats, or 268 MB. So 64 samples need
# over 17 GB, and a T4 has 15.6 GB. With checkpointing, each block keeps 1 of its 4 tensors.
LARGE_SCRIPT = """
    import argparse
    import torch
    from torch import nn

    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int)
    batch_size = parser.parse_args().batch

    def build_block():
        return nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU())

    model = nn.Sequential(*(build_block() for _ in range(8))).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(batch_size, 4096, 512, device="cuda")).sum().backward()
        optimizer.step()
"""
SAMPLE_BYTES = 8 * 4 * 4096 * 512 * 4
T4_BYTES = 14_909 * 2**20

# `baseline` saves 2 tensors in each layer, and `ours` saves 1, since ReLU saves its result.
STUDY_SCRIPT = """
    import argparse
    import torch
    from layers import build_layer

    parser = argparse.ArgumentParser()
    for flag, flag_type in {"method": str, "layers": int, "batch": int, "device": str}.items():
        parser.add_argument(f"--{flag}", type=flag_type)
    arguments = parser.parse_args()
    layers = [build_layer(arguments.method) for _ in range(arguments.layers)]
    model = torch.nn.Sequential(*layers).to(arguments.device)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(100):
        optimizer.zero_grad()
        model(torch.ones(arguments.batch, 256, device=arguments.device)).sum().backward()
        optimizer.step()
"""
STUDY_MODULE = """
    from torch import nn

    def build_layer(method):
        return nn.Sequential(nn.Linear(256, 256), nn.ReLU() if method == "ours" else nn.GELU())
"""


def read_code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    assert set(re.findall(r"^```(\w+)", text, re.M)) <= {"sh", "yaml", "latex"}
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def create_venv(path):
    """Create a venv that has the packages of the tests' own, but not memrepro."""
    venv.create(path, symlinks=True, prompt="memrepro")
    [site_packages] = path.glob("lib/*/site-packages")
    write_file(site_packages / "tests.pth", sysconfig.get_path("purelib"))


def provision_venv(project):
    """Spare `./reproduce` the installation of its locks, which `test_reproduce.py` covers."""
    create_venv(project / ".venv")
    stamp = {"root": str(project), "python": "{}.{}".format(*sys.version_info)}
    for lock in ROOT.glob("envs/*.lock"):
        stamp[f"envs/{lock.name}"] = hashlib.sha256(lock.read_bytes()).hexdigest()
    write_file(project / ".venv/memrepro.stamp", json.dumps(stamp))


@pytest.fixture(scope="module")
def run_commands(tmp_path_factory):
    """A function that runs shell lines in a user's environment, and returns each line's result."""
    user_venv = tmp_path_factory.mktemp("venv")
    create_venv(user_venv)
    write_file(user_venv / "bin/pip", '#!/bin/sh\nexec python -m pip "$@"\n').chmod(0o755)
    environment = os.environ | {
        "PATH": f"{user_venv}/bin:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip inverts this variable
    }

    def run_lines(blocks, directory):
        results = []
        for line in "".join(blocks).splitlines():
            if line.startswith("cd "):
                directory /= line.removeprefix("cd ")
                continue
            process = subprocess.run(
                line.replace("path/to/memrepro", shlex.quote(str(ROOT))),
                shell=True,
                cwd=directory,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=400,
            )
            print(f"$ {line}\n{process.stdout}")  # pytest shows this on a failure
            results.append(RunResult(process.returncode, process.stdout))
        return results

    return run_lines


def test_an_engineer_learns_what_to_change(run_commands, tmp_path):
    script = write_file(tmp_path / "train.py", LARGE_SCRIPT)
    results = run_commands(read_code_blocks("out-of-memory.md", "sh"), tmp_path)
    assert [result.status for result in results] == [0, 1, 0, 0, 1]
    _, prediction, advice, search, comparison = (result.output for result in results)
    assert "does not fit" in prediction
    assert "recommended: checkpointing" in advice
    largest_batch = int(re.search(r"the largest batch that fits is (\d+)", search)[1])
    assert largest_batch * SAMPLE_BYTES / T4_BYTES == pytest.approx(0.92, abs=0.07)
    assert re.search(r"t4 .* does not fit\n *h100 .* fits$", comparison, re.M)
    assert list(tmp_path.iterdir()) == [script]


@pytest.fixture(scope="module")
def repository(run_commands, tmp_path_factory):
    """An author's repository, after every step of their guide."""
    root = tmp_path_factory.mktemp("repository")
    write_file(root / "train.py", STUDY_SCRIPT)
    write_file(root / "src/layers/__init__.py", STUDY_MODULE)
    write_file(root / "LICENSE", "The author's license")
    init_block, *other_blocks = read_code_blocks("publishing.md", "sh")
    results = run_commands([init_block], root)
    assert "config.yaml" in results[-1].output
    [config] = read_code_blocks("publishing.md", "yaml")
    write_file(root / "config.yaml", f"{config}device: cpu\nimage: {IMAGE}\n")
    provision_venv(root)
    results += run_commands(other_blocks, root)
    assert {result.status for result in results} == {0}
    assert "\n  reproduced: saving" in results[2].output
    return root


@pytest.mark.skipif(
    not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs pdflatex and pdftotext"
)
def test_an_author_gets_the_value_in_their_paper(repository):
    [latex] = read_code_blocks("publishing.md", "latex")
    write_file(repository / "main.tex", f"\\documentclass{{article}}\n{latex}")
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "main"], cwd=repository, check=True)
    text = subprocess.check_output(["pdftotext", "main.pdf", "-"], cwd=repository, text=True)
    # 8 layers save 16 tensors against 9, and the backward pass adds 1 or 2 to each side.
    assert 30 <= float(re.search(r"Our method saves ([\d.]+)", text)[1]) <= 50


def test_a_reviewer_is_told_that_their_run_matches(run_commands, repository, tmp_path):
    shutil.copy(repository / "results/paper.zip", tmp_path)
    provision_venv(tmp_path / ARCHIVE_ROOT)
    results = run_commands(read_code_blocks("reviewing.md", "sh"), tmp_path)
    assert {result.status for result in results} == {0}
    *_, first_run, second_run = results
    assert (first_run.counts, second_run.counts) == ((12, 0), (0, 12))
    verdict_line, match_line = first_run.output.splitlines()[-2:]
    assert verdict_line == "  reproduced: saving"
    assert match_line.startswith("This run matches the reference: 12 scenarios")
    assert (tmp_path / ARCHIVE_ROOT / "docs/reviewing.md").is_file()

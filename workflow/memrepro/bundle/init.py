"""Creates a new, self-contained project."""

import os
import re
from pathlib import Path

from memrepro.bundle.skeleton import (
    EXECUTABLE,
    FALLBACK_DOCS_DIRECTORY,
    OPTIONAL_FILES,
    WHEEL_DIRECTORY,
    find_package_files,
    find_template_files,
)
from memrepro.common.files import CONFIG_NAMES, PACKAGE_DIRECTORY, PROJECT_DIRECTORY, write_atomic
from memrepro.errors import UserError

_GITIGNORE = """\
.venv/
.snakemake/
.memrepro/
__pycache__/
/.cache/
/.nv/
/.triton/
/data/mnist/
/data/fashion-mnist/
/results/*
!/results/reference/
"""

_MINIMAL_CONFIG = """\
# What to run. docs/config.md lists every key; any of them also works as --config key=value.
device: auto # auto, cpu or cuda
image: cuda13 # cuda12 for drivers older than 580; none for the current Python

experiments:
  example:
    title: Memory against width
    workload: workloads/example.py
    params:
      width: [128, 256, 512] # a list sweeps a parameter
"""

_EXAMPLE = '''\
"""One training step of a small network. Replace it with your own."""

import torch
from torch import nn


def setup(width: int = 256, device: str = "cpu"):
    """Build the state, and return the step: a callable with no arguments."""
    model = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.randn(128, 784, device=device)
    labels = torch.randint(10, (128,), device=device)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
'''


def create_project(target: Path, minimal: bool) -> str:
    """Write a project into `target`, which may be a repository. Return its config file's name.

    No existing file is changed, except that lines are appended to .gitignore.
    """

    def exists_in_target(name: str) -> bool:
        return os.path.lexists(target / name)

    wheel_root = PACKAGE_DIRECTORY / WHEEL_DIRECTORY
    paths = find_template_files(wheel_root if wheel_root.is_dir() else PROJECT_DIRECTORY)
    paths |= find_package_files(PACKAGE_DIRECTORY)
    files = {name: path.read_bytes() for name, path in paths.items()}
    config = files.pop(CONFIG_NAMES[-1], _MINIMAL_CONFIG.encode())
    if minimal:
        config, files["workloads/example.py"] = _MINIMAL_CONFIG.encode(), _EXAMPLE.encode()
    config_name = CONFIG_NAMES[0 if exists_in_target(CONFIG_NAMES[-1]) else -1]
    files[config_name] = config
    if exists_in_target("docs"):
        files = _relocate_docs(files, config_name)
    # memrepro's README and pyproject.toml must not be mistaken for the repository's.
    if any(map(exists_in_target, (*OPTIONAL_FILES, "LICENSE"))):
        files = {name: data for name, data in files.items() if name not in OPTIONAL_FILES}
    if conflicts := list(filter(exists_in_target, files)):
        suffix = f" and {len(conflicts) - 1} more of a project's files" if conflicts[1:] else ""
        raise UserError(f"{target} already holds {conflicts[0]}{suffix}. Choose another directory.")
    try:
        for name, content in files.items():
            write_atomic(target / name, content)
        (target / EXECUTABLE).chmod(0o755)
        with (target / ".gitignore").open("a") as stream:
            stream.write(f"\n# memrepro\n{_GITIGNORE}" if stream.tell() else _GITIGNORE)
    except OSError as error:
        raise UserError(f"Could not write to {target}: {error}. Choose another path.") from None
    return config_name


def _relocate_docs(files: dict[str, bytes], config_name: str) -> dict[str, bytes]:
    """Move the manual to `FALLBACK_DOCS_DIRECTORY`, and update the config's paths to it."""
    prefix = f"{FALLBACK_DOCS_DIRECTORY}/"
    files = {re.sub("^docs/", prefix, name): data for name, data in files.items()}
    files[config_name] = re.sub(rb"(?<![\w/])docs/", prefix.encode(), files[config_name])
    return files

import inspect
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import IMAGE, ROOT, write_file

from memrepro.bundle.init import create_project
from memrepro.bundle.skeleton import find_files
from memrepro.errors import UserError
from memrepro.schema.config import Config

INIT_CODE = (
    "from memrepro.bundle.init import *; "
    "create_project(Path('new'), False); print(PACKAGE_DIRECTORY)"
)


def read_files(directory):
    return {name: path.read_bytes() for name, path in find_files(directory, ("**/*",)).items()}


def test_a_new_project_lacks_no_file_of_the_workflow(tmp_path):
    create_project(tmp_path, minimal=False)
    required = find_files(
        ROOT, ("Snakefile", "config.yaml", "workflow/**/*", "profiles/**/*", "envs/*")
    )
    assert {name for name in required if "__pycache__" not in name} - set(
        read_files(tmp_path)
    ) == set()
    assert os.access(tmp_path / "reproduce", os.X_OK)


def test_minimal_project_has_a_step_that_updates_every_parameter(tmp_path):
    create_project(tmp_path, minimal=True)
    config = Config.model_validate(YAML(typ="safe").load(tmp_path / "config.yaml"))
    (experiment,) = config.experiments.values()
    setup = runpy.run_path(str(tmp_path / experiment.workload))["setup"]
    step = setup(**{name: values[0] for name, values in experiment.params.items()})
    weights = list(inspect.getclosurevars(step).nonlocals["model"].parameters())
    initial_weights = [weight.detach().clone() for weight in weights]
    step()
    assert [weight.shape for weight in weights] == [(128, 784), (128,), (10, 128), (10,)]
    assert not any(new.equal(old) for new, old in zip(weights, initial_weights, strict=True))


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "Snakefile").write_text("mine")
    with pytest.raises(UserError, match="already holds Snakefile"):
        create_project(tmp_path, minimal=False)
    assert read_files(tmp_path) == {"Snakefile": b"mine"}


@pytest.mark.usefixtures("bytecode_on_import")
def test_a_repository_keeps_its_own_files_and_becomes_a_project(tmp_path):
    user_files = ["README.md", "LICENSE", "pyproject.toml", "config.yaml", "docs/index.md"]
    for name in [*user_files, ".venv/pyvenv.cfg", ".gitignore"]:
        write_file(tmp_path / name, "the repository's own")
    write_file(tmp_path / "model.py", "def setup(): return open('config.yaml').read")
    assert create_project(tmp_path, minimal=True) == "memrepro.yaml"
    write_file(
        tmp_path / "memrepro.yaml", f"image: {IMAGE}\nexperiments: {{e: {{workload: model.py}}}}"
    )
    for arguments in ([], ["bundle", "-o", "study.zip"]):
        subprocess.run(["./reproduce", *arguments], cwd=tmp_path, check=True)
    assert {(tmp_path / name).read_text() for name in user_files} == {"the repository's own"}
    assert [path.name for path in (tmp_path / ".venv").iterdir()] == ["pyvenv.cfg"]
    assert (tmp_path / ".gitignore").read_text().startswith("the repository's own\n")
    with zipfile.ZipFile(tmp_path / "study.zip") as bundle:
        packed = {name.partition("/")[2]: bundle.read(name) for name in bundle.namelist()}
    assert [name for name in packed if packed[name] == b"the repository's own"] == [
        "LICENSE",
        "config.yaml",
    ]
    assert b"model.py" in packed["memrepro.yaml"]
    assert b"| e | model.py | 1 | 0 |" in packed["README.md"]
    assert {"docs/reviewing.md", "workflow/LICENSE"} <= packed.keys()


@pytest.mark.parametrize("source_type", ["wheel", "git"])
def test_installed_package_creates_the_same_project(tmp_path, source_type):
    def run_command(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True)

    uv, checkout = (sys.executable, "-m", "uv", "--quiet"), tmp_path / "checkout"
    create_project(checkout, minimal=False)
    expected = read_files(checkout)
    if source_type == "wheel":
        run_command(
            *uv, "build", "--no-build-isolation", "--python", sys.executable, "-o", ".", checkout
        )
        (source,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for command in ("init -q", "add .", "commit -q --no-gpg-sign -m start"):
            run_command("git", *identity, *command.split(), cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    run_command(*uv, "venv", "--python", sys.executable, "clean")
    run_command(*uv, "pip", "install", "--python", "clean", "--no-deps", source)
    shutil.rmtree(checkout)

    assert Path(run_command("clean/bin/python", "-Ic", INIT_CODE)).is_relative_to(
        tmp_path / "clean"
    )
    assert read_files(tmp_path / "new") == expected
    assert os.access(tmp_path / "new/reproduce", os.X_OK)

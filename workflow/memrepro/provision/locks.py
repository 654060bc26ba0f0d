"""Regenerates the locks in `envs/` from the `.in` specs."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from memrepro.common.files import write_atomic
from memrepro.provision import conda, tools
from memrepro.provision.cache import log_status
from memrepro.provision.recipe import PLATFORM, load_recipes, read_python_version
from memrepro.provision.repository_specs import SPEC_NAME, write_repository_spec

_VENV_LOCKS = ("test", "bootstrap", "host", "cuda13", "benchmark")
"""These share `.venv`, so the first constrains the versions of the others."""


def refresh_locks(project: Path, upgrade: bool, dependency_files: Sequence[Path] = ()) -> None:
    """Lock every spec, and the repository's requirements in `dependency_files`.

    Existing pins stay unless `upgrade` is set. A failure changes no file.
    """
    with tempfile.TemporaryDirectory() as staging:
        envs = Path(shutil.copytree(project / "envs", Path(staging) / "envs"))
        if dependency_files:
            write_repository_spec(envs, dependency_files)
        for specs in sorted(envs.glob("*.conda.in")):
            log_status(f"Locking envs/{specs.name}")
            lock = specs.with_suffix(".lock")
            lock.write_text(
                conda.solve_specs(specs, lock if lock.exists() and not upgrade else None)
            )
        base_locks = dict.fromkeys(_VENV_LOCKS, "base.conda.lock")
        base_locks |= {
            recipe.wheels.stem: recipe.base.name for recipe in load_recipes(project).values()
        }
        for name, base_lock in base_locks.items():
            _lock_wheels(envs, name, read_python_version(envs / base_lock), upgrade)
        names = ("image.in", SPEC_NAME) if dependency_files else ()
        for file in (*envs.glob("*.lock"), *(envs / name for name in names)):
            write_atomic(project / "envs" / file.name, file.read_bytes())


def _lock_wheels(envs: Path, name: str, python_version: str, upgrade: bool) -> None:
    log_status(f"Locking envs/{name}.in")
    lock, constraints = envs / f"{name}.lock", envs / f"{_VENV_LOCKS[0]}.lock"
    if upgrade:
        lock.unlink(missing_ok=True)
    if lock != constraints and not lock.exists():
        shutil.copy(constraints, lock)  # uv prefers the versions that it finds in its output file
    options = (
        "pip compile --quiet --generate-hashes --no-header --no-annotate "
        f"--python-version {python_version} --python-platform {PLATFORM}"
    ).split()
    if name in _VENV_LOCKS[1:]:
        options += ["--constraint", constraints.name]
    tools.run_command(
        [tools.find_uv(), *options, f"{name}.in", "--output-file", lock.name],
        f"Could not lock envs/{name}.in; uv's message is above. No lock was changed.",
        cwd=envs,
    )

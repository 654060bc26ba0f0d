"""Parses `containers/images.toml`: each image's contents and host requirements."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from memrepro.errors import UserError, format_unknown_name

RECIPES_PATH = "containers/images.toml"
PREFIX = Path("/opt/env")
PLATFORM = "x86_64-manylinux_2_34"
"""The wheel platform for the glibc version in `envs/base.conda.in`."""


@dataclass(frozen=True)
class Recipe:
    name: str
    base: Path
    wheels: Path
    trim: list[str]
    min_driver: int
    min_capability: tuple[int, int]
    download_gb: float
    size_gb: float


def read_python_version(conda_lock: Path) -> str:
    """Return the `major.minor` version of the Python package pinned in `conda_lock`."""
    if not (match := re.search(r"/python-(\d+\.\d+)\.", conda_lock.read_text())):
        raise UserError(f"{conda_lock} pins no Python. Add `python` to its spec, and lock again.")
    return match[1]


def load_recipes(project: Path) -> dict[str, Recipe]:
    try:
        defaults = tomllib.loads((project / RECIPES_PATH).read_text())
        images = defaults.pop("images")
        recipes = {}
        for name, overrides in images.items():
            fields = defaults | overrides
            fields |= {key: project / fields[key] for key in ("base", "wheels")}
            recipes[name] = Recipe(
                name, **fields | {"min_capability": tuple(fields["min_capability"])}
            )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {project / RECIPES_PATH} ({error!r}). "
            "The manual's images.md lists its keys."
        ) from None
    return recipes


def load_recipe(project: Path, name: str) -> Recipe:
    recipes = load_recipes(project)
    if name not in recipes:
        raise UserError(format_unknown_name("image", name, [*recipes, "none"]))
    return recipes[name]

"""Where a repository keeps its own Python packages, and where it declares their dependencies."""

import tomllib
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path, PurePosixPath
from typing import Any

PYPROJECT_NAME, REQUIREMENTS_NAME = "pyproject.toml", "requirements.txt"


def read_pyproject(root: Path, *keys: str) -> Any:
    """Return the value at `keys`; None if absent, or if the pyproject.toml is memrepro's own."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        document = tomllib.loads((root / PYPROJECT_NAME).read_text())
        if document.get("project", {}).get("name") != "memrepro":
            return reduce(getitem, keys, document)
    return None


def list_declared_source_roots(root: Path) -> list[str]:
    """Return the package directories that setuptools, Hatch or Poetry is configured with."""
    names = [read_pyproject(root, "tool", "setuptools", "package-dir", "")]
    with suppress(TypeError, AttributeError):  # a malformed table is the build tool's to report
        names += read_pyproject(root, "tool", "setuptools", "packages", "find", "where") or []
        wheel = read_pyproject(root, "tool", "hatch", "build", "targets", "wheel") or {}
        names += [str(PurePosixPath(package).parent) for package in wheel.get("packages", [])]
        names += [
            item.get("from") for item in read_pyproject(root, "tool", "poetry", "packages") or []
        ]
    return [name for name in names if isinstance(name, str) and name not in (".", "src")]


def list_source_roots(root: Path) -> list[Path]:
    """Return the directories that an editable install of `root` would put on `sys.path`."""
    directories = [root / name for name in (*list_declared_source_roots(root), "src")]
    directories += [root] if any(root.glob("*/__init__.py")) else []
    return [directory for directory in dict.fromkeys(directories) if directory.is_dir()]


def find_dependency_files(root: Path) -> list[str]:
    """Return the names of the files in `root` that declare the repository's dependencies."""
    names = [PYPROJECT_NAME] if read_pyproject(root, "project", "dependencies") else []
    return names + ([REQUIREMENTS_NAME] if (root / REQUIREMENTS_NAME).is_file() else [])

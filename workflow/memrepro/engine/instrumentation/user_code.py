"""Distinguishes the user's source files from those of Python, its libraries and memrepro."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

from memrepro.common.files import INDUCTOR_CACHE_MARKER, PACKAGE_DIRECTORY

PROJECT_ROOT = Path.cwd()
UNKNOWN_LINE = "(outside the workload's code)"
# An environment may be layered on another, whose packages it finds through a .pth file.
_SITE_PACKAGES = [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))]
# Innermost first, as one may lie inside the next.
INSTALL_DIRECTORIES = (*_SITE_PACKAGES, site.getusersitepackages(), sysconfig.get_path("stdlib"))
LIBRARY_DIRECTORIES = (*INSTALL_DIRECTORIES, str(PACKAGE_DIRECTORY))
BUILTIN_WORKLOAD_DIRECTORY = PACKAGE_DIRECTORY / "experiments"
"""The only part of `LIBRARY_DIRECTORIES` that counts as user code."""
KERNEL_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_LIBRARY_PREFIXES = tuple(
    f"{path}/" for name in LIBRARY_DIRECTORIES for path in {name, os.path.realpath(name)}
)


def _is_library(file: str) -> bool:
    is_builtin_workload = file.startswith(f"{BUILTIN_WORKLOAD_DIRECTORY}/")
    return file.startswith(_LIBRARY_PREFIXES) and not is_builtin_workload


def _list_configured_caches() -> list[Path]:
    """A directory that contains the project, such as /scratch, is more than a cache."""
    directories = filter(None, map(os.environ.get, KERNEL_CACHE_VARIABLES))
    paths = (Path(directory).absolute() for directory in directories)
    return [path for path in paths if not PROJECT_ROOT.is_relative_to(path)]


def list_kernel_caches() -> list[Path]:
    """Return the compilers' caches. `INDUCTOR_CACHE_MARKER` identifies Inductor's default one."""
    defaults = (Path.home() / name for name in (".triton", ".nv", ".cache/torch/kernels"))
    return [*_list_configured_caches(), *defaults]


def resolve_configured_caches() -> list[Path]:
    """The worker calls this too, so that its forks inherit the results of the system calls."""
    return [*map(_resolve_directory, _list_configured_caches())]


def _is_generated_kernel(file: Path) -> bool:
    caches = resolve_configured_caches()
    return INDUCTOR_CACHE_MARKER in str(file.parent) or any(map(file.is_relative_to, caches))


@cache
def _resolve_directory(directory: Path) -> Path:
    return directory.resolve()


@cache
def get_user_filename(filename: str) -> str | None:
    """Return `filename` as records show it, relative to `PROJECT_ROOT`; None if not user code."""
    # The name alone classifies most files, which saves the system calls of `resolve`.
    if filename.startswith("<") or (_is_library(filename) and "/../" not in filename):
        return None
    path = Path(filename).absolute()
    resolved = path.resolve() if path.is_symlink() else _resolve_directory(path.parent) / path.name
    if _is_library(str(resolved)) or _is_generated_kernel(resolved):
        return None
    # Symlinks are not resolved in the name, so that retargeting one counts as a change.
    if ".." in path.parts:
        path = resolved
    return str(path.relative_to(PROJECT_ROOT) if path.is_relative_to(PROJECT_ROOT) else path)


def get_library_filename(
    filename: str, directories: Iterable[str] = INSTALL_DIRECTORIES
) -> str | None:
    """Return `filename` relative to the first of `directories` that contains it, if any."""
    for directory in directories:
        if filename.startswith(f"{directory}/"):
            return filename.removeprefix(f"{directory}/")
    return None


def find_known_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return `file:line` of the first of `frames`, innermost first, that is in user code."""
    for filename, line in frames:
        if name := get_user_filename(filename):
            return f"{name}:{line}"
    return None


def find_user_line(frames: Iterable[tuple[str, int]]) -> str:
    return find_known_line(frames) or UNKNOWN_LINE


def format_user_location(frames: Iterable[tuple[str, int]]) -> str:
    """Return ` at file:line` for a message, or an empty string if no frame is in user code."""
    return f" at {line}" if (line := find_known_line(frames)) else ""


def list_error_frames(error: BaseException) -> list[tuple[str, int]]:
    """Return the file and line of each frame in the traceback of `error`, innermost first."""
    return [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)][::-1]


def walk_stack(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def get_modules_since(count: int) -> dict[str, Any]:
    """Return the modules after the first `count`. In a fork, touching others copies their pages."""
    return dict(islice(reversed(sys.modules.items()), max(0, len(sys.modules) - count)))

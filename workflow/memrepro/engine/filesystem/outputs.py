"""Lists what a scenario wrote to its layer, and keeps those files if they are worth keeping."""

import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from memrepro.common import hub
from memrepro.common.files import (
    INDUCTOR_CACHE_MARKER,
    PLACEHOLDER_DIRECTORY_PREFIX,
    get_cache_directory,
)
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT, list_kernel_caches
from memrepro.schema.writes import IsolatedWrites

MAX_LISTED_PATHS = 20
ABSOLUTE_DIRECTORY = "_absolute"
"""Holds the kept files whose paths are outside the working directory."""


def collect_outputs(
    layer_root: str, isolated_paths: Iterable[str], keep_as: str | None
) -> IsolatedWrites | None:
    """Describe the scenario's changes; None if it made none.

    With `keep_as`, move its new files to a directory whose name starts with that.
    """
    changed = {path for top in isolated_paths for path in _find_changes(layer_root, top)}
    paths = sorted(path for path in changed if not _is_cache(path))
    if not paths:
        return None
    written = [path for path in paths if os.path.lexists(layer_root + path)]
    names = [path.removeprefix(f"{PROJECT_ROOT}/") for path in paths]
    return IsolatedWrites(
        count=len(paths),
        paths=sorted(names, key=lambda name: name.count("/"))[:MAX_LISTED_PATHS],
        kept_directory=_keep_files(layer_root, written, keep_as) if keep_as and written else None,
    )


def _find_changes(layer_root: str, top: str) -> Iterator[str]:
    """Yield `top` if it was removed, and each new or changed file at or below it."""
    if not os.path.lexists(layer_root + top):
        yield from filter(os.path.lexists, [top])
        return
    real_top = Path(layer_root + top)
    for real_path in (real_top, *(() if real_top.is_symlink() else real_top.rglob("*"))):
        path, version = str(real_path).removeprefix(layer_root), _get_version(real_path)
        if version and version != _get_version(Path(path)):
            yield path


def _get_version(path: Path) -> tuple[int, int] | None:
    """Return the size and mtime of a regular file or symlink. A copy starts with the same."""
    try:
        status = path.lstat()
    except OSError:
        return None
    holds_data = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return (status.st_size, status.st_mtime_ns) if holds_data else None


def _is_cache(path: str) -> bool:
    """Whether a library made the file for its own speed, so that losing it is not worth a line."""
    caches = (
        get_cache_directory(),
        PROJECT_ROOT / ".memrepro",
        hub.get_hf_home() / "modules",
        Path.home() / ".cache/matplotlib",
        *list_kernel_caches(),
    )
    hub_prefixes = (*hub.get_cache_prefixes(), f"{hub.get_hf_home()}/datasets/")
    return (
        "/__pycache__/" in path
        or INDUCTOR_CACHE_MARKER in path
        or PLACEHOLDER_DIRECTORY_PREFIX in path
        or (path.endswith((".safetensors", ".lock")) and path.startswith(hub_prefixes))
        or path.startswith(tuple(f"{directory}/" for directory in caches))
    )


def _keep_files(layer_root: str, paths: list[str], name: str) -> str:
    """Move `paths` out of the layer, and return their new directory."""
    staging_directory = Path(f"{layer_root}-outputs")
    for path in map(Path, paths):
        inside = path.is_relative_to(PROJECT_ROOT)
        relative = (
            path.relative_to(PROJECT_ROOT) if inside else ABSOLUTE_DIRECTORY / path.relative_to("/")
        )
        (staging_directory / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(f"{layer_root}{path}", staging_directory / relative)
    unique_name = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{layer_root[-4:]}"
    directory = get_cache_directory() / "outputs" / unique_name
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging_directory, directory)
    except OSError:  # such as a full quota; the files are still whole where they were
        shutil.rmtree(directory, ignore_errors=True)
        return str(staging_directory)
    return str(directory)

"""The directories outside the project that a container must mount for its scenarios."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from memrepro.common.files import PACKAGE_DIRECTORY
from memrepro.provision import apptainer
from memrepro.provision.recipe import PREFIX
from memrepro.schema.launch import Launch, find_entry_point
from memrepro.schema.scenario import Scenario

_IMAGE_DIRECTORIES = {Path("/", name) for name in ("", "bin", "etc", "lib", "lib64", "opt", "usr")}
_SYSTEM_DIRECTORIES = f"{PREFIX} /bin /dev /etc /lib /lib64 /proc /sys /usr/bin /usr/lib".split()
# The search for symlinks is bounded, since a project may contain a dataset of millions of files.
_MAX_SEARCHED_ENTRIES, _MAX_DIRECTORY_ENTRIES = 10_000, 500
_MAX_SYMLINK_MOUNTS, _MAX_SYMLINK_DEPTH = 32, 8


def find_scenario_mounts(scenarios: Iterable[Scenario]) -> list[Path]:
    """Return the directories to mount for the workloads and the paths passed to them."""
    paths, scenarios = {"data"}, list(scenarios)
    for workload in {scenario.workload for scenario in scenarios if not scenario.launch.module}:
        import_root, module = find_entry_point(Path(workload), Launch())
        paths |= {str(import_root / module.partition(".")[0])} if module else set()
    for scenario in scenarios:
        paths |= {scenario.workload, *scenario.inputs}
        paths |= {value for value in scenario.params.values() if isinstance(value, str) and value}
        arguments = scenario.argv if scenario.args else []
        arguments += scenario.launch.accelerate_options or []
        paths |= {argument.partition("=")[2] or argument for argument in arguments}
        for writable in map(Path, scenario.options.writable):  # it need not exist yet
            paths.add(str(next(filter(Path.exists, (writable, *writable.absolute().parents)))))
    directories = find_mount_directories(map(Path, paths))
    return sorted({*directories, *_find_symlink_mounts()})


def find_mount_directories(paths: Iterable[Path]) -> list[Path]:
    """Return the directories outside the working directory with the package or any of `paths`."""
    directories = set()
    for candidate in (PACKAGE_DIRECTORY.parent, *paths):
        with suppress(OSError, ValueError):  # most parameters are not paths
            for path in (Path(os.path.abspath(candidate)), candidate.resolve()):  # noqa: PTH100
                if path.exists():
                    directories.add(path if path.is_dir() else path.parent)
    directories -= _IMAGE_DIRECTORIES
    return sorted(path for path in directories if not path.is_relative_to(Path.cwd()))


def _find_symlink_mounts() -> list[Path]:
    """Return the directories that the symlinks below the working directory resolve through."""
    directories: dict[Path, None] = {}
    for link in _list_symlinks(Path.cwd()):
        targets = [link]
        with suppress(OSError):  # raised at the first target that is not a symlink
            while len(targets) <= _MAX_SYMLINK_DEPTH:
                targets.append(targets[-1].parent.resolve() / targets[-1].readlink())
        directories |= dict.fromkeys(find_mount_directories(targets[1:]))
    # The workload may never open these, so they must neither fail a run nor hide the image's files.
    mountable = [
        path
        for path in directories
        if not apptainer.has_reserved_characters(path)
        and not any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
    ]
    return mountable[:_MAX_SYMLINK_MOUNTS]


def _list_symlinks(root: Path) -> Iterator[Path]:
    """Search breadth first, without hidden directories and virtual environments."""
    pending, entry_count = deque([root]), 0
    while pending and entry_count < _MAX_SEARCHED_ENTRIES:
        with suppress(OSError), os.scandir(pending.popleft()) as scanner:
            entries = list(islice(scanner, _MAX_DIRECTORY_ENTRIES))
            entry_count += len(entries)
            if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                continue
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith("."):
                    continue
                if entry.is_symlink():
                    yield Path(entry)
                elif entry.is_dir():
                    pending.append(Path(entry))

"""Turns the log of a scenario's files into its record's `inputs`, once the scenario has ended."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from memrepro.common import hub
from memrepro.common.files import PACKAGE_DIRECTORY
from memrepro.engine.filesystem import fingerprints
from memrepro.engine.filesystem.file_log import Entry, FileState, Use, read_file_state
from memrepro.engine.filesystem.fingerprints import ABSENT, CHANGED
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT
from memrepro.schema.caveat import Caveat
from memrepro.schema.record import HubModel, Record, RecordFields

# What the kernel calls an unnamed file, and the compiled forms that Python tries for each package.
_IGNORED_PATH = re.compile(r" \(deleted\)$|/__init__\.[\w.-]*so$")


def find_dependencies(log: Iterable[Entry], layer_root: str) -> dict[str, Any]:
    """Return the record's fields about inputs. The layer at `layer_root` must still exist."""
    first_uses: dict[str, tuple[Use, FileState | None]] = {}
    paths_by_use: dict[Use, set[str]] = defaultdict(set)
    imported_names: dict[str, set[str]] = defaultdict(set)
    downloads, hub_prefixes = set(), hub.get_cache_prefixes()
    for use, path, state in log:
        if f"{path}/".startswith(hub_prefixes):
            downloads |= {path} if use == "read" else set()
        elif use == "import":
            directory, _, name = path.rpartition("/")
            imported_names[directory].add(name)
        elif use not in ("stat", "read", "list"):
            paths_by_use[use].add(path)
        elif path not in first_uses or (
            first_uses[path][0] == "stat" and first_uses[path][1] == state
        ):
            first_uses[path] = use, state

    written_paths = paths_by_use["write"]
    changed_paths = {*written_paths, *(path.rpartition("/")[0] for path in written_paths)}
    temporary_paths = {
        path for path in paths_by_use["isolated"] if not os.path.lexists(layer_root + path)
    }
    roots = PROJECT_ROOT, PACKAGE_DIRECTORY, Path.home(), *map(Path, hub_prefixes)
    root_ancestors = {directory for root in roots for directory in _list_ancestors(f"{root}/.")}
    known_paths = (*first_uses, *written_paths, *paths_by_use["isolated"])
    ancestors = root_ancestors | {
        directory for path in known_paths for directory in _list_ancestors(path)
    }
    inputs, rewritten = {}, []
    for path, (use, initial_state) in sorted(first_uses.items()):
        final_state, name = read_file_state(path), _format_input_name(path)
        if initial_state is None and (path in temporary_paths or _IGNORED_PATH.search(path)):
            continue
        if use == "stat" and initial_state and initial_state.is_directory:
            if path not in ancestors:  # an ancestor is only on the way to something else
                inputs[name] = fingerprints.describe_state(initial_state)
        elif final_state == initial_state or path in changed_paths:
            inputs[name] = (
                fingerprints.describe_state(final_state)
                if use == "stat"
                else fingerprints.compute_fingerprint(path)
            )
            rewritten += [name] * (path in changed_paths)
        else:
            inputs[name] = CHANGED if initial_state else ABSENT
    symlinks = {
        _format_input_name(path): target_digest
        for path in sorted(paths_by_use["link"] - root_ancestors)
        if (target_digest := fingerprints.hash_symlink(path))
    }
    absent_modules = {
        _format_input_name(directory): " ".join(sorted(missing_names))
        for directory, names in sorted(imported_names.items())
        if directory != str(PACKAGE_DIRECTORY.parent)
        and (missing_names := names - fingerprints.list_module_names(directory))
    }
    caveats = [
        Caveat(kind="input changed", direction="either", text=f"{name} changed while it was in use")
        for name, state in inputs.items()
        if state == CHANGED
    ]
    return {
        "inputs": inputs,
        "symlinks": symlinks,
        "rewritten": rewritten,
        "absent_modules": absent_modules,
        "models": _pin_models(downloads),
        "caveats": caveats,
    }


def merge_dependencies(record: Record, other: Record) -> RecordFields:
    """Return the fields for a result that took two runs, either of which may have read more."""
    inputs = other.inputs | record.inputs
    for name, state in other.inputs.items():
        if fingerprints.is_description(inputs[name]) and not fingerprints.is_description(state):
            inputs[name] = state  # only `other` read its content
    absent_modules = dict(other.absent_modules)
    for directory, names in record.absent_modules.items():
        all_names = f"{names} {absent_modules.get(directory, '')}".split()
        absent_modules[directory] = " ".join(sorted(set(all_names)))
    models: dict[tuple[str, str], HubModel] = {}
    for model in (*record.models, *other.models):
        files = models.get(key := (model.name, model.revision), model).files | model.files
        models[key] = model.model_copy(update={"files": files})
    return {
        "inputs": inputs,
        "symlinks": other.symlinks | record.symlinks,
        "absent_modules": absent_modules,
        "models": list(models.values()),
        "wall_seconds": record.wall_seconds + other.wall_seconds,
    }


def _pin_models(paths: set[str]) -> list[HubModel]:
    files: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in sorted(link for opened in paths for link in hub.find_snapshot_paths(opened)):
        if (file := hub.parse_cache_path(path)) and Path(path).is_file():
            files[file.repository, file.revision][file.name] = fingerprints.compute_fingerprint(
                path
            )
    return [
        HubModel(
            name=name,
            revision=revision,
            is_latest=hub.read_main_revision(name) == revision,
            refs=hub.find_refs(name, revision),
            files=hashes,
        )
        for (name, revision), hashes in files.items()
    ]


def _list_ancestors(path: str) -> list[str]:
    return [path[:end] or "/" for end, character in enumerate(path) if character == "/"]


def _format_input_name(path: str) -> str:
    """Return `path` relative to a known directory if possible, so that it names no user."""
    torch_home = hub.get_torch_home(), fingerprints.TORCH_HOME_PREFIX
    for directory, prefix in (torch_home, (PROJECT_ROOT, "."), (Path.home(), "~")):
        if Path(path).is_relative_to(directory) and directory.name:
            name = str(prefix / Path(path).relative_to(directory))
            return f"./{name}" if prefix == "." and name.startswith("~") else name
    return path

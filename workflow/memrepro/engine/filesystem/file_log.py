"""Logs a scenario's first use of each of the user's files, with the file's state at that time.

The tracer runs this between two system calls of the workload, so it hashes nothing and imports
only the standard library.
"""

import json
import os
import stat
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from memrepro.common.files import INDUCTOR_CACHE_MARKER

_FileUse = Literal["stat", "read", "list", "link", "import", "write", "isolated"]
Use = Literal[_FileUse, "event", "end", "withheld", "refused", "blocked"]
"""`stat` tests for a file or asks its size, `link` reads a symlink's target, and `import` searches
for a module. `write` changes the real file, and `isolated` its copy in the scenario's layer. An
`event` has a description in place of a path, and `end` means that a script ended by itself.
A prediction's network call was `withheld` in its process, or `refused` by the tracer. A command, a
signal or a reboot was `blocked`."""


class FileState(NamedTuple):
    """Detects a change to a file. No program can set the change time back."""

    is_directory: bool
    size: int
    changed_ns: int
    inode: int


Entry = tuple[Use, str, FileState | None]


def read_file_state(path: str) -> FileState | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileState(
        stat.S_ISDIR(status.st_mode), status.st_size, status.st_ctime_ns, status.st_ino
    )


class Scope(NamedTuple):
    """Which files are the user's. Each directory ends in a slash; the longest match decides."""

    directories: list[tuple[str, bool]]
    """Longest first."""

    def contains_path(self, path: str) -> bool:
        path += "/"
        return next(
            is_included for prefix, is_included in self.directories if path.startswith(prefix)
        )


class FileLog:
    def __init__(self, descriptor: int, scope: Scope, max_seen_count: int = 10**6) -> None:
        """Up to `max_seen_count` uses are remembered, so that they are not logged again."""
        self._descriptor, self._scope, self._max_seen_count = descriptor, scope, max_seen_count
        self._seen: set[tuple[Use, str]] = set()

    def is_user_bytecode(self, path: str) -> bool:
        """Python trusts bytecode by size and time, so it can be stale. The caller hides it."""
        return (
            path.endswith(".pyc")
            and "/__pycache__/" in path
            and self._is_user_file(_normalize_path(path))
        )

    def log_use(self, use: Use, path: str) -> None:
        path = _normalize_path(path)
        if (use, path) in self._seen or not self._scope.contains_path(path):
            return
        if len(self._seen) >= self._max_seen_count:
            self._seen.clear()
        self._seen.add((use, path))
        if "/__pycache__" not in path and self._is_user_file(path):
            state = None if use == "import" else read_file_state(path)
            use = "list" if use == "read" and state and state.is_directory else use
            self._append_entry(use, path, state)

    def log_isolated_write(self, path: str) -> None:
        self._append_entry("isolated", path, None)

    def log_script_end(self) -> None:
        self._append_entry("end", "", None)

    def log_refusal(self, use: Use, description: str) -> None:
        self._append_entry(use, description, None)

    def log_side_effect(self, description: str) -> None:
        """Log something that no result depends on, but that other processes could observe."""
        if ("event", description) not in self._seen:
            self._seen.add(("event", description))
            self._append_entry("event", description, None)

    def _append_entry(self, use: Use, path: str, state: FileState | None) -> None:
        os.write(self._descriptor, json.dumps([use, path, state]).encode() + b"\n")

    def _is_user_file(self, path: str) -> bool:
        return self._scope.contains_path(path) and INDUCTOR_CACHE_MARKER not in path


def _normalize_path(path: str) -> str:
    """Symlinks stay in `path`, so that retargeting one counts as a change."""
    if ".." in path and ".." in path.split("/"):
        return os.path.realpath(path)
    return "/" + os.path.normpath(path).lstrip("/")


def read_entries(log: IO[bytes]) -> Iterator[Entry]:
    log.seek(0)
    for line in log:
        if line.endswith(b"\n"):
            use, path, state = json.loads(line)
            yield use, path, state and FileState(*state)

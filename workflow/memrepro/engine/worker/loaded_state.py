"""Detects that a new worker would load something other than this one has."""

import inspect
import sys
from pathlib import Path

from memrepro.common.repository import list_source_roots
from memrepro.engine.filesystem.file_log import FileState, read_file_state
from memrepro.engine.filesystem.file_scope import create_user_scope
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT, get_modules_since


class LoadedState:
    def __init__(self) -> None:
        self._layout = _describe_layout()
        # Installing or removing a package changes a directory of `sys.path`.
        self._file_states: dict[str, FileState | None] = {p: read_file_state(p) for p in sys.path}
        self._module_count = 0

    def record_new_modules(self) -> None:
        for module in get_modules_since(self._module_count).values():
            # `getattr` would run the code of a lazy module.
            if isinstance(file := inspect.getattr_static(module, "__file__", None), str):
                self._file_states.setdefault(file, read_file_state(file))
        self._module_count = len(sys.modules)

    def is_current(self) -> bool:
        return self._layout == _describe_layout() and all(
            read_file_state(path) == state for path, state in self._file_states.items()
        )


def _describe_layout() -> list[object]:
    """A container's mount of a directory that was replaced since shows in `mountinfo`."""
    mounts = Path("/proc/self/mountinfo").read_bytes()
    return [mounts, list_source_roots(PROJECT_ROOT), create_user_scope()]

"""Finds the user's functions that never ran, with one `sys.monitoring` event for each."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType
from typing import Any

from memrepro.engine.compat import traced_code
from memrepro.engine.instrumentation.import_hooks import patch_on_import
from memrepro.engine.instrumentation.monitoring import acquire_tool_id
from memrepro.engine.instrumentation.user_code import get_user_filename

MAX_LISTED_FUNCTIONS = 6


@contextmanager
def monitor_function_starts(callback: Callable[[CodeType, dict[str, Any]], None]) -> Iterator[None]:
    """Pass each code object that starts in the block to `callback` once, with its globals."""
    monitoring = sys.monitoring

    def handle_start(code: CodeType, _: int) -> object:
        callback(code, sys._getframe(1).f_globals)
        return monitoring.DISABLE

    tool_id = acquire_tool_id({monitoring.events.PY_START: handle_start})
    monitoring.set_events(tool_id, monitoring.events.PY_START)
    try:
        yield
    finally:
        monitoring.set_events(tool_id, 0)
        monitoring.free_tool_id(tool_id)


def _list_children(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


class FunctionCoverage:
    def __init__(self) -> None:
        self._started: dict[tuple[str, int, str], CodeType] = {}

    def monitor(self) -> AbstractContextManager[None]:
        # A function that torch.compile inlines runs as a part of a graph, and never starts.
        patch_on_import(traced_code.MODULE, partial(traced_code.report_code, self._add_code))
        return monitor_function_starts(self._add_code)

    def _add_code(self, code: CodeType, _: object = None) -> None:
        if get_user_filename(code.co_filename):
            self._started.setdefault((code.co_filename, code.co_firstlineno, code.co_name), code)

    def format_unreached_functions(self) -> str | None:
        """Name the functions that were defined and never called, the script's own first."""
        filenames = list(dict.fromkeys(filename for filename, *_ in self._started))
        codes = [
            child
            for code in list(self._started.values())
            for child in _list_children(code)
            if (child.co_filename, child.co_firstlineno, child.co_name) not in self._started
            and child.co_flags & inspect.CO_OPTIMIZED
            and not child.co_name.startswith(("<", "__"))
        ]
        codes.sort(key=lambda code: (filenames.index(code.co_filename), code.co_firstlineno))
        names = [
            f"{code.co_qualname.rpartition('<locals>.')[2]} "
            f"({get_user_filename(code.co_filename)}:{code.co_firstlineno})"
            for code in codes[:MAX_LISTED_FUNCTIONS]
        ]
        if len(codes) > len(names):
            names.append(f"and {len(codes) - len(names)} more")
        return ", ".join(names) or None

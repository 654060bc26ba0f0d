"""Reports that a function ran, without a wrapper that would differ from the printed lines."""

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType

from memrepro.engine.compat import torch_internals, traced_code
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.instrumentation.monitoring import acquire_tool_id


class CallMonitor:
    def __init__(self) -> None:
        self._callbacks: dict[CodeType, Callable[[], bool]] = {}

    def watch_code(self, code: CodeType, callback: Callable[[], bool]) -> None:
        """Call `callback` whenever `code` starts or is compiled, until it returns True."""
        monitoring = sys.monitoring
        if not self._callbacks:
            self._tool_id = acquire_tool_id({monitoring.events.PY_START: self._handle_start})
            torch_internals.exclude_from_compilation(self._handle_start)
            patch_compiler = partial(traced_code.report_code, self._handle_start)
            import_hooks.patch_on_import(traced_code.MODULE, patch_compiler)
        self._callbacks[code] = callback
        monitoring.set_local_events(self._tool_id, code, monitoring.events.PY_START)

    def _handle_start(self, code: CodeType, *_: object) -> object:
        callback = self._callbacks.get(code)
        return sys.monitoring.DISABLE if callback and callback() else None

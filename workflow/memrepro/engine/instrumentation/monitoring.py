"""Allocates the tool IDs of `sys.monitoring`, which the engine shares with the workload."""

import sys
from collections.abc import Callable, Mapping

from memrepro.errors import UserError

# Last are those that coverage tools, debuggers and `cProfile` expect to be free.
_TOOL_IDS = 3, 4, 5, 1, 0, 2


def acquire_tool_id(callbacks: Mapping[int, Callable[..., object]]) -> int:
    """Register `callbacks`, by event, under a free tool ID. The caller enables the events."""
    monitoring = sys.monitoring
    for tool_id in _TOOL_IDS:
        if monitoring.get_tool(tool_id) is None:
            monitoring.use_tool_id(tool_id, "memrepro")
            for event, callback in callbacks.items():
                monitoring.register_callback(tool_id, event, callback)
            monitoring.restart_events()  # an earlier owner of the ID may have disabled some
            return tool_id
    raise UserError("the workload uses every tool ID of sys.monitoring, and memrepro needs one.")

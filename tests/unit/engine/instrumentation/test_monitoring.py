import sys

import pytest

from memrepro.engine.instrumentation.function_coverage import monitor_function_starts
from memrepro.engine.instrumentation.monitoring import acquire_tool_id
from memrepro.errors import UserError

PY_START = sys.monitoring.events.PY_START


@pytest.fixture
def free_ids():
    tool_ids = [tool_id for tool_id in range(6) if sys.monitoring.get_tool(tool_id) is None]
    yield tool_ids
    for tool_id in tool_ids:
        sys.monitoring.free_tool_id(tool_id)


def test_every_free_id_is_used_before_an_error(free_ids):
    sys.monitoring.use_tool_id(free_ids[-1], "workload")
    assert sorted(acquire_tool_id({}) for _ in free_ids[:-1]) == free_ids[:-1]
    with pytest.raises(UserError, match="every tool ID"):
        acquire_tool_id({})


def test_a_reused_id_reports_code_that_its_last_owner_disabled(free_ids):
    def run_step():
        pass

    with monitor_function_starts(lambda *_: None):
        run_step()
    started = []
    tool_id = acquire_tool_id({PY_START: lambda code, _: started.append(code)})
    sys.monitoring.set_local_events(tool_id, run_step.__code__, PY_START)
    run_step()
    assert started == [run_step.__code__]

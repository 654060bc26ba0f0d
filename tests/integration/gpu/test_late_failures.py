"""Scripts that are rebuilt from public reports run out of memory at the step in their docstring."""

import re

import pytest
from support import WORKLOADS, collect_records

EXPECTATION = re.compile(r"GPU: (\S+)\nExpected: oom after step (\d+)(?:, give or take (\d+))?")


@pytest.mark.parametrize("name", ["retained_probabilities", "validation_with_graph"])
def test_the_default_prediction_finds_the_failing_step(name, tmp_path):
    script = WORKLOADS / "late_failures" / f"{name}.py"
    gpu, completed_steps, tolerance = EXPECTATION.search(script.read_text()).groups("0")
    [record] = collect_records("predict", script, "--gpu", gpu, cwd=tmp_path)
    assert record["cuda"]["fit"] == "does not fit"
    assert record["failure"]["step"] == pytest.approx(int(completed_steps) + 1, abs=int(tolerance))

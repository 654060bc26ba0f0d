"""A prediction covers a script's whole run, and skipping its repeated steps changes no value."""

import json
import re

import pytest
from support import IMAGE, WORKLOADS, find_line, format_sweep, run_cli

LONG_RUN = WORKLOADS / "long_run.py"
SEEDS = range(4)
FAILING_STEPS = {"counter": 40, "mask": 150, "step_count": 201}


def predict_cases(script, cases, *flags, **keywords):
    arguments = format_sweep("case", cases), "--gpu=t4", "--json", f"--image={IMAGE}", *flags
    result = run_cli("predict", script, *arguments, "--", "{case}", **keywords)
    assert result.returncode == 1, result.stderr  # some case does not fit
    records = map(json.loads, result.stdout.splitlines())
    return {record["params"]["case"]: record for record in records}


def summarize_peaks(record):
    peaks = [
        record["cuda"][f"{kind}_peak_bytes"] for kind in ("requested", "allocated", "reserved")
    ]
    return record["status"], record["steps"], (record["failure"] or {}).get("step"), *peaks


def test_skipping_changes_no_peak_and_no_failing_step():
    skipping, running = (
        predict_cases(WORKLOADS / "random_run.py", SEEDS, "--gpu-memory=2GB", flag)
        for flag in ("--skip-steps", "--no-skip-steps")
    )
    assert {record["status"] for record in running.values()} == {"ok", "oom"}
    for seed, record in skipping.items():
        assert summarize_peaks(record) == summarize_peaks(running[seed]), seed
        assert not record["caveats"] and not running[seed]["skipped_steps"]
        assert record["status"] == "oom" or record["skipped_steps"] > record["steps"] / 4


@pytest.fixture(scope="module")
def long_runs(tmp_path_factory):
    cases = [*FAILING_STEPS, "lengths", "endless"]
    return predict_cases(LONG_RUN, cases, cwd=tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("case", FAILING_STEPS)
def test_skipping_hides_no_branch_on_state_or_on_known_values(long_runs, case):
    assert long_runs[case]["failure"]["step"] == FAILING_STEPS[case]


def test_the_largest_batch_is_covered_when_there_are_too_many_shapes_to_run(long_runs):
    record = long_runs["lengths"]
    assert (record["steps"], record["attribution"]["step"]) == (350, 330)
    assert record["attribution"]["parts"]["activations"] >= 15 * 4000 * 1024 * 4
    [caveat] = record["caveats"]
    assert caveat["kind"] == "skipped steps" and record["cuda"]["fit"] == "fits"


def test_an_endless_run_names_what_never_ran_and_when_its_leak_fills_the_gpu(long_runs):
    record = long_runs["endless"]
    [text] = [caveat["text"] for caveat in record["caveats"] if caveat["kind"] == "incomplete"]
    assert record["cuda"]["fit"] == "may fit" and f"{record['steps']:,} steps" in text
    assert "save_model" in text and find_line(LONG_RUN, "def save_model") in text
    # Each step keeps 64 * 1024 floats. The model, its gradients and Adam take under 0.4 GB.
    expected_step = (record["cuda"]["capacity_bytes"] - 0.4e9) / (64 * 1024 * 4)
    step = int(re.search(r"runs out at about step ([\d,]+)", text)[1].replace(",", ""))
    assert step == pytest.approx(expected_step, rel=0.05)


def test_an_applied_change_lasts_through_skipped_steps(tmp_path):
    records = predict_cases(LONG_RUN, ["mask"], "--apply=fused_optimizer", cwd=tmp_path)
    assert records["mask"]["applied"] == ["fused_optimizer"]
    assert records["mask"]["failure"]["step"] == FAILING_STEPS["mask"]

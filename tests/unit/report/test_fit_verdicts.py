"""The terminal, the notebook, the report and the claims give one verdict, and never overstate."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_factory import MB, make_claim, make_environment, make_gpu_fields, make_result, make_run

from memrepro.analysis.table import build_tidy_table
from memrepro.formatting import gpu_text
from memrepro.formatting.verdict_text import format_budget_result, format_search_result
from memrepro.report.sections import build_content
from memrepro.report.writers.csv_files import render_summary_csv
from memrepro.runner.findings import decide_budget, has_finding
from memrepro.runner.largest import decide_trial, find_largest
from memrepro.schema.caveat import Caveat
from memrepro.schema.scenario import Outcome, Scenario

PREDICTED = {"method": "predicted", "scale": "paper"}
HOST_OOM = {
    "status": "oom",
    "reason": "host memory ran out",
    "failure": {"device": "cpu", "asked_bytes": None, "line": None},
    "environment": make_environment(device="cuda", gpu="t4"),
}


def build_caveat(kind, bound_bytes=None):
    return Caveat(kind=kind, direction="too low", text=kind, bound_bytes=bound_bytes)


INCOMPLETE = {"coverage": "partial", "caveats": [build_caveat("incomplete")]}


# The capacity is 1000 MB, so the margin is 10 MB. The allocator reserves 21 MB more than the peak.
@pytest.mark.parametrize(
    ("peak_megabytes", "fields", "verdict", "condition"),
    [
        (969, {}, "fits", ""),
        (970, {}, "may fit", "a close call"),
        (970, {"method": "measured"}, "fits", "a close call"),
        (980, {}, "does not fit", ""),
        (100, {"coverage": "requested steps"}, "fits", "for 2 steps"),
        (100, {"coverage": None}, "fits", "for 2 steps"),
        (100, INCOMPLETE, "may fit", ""),
        (100, {"caveats": [build_caveat("outside torch", 869 * MB)]}, "fits", ""),
        (100, {"caveats": [build_caveat("outside torch", 900 * MB)]}, "may fit", "a close call"),
    ],
)
def test_every_output_has_the_same_verdict(peak_megabytes, fields, verdict, condition):
    scenario = make_result(
        {}, **PREDICTED | make_gpu_fields(peak_megabytes * MB, "t4", 1000 * MB) | fields
    )
    record, run = scenario[1], make_run([scenario])
    assert record.cuda.fit == verdict
    _, terminal_line = list(gpu_text.format_gpu_rows(record))[-1]
    assert terminal_line.startswith(f"{verdict} in 1 GB")
    clauses = terminal_line.partition("headroom")[2].split(", ")[1:]
    if "caveats" in fields:
        assert clauses.pop(0).startswith("of which the caveats may take")
    assert ", ".join(clauses) == condition
    assert f">{', '.join(filter(None, [verdict, condition]))}<" in record._repr_html_()
    [row] = csv.DictReader(render_summary_csv(run, build_tidy_table(run)).splitlines())
    assert row["cuda.fit"] == verdict
    cell = build_content(run).sections[0].tables[0].rows[0][-1]
    expected_text = {"fits": "yes", "does not fit": "no"}.get(verdict, verdict)
    assert (cell.text, cell.note) == (expected_text, condition)


def test_several_gpus_distinguish_may_fit_and_a_host_oom_from_a_verdict():
    scenarios = {
        ("h100", 1): make_gpu_fields(MB, "h100"),
        ("h100", 2): make_gpu_fields(2 * MB, "h100") | INCOMPLETE,
        ("t4", 1): HOST_OOM,
        ("t4", 2): HOST_OOM,
    }
    results = []
    for (gpu, size), fields in scenarios.items():
        entry, record = make_result({"n": size}, **PREDICTED, **fields)
        results.append((entry.model_copy(update={"name": f"{size}-{gpu}"}), record))
    claims = {
        gpu: make_claim(5 * MB, relation="at most", where={"n": 2}).model_copy(update={"gpu": gpu})
        for gpu in ("h100", "t4")
    }
    content = build_content(make_run(results, claims=claims))
    [section] = content.sections
    assert section.answer == (
        "Predicted: the h100 fits n=1 and may fit n=2; the t4 has no result. "
        "Without a result: 2 out of host memory."
    )
    _, h100_cell, t4_cell = section.tables[0].rows[1]
    assert (h100_cell.note.split(",")[0], t4_cell.text) == ("may fit", "out of host memory")
    incomplete, host_oom = content.claim_results
    assert (incomplete.verdict, host_oom.verdict) == ("not tested", "not tested")
    assert "whole_script" in incomplete.untested_reason and "host oom" in host_oom.untested_reason


@given(
    peak_bytes=st.integers(1, 1000),
    bounds=st.lists(st.none() | st.integers(0, 500), max_size=3),
    budget_bytes=st.integers(1, 2000),
)
def test_a_budget_passes_only_if_every_omission_fits_in_it(peak_bytes, bounds, budget_bytes):
    caveats = [build_caveat("found late", bound) for bound in bounds]
    _, record = make_result({}, peak_bytes, caveats=caveats)
    has_passed = not has_finding(record, False, budget_bytes)
    message = format_budget_result(record, budget_bytes, decide_budget(record, budget_bytes))
    assert has_passed == (None not in bounds and peak_bytes + sum(bounds) <= budget_bytes)
    assert ("within" in message) == has_passed


@pytest.mark.parametrize(
    ("host_limit", "expected"),
    [
        (980, "the largest n that fits is 969, keeping 1% of the capacity free"),
        (40, "the search stopped at n=41: host memory ran out, so the GPU's limit is unknown"),
    ],
)
def test_a_host_oom_ends_the_search_only_if_it_comes_first(host_limit, expected):
    def run_trial(scenario):
        size = scenario.params["n"]
        fields = HOST_OOM if size > host_limit else make_gpu_fields(size * MB, "t4", 1000 * MB)
        return Outcome(record=make_result(scenario.params, **PREDICTED, **fields)[1])

    _, outcome = find_largest(run_trial, Scenario.model_construct(params={"n": 2000}), "n")
    assert format_search_result(outcome.record, "n", decide_trial(outcome.record)) == expected


def test_a_caveat_from_another_rank_changes_the_stored_verdict():
    record = make_result({}, **make_gpu_fields(MB))[1]
    merged = Outcome(record=record.model_copy(update=INCOMPLETE)).record
    assert (record.cuda.fit, merged.cuda.fit) == ("fits", "may fit")


def test_the_notebook_and_the_csv_say_which_changes_a_value_has():
    changes = {
        "checkpointing": {"status": "applied"},
        "bf16": {"status": "not applicable", "reason": "the GPU lacks it"},
    }
    scenario = make_result({}, **make_gpu_fields(MB, applied=["checkpointing"], changes=changes))
    html, run = scenario[1]._repr_html_(), make_run([scenario])
    assert ">checkpointing<" in html
    assert ">bf16: the GPU lacks it<" in html
    [row] = csv.DictReader(render_summary_csv(run, build_tidy_table(run)).splitlines())
    assert row["applied"] == "checkpointing"

import pytest
from run_factory import (
    MB,
    make_caveats,
    make_environment,
    make_gpu_fields,
    make_leak_fields,
    make_line,
    make_result,
    make_run,
    make_timing,
)

from memrepro.analysis.compare import compare_runs
from memrepro.errors import UserError
from memrepro.report.content.comparison import render_comparison, summarize_match


def list_findings(before, after):
    comparison = compare_runs(
        make_run([make_result({}, **before)]), make_run([make_result({}, **after)])
    )
    findings = [(diff.metric, diff.finding) for _, _, diff, _ in comparison.changes]
    assert comparison.has_regression == any(finding == "regression" for _, finding in findings)
    return findings


def make_phase_fields(peak):
    return {"phases": {"train": {"peak_bytes": peak, "calls": 1}}}


@pytest.mark.parametrize(
    ("before", "after", "findings"),
    [
        ({"peak": MB}, {"peak": MB + 1000 + 1024}, []),
        ({"peak": MB}, {"peak": MB + 1000 + 1025}, [("peak", "regression")]),
        ({"peak": MB}, {"peak": MB - 1000 - 1025}, [("peak", "improvement")]),
        (make_phase_fields(MB), make_phase_fields(2 * MB), [("train peak", "regression")]),
        ({"setup_bytes": 0}, {"setup_bytes": MB}, [("setup", "changed")]),
        (
            {"peak": MB, "caveats": make_caveats("too low")},
            {"peak": 2 * MB, "caveats": make_caveats("too high")},
            [("peak", "changed"), ("caveats", "changed")],
        ),
        ({}, {"status": "oom"}, [("status", "regression")]),
        ({}, {"status": "timeout"}, [("status", "regression")]),
        ({}, {"error": "boom"}, [("status", "regression")]),
        ({}, {"status": "skipped"}, [("status", "changed")]),
        ({"error": "boom"}, {}, [("status", "improvement")]),
        (
            make_leak_fields("none", 0),
            make_leak_fields("leak", 500),
            [("leak verdict", "regression")],
        ),
        (
            make_leak_fields("leak", 500),
            make_leak_fields("bounded", 0),
            [("leak verdict", "improvement")],
        ),
        (
            make_leak_fields("leak", 500),
            make_leak_fields("leak", 900),
            [("leak rate", "regression")],
        ),
        (make_leak_fields("leak", 500), make_leak_fields("leak", 900, margin=400), []),
        (make_leak_fields("none", 0, margin=1), make_leak_fields("none", 30, margin=1), []),
        ({"time": make_timing(1, 1.1)}, {"time": make_timing(2, 2.1)}, [("time", "slower")]),
        ({"time": make_timing(1, 2)}, {"time": make_timing(2, 3)}, []),
        ({"time": make_timing(1)}, {"time": make_timing(9, 9.1)}, []),
    ],
)
def test_each_kind_of_difference(before, after, findings):
    assert list_findings(before, after) == findings


def test_scenarios_match_on_parameters_whether_given_or_default():
    explicit = make_result({"layers": 2, "width": 8}, MB)
    default = make_result({"layers": 2}, MB, defaults={"width": 8})
    assert compare_runs(make_run([explicit]), make_run([default])).matched_count == 1
    moved = compare_runs(
        make_run([default]), make_run([make_result({"layers": 2}, MB, defaults={"width": 9})])
    )
    assert moved.environment_differences == {"parameter width": ("8", "9")}


@pytest.mark.parametrize(
    "change", [{"method": "predicted"}, {"scale": "paper"}, {"experiment": "b"}]
)
def test_nothing_in_common_is_an_error(change):
    with pytest.raises(UserError, match="no scenario in common"):
        compare_runs(make_run([make_result({}, MB)]), make_run([make_result({}, MB, **change)]))


def test_predictions_for_different_devices_are_not_compared():
    for_cpu = make_run([make_result({}, MB, method="predicted")])
    with pytest.raises(UserError, match="no scenario in common"):
        compare_runs(
            for_cpu, make_run([make_result({}, method="predicted", **make_gpu_fields(2 * MB))])
        )


def test_the_text_counts_values_and_names_what_differs():
    newer = make_environment(versions={"python": "3.11.9", "torch": "3.0"})
    a = make_line("ff", 0, MB, layers=[1, 2, 3, 4])
    b = [
        make_result({"variant": "ff", "layers": layers}, peak, environment=newer)
        for layers, peak in {2: 2 * MB, 3: 3 * MB + 1, 4: 5 * MB, 5: MB}.items()
    ]
    text = " ".join(render_comparison(compare_runs(make_run(a), make_run(b))).split())
    assert "Regression in 1 of 3 scenarios" in text
    assert "1 of 3 identical to the byte, 1 more within" in text
    assert "| 4 MB | 5 MB | +25.0% | regression |" in text
    assert "| torch version | 2.14.1 | 3.0 |" in text
    assert "python" not in text
    assert "layers=1 | A |" in text
    assert "layers=5 | B |" in text


def test_a_changed_model_and_a_larger_reserve_are_reported():
    def make_gpu_run(revision, reserved):
        fields = make_gpu_fields(
            MB, models=[{"name": "org/net", "revision": revision, "files": {}, "is_latest": True}]
        )
        fields["cuda"]["reserved_peak_bytes"] = reserved
        return make_run([make_result({}, **fields)])

    comparison = compare_runs(make_gpu_run("aaa", 20 * MB), make_gpu_run("bbb", 40 * MB))
    assert comparison.environment_differences == {"model org/net": ("aaa", "bbb")}
    assert [(diff.metric, diff.finding) for _, _, diff, _ in comparison.changes] == [
        ("reserved", "regression")
    ]


@pytest.mark.parametrize(
    ("peaks", "expected"),
    [
        (
            {1: MB, 2: 2 * MB + 1},
            "reference: 2 scenarios, with 1 of 2 values identical to the byte and",
        ),
        ({1: MB}, "in part: 1 scenario, with 1 of 1 values identical to the byte. Not compared: 1"),
        ({1: MB, 2: MB}, "does not match the reference in 1 scenario of 2"),
    ],
)
def test_a_match_needs_every_value_and_every_scenario_of_the_reference(peaks, expected):
    reference = make_run([make_result({"n": n}, n * MB, time=make_timing(1, 1)) for n in (1, 2)])
    run = make_run(
        [make_result({"n": n}, peak, time=make_timing(9, 9)) for n, peak in peaks.items()]
    )
    assert expected in summarize_match(compare_runs(reference, run))

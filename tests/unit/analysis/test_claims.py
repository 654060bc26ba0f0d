import pytest
from run_factory import (
    MB,
    make_caveats,
    make_claim,
    make_environment,
    make_gpu_fields,
    make_leak_fields,
    make_line,
    make_result,
    make_run,
    make_scratch_caveats,
    write_run,
)

from memrepro.analysis.claims import evaluate_claims
from memrepro.analysis.table import build_tidy_table
from memrepro.config.claim_fields import check_field_path
from memrepro.errors import UserError
from memrepro.report.content.claim_tables import (
    build_claim_row,
    build_estimate_cell,
    format_quantity,
    format_reason,
    summarize_verdicts,
)
from memrepro.schema.run import load_run

PAPER = {"method": "predicted", "scale": "paper"}
FF_2 = {"variant": "ff", "layers": 2}
# ff takes 120, 140 and 160 MB at 2, 4 and 6 layers; backprop takes 80, 160 and 240.
TWO_LINES = make_line("ff", 100 * MB, 10 * MB) + make_line("backprop", 0, 40 * MB)


def evaluate(results, claim):
    return evaluate_all(results, claim)[0]


def evaluate_all(results, *claims):
    run = make_run(results, claims={f"c{index}": claim for index, claim in enumerate(claims)})
    return list(evaluate_claims(run, build_tidy_table(run)))


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        ({"where": FF_2}, 120 * MB),
        ({"where": {"variant": "ff"}, "reduce": "slope"}, 10 * MB),
        ({"where": {"variant": "ff", "layers": [2, 6]}, "reduce": "range"}, 40 * MB),
        ({"where": {"layers": 4.0}, "reduce": "mean"}, 150 * MB),
        ({"reduce": "max"}, 240 * MB),
        ({"where": {"variant": "ff"}, "against": {"variant": "backprop"}, "reduce": "min"}, 2 / 3),
        ({"where": FF_2, "against_field": "params.layers"}, 60 * MB),
    ],
)
def test_a_quantity_follows_from_the_records(quantity, value):
    result = evaluate(TWO_LINES, make_claim(value, **quantity))
    assert (result.estimate.value, result.verdict) == (pytest.approx(value), "reproduced")
    assert evaluate(TWO_LINES, make_claim(value * 2, **quantity)).verdict == "not reproduced"


@pytest.mark.parametrize(
    ("relation", "passing_peaks"),
    [("about", [90, 110]), ("at least", [90, 110, 111]), ("at most", [89, 90, 110])],
)
def test_changed_records_change_the_verdict(relation, passing_peaks):
    claim = make_claim(100, relation=relation)
    verdicts = {
        peak: evaluate([make_result({}, peak)], claim).verdict for peak in (89, 90, 110, 111)
    }
    assert verdicts == {
        p: "reproduced" if p in passing_peaks else "not reproduced" for p in verdicts
    }


def test_a_fraction_round_trips_through_the_manifest(tmp_path):
    write_run(make_run(TWO_LINES, claims={"one": make_claim(0.55)}), tmp_path)
    assert load_run(tmp_path).manifest.claims["one"].expected == 0.55


def test_measurements_precede_predictions_and_are_never_mixed_with_them():
    claim = make_claim(10 * MB, scale="paper", reduce="slope")
    predicted = make_line("ff", 0, 10 * MB, **PAPER)
    assert evaluate(make_line("ff", 0, MB) + predicted, claim).sweep.method == "predicted"
    measured = make_line("ff", 0, 20 * MB, scale="paper")
    assert evaluate(predicted + measured, claim).estimate.value == pytest.approx(20 * MB)
    measured[0] = make_result(FF_2, scale="paper", status="oom")
    assert evaluate(predicted + measured, claim).verdict == "not tested"


def test_a_device_claim_needs_records_measured_on_it():
    claim = make_claim(100, device="cuda")
    on_gpu = {"environment": make_environment(device="cuda")}
    assert evaluate([make_result({}, 100, **on_gpu)], claim).verdict == "reproduced"
    assert "a real GPU" in evaluate([make_result({}, 100)], claim).untested_reason
    assert evaluate([make_result({}, 100, **PAPER, **on_gpu)], claim).verdict == "not tested"


@pytest.mark.parametrize(
    ("relation", "peak", "verdict"),
    [
        ("at least", 200, "reproduced"),
        ("at least", 50, "not tested"),
        ("at most", 200, "not reproduced"),
        ("at most", 50, "not tested"),
        ("about", 200, "not reproduced"),
        ("about", 100, "not tested"),
    ],
)
def test_a_lower_bound_decides_only_what_it_can(relation, peak, verdict):
    bound = make_result({}, peak, caveats=make_scratch_caveats("aten.lstm"), **PAPER)
    assert evaluate([bound], make_claim(100, relation=relation)).verdict == verdict


def test_dividing_by_a_lower_bound_gives_an_upper_bound():
    results = make_line("ff", 100, 0, **PAPER) + make_line(
        "lstm", 200, 0, caveats=make_scratch_caveats("lstm"), **PAPER
    )
    ratio = {"where": FF_2, "against": {"variant": "lstm"}}
    assert evaluate(results, make_claim(0.5, relation="at most", **ratio)).verdict == "reproduced"
    assert evaluate(results, make_claim(0.5, relation="at least", **ratio)).verdict == "not tested"


@pytest.mark.parametrize(
    ("direction", "relation", "peak", "expected"),
    [
        ("too high", "at most", 50, "reproduced"),
        ("too high", "at most", 200, "not tested"),
        ("too high", "at least", 50, "not reproduced"),
        ("too high", "at least", 200, "not tested"),
        ("either", "at most", 50, "not tested"),
        ("either", "at least", 200, "not tested"),
    ],
)
def test_a_caveat_decides_only_what_its_direction_allows(direction, relation, peak, expected):
    result = evaluate(
        [make_result({}, peak, caveats=make_caveats(direction))], make_claim(100, relation=relation)
    )
    assert (result.verdict, result.estimate.direction) == (expected, direction)
    assert f"{'≤' if direction == 'too high' else '≈'} {peak} B here" in format_reason(result)
    assert "(a guess)" in format_reason(result)


def test_a_claim_about_a_gpu_field_is_never_evaluated_on_a_cpu():
    claim = make_claim(101 * MB, tolerance=0, field="cuda.allocated_peak_bytes")
    on_cpu = [make_result({}, 101 * MB, scale="paper")]
    assert "the setting gpu" in format_reason(evaluate(on_cpu, claim))
    result = evaluate([*on_cpu, make_result({}, **PAPER, **make_gpu_fields(100 * MB))], claim)
    assert (result.verdict, result.sweep.gpu) == ("reproduced", "a100-40gb")
    assert build_estimate_cell(result).note.startswith(
        "allocated memory, predicted for the a100-40gb GPU"
    )


def test_a_saving_is_reported_with_its_conditions():
    saving = {"where": {"variant": "ff"}, "against": {"variant": "backprop"}, "saving": True}
    claim = make_claim("45%", conditions="with today's torch", reduce="max", **saving)
    result = evaluate(TWO_LINES, claim)
    assert (
        format_reason(result)
        == "It saves 33.3% here (160 MB against 240 MB with layers=6), not 45%."
    )
    assert (
        build_claim_row(result)["verdict"].text_with_note == "not reproduced (with today's torch)"
    )
    with pytest.raises(ValueError, match="`saving` needs `against`"):
        make_claim("45%", saving=True)


@pytest.mark.parametrize(
    ("expected", "quantity", "text"),
    [
        (125 * MB, {}, "It is 120 MB here, 4% less than published."),
        (120 * MB, {}, "It is 120 MB here, as published."),
        (60 * MB, {}, "It is 120 MB here, not 60 MB."),
        (
            3,
            {"against": {"variant": "backprop"}},
            "It is 1.5 times as much here (120 MB against 80 MB), not 3.",
        ),
    ],
)
def test_a_reason_compares_the_estimate_with_the_published_value(expected, quantity, text):
    assert format_reason(evaluate(TWO_LINES, make_claim(expected, where=FF_2, **quantity))) == text


def test_a_saving_against_a_value_that_is_too_low_is_too_low():
    results = make_line("ff", 100, 0) + make_line("lstm", 200, 0, caveats=make_caveats("too low"))
    claim = make_claim(
        "40%", relation="at least", where=FF_2, against={"variant": "lstm"}, saving=True
    )
    result = evaluate(results, claim)
    assert (result.estimate, result.verdict) == ((0.5, 0.5, 1), "reproduced")


def test_the_summary_counts_a_claim_once_and_says_whether_it_was_measured():
    claims = [make_claim(100), make_claim(100, conditions="then"), make_claim(5, conditions="now")]
    claims.append(make_claim(100, device="cuda"))
    assert summarize_verdicts(
        evaluate_all([make_result({}, **PAPER, **make_gpu_fields(100))], *claims)
    ) == (
        "Of 3 claims: 1 reproduced; 1 reproduced under one condition and not under another; "
        "1 not tested. None was measured: every verdict uses values predicted for the "
        "a100-40gb GPU."
    )
    assert summarize_verdicts(evaluate_all([make_result({}, 100)], make_claim(100))).endswith(
        "measured on a CPU."
    )


@pytest.mark.parametrize(
    ("method", "expected"), [("measured", "reproduced"), ("predicted", "not tested")]
)
def test_a_caveat_on_the_peak_does_not_affect_a_measured_leak_rate(method, expected):
    leaky = make_result(
        {}, MB, method=method, caveats=make_caveats("too low"), **make_leak_fields("leak", 1000)
    )
    assert evaluate([leaky], make_claim(1000, field="bytes_per_step")).verdict == expected


def test_a_claim_can_name_a_module():
    attribution = {"parts": {}, "lines": [], "modules": {"head": {"parameters": 40}}}
    claim = make_claim(40, field="attribution.modules.head.parameters")
    assert evaluate([make_result({}, 50, attribution=attribution)], claim).verdict == "reproduced"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": "paper"}, "paper scale"),
        ({"experiment": "other"}, "no scenario of the experiment other"),
        ({"where": {"layers": [2, 47]}, "reduce": "max"}, "layers=47"),
        ({"where": {"layer": 2}}, "Did you mean 'layers'"),
        ({"where": {"layers": 2}}, "2 scenarios match, differing in variant"),
        ({"where": FF_2, "field": "peak_byte"}, "Did you mean 'peak_bytes'"),
        ({"where": FF_2, "field": "time.median_seconds"}, "no number"),
        ({"where": FF_2, "against": {"variant": "sgd"}}, "No scenario to divide by"),
        ({"reduce": "slope"}, "differ in variant, layers"),
    ],
)
def test_an_untested_claim_says_why(arguments, message):
    result = evaluate(TWO_LINES, make_claim(1, **arguments))
    assert result.verdict == "not tested"
    assert message in format_reason(result)


def test_a_failed_scenario_matters_only_if_it_is_selected():
    failed = make_result({"variant": "ff", "layers": 8}, error="boom")
    results = [*make_line("ff", 0, 10, defaults={"width": 5}), failed]
    assert (
        "failed"
        in evaluate(results, make_claim(60, where={"width": 5}, reduce="max")).untested_reason
    )
    assert evaluate(results, make_claim(20, where={"layers": 2})).verdict == "reproduced"


def test_a_leak_claim_follows_the_rate():
    claim = make_claim(1000, field="leak.host_bytes_per_step")
    assert (
        evaluate([make_result({}, **make_leak_fields("leak", 1000))], claim).verdict == "reproduced"
    )
    assert (
        evaluate([make_result({}, **make_leak_fields("none", 0))], claim).verdict
        == "not reproduced"
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("phases.any.seconds", 1.5),
        ("attribution.parts.other", 70),
        ("leak.interval.0", 990),
        ("metrics.loss", 0.25),
    ],
)
def test_a_claim_reads_a_nested_numeric_field(field, value):
    fields = make_leak_fields("leak", 1000, margin=10) | {"metrics": {"loss": 0.25}}
    fields["phases"] = {"any": {"peak_bytes": 70, "calls": 1, "seconds": 1.5}}
    fields["attribution"] = {"parts": {"other": 70}, "lines": []}
    result = evaluate([make_result({}, 70, **fields)], make_claim(value, tolerance=0, field=field))
    assert (result.estimate.value, result.verdict) == (value, "reproduced")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("phases.train.peak", "peak_bytes"),
        ("attribution.parts.optimiser", "Did you mean 'optimizer'"),
        ("peak_bytes.more", "unknown field 'more'"),
        ("time", "median_seconds"),
        ("status", "not a number"),
        ("timeline.0", "unknown field"),
    ],
)
def test_other_paths_are_rejected(path, message):
    with pytest.raises(UserError, match=message):
        check_field_path(path)


@pytest.mark.parametrize(
    ("quantity", "text"),
    [
        ({}, "2 kB"),
        ({"against": {"variant": "backprop"}}, "2,000"),
        ({"field": "bytes_per_step"}, "2 kB/step"),
        ({"field": "time.median_seconds"}, "33.3 min"),
        ({"field": "attribution.parts.other"}, "2 kB"),
        ({"field": "attribution.step"}, "2,000"),
    ],
)
def test_units_come_from_the_field(quantity, text):
    assert format_quantity(make_claim(1, **quantity).quantity, 2000) == text

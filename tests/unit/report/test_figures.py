import pytest
from run_factory import (
    MB,
    make_caveats,
    make_gpu_fields,
    make_leak_fields,
    make_line,
    make_result,
    make_run,
    make_scratch_caveats,
)

from memrepro.analysis.sweeps import group_sweeps
from memrepro.errors import UserError
from memrepro.report.figures.builders import MAX_BARS, MAX_LINES, build_figures


def build_by_name(results, **options):
    run = make_run(results, {"net": options})
    figures = (
        build_figures(run.manifest, name, group) for name, group in group_sweeps(run).items()
    )
    return {figure.name: figure for group in figures for figure in group if figure.caption}


def test_a_failure_leaves_a_gap_and_a_marker():
    results = make_line("ff", 0, MB, layers=[1, 4])
    results += [make_result({"variant": "ff", "layers": 2}, status="oom")]
    results += [make_result({"variant": "ff", "layers": 3}, error="boom")]
    (curve,) = build_by_name(results)["net"].panels[0].lines
    assert curve.points == [(1, MB), (2, None), (3, None), (4, 4 * MB)]
    assert curve.failures == [(2, "host oom"), (3, "failed")]


def test_the_paper_prediction_has_its_own_panel():
    results = make_line("ff", 0, 100) + make_line("ff", 0, 110, method="predicted")
    results += make_line(
        "ff", 0, MB, method="predicted", scale="paper", caveats=make_scratch_caveats("lstm")
    )
    figures = build_by_name(results, figure="peaks")
    measured, paper = figures["peaks"].panels
    assert (measured.is_predicted, paper.is_predicted) == (False, True)
    assert paper.lines[0].caveats == [(n, n * MB, "too low") for n in (2, 4, 6)]
    errors = figures["peaks_predicted_vs_measured"].panels[1].lines[0].points
    assert errors == [(size, pytest.approx(10)) for size in (200, 400, 600)]


def test_published_peaks_are_drawn_at_paper_scale_alone_in_their_variants_color():
    results = (
        make_line("a", 0, 1)
        + make_line("ff", 0, 1)
        + make_line("ff", 0, MB, method="predicted", scale="paper")
    )
    small, paper = build_by_name(results, published={"ff": [(2, "2 GB")]})["net"].panels
    line, published = paper.lines
    assert (published.points, published.color_index) == ([(2, 2000 * MB)], line.color_index)
    assert [curve.label for curve in small.lines] == ["a", "ff"]


def test_a_gpu_prediction_is_checked_against_a_gpu_and_never_against_a_cpu():
    def make_gpu_results(**fields):
        return [
            make_result({"n": n}, **fields, **make_gpu_fields(n * MB, capacity=25 * MB))
            for n in (1, 2, 9)
        ]

    with_cpu = build_by_name(
        [make_result({"n": n}, MB) for n in (1, 2, 9)] + make_gpu_results(method="predicted")
    )
    assert "net_predicted_vs_measured" not in with_cpu
    panel = with_cpu["net"].panels[1]
    assert (panel.title, panel.capacity_bytes) == ("Predicted for the a100-40gb GPU", 25 * MB)
    assert panel.lines[0].failures == [(9, "oom")]
    run = make_run(make_gpu_results() + make_gpu_results(method="predicted"), device="cuda")
    figures = {
        figure.name: figure
        for figure in build_figures(run.manifest, "net", group_sweeps(run)["net"])
    }
    assert [panel.is_predicted for panel in figures["net"].panels] == [False, True]
    assert figures["net_predicted_vs_measured"].panels[1].lines[0].points == [(MB, 0), (2 * MB, 0)]


def test_a_bar_carries_its_caveat_and_the_figure_says_what_the_peak_excludes():
    mapped = {"bytes": 9 * MB, "resident_bytes": MB}
    figure = build_by_name([make_result({}, MB, caveats=make_caveats("too high"), mapped=mapped)])[
        "net"
    ]
    assert figure.panels[0].bars[0].annotation == "≤ 1 MB"
    assert figure.note == "Not in the peak: up to 9 MB of mapped data (net)."


@pytest.mark.parametrize(("timeline_at", "expected_x"), [(None, 6), (4, 4), (5, 6)])
def test_timelines_are_drawn_at_the_chosen_x(timeline_at, expected_x):
    figures = build_by_name(make_line("a", 0, 1, timeline=[(0, 0)]), timeline_at=timeline_at)
    assert f"layers={expected_x}:" in figures["net_timeline"].panels[0].title


def test_the_timeline_marks_the_first_event_that_reaches_the_peak():
    attribution = {"parts": {}, "lines": [], "phase": "train", "stage": "backward", "step": 1}
    timeline = [(0, 0), (4, MB), (7, 2 * MB), (8, 0), (12, 2 * MB)]
    figures = build_by_name([make_result({}, 2 * MB, timeline=timeline, attribution=attribution)])
    [line] = figures["net_timeline"].panels[1].lines
    assert line.annotation == (7, 2 * MB, "2 MB in train, backward pass, step 1")


def test_values_that_are_not_all_numbers_give_bars():
    results = [make_result({"limit": limit}, MB) for limit in (2, None, True)]
    assert [bar.label for bar in build_by_name(results)["net"].panels[0].bars] == [
        "2",
        "null",
        "true",
    ]


@pytest.mark.parametrize("verdict", ["leak", "cycle"])
def test_a_leak_line_gains_the_rate_at_each_step(verdict):
    results = [make_result({"variant": "a"}, **make_leak_fields(verdict, 2000))]
    line, limit, published = (
        build_by_name(results, published={"2017": [(100, 2)]})["net"].panels[0].lines
    )
    assert line.label == f"a: {verdict}, 2 kB per step"
    assert line.points[-1] == (100, 99 * 2000)
    assert limit.points[-1] == (100, 99 * 100)
    assert published.points == [(100, 2 * 2**20)]


def test_a_variant_keeps_its_color_across_experiments():
    first = make_line("a", 0, 1) + make_line("b", 0, 1)
    figures = build_by_name(
        first + make_line("c", 0, 1, experiment="two") + make_line("a", 0, 1, experiment="two")
    )
    first_colors, second_colors = (
        {c.label: c.color_index for c in figures[n].panels[0].lines} for n in ("net", "two")
    )
    assert first_colors["a"] == second_colors["a"] != second_colors["c"]


def test_a_line_keeps_its_color_when_the_scales_sweep_different_values():
    results = [
        make_result({"layers": layers, "width": width}, 1, method=method, scale=scale)
        for method, scale, widths in [("measured", "small", (1, 2)), ("predicted", "paper", (2, 3))]
        for width in widths
        for layers in (1, 2)
    ]
    lines = [curve for panel in build_by_name(results)["net"].panels for curve in panel.lines]
    assert len({(curve.label, curve.color_index) for curve in lines}) == 3
    assert len({curve.color_index for curve in lines}) == 3


def test_large_sweeps_are_capped_and_say_so():
    parts = {"attribution": {"parts": {"other": 5}, "lines": []}}
    figures = build_by_name(
        [result for n in range(50) for result in make_line(f"v{n}", 5, 0, range(20), **parts)]
    )
    lines = figures["net"].panels[0].lines
    assert (len(lines), lines[-1].label) == (MAX_LINES + 1, f"{50 - MAX_LINES} more")
    assert f"({MAX_BARS} of 1000 scenarios)" in figures["net_attribution"].panels[0].title


def test_two_figures_cannot_share_a_name():
    with pytest.raises(UserError, match="both have a figure called two"):
        build_by_name([make_result({}, 1), make_result({}, 1, experiment="two")], figure="two")

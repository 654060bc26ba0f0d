"""Builds the specifications of an experiment's figures from its sweeps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from memrepro.analysis.results import ParamKey, ScenarioResult, format_param_key, group_results
from memrepro.analysis.sweeps import (
    Sweep,
    match_predictions,
    select_gpu_comparison,
    select_reported_sweeps,
    select_validation_sweeps,
)
from memrepro.common.units import MIB, format_bytes
from memrepro.formatting.bounds import BOUND_SIGNS, get_field_direction
from memrepro.report.content import leak_tables, module_tables, summaries
from memrepro.report.content.cells import FAILURE_LABELS, FORMATTERS, build_peak_cell
from memrepro.report.figures.specs import Axis, Bar, Figure, Line, LineStyle, Panel
from memrepro.report.markup import format_sentence, join_nonempty, truncate_middle
from memrepro.report.outputs import (
    assign_variant_colors,
    list_figure_names,
    list_optional_figure_names,
)
from memrepro.schema.caveat import Direction
from memrepro.schema.data import format_parameter_value
from memrepro.schema.run import Manifest

MAX_LINES, MAX_TIMELINES, MAX_BARS, MAX_BAR_GROUPS, MAX_POINTS = 12, 8, 60, 10, 400
PEAK_AXIS, TIME_AXIS = Axis("Peak memory", "bytes"), Axis("Time per step", "seconds")
Colors = dict[str | ParamKey, int]
"""A palette index for each variant name and for each line key."""


def build_figures(manifest: Manifest, experiment: str, sweeps: list[Sweep]) -> list[Figure]:
    """The figures in `list_figure_names`. One without data is a placeholder, unless optional."""
    line_keys = dict.fromkeys(key for sweep in sweeps for key in sweep.lines)
    colors: Colors = {key: index for index, key in enumerate(line_keys)}
    colors.update(assign_variant_colors(manifest)[experiment].items())
    figures = {figure.name: figure for figure in _build_all(sweeps, colors)} if sweeps else {}
    placeholder = [Panel("No scenario has a result for this figure", Axis(""), PEAK_AXIS)]
    omitted = set(list_optional_figure_names(manifest, experiment)) - figures.keys()
    names = [name for name in list_figure_names(manifest)[experiment] if name not in omitted]
    return [figures.get(name) or Figure(name, "", placeholder) for name in names]


def _build_all(sweeps: list[Sweep], colors: Colors) -> Iterator[Figure]:
    first, reported = sweeps[0], select_reported_sweeps(sweeps)
    name = first.experiment.figure or first.name
    if first.experiment.test == "leak":
        figure = _build_leak_figure(name, sweeps, colors)
    else:
        figure = _build_peak_figure(name, reported, colors)
        attributed = [sweep for sweep in reported if any(r.attribution for r in sweep.records)]
        if panels := [_build_bar_panel(s, PEAK_AXIS, colors, is_stacked=True) for s in attributed]:
            yield _arrange_panels(
                f"{name}_attribution", "The peak by category.", panels, figure.note
            )
        yield from _build_module_figure(f"{name}_modules", reported)
        if any(record.time for record in first.records):
            caption = "Median step time without instrumentation, and its standard deviation."
            yield _arrange_panels(f"{name}_time", caption, [_build_panel(first, TIME_AXIS, colors)])
        yield from _build_timeline_figure(f"{name}_timeline", first, colors)
        for sweep in select_validation_sweeps(sweeps)[:1]:
            yield from _build_error_figure(f"{name}_predicted_vs_measured", first, sweep, colors)
    yield figure
    yield replace(figure, name=f"{name}_narrow", layout="narrow")


def _arrange_panels(name: str, caption: str, panels: list[Panel], note: str = "") -> Figure:
    max_bars = 8 if len(panels) < 3 else 4
    is_crowded = any(panel.is_horizontal or len(panel.bars) > max_bars for panel in panels)
    return Figure(name, caption, panels, "wide" if is_crowded or len(panels) > 3 else "row", note)


def _build_peak_figure(name: str, sweeps: list[Sweep], colors: Colors) -> Figure:
    panels = []
    for sweep in sweeps:
        # Panels of the same workload size share their y limit, so that they are comparable.
        peers = [peer for peer in sweeps if peer.scale == sweep.scale or not peer.is_scaled]
        max_peak = max(result.peak_bytes or 0 for peer in peers for result in peer.results)
        extent = max(max_peak, *(_get_visible_capacity(peer, max_peak) or 0 for peer in peers))
        panel = replace(
            _build_panel(sweep, PEAK_AXIS, colors),
            y=replace(PEAK_AXIS, min_extent=extent),
            capacity_bytes=_get_visible_capacity(sweep, max_peak),
        )
        if sweep.x_param and (sweep.scale == "paper" or not sweep.is_scaled):
            published = _build_published_lines(sweep, colors, "stars")
            panel = replace(panel, lines=[*panel.lines, *published])
        if panel.bars and select_gpu_comparison(sweeps):
            # With one panel per GPU, vertical bars have no space for their labels and values.
            bars = [replace(b, label=join_nonempty(", ", [b.label, b.group])) for b in panel.bars]
            panel = replace(panel, x=panel.y, y=Axis(""), bars=bars, is_horizontal=True)
        panels.append(panel)
    caption = "Peak memory of tensors and arrays."
    if any(sweep.is_on_gpu for sweep in sweeps):
        caption += " On a GPU that is the bytes requested, slightly less than those allocated."
    if any(panel.is_predicted for panel in panels):
        caption += " Dashes and hatching are predictions, which run the code without computing."
    if any(line.style == "stars" for panel in panels for line in panel.lines):
        caption += " Stars are published values, not results of this run."
    return _arrange_panels(name, caption, panels, summaries.describe_exclusions(sweeps))


def _get_visible_capacity(sweep: Sweep, max_peak: int) -> int | None:
    """The GPU's capacity, unless it exceeds `max_peak` so far that it would flatten the plot."""
    capacity = max((r.cuda.capacity_bytes or 0 for r in sweep.records if r.cuda), default=0)
    is_near = capacity < 1.5 * max_peak or any(result.outcome == "oom" for result in sweep.results)
    return capacity if capacity and is_near else None


def _build_published_lines(sweep: Sweep, colors: Colors, style: LineStyle) -> Iterator[Line]:
    """A series whose label is a variant's name gets that variant's color."""
    for index, (label, series) in enumerate(sweep.experiment.published.items()):
        points = [(x, mebibytes * MIB) for x, mebibytes in series]
        yield Line(f"published: {label}", points, colors.get(label), index, style)


def _format_title(sweep: Sweep) -> str:
    scale = sweep.description.removeprefix(sweep.basis).strip()
    phrases = [scale, *(f"({issue})" for issue in summaries.list_isolation_issues(sweep.records))]
    # A long title must wrap between these phrases, not inside them.
    phrases = [phrase.replace(" ", "\N{NO-BREAK SPACE}") for phrase in phrases]
    return join_nonempty(" ", [format_sentence(sweep.basis).removesuffix("."), *phrases])


def _sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """At most `max_count` evenly spaced `items`, including the first and the last."""
    if len(items) <= max_count:
        return list(items)
    return [items[round(index * (len(items) - 1) / (max_count - 1))] for index in range(max_count)]


def _sample_logarithmically(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """`points` evenly spaced on a log axis, without the first, which is the origin."""
    positions = {round(len(points) ** (index / MAX_POINTS)) for index in range(MAX_POINTS + 1)}
    return [points[position - 1] for position in sorted(positions) if position > 1]


def _assign_line_styles(
    sweep: Sweep, colors: Colors, groups: dict[ParamKey, list[ScenarioResult]]
) -> Iterator[tuple[Line, list[ScenarioResult]]]:
    """Yield an empty line for each of `groups`. Lines of one variant differ in their marker."""
    for position, (key, results) in enumerate(groups.items()):
        index, variant = colors.get(key, position), results[0].variant
        is_colored_by_variant = "variant" in sweep.swept_params or len(groups) == 1
        color = colors[variant] if variant is not None and is_colored_by_variant else index
        marker = color if len(key) < 2 else index
        yield Line(format_param_key(key) or variant or sweep.name, [], color, marker), results


def _read_point(
    result: ScenarioResult, y: Axis
) -> tuple[float | None, float | None, Direction | None]:
    """The value, spread and caveat direction of `result` on the axis `y`."""
    if y == PEAK_AXIS:
        return result.peak_bytes, None, result.caveat_direction
    if result.record and (time := result.record.time):
        return time.median_seconds, time.spread_seconds, None
    return None, None, None


def _cap_line_count(lines: list[Line]) -> list[Line]:
    """Keep `MAX_LINES` of `lines` for the legend, and merge the rest into one gray line."""
    if len(lines) <= MAX_LINES:
        return lines
    kept_indices = _sample_evenly(range(len(lines)), MAX_LINES)
    remainder = [line for index, line in enumerate(lines) if index not in kept_indices]
    merged = Line(
        f"{len(remainder)} more",
        [point for line in remainder for point in (*line.points, (0, None))],
        None,
        style="scatter" if remainder[0].style == "scatter" else "background",
        caveats=[caveat for line in remainder for caveat in line.caveats],
        failures=sorted({failure for line in remainder for failure in line.failures}),
    )
    return [*(lines[index] for index in kept_indices), merged]


def _build_panel(sweep: Sweep, y: Axis, colors: Colors) -> Panel:
    if sweep.x_param is None:
        return _build_bar_panel(sweep, y, colors)
    lines = []
    for line, results in _assign_line_styles(sweep, colors, sweep.lines):
        rows = [(sweep.get_x(result), *_read_point(result, y)) for result in results]
        line = replace(
            line,
            points=[(x, value) for x, value, _, _ in rows],
            error_bars=[(x, value, spread) for x, value, spread, _ in rows if value and spread],
            caveats=[(x, value, caveat) for x, value, _, caveat in rows if value and caveat],
            failures=[(sweep.get_x(r), r.outcome) for r in results if r.outcome != "ok"],
        )
        lines.append(line)
    title, is_predicted = _format_title(sweep), sweep.method == "predicted"
    return Panel(title, Axis(sweep.x_param), y, _cap_line_count(lines), is_predicted=is_predicted)


def _build_bar_panel(sweep: Sweep, y: Axis, colors: Colors, is_stacked: bool = False) -> Panel:
    """Bars along `x_param`, or else along the first swept parameter, grouped by the others."""
    candidates = (name for name in sweep.swept_params if name != sweep.experiment.x)
    bar_param = sweep.x_param or next(candidates, None)
    sorted_results = (result for line in sweep.lines.values() for result in line)
    group_params = [name for name in sweep.swept_params if name != bar_param]
    groups = _sample_evenly([*group_results(sorted_results, group_params).items()], MAX_BAR_GROUPS)
    bars = []
    for key, results in groups:
        for index, result in enumerate(_sample_evenly(results, MAX_BARS // len(groups))):
            entry, record = result
            value, spread, caveat = _read_point(result, y)
            text, sizes = FAILURE_LABELS.get(result.outcome, ""), None
            if value is not None:
                text = BOUND_SIGNS[caveat] + FORMATTERS[y.unit](value)
            if is_stacked and value and record and record.attribution:
                sizes = record.attribution.parts
            variant = result.variant or sweep.name
            label = format_parameter_value(entry.params.get(bar_param)) if bar_param else variant
            color = colors.get(variant, index)
            bars.append(
                Bar(format_param_key(key), label, color, value, text, sizes, spread, caveat)
            )
    title = _format_title(sweep)
    if len(bars) < len(sweep.results):
        title += f" ({len(bars)} of {len(sweep.results)} scenarios)"
    x = Axis(bar_param if bar_param and bar_param != "variant" else "")
    return Panel(title, x, y, bars=bars, is_predicted=sweep.method == "predicted")


def _build_module_figure(name: str, sweeps: list[Sweep]) -> Iterator[Figure]:
    if not (breakdowns := module_tables.select_module_breakdowns(sweeps)):
        return
    max_bytes = max(sizes.total() for item in breakdowns for sizes in item.groups.values())
    x, y = Axis("In use at the peak", "bytes", min_extent=max_bytes), Axis("")
    panels = []
    for title, result, groups, _ in breakdowns:
        sign = BOUND_SIGNS[get_field_direction("attribution.modules", result.caveat_direction)]
        bars = [
            Bar("", module, 0, sizes.total(), sign + format_bytes(sizes.total()), dict(sizes))
            for module, sizes in groups.items()
        ]
        is_predicted = result.entry.method == "predicted"
        panels.append(Panel(title, x, y, bars=bars, is_horizontal=True, is_predicted=is_predicted))
    caption = "The memory of each module at the peak, including its submodules. * is any index."
    yield Figure(name, caption, panels, "wide")


def _build_timeline_figure(name: str, sweep: Sweep, colors: Colors) -> Iterator[Figure]:
    """One row per line, at one x. Durations differ too much to share a time axis."""
    selected = []
    for line, results in _assign_line_styles(sweep, colors, sweep.lines):
        traced = [r for r in results if r.record and (r.record.timeline or r.record.rss)]
        requested = [r for r in traced if sweep.get_x(r) == sweep.experiment.timeline_at]
        if traced:
            selected.append((replace(line, style="timeline"), (requested or traced)[-1]))
    if not selected:
        return
    lines = []
    for line, result in _sample_evenly(selected, MAX_TIMELINES):
        assert result.record
        location = f", {sweep.x_param}={sweep.get_x(result)}" if sweep.x_param else ""
        label, rss = truncate_middle(line.label + location, 36), result.record.rss
        growth = (
            [(seconds, size - rss.start_bytes) for seconds, size in rss.timeline] if rss else []
        )
        sign = BOUND_SIGNS[result.caveat_direction].strip()
        lines.append(replace(line, label=f"{label}: resident", points=growth))
        lines.append(
            replace(
                line,
                label=f"{label}: in use {sign}",
                points=result.record.timeline,
                annotation=_annotate_peak(result),
            )
        )
    max_bytes = max((size or 0 for line in lines for _, size in line.points), default=0)
    max_bytes *= 1.25  # leaves space for the peak's label
    x_labels = [""] * (len(lines) - 2) + ["Seconds since setup began", "Allocator event"]
    panels = [
        Panel(line.label, Axis(x_label), Axis("", "bytes", min_extent=max_bytes), [line])
        for line, x_label in zip(lines, x_labels, strict=True)
    ]
    note = _format_title(sweep)
    if len(selected) > MAX_TIMELINES:
        note += f" ({MAX_TIMELINES} of {len(selected)} lines)"
    caption = (
        "Memory over time. Left: the growth of resident memory, sampled by memory_profiler. "
        "Right: the bytes in tensors and arrays, from the allocator, with the peak marked."
    )
    yield Figure(name, caption, panels, "pairs", note)


def _annotate_peak(result: ScenarioResult) -> tuple[float, float, str] | None:
    """The first point of the timeline that reaches the peak, which is the one attributed."""
    text = join_nonempty(" ", [build_peak_cell(result).text, summaries.format_peak_moment(result)])
    timeline = result.record.timeline if result.record else []
    return next(((x, size, text) for x, size in timeline if size == result.peak_bytes), None)


def _build_error_figure(
    name: str, measured: Sweep, predicted: Sweep, colors: Colors
) -> Iterator[Figure]:
    """Predicted against measured peaks, and the relative error."""
    predictions = match_predictions(measured, predicted)
    peaks, errors = [], []
    for line, results in _assign_line_styles(measured, colors, measured.lines):
        rows = [
            (result.peak_bytes, prediction.peak_bytes, prediction.caveat_direction)
            for result in results
            if (prediction := predictions.get(result.entry.path))
            if result.peak_bytes and prediction.peak_bytes
        ]
        if rows:
            peaks.append(_build_scatter(line, rows))
            errors.append(_build_scatter(line, [(x, 100 * (y / x - 1), c) for x, y, c in rows]))
    if not peaks:
        return
    sizes = [x for line in peaks for x, _ in line.points]
    limits = min(sizes) * 0.9, max(sizes) * 1.1
    diagonal = Line("equal", [(limit, limit) for limit in limits], None, style="background")
    peaks = [*_cap_line_count(peaks), diagonal]
    errors = [*_cap_line_count(errors), replace(diagonal, points=[(x, 0) for x in limits])]
    x_axis = Axis("Measured peak", "bytes")
    panels = [
        Panel("", x_axis, Axis("Predicted peak", "bytes"), peaks, is_predicted=True),
        Panel("", x_axis, Axis("Prediction error (%)"), errors, is_predicted=True),
    ]
    caption = f"Each scenario's peak as {predicted.basis}, against its measurement."
    yield Figure(name, caption, panels, note=_format_title(measured))


def _build_scatter(line: Line, rows: Sequence[tuple[float, float, Direction | None]]) -> Line:
    caveats = [(x, y, caveat) for x, y, caveat in rows if caveat]
    return replace(line, style="scatter", points=[(x, y) for x, y, _ in rows], caveats=caveats)


def _build_leak_figure(name: str, sweeps: list[Sweep], colors: Colors) -> Figure:
    caption = (
        "Memory in use after each step and a garbage collection. On these logarithmic axes a "
        "steady leak is a line that keeps rising. The gray line is the detection limit: the "
        "slowest growth that this run would report as a leak. For a cycle, the line is the sum of "
        "what the collector freed. A mapping counts in full, whether or not it is resident."
    )
    if sweeps[0].experiment.published:
        caption += " Published series are other people's measurements."
    panels = [_build_leak_panel(sweep, colors) for sweep in sweeps]
    return Figure(name, caption, panels, "side_legend")


def _build_leak_panel(sweep: Sweep, colors: Colors) -> Panel:
    lines = []
    groups = group_results(sweep.results, sweep.swept_params)
    for line, (*_, result) in _assign_line_styles(sweep, colors, groups):
        outcome, points = FAILURE_LABELS.get(result.outcome, "no verdict"), []
        if (record := result.record) and record.verdict:
            growth = leak_tables.format_growth(record).partition(" from step")[0]
            outcome = f"{record.verdict}, {growth or 'too few steps'}"
            points = _sample_logarithmically(leak_tables.compute_growth_series(record))
        role = " (control)" if leak_tables.get_control_verdict(sweep, result) else ""
        lines.append(
            replace(line, label=f"{line.label}{role}: {outcome}", points=points, style="leak")
        )
    lines = _cap_line_count(lines)
    if leaks := [record.leak for record in sweep.records if record.leak]:
        limit = min(leak.detectable_bytes_per_step for leak in leaks)
        steps = range(1, max(leak.steps for leak in leaks) + 1)
        points = _sample_logarithmically([(step, limit * (step - 1)) for step in steps])
        label = f"detection limit: {format_bytes(limit)} per step"
        lines.append(Line(label, points, None, style="background"))
    x, y = Axis("Step", scale="log"), Axis("Growth since the first step", "bytes", "symlog")
    lines += _build_published_lines(sweep, colors, "published")
    return Panel(_format_title(sweep), x, y, lines, is_predicted=sweep.method == "predicted")

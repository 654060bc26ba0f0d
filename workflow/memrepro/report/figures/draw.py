"""Renders a figure specification with matplotlib, sized for one or two print columns."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as MplAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as MplFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.offsetbox import AnnotationBbox, TextArea
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from memrepro.common.units import choose_byte_unit, choose_time_unit
from memrepro.formatting.bounds import BOUND_SIGNS, CAVEAT_LABELS
from memrepro.report.content.cells import FAILURE_LABELS, FORMATTERS
from memrepro.report.figures.specs import Axis, Bar, Figure, Line, Panel
from memrepro.report.markup import truncate_middle
from memrepro.schema.caveat import Direction
from memrepro.schema.peak import Category

COLUMN_INCHES, DPI = 3.4, 200
# Okabe and Ito's colorblind-safe palette. Markers distinguish the lines in grayscale.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#8C6D31")
MARKERS = "osD^vPp<>h*d"
FAILURE_MARKERS = {"oom": "X", "host oom": "1", "timeout": "+", "skipped": "_", "failed": "x"}
_UP_ARROW_VERTICES = np.array([(0, 0), (0, 1), (-0.2, 0.7), (0, 1), (0.2, 0.7)])
_ARROW_PATH_CODES = [1, 2, 1, 2, 2]
# Each arrow points toward the true value.
CAVEAT_ARROWS: dict[Direction, Path] = {
    "too low": Path(_UP_ARROW_VERTICES, _ARROW_PATH_CODES),
    "too high": Path(-_UP_ARROW_VERTICES, _ARROW_PATH_CODES),
    "either": Path(
        np.concatenate([_UP_ARROW_VERTICES, -_UP_ARROW_VERTICES]), _ARROW_PATH_CODES * 2
    ),
}
# Ordered from dark to light, so that a stacked bar is readable in grayscale.
CATEGORY_COLORS: dict[Category, str] = {
    "parameters": "#3B2F6B",
    "gradients": "#3E6C9A",
    "optimizer": "#41A58D",
    "activations": "#F0C94A",
    "workspace": "#F6C9DD",
    "other": "#D9D9D9",
}
RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "figure.titlesize": 8.5,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
}
Legend = dict[str, Artist]


def render_figure(figure: Figure) -> dict[str, bytes]:
    """The contents of the figure's files, by extension."""
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        mpl_figure = _draw_figure(figure)
        contents = {}
        for extension, metadata in (("png", {"Software": None}), ("pdf", {"CreationDate": None})):
            stream = io.BytesIO()
            mpl_figure.savefig(stream, format=extension, dpi=DPI, metadata=metadata)
            contents[extension] = stream.getvalue()
        return contents


def _wrap_text(text: str, width_inches: float) -> str:
    return textwrap.fill(truncate_middle(text, 200), int(width_inches * 15), break_on_hyphens=False)


def _draw_figure(figure: Figure) -> MplFigure:
    """All widths and heights are in inches."""
    panels, layout = figure.panels, figure.layout
    column_count = {"row": len(panels), "pairs": 2}.get(layout, 1)
    width = COLUMN_INCHES * {"row": min(column_count, 2), "narrow": 1}.get(layout, 2)
    panel_width = COLUMN_INCHES if layout == "side_legend" else width / column_count
    heights = [
        0.75 + 0.16 * len(p.bars) if p.is_horizontal else 2.5 for p in panels[::column_count]
    ]
    mpl_figure = MplFigure(dpi=DPI)
    FigureCanvasAgg(mpl_figure)
    grid = mpl_figure.subplots(len(heights), column_count, squeeze=False, height_ratios=heights)
    legend: Legend = {}
    for axes, panel in zip(grid.flat, panels, strict=True):
        title = panel.title if layout == "pairs" else _wrap_text(panel.title, panel_width - 0.5)
        axes.set_title(title, style="italic" if panel.is_predicted else "normal")
        for label, handle in _draw_panel(axes, panel, panel_width).items():
            legend.setdefault(label, handle)
    legend = {name: legend[name] for name in CATEGORY_COLORS if name in legend} | legend
    height = sum(heights)
    if layout == "pairs":
        height, legend = 1.05 * len(heights) + 0.4, {}
    if figure.note:
        note = _wrap_text(figure.note, width)
        mpl_figure.suptitle(note)
        height += 0.06 + 0.14 * len(note.splitlines())
    handles, labels = list(legend.values()), [truncate_middle(label, 52) for label in legend]
    if layout == "side_legend":
        mpl_figure.legend(handles, labels, loc="outside right center")
        height = max(3 * len(heights), 0.17 * len(labels) + 0.3)
    elif legend:
        max_columns = max(1, int(width / (0.5 + 0.056 * max(map(len, labels)))))
        legend_rows = math.ceil(len(labels) / max_columns)
        ncols = math.ceil(len(labels) / legend_rows)
        mpl_figure.legend(handles, labels, loc="outside lower center", ncols=ncols, columnspacing=1)
        height += 0.16 * legend_rows + 0.1
    mpl_figure.set_size_inches(width, height)
    # Compute the layout once here, instead of once per savefig call.
    ConstrainedLayoutEngine().execute(mpl_figure)
    return mpl_figure


def _draw_panel(axes: Axes, panel: Panel, width_inches: float) -> Legend:
    axes.grid(axis="x" if panel.is_horizontal else "y")
    if panel.is_horizontal:
        legend = _draw_horizontal_bars(axes, panel)
    elif panel.bars:
        legend = _draw_vertical_bars(axes, panel, width_inches)
    else:
        legend = _draw_lines(axes, panel)
    if panel.capacity_bytes:
        draw_line = axes.axvline if panel.is_horizontal else axes.axhline
        legend["GPU capacity"] = draw_line(panel.capacity_bytes, c="black", lw=0.8, ls="-.")
    return legend


def _format_axis(axis: MplAxis, spec: Axis, values: Sequence[float]) -> None:
    """Label `axis`. All its ticks share one unit unless it is logarithmic."""
    label = truncate_middle(spec.label, 40)
    if spec.scale != "linear":
        axis.set_major_formatter(FuncFormatter(lambda value, _: FORMATTERS[spec.unit](value)))
        axis.set_minor_locator(NullLocator())
    elif spec.unit == "number":
        is_integer = len(set(values)) > 1 and all(value == int(value) for value in values)
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 12) + 0:,.8g}"))
    else:
        extent, is_bytes = max(map(abs, values), default=0), spec.unit == "bytes"
        unit, unit_size = choose_byte_unit(extent) if is_bytes else choose_time_unit(min(extent, 1))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / unit_size:g}"))
        label = f"{label} ({unit})" if label else unit
    axis.set_label_text(label)


def _get_color(index: int | None) -> str:
    return "#777777" if index is None else PALETTE[index % len(PALETTE)]


def _get_line_kwargs(line: Line, is_predicted: bool) -> dict[str, Any]:
    color = _get_color(line.color_index)
    if line.style == "background":
        return {"color": "#BBBBBB", "linewidth": 0.7, "zorder": 1}
    if line.style == "timeline":
        return {"color": color, "linewidth": 0.7}
    kwargs: dict[str, Any] = {"color": color, "marker": MARKERS[line.marker_index % len(MARKERS)]}
    if is_predicted:
        kwargs |= {"linestyle": "--", "markerfacecolor": "white"}
    if line.style == "scatter":
        kwargs |= {"linestyle": "none", "markerfacecolor": "none"}
    elif line.style == "stars":
        kwargs |= {"linestyle": "none", "marker": "*", "markersize": 9, "zorder": 3}
        kwargs |= {"markerfacecolor": color, "markeredgecolor": "black", "mew": 0.5}
    elif line.style == "published":
        kwargs |= {"linestyle": ":", "markerfacecolor": "white", "markersize": 3}
    elif line.style == "leak" or len(line.points) > 30:
        # Markers spaced by path length would cover a jagged line, so they are spaced by index.
        offset = (line.marker_index % 5 + 1) / 5
        indices = [int((len(line.points) - 1) * (n + offset) / 5) for n in range(5) if line.points]
        kwargs |= {"linewidth": 1, "markersize": 3.5, "markevery": indices}
    return kwargs


def _draw_lines(axes: Axes, panel: Panel) -> Legend:
    legend: Legend = {}
    symbol_legend: Legend = {}
    failure_rows = 0
    for line in panel.lines:
        xs = [math.nan if y is None else x for x, y in line.points]
        ys = [math.nan if y is None else y for _, y in line.points]
        color = _get_color(line.color_index)
        (legend[line.label],) = axes.plot(xs, ys, **_get_line_kwargs(line, panel.is_predicted))
        if line.error_bars:
            x, y, spread = zip(*line.error_bars, strict=True)
            axes.errorbar(x, y, spread, fmt="none", ecolor=color, elinewidth=0.8)
        for direction, arrow in CAVEAT_ARROWS.items():
            if points := [(x, y) for x, y, caveat in line.caveats if caveat == direction]:
                kwargs: dict[str, Any] = {"marker": arrow, "mew": 0.7, "ls": "none"}
                axes.plot(*zip(*points, strict=True), color=color, ms=18, zorder=1.5, **kwargs)
                label = CAVEAT_LABELS[direction]
                (symbol_legend[label],) = axes.plot([], [], color="black", ms=11, **kwargs)
        for outcome in dict.fromkeys(outcome for _, outcome in line.failures):
            xs = [x for x, other in line.failures if other == outcome]
            ys = [0.97 - 0.045 * (failure_rows % 6)] * len(xs)
            kwargs = {"marker": FAILURE_MARKERS[outcome], "markersize": 5, "ls": "none"}
            axes.plot(xs, ys, color=color, transform=axes.get_xaxis_transform(), **kwargs)
            label = f"{FAILURE_LABELS[outcome]}: no value"
            (symbol_legend[label],) = axes.plot([], [], color="black", **kwargs)
        failure_rows += bool(line.failures)
    _configure_axes(axes, panel, failure_rows)
    for annotation in filter(None, (line.annotation for line in panel.lines)):
        _annotate_point(axes, *annotation)
    return legend | symbol_legend


def _annotate_point(axes: Axes, x: float, y: float, text: str) -> None:
    """Mark (x, y), and connect it to `text` at the top of `axes`, where it covers no data."""
    axes.plot([x], [y], "o", color="black", markersize=3.5, markerfacecolor="none", mew=0.8)
    low, high = axes.get_xlim()
    fraction = (x - low) / (high - low)
    axes.vlines(x, y, 0.82 * axes.get_ylim()[1], color="black", linewidth=0.5, linestyles=":")
    # Aligning the same fraction of the text with x keeps it inside the axes.
    box = TextArea(truncate_middle(text, 56), textprops={"fontsize": 6.5})
    position = fraction, 1
    axes.add_artist(
        AnnotationBbox(
            box, position, xycoords="axes fraction", box_alignment=position, frameon=False
        )
    )


def _configure_axes(axes: Axes, panel: Panel, failure_rows: int) -> None:
    """Set scales, limits and ticks, leaving space at the top for `failure_rows` of markers."""
    points = [(x, y) for line in panel.lines for x, y in line.points if y is not None]
    x_axis, y_axis = panel.x, panel.y
    xs = [x for x, _ in points] + [x for line in panel.lines for x, _ in line.failures]
    ys = [y for _, y in points] + ([y_axis.min_extent] if y_axis.min_extent else [])
    ticks = sorted(set(xs))
    is_sweep = any(line.style == "sweep" for line in panel.lines)
    if is_sweep and _is_geometric(ticks):
        x_axis = replace(x_axis, scale="log")
        if ys and 0 < 100 * min(ys) <= max(ys):
            y_axis = replace(y_axis, scale="log")
    if x_axis.scale == "log":
        axes.set_xscale("log")
    if y_axis.scale == "log":
        axes.set_yscale("log")
    elif y_axis.scale == "symlog":
        axes.set_yscale("symlog", linthresh=1000, linscale=0.6)
        low, high = min(-500, 2 * min(ys, default=0)), max(1e4, 3 * max(ys, default=0))
        axes.set_ylim(low, high)
        decades = (sign * 10**power for sign in (-1, 1) for power in range(3, 16))
        axes.set_yticks([0, *(decade for decade in decades if low <= decade <= high)])
        if not points:
            axes.set_xlim(1, 100)
    elif y_axis.unit == "number":
        extent = max(0.1, 1.15 * max(map(abs, ys), default=0))
        axes.set_ylim(-extent, extent)
    else:
        bar_tops = (y + spread for line in panel.lines for _, y, spread in line.error_bars)
        max_y = max([*ys, *bar_tops, 0]) or 1
        axes.set_ylim(min([0, *ys]), max_y * (1.1 + 0.06 * min(failure_rows, 6)))
    _format_axis(axes.xaxis, x_axis, xs)
    _format_axis(axes.yaxis, y_axis, ys)
    if is_sweep and _has_space_for_labels(ticks, x_axis):
        axes.set_xticks(ticks)


def _is_geometric(ticks: Sequence[float]) -> bool:
    """Whether `ticks` grow geometrically, over a range too wide for a linear axis."""
    is_growing = all(low > 0 and high > 1.4 * low for low, high in pairwise(ticks))
    return len(ticks) > 2 and is_growing and ticks[-1] >= 100 * ticks[0]


def _has_space_for_labels(ticks: Sequence[float], axis: Axis) -> bool:
    positions = [math.log(tick) for tick in ticks] if axis.scale == "log" else ticks
    label_fraction = (max(len(f"{tick:,}") for tick in ticks) + 1) / 36
    min_distance = label_fraction * (positions[-1] - positions[0])
    return all(right - left >= min_distance for left, right in pairwise(positions))


def _draw_bars(axes: Axes, panel: Panel, positions: Sequence[float]) -> Legend:
    """Draw `panel.bars` at `positions`: stacked by category if they have one, and else solid."""
    draw: Callable[..., object] = axes.barh if panel.is_horizontal else axes.bar
    thickness = 0.8 if panel.is_horizontal else 0.85
    kwargs = {"hatch": "////", "edgecolor": "white"} if panel.is_predicted else {}
    legend: Legend = {}
    offsets = np.zeros(len(panel.bars))
    for category, color in CATEGORY_COLORS.items():
        sizes = [(bar.bytes_by_category or {}).get(category, 0) for bar in panel.bars]
        if any(sizes):
            draw(positions, sizes, thickness, offsets, color=color, linewidth=0, **kwargs)
            offsets = offsets + sizes
            legend[category] = Patch(color=color)
    for position, bar in zip(positions, panel.bars, strict=True):
        if bar.value and not bar.bytes_by_category:
            color = _get_color(bar.color_index)
            draw(position, bar.value, thickness, color=color, linewidth=0, **kwargs)
    return legend


def _draw_horizontal_bars(axes: Axes, panel: Panel) -> Legend:
    ys = range(len(panel.bars))
    legend = _draw_bars(axes, panel, ys)
    for y, bar in enumerate(panel.bars):
        axes.annotate(
            bar.annotation,
            (bar.value or 0, y),
            xytext=(3, 0),
            textcoords="offset points",
            va="center",
            fontsize=6.5,
            bbox={"color": "white", "pad": 0.5},  # the capacity line may pass behind the text
        )
    axes.set_yticks(ys, [truncate_middle(bar.label, 40) for bar in panel.bars], fontsize=7)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(ys) - 0.4, -0.6)
    axes.set_xlim(0, 1.15 * panel.x.min_extent or 1)
    _format_axis(axes.xaxis, panel.x, [panel.x.min_extent])
    return legend


def _draw_vertical_bars(axes: Axes, panel: Panel, width_inches: float) -> Legend:
    bars = panel.bars
    xs: list[float] = []
    groups = []
    for index, (name, group) in enumerate(groupby(bars, lambda bar: bar.group)):
        group_xs = [len(xs) + offset + 0.7 * index for offset, _ in enumerate(group)]
        groups.append((name, group_xs))
        xs += group_xs
    span = max(xs[-1] + 1.4, 3)
    chars_per_bar = (width_inches - 0.6) / span / 0.058
    legend = _draw_bars(axes, panel, xs)
    max_length = max((len(bar.annotation) for bar in bars if bar.value is not None), default=0)
    for x, bar in zip(xs, bars, strict=True):
        _annotate_bar(axes, x, bar, show_value=max_length <= chars_per_bar + 1)

    labels = [truncate_middle(bar.label, 22) for bar in bars]
    max_length = max(map(len, labels))
    kwargs: dict[str, Any] = {"fontsize": 6.5 if chars_per_bar < 4 else 7}
    is_numeric = all(map(str.isdigit, labels))
    if is_numeric and chars_per_bar - 0.7 < max_length <= min(3, 2 * chars_per_bar):
        indices = (index for _, group_xs in groups for index in range(len(group_xs)))
        labels = ["" if index % 2 else label for label, index in zip(labels, indices, strict=True)]
    elif max_length > chars_per_bar * 1.15:
        slanted = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        kwargs |= slanted if chars_per_bar > 3 else {"rotation": 90}
    axes.set_xticks(xs, labels, **kwargs)
    axes.tick_params(axis="x", length=0)
    for name, group_xs in groups:
        max_length = max(5, int(chars_per_bar * (len(group_xs) + 0.5)))
        lines = [name] if len(name) <= max_length else name.split(", ")[:3]
        text = "\n".join(truncate_middle(line, max_length) for line in lines)
        center, transform = (group_xs[0] + group_xs[-1]) / 2, axes.get_xaxis_transform()
        axes.text(center, 1, text, transform=transform, ha="center", va="top", fontsize=7)
    tops = [panel.y.min_extent, *((bar.value or 0) + (bar.spread or 0) for bar in bars)]
    axes.set_xlim(xs[-1] / 2 - span / 2, xs[-1] / 2 + span / 2)
    axes.set_ylim(0, (max(tops) or 1) * (1.25 if len(groups) > 1 else 1.12))
    axes.set_xlabel(truncate_middle(panel.x.label, 40))
    _format_axis(axes.yaxis, panel.y, tops)
    return legend


def _annotate_bar(axes: Axes, x: float, bar: Bar, show_value: bool) -> None:
    """Draw the error bar and annotation of `bar`. Without `show_value`, only its bound sign."""
    top = (bar.value or 0) + (bar.spread or 0)
    if bar.value and bar.spread:
        axes.plot([x, x], [bar.value - bar.spread, top], color="black", linewidth=0.8)
    if (
        text := bar.annotation
        if bar.value is None or show_value
        else BOUND_SIGNS[bar.caveat].strip()
    ):
        axes.annotate(
            text,
            (x, top),
            xytext=(0, 2),
            textcoords="offset points",
            ha="center",
            va="bottom",
            fontsize=6,
            rotation=90 if bar.value is None else 0,
        )

"""Figure specifications as plain data. builders.py creates them, and draw.py renders them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from memrepro.schema.caveat import Direction
from memrepro.schema.peak import Category

LineStyle = Literal["sweep", "leak", "timeline", "scatter", "published", "stars", "background"]


@dataclass(frozen=True)
class Axis:
    label: str
    unit: Literal["bytes", "seconds", "number"] = "number"
    scale: Literal["linear", "log", "symlog"] = "linear"
    min_extent: float = 0
    """A value that the axis must include, so that several panels can share limits."""


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float | None]]
    """A y of None leaves a gap in the line."""
    color_index: int | None
    """An index into the palette; None is gray."""
    marker_index: int = 0
    style: LineStyle = "sweep"
    error_bars: Sequence[tuple[float, float, float]] = ()
    """(x, y, half the bar's length)."""
    caveats: Sequence[tuple[float, float, Direction]] = ()
    failures: Sequence[tuple[float, str]] = ()
    """(x, outcome) for each scenario without a result."""
    annotation: tuple[float, float, str] | None = None
    """(x, y, text) of one labeled point."""


@dataclass(frozen=True)
class Bar:
    group: str
    label: str
    color_index: int
    value: float | None
    annotation: str
    """The formatted value, or the failure label if `value` is None."""
    bytes_by_category: dict[Category, int] | None = None
    spread: float | None = None
    caveat: Direction | None = None


@dataclass(frozen=True)
class Panel:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line] = ()
    bars: Sequence[Bar] = ()
    is_horizontal: bool = False
    """Whether `bars` are horizontal, which leaves space for long labels."""
    is_predicted: bool = False
    capacity_bytes: int | None = None
    """The GPU's capacity, if it is to be drawn."""


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    panels: Sequence[Panel]
    layout: Literal["row", "wide", "side_legend", "pairs", "narrow"] = "row"
    """`row` puts all panels in one row, and `pairs` two in each. The others stack them: at full
    width, at full width with the legend on the right, or at the width of one column."""
    note: str = ""

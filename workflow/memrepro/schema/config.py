"""The models of a config file."""

import shlex
from typing import Annotated, Literal, Self, TypeGuard

from pydantic import BeforeValidator, ByteSize, Field, PositiveInt, model_validator

from memrepro.common.units import MIB, parse_size
from memrepro.schema.data import Device, FrozenModel, ParameterValue, format_parameter_value
from memrepro.schema.leak import LeakVerdict
from memrepro.schema.options import CaseInsensitive, Name, Options, Settings

Scale = Literal["small", "paper"]


def _coerce_size(value: object) -> object:
    size = parse_size(value) if isinstance(value, str) else None
    return value if size is None else size


def _coerce_mebibytes(value: object) -> object:
    size = _coerce_size(value)
    return size / MIB if isinstance(size, ByteSize) else size


def _is_percentage(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.strip().endswith("%")


def _parse_percentage(percentage: str) -> float:
    return float(percentage.strip()[:-1]) / 100


def _coerce_amount(value: object) -> object:
    return _parse_percentage(value) if _is_percentage(value) else _coerce_size(value)


def _coerce_fraction(value: object) -> object:
    fraction = _parse_percentage(value) if _is_percentage(value) else value
    if isinstance(fraction, int | float | str) and float(fraction) >= 1:
        raise ValueError("expected a fraction below 100%, as 0.1 or as 10%")
    return fraction


def _split_arguments(value: object) -> object:
    """Split a string as a shell would. In a list, a number keeps its source text."""
    if isinstance(value, list):
        return [
            getattr(item, "source_text", None)
            or (format_parameter_value(item) if isinstance(item, int | float) else item)
            for item in value
        ]
    return shlex.split(value) if isinstance(value, str) else value


def _serialize_nested_lists(value: object) -> object:
    """A list inside a swept list is one value. Parameters are scalars, so it becomes a string."""
    if isinstance(value, list):
        return [str(item) if isinstance(item, list) else item for item in value]
    return value


GridAxis = ParameterValue | list[ParameterValue]
Grid = dict[str, Annotated[GridAxis, BeforeValidator(_serialize_nested_lists)]]
CoercedString = Annotated[str, Field(coerce_numbers_to_str=True)]
Mebibytes = Annotated[float, BeforeValidator(_coerce_mebibytes)]


class Experiment(Options):
    """A workload and its grids. Unset options are inherited from the run."""

    workload: str
    """A file, or a launch command such as `torchrun --nproc-per-node 8 train.py`."""
    test: Annotated[Literal["peak", "leak"], CaseInsensitive] = "peak"
    params: Grid = {}
    """Parameters at every scale. A list is swept."""
    small: Grid = {}
    paper: Grid = {}
    args: Annotated[list[str], BeforeValidator(_split_arguments)] | None = None
    """The arguments of a script. `{name}` is replaced by that parameter's value."""
    predict: Literal["only"] | bool = False
    """Also predict each scenario, at this run's scale and at paper scale. `only` measures none."""
    gpus: list[Annotated[Name, CaseInsensitive]] = []
    """Several GPUs to predict paper scale for, instead of `gpu`."""
    inputs: list[str] = []
    """Files or directories that count as read, whether or not the workload opens them."""
    title: str | None = None
    question: str | None = None
    """What the experiment asks. The report answers it from the records."""
    note: str | None = None
    """What a reader must know to understand the answer."""
    variants: dict[CoercedString, str] = {}
    """What each value of the parameter `variant` does."""
    controls: dict[CoercedString, LeakVerdict] = {}
    """The expected verdict of each variant of a leak test that is designed to grow."""
    figure: Name | None = None
    """The figure's file name, if not the experiment's."""
    x: str | None = None
    """The parameter on the horizontal axis, if not the first numeric one that is swept."""
    baseline: str | None = None
    """The variant against which the others' crossovers are found."""
    timeline_at: float | None = None
    """The value of `x` whose timelines are drawn, if not the largest."""
    published: dict[str, list[tuple[float, Mebibytes]]] = {}
    """Published series to draw: a label, then points of `x` (or a leak test's step) and a size.
    A size without a unit is in MiB."""


class Quantity(FrozenModel):
    """One number, taken from the records of an experiment."""

    experiment: str
    field: str = "peak_bytes"
    """A dotted path into the record, such as `phases.train.peak_bytes`."""
    where: Grid = {}
    """The parameter values that select scenarios. A list accepts any of its values."""
    against: Grid | None = None
    """Divide each scenario's value by that of its counterpart with these parameters."""
    against_field: str | None = None
    """Divide by this field (of the counterpart, if `against` is set)."""
    reduce: Literal["only", "min", "max", "mean", "slope", "range"] = "only"
    """How several values are aggregated. `slope` is per unit of the experiment's `x`."""
    saving: bool = False
    """Take one minus each ratio: the fraction that is saved."""

    @property
    def is_ratio(self) -> bool:
        return bool(self.against or self.against_field)

    @property
    def needs_gpu(self) -> bool:
        return any(path and path.startswith("cuda.") for path in (self.field, self.against_field))

    @model_validator(mode="after")
    def _check_saving_is_ratio(self) -> Self:
        if self.saving and not self.is_ratio:
            raise ValueError("`saving` needs `against` or `against_field`")
        return self


class Claim(FrozenModel):
    text: str
    source: str
    conditions: str | None = None
    """What this test of the claim assumes, such as `with torch 1.9`. The verdict shows it."""
    quantity: Quantity
    expected: Annotated[float, BeforeValidator(_coerce_amount), Field(allow_inf_nan=False)]
    """A number, a size such as `64 MB`, or a percentage such as `45%`."""
    relation: Literal["about", "at least", "at most"] = "about"
    tolerance: Annotated[float, BeforeValidator(_coerce_fraction), Field(ge=0)]
    """The allowed deviation, as a fraction of `expected`. Only `about` requires one."""
    scale: Scale | None = None
    """The only scale that tests this claim. A paper-scale prediction counts as `paper`."""
    device: Device | None = None
    """The only device that tests this claim."""
    gpu: Annotated[Name, CaseInsensitive] | None = None
    """The only GPU whose prediction tests this claim, where an experiment has several."""

    @model_validator(mode="before")
    @classmethod
    def _add_default_tolerance(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("relation", "about") != "about":
            return {"tolerance": 0} | fields
        return fields


class Citation(FrozenModel):
    """The contents of a bundle's CITATION.cff and Zenodo metadata."""

    title: str = "Memory measurements of neural-network training"
    authors: list[str] = ["Anonymous"]
    license: str | None = None
    """An SPDX identifier. A bundle's default is the one in the repository's pyproject.toml."""


class Config(Settings):
    scale: Annotated[Literal["auto", "small", "paper"], CaseInsensitive] = "auto"
    run: Name | None = None
    """The run's directory under `results/`, if not `<scale>-<device>`."""
    fresh: str | None = None
    """Measure again: `all`, an experiment, or `<experiment>/<scenario>`."""
    batch_size: PositiveInt | None = None
    """Scenarios for one Snakemake job: 1000 on one machine, 1 on a cluster."""
    experiments: dict[Name, Experiment]
    claims: dict[Name, Claim] = {}
    citation: Citation = Citation()

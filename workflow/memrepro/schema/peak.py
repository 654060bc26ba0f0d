"""The parts of a record that describe a peak."""

from typing import Literal

from memrepro.schema.caveat import Direction
from memrepro.schema.data import Device, FrozenModel

Category = Literal["parameters", "gradients", "optimizer", "activations", "workspace", "other"]
Subcategory = Literal[
    "inputs",
    "logits",
    "kv_cache",
    "autocast_cache",
    "ddp_buckets",
    "gathered_weights",
    "optimizer_temporaries",
    "recomputation",
]
HolderCause = Literal["graph", "view", "traceback"]
Stage = Literal["set-up", "forward", "backward", "update"]
OUTSIDE_MODULES = "(outside modules)"


class Timing(FrozenModel):
    """Steps timed after the instruments were detached; the measured steps are the warm-up."""

    median_seconds: float
    samples_seconds: list[float]
    spread_seconds: float | None
    """The samples' standard deviation; null for a single sample."""


class Phase(FrozenModel):
    peak_bytes: int
    calls: int
    """How often the phase was entered during the measured steps."""
    seconds: float | None = None
    """The median time of one entry, from the timed steps."""


class LineUsage(FrozenModel):
    where: str
    """`file:line`: the innermost frame of the user's code."""
    bytes: int
    functions: dict[str, int] = {}
    """The bytes of the library functions that the line called, outside torch; largest first."""


class Attribution(FrozenModel):
    """The bytes alive at the peak."""

    parts: dict[Category, int]
    """Bytes by category. Sums to `peak_bytes`."""
    lines: list[LineUsage]
    """The source lines that allocated the most of it, largest first."""
    subcategories: dict[Subcategory, dict[Category, int]] = {}
    """The bytes whose purpose is known, by the category of `parts` that includes them."""
    unused_graph_bytes: int | None = None
    """The activations that no backward pass used."""
    uncheckpointed_bytes: int | None = None
    """The activations of a model whose gradient checkpointing is enabled, but not applied."""
    modules: dict[str, dict[Category, int]] = {}
    """The categories of each module, excluding its submodules, by qualified name. The root module
    has the name "". With "(outside modules)" they sum to `parts`."""
    saved: dict[str, int] = {}
    """Each module's activations as the backward pass begins. A later peak has fewer of them."""
    phase: str | None = None
    """The innermost phase that contains the peak; else `evaluation`, `saving` or its `stage`."""
    stage: Stage | None = None
    """The training stage of the peak. Null in a step of a workload with no backward pass."""
    step: int | None = None
    """The step that contains the peak, from 1. Null in the setup. What follows a script's optimizer
    step N, such as an evaluation, is in step N + 1."""
    line: str | None = None
    """`file:line` of the allocation that reached the peak."""
    function: str | None = None
    """The library function in which that line allocated, after the `Trainer` or Lightning function
    that called it: `Trainer.evaluation_loop > torch_pad_and_concatenate`."""


class RssUsage(FrozenModel):
    """The resident set size of the process while it was measured."""

    start_bytes: int
    high_water_bytes: int
    timeline: list[tuple[float, int]]
    """memory_profiler's samples: seconds since setup began, and resident bytes."""


class MappedUsage(FrozenModel):
    """Memory-mapped data that tensors or arrays read from a file. It is not in the peak."""

    bytes: int
    resident_bytes: int


class ChildrenUsage(FrozenModel):
    """The scenario's child processes, such as a DataLoader's workers. They are not in the peak."""

    count: int
    peak_bytes: int
    """The maximum of their sampled total."""


class FailureHolder(FrozenModel):
    """An object that kept tensors or arrays alive when an allocation failed."""

    path: str
    """As in a leak test. An unnamed exception's path starts with its class."""
    function: str | None = None
    """The function of the local variable at which `path` starts."""
    type: str
    count: int | None = None
    """Its number of items."""
    contents: str
    bytes: int
    """With the autograd graphs behind its tensors. No byte is counted for two holders."""
    cause: HolderCause | None = None


class CaughtFailure(FrozenModel):
    """An allocation that failed without ending the run."""

    asked_bytes: int
    line: str | None
    step: int | None


class AllocationFailure(FrozenModel):
    """The allocation that failed, in a record whose status is `oom`."""

    device: Device
    asked_bytes: int | None
    line: str | None
    function: str | None = None
    """The library function that `line` called, as in `Attribution`."""
    step: int | None = None
    """The step that failed, from 1. Null in the setup, and if it is unknown."""
    phase: str | None = None
    """As in `Attribution`."""
    alive_bytes: int | None = None
    attribution: Attribution | None = None
    """What was alive when it failed."""
    holders: list[FailureHolder] = []
    """Largest first."""
    caught: CaughtFailure | None = None
    """The first earlier failure, which the workload or a library caught."""
    fragmented_bytes: int | None = None
    """What the CUDA allocator had reserved but not allocated, and could not release."""
    free_bytes: int | None = None
    """What it could still have reserved."""
    required_bytes: int | None = None
    """In a prediction, the allocated peak of the same run with unlimited GPU memory."""
    required_reserved_bytes: int | None = None
    """Its reserved peak. That capacity suffices, and less may, since the cache can be released."""
    required_direction: Direction | None = None
    """How both may differ from the true values, as for a caveat; null if they are exact."""


def is_in_trainer_evaluation(event: Attribution | AllocationFailure) -> bool:
    """Whether the peak or the failure is in the evaluation loop of transformers' `Trainer`."""
    return "Trainer.evaluation_loop" in (event.function or "")

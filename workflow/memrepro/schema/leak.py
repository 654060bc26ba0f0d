"""The parts of a record that describe a leak test."""

from typing import Literal

from memrepro.schema.data import FrozenModel

LeakVerdict = Literal["leak", "cycle", "inconclusive", "bounded", "none"]
MemoryKind = Literal[
    "gpu",
    "gpu_outside",
    "tensors",
    "arrays",
    "arrow",
    "python",
    "native",
    "mapped",
    "shared",
    "children",
]
HandleKind = Literal["descriptors", "threads", "processes"]
LeakCause = Literal["graph", "view", "shared", "cycle", "copy_on_write", "profiler"]
LeakStopReason = Literal["answer", "steps", "room", "time", "workload"]

# With fewer steps, there is no rate and the verdict is `inconclusive`.
MIN_LEAK_STEPS = 4
# A rate omits this leading fraction of the steps.
LEAK_WARMUP_FRACTION = 0.2


class MemoryGrowth(FrozenModel):
    """The verdict on one kind of memory."""

    verdict: LeakVerdict
    bytes_per_step: float
    interval: tuple[float, float]
    """The rate's 99% confidence interval."""
    detectable_bytes_per_step: float
    """The smallest steady rate that, added to this run's samples, makes the verdict `leak`."""


class HandleGrowth(FrozenModel):
    """The verdict on one kind of handle, such as file descriptors."""

    verdict: LeakVerdict
    per_step: float
    examples: str | None = None
    """The newest handles: the open files, or the threads' target function."""
    line: str | None = None
    """`file:line` that created most of them, if known."""


class Holder(FrozenModel):
    """An object that keeps memory alive."""

    path: str
    """Starts at a variable of the workload, or else of a library. `[*]` denotes any item."""
    type: str
    count: int | None = None
    """Its number of items when it was inspected."""
    contents: str
    """What most of its growth is, with dtype and shape for tensors and arrays."""
    bytes_per_step: float | None = None
    """Buffer sizes are exact, and the overhead of Python objects is estimated."""
    cause: LeakCause | None = None
    capacity: int | None = None
    """Its maximum number of items, if it is bounded."""
    full_bytes: int | None = None
    """The size at which it will level off, if it will."""
    in_child: bool = False
    """Whether it is in child processes, such as a DataLoader's workers."""


class Epoch(FrozenModel):
    """Memory that rises for some steps and is then released, periodically."""

    steps: int
    bytes_per_step: float
    height_bytes: int


class LeakResult(FrozenModel):
    steps: int
    ended_by: LeakStopReason | None = None
    """A clear verdict; the limit on steps, memory (`room`) or time; or the workload's end."""
    first_seen_step: int | None
    """The first check that detected a leak; later steps only confirmed it."""
    interval: tuple[float, float]
    """The 99% confidence interval of `bytes_per_step`."""
    detectable_bytes_per_step: float
    """The maximum over `holders`, excluding `children`."""
    detectable_gap_steps: int | None = None
    """An intermittent leak is detected if its increments are at most this many steps apart."""
    host_bytes_per_step: float | None
    """The rate of all memory but the GPU's; null in older records of the virtual GPU."""
    held_in: MemoryKind | None
    """The kind of memory that most of the growth is in."""
    holder: str | None = None
    """The path from a workload variable to the retaining object; several are comma-separated."""
    held_by: list[Holder] = []
    """Those objects and smaller ones, largest first; then the bounded ones."""
    line: str | None
    """`file:line` of the workload that allocated most of it, if known."""
    library_line: str | None = None
    """The same for the library code that `line` calls, relative to the library's directory."""
    level_bytes: int | None = None
    """For `bounded`: how much memory is gained before it levels off."""
    level_from_step: int | None = None
    """The step at which it was seen to level off; null if it is still growing."""
    epoch: Epoch | None = None
    resident: MemoryGrowth | None = None
    """Resident memory, if it rises faster than the bytes in use."""
    fragmented: bool = False
    """Whether the cause is free space in malloc's heap that is never reused."""
    holders: dict[MemoryKind, MemoryGrowth]
    """The verdict on each kind of memory."""
    counts: dict[HandleKind, HandleGrowth] = {}
    steps_read: list[int] = []
    """The step of each sample: every step at first, then at increasing intervals."""
    before_gc: dict[str, list[int]]
    """Bytes in use at each sample, minus those at the start: each kind, and `resident`."""
    after_gc: dict[str, list[int]]
    """The same, after a garbage collection. The kinds do not overlap; `resident` does."""

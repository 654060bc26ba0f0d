"""The record of one scenario, and the fit verdict that every output derives from it.

Records are the only interface between measuring and reporting.
"""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from memrepro.schema.caveat import Caveat, sum_bounds
from memrepro.schema.changes import ChangeName, ChangeReport
from memrepro.schema.data import Device, FrozenModel, Method, ParameterValue
from memrepro.schema.gpu import CudaMemory, FitVerdict, HostMemory
from memrepro.schema.leak import LeakResult, LeakVerdict
from memrepro.schema.peak import (
    AllocationFailure,
    Attribution,
    ChildrenUsage,
    MappedUsage,
    Phase,
    RssUsage,
    Timing,
)
from memrepro.schema.writes import IsolatedWrites

Status = Literal["ok", "oom", "timeout", "skipped"]
RecordFields = dict[str, Any]
"""Some of a record's fields, by name."""
WeightSource = Literal["headers", "config", "quantized config"]
Coverage = Literal["whole run", "requested steps", "steady steps", "partial"]
# A GPU's capacity varies by this fraction between drivers. Less headroom is a close call.
MARGIN_FRACTION = 0.01
# A GPU with less of its capacity unused counts as full, unless the whole run is known to need less.
_MIN_UNUSED_FRACTION = 0.05


class Environment(FrozenModel):
    """Where a scenario ran, as seen from inside its process."""

    image: str
    """The image's name, or `none` for an unpinned Python."""
    image_id: str | None
    """The hash of the image's recipe and locks, read from inside it."""
    contained: bool
    """Whether it ran in a container. An image's Python can also run directly on the host."""
    device: Device
    cpu: str
    gpu: str | None = None
    """The driver's name for the GPU or, in a prediction, the catalog's."""
    driver: str | None = None
    threads: int
    seed: int
    versions: dict[str, str]
    """The versions of Python and the relevant libraries, by name."""
    torch_cuda: str | None = None
    """The CUDA version that torch was built for; null for a CPU build or without torch."""
    variables: dict[str, str] = {}
    """The environment variables that the config or the command set."""


class Limits(FrozenModel):
    memory_bytes: int
    """How much host memory the scenario may add to its process."""
    timeout_seconds: float


class Rank(FrozenModel):
    """One of several processes that trained together."""

    rank: int
    peak_bytes: int
    attribution: Attribution | None = None
    cuda: CudaMemory | None = None


class HubModel(FrozenModel):
    """A pretrained model that the scenario loaded."""

    name: str
    revision: str
    is_latest: bool
    """Whether that was the revision of its main branch."""
    refs: list[str] = []
    """The branches and tags in the hub cache that pointed to that revision."""
    files: dict[str, str]
    """SHA-256 of each of its files that was read."""


class Record(FrozenModel):
    """One scenario's result. Values that do not apply to its status or test are null."""

    format: Literal[3] = 3
    status: Status
    reason: str | None = None
    """Why the status is not `ok`."""
    method: Method
    test: Literal["peak", "leak"]
    workload: str
    params: dict[str, ParameterValue]
    args: list[str] | None = None
    """The arguments of a script; null for a workload with `setup`."""
    applied: list[ChangeName] = []
    """The changes of the option `apply` that took effect."""
    changes: dict[ChangeName, ChangeReport] = {}
    """Every change that was requested, with its edits or the reason why it was not applied."""
    steps: int
    """How many steps the peak covers."""
    skipped_steps: int = 0
    """How many of them a prediction skipped, because they repeat others."""
    coverage: Coverage | None = None
    """Whether those steps represent the run. Null without a peak, and before format 3."""
    environment: Environment
    limits: Limits
    inputs: dict[str, str] = {}
    """Each file that it used: its SHA-256 if it was read, or else its size, or `absent`."""
    symlinks: dict[str, str] = {}
    """The hash of the target of each symlink that it read."""
    rewritten: list[str] = []
    """The inputs that it changed itself, through `writable`. `inputs` has their final state."""
    writes: IsolatedWrites | None = None
    """The changes that never reached the user's files. A workflow prints these, and stores none."""
    absent_modules: dict[str, str] = {}
    """For each of the workload's directories, the names that imports did not find there."""
    models: list[HubModel] = []
    absent_weights: dict[str, WeightSource] = {}
    """For each model that a prediction loaded without weights, the source of their shapes."""
    date: str | None = None
    """The day on which it ran, in UTC, as YYYY-MM-DD."""
    commit: str | None = None
    """The project's git commit on that day, with `+` if it had uncommitted changes."""
    key: str | None = None
    """The hash of all that the result depends on; null outside the workflow."""
    peak_bytes: int | None = None
    """The maximum of the bytes held in tensors and arrays on the device."""
    setup_bytes: int | None = None
    """What `setup` left alive."""
    end_bytes: int | None = None
    """What was alive after the last step."""
    caveats: list[Caveat] = []
    """Why the values may not be exact. Empty if they are."""
    mapped: MappedUsage | None = None
    children: ChildrenUsage | None = None
    failure: AllocationFailure | None = None
    ranks: list[Rank] = []
    """Each process of a scenario with several. `peak_bytes` is then the largest one's."""
    phases: dict[str, Phase] = {}
    attribution: Attribution | None = None
    timeline: list[tuple[int, int]] = []
    """Bytes alive by allocator event index, downsampled so that the extrema are kept."""
    metrics: dict[str, float | None] = {}
    """The numbers that the last measured step returned; null if not finite."""
    time: Timing | None = None
    rss: RssUsage | None = None
    cuda: CudaMemory | None = None
    host: HostMemory | None = None
    verdict: LeakVerdict | None = None
    bytes_per_step: float | None = None
    leak: LeakResult | None = None
    notices: list[str] = []
    wall_seconds: float = Field(default=0, ge=0)
    """From the fork of the scenario's process to its result."""
    workload_seconds: float = Field(default=0, ge=0)
    """The part of that spent inside `setup` and the steps."""

    @model_validator(mode="after")
    def _derive_fit(self) -> Self:
        """`cuda.fit` depends on fields that several processes supply, so it is set only here."""
        if self.cuda:
            cuda = self.cuda.model_copy(update={"fit": decide_fit(self)})
            object.__setattr__(self, "cuda", cuda)  # the model is frozen
        return self

    def _repr_html_(self) -> str:
        """IPython's display hook. Deferred, because formatting/ imports this module."""
        from memrepro.formatting.notebook import format_record_html

        return format_record_html(self)


def is_host_oom(record: Record) -> bool:
    """Whether host memory ran out, which says nothing about the GPU's."""
    if record.status != "oom":
        return False
    return record.failure.device == "cpu" if record.failure else record.cuda is None


def is_caused_by_fragmentation(record: Record) -> bool:
    """Whether the GPU's capacity covers the request that failed, and the run if that is known."""
    failure, capacity_bytes = record.failure, record.cuda and record.cuda.capacity_bytes
    if not (failure and failure.asked_bytes and failure.fragmented_bytes and capacity_bytes):
        return False
    unused_bytes = failure.fragmented_bytes + (failure.free_bytes or 0) - failure.asked_bytes
    if failure.required_bytes and failure.required_bytes > capacity_bytes:
        return False
    if failure.required_bytes and failure.required_direction is None:
        return unused_bytes >= 0
    return unused_bytes >= _MIN_UNUSED_FRACTION * capacity_bytes


def compare_with_limit(record: Record, used_bytes: int, limit_bytes: int) -> FitVerdict:
    """Compare `used_bytes`, a peak of `record`, and all that it omits with `limit_bytes`."""
    if used_bytes > limit_bytes:
        return "does not fit"
    omitted_bytes = sum_bounds(record.caveats)
    if omitted_bytes is None or record.coverage == "partial":
        return "may fit"
    return "fits" if used_bytes + omitted_bytes <= limit_bytes else "may fit"


def subtract_margin(capacity_bytes: int) -> int:
    return capacity_bytes - math.ceil(MARGIN_FRACTION * capacity_bytes)


def is_close_call(record: Record) -> bool:
    """Whether the headroom, minus the omissions with a known bound, is under the margin."""
    if record.status != "ok" or not record.cuda or not record.cuda.capacity_bytes:
        return False
    omitted_bytes = sum(caveat.bound_bytes or 0 for caveat in record.caveats)
    usable_bytes = subtract_margin(record.cuda.capacity_bytes)
    return record.cuda.reserved_peak_bytes + omitted_bytes > usable_bytes


def decide_fit(record: Record) -> FitVerdict | None:
    """The verdict for a GPU; None if the record says nothing about its capacity."""
    if record.status == "oom":
        return None if is_host_oom(record) else "does not fit"
    if record.status != "ok" or record.cuda is None or record.test == "leak":
        return None
    if record.method == "predicted" and is_close_call(record):
        return "may fit"  # a real GPU's capacity may be lower than the catalog's
    # It ran, so the reserved bytes were available, also in a record that gives no capacity.
    reserved_bytes = record.cuda.reserved_peak_bytes
    return compare_with_limit(
        record, reserved_bytes, max(reserved_bytes, record.cuda.capacity_bytes or 0)
    )

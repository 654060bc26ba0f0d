"""What a tracer yields: allocation events, and the markers that hooks insert among them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol

from memrepro.schema.peak import Category, Subcategory
from memrepro.schema.record import RecordFields

NO_MODULE = 0
Frame = tuple[str, int, str]
"""A file name, a line number and a function name."""


class PhaseEvent(NamedTuple):
    name: str
    is_start: bool


class CategoryEvent(NamedTuple):
    """The blocks now at these addresses have these categories, for their whole lifetime."""

    categories: list[tuple[int, Category]]
    module_ids: Sequence[int] = ()
    """The module that owns each block, where that is known."""


class SubcategoryEvent(NamedTuple):
    """The blocks now at these addresses have this subcategory, for their whole lifetime."""

    subcategory: Subcategory
    addresses: list[int]


class AutocastCacheEvent(NamedTuple):
    """The blocks that are freed between the start and the end were in autocast's weight cache."""

    is_start: bool


class CheckpointingIgnored(NamedTuple):
    """A module builds a graph in eval mode, where its gradient checkpointing does not apply."""


class ModuleEvent(NamedTuple):
    """`module_id` is now the innermost running module: it was called, or its callee returned."""

    module_id: int
    is_start: bool


class ModelCalled(NamedTuple):
    """A module that has parameters was called from outside any module."""

    module_id: int
    is_training_mode: bool
    has_gradients: bool


class SavingStarted(NamedTuple):
    """A checkpoint is about to be serialized."""


class StageEvent(NamedTuple):
    """A backward pass or an optimizer step starts or ends."""

    stage: Literal["backward", "update"]
    is_start: bool


class TensorSaved(NamedTuple):
    """Autograd saves a range of a block for the backward pass, until `TensorReleased`."""

    save_id: int
    address: int
    offset: int
    size: int


class TensorReleased(NamedTuple):
    save_id: int


class ScratchEvent(NamedTuple):
    """`operation` may have allocated up to `size` bytes that the tracer could not see."""

    operation: str
    size: float


class BufferAcquired(NamedTuple):
    """A tensor or an array references memory from outside the allocator, until `BufferReleased`."""

    reference_id: int
    address: int
    size: int
    line: str
    is_found_by_scan: bool = False
    """If so, it was created at some time since the last `ScanCompleted`, and may be a view of one
    of the allocator's blocks."""


class BufferReleased(NamedTuple):
    reference_id: int


class ScanCompleted(NamedTuple):
    """All Python objects were scanned, and the buffers that they reference were reported."""


class ImportEvent(NamedTuple):
    """The current thread starts or ends the import of a library."""

    is_start: bool


class AllocationFailed(NamedTuple):
    size: int
    site: Any


class SetupCompleted(NamedTuple):
    pass


class StepCompleted(NamedTuple):
    step_count: int = 1
    """The number of steps that this marker completes: more than 1 if steps were skipped."""


MarkerEvent = (
    PhaseEvent
    | CategoryEvent
    | SubcategoryEvent
    | AutocastCacheEvent
    | CheckpointingIgnored
    | ModuleEvent
    | ModelCalled
    | SavingStarted
    | StageEvent
    | TensorSaved
    | TensorReleased
    | ScratchEvent
    | BufferAcquired
    | BufferReleased
    | ScanCompleted
    | ImportEvent
    | AllocationFailed
    | SetupCompleted
    | StepCompleted
)
# A plain tuple, for speed: address, size (0 for a free), and the site for `resolve_line`.
AllocationEvent = tuple[int, int, Any]
Event = AllocationEvent | MarkerEvent


class Origin(NamedTuple):
    """What the stack of an allocation shows."""

    function: str | None = None
    """The library function that the line called, such as `Trainer.evaluation_loop > concat`."""
    subcategory: Subcategory | None = None
    line: str | None = None
    """The workload's line, also for a block that `resolve_line` files under a label."""


def parse_line(line: str) -> list[Frame]:
    """Convert `file:line` to a stack of one frame, and a label to an empty one."""
    filename, _, number = line.rpartition(":")
    return [(filename, int(number), "")] if number.isdecimal() else []


class AllocationTracer(AbstractContextManager[Any, None], Protocol):
    """Records an allocator's events inside its `with` block."""

    heap_growth_bytes: int = 0
    """How far the traced blocks have extended the heap, including the gaps left by freed ones."""

    def add_marker(self, marker: MarkerEvent) -> None:
        """Insert `marker` at the current position among the events."""

    def read_events(self) -> Iterator[Event]:
        """Yield the events since the previous call. The tracer may still be recording."""

    def get_address(self, storage: Any) -> int:
        """Return the address by which events identify a tensor's `storage`."""
        return int(storage.data_ptr())

    def resolve_line(self, site: Any) -> str:
        """Return the workload's `file:line` for the `site` of an `AllocationEvent`."""
        return str(site)

    def resolve_stack(self, site: Any) -> list[Frame]:
        """Return the stack of `site`, innermost first, or as much of it as the tracer recorded."""
        return parse_line(self.resolve_line(site))

    def resolve_origin(self, site: Any) -> Origin:
        return Origin()

    def use_real_tensors(self) -> AbstractContextManager[None]:
        """Suspend fake tensors, if the tracer uses them."""
        return nullcontext()

    def get_record_fields(
        self, peak_bytes: int, scratch_upper_bounds: Mapping[str, float], /
    ) -> RecordFields:
        """Return what this tracer adds to the record, including `caveats` and `notices`."""
        return {}

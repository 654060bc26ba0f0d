"""An allocation, and a range of one that autograd has saved."""

from dataclasses import dataclass
from typing import Any

from memrepro.schema.peak import Category, Subcategory
from memrepro.trace.events import NO_MODULE, AllocationTracer, Frame, Origin, parse_line
from memrepro.trace.stages import Span


@dataclass(slots=True, eq=False)
class Block:
    created_at: int  # an index into the timeline
    size: int
    site: Any
    span: Span
    module_id: int = NO_MODULE
    last_layer_id: int = NO_MODULE
    """The module with parameters that was called last before the allocation."""
    category: Category = "other"
    subcategory: Subcategory | None = None

    def resolve_line(self, tracer: AllocationTracer) -> str:
        return tracer.resolve_line(self.site)

    def resolve_origin(self, tracer: AllocationTracer) -> Origin:
        return tracer.resolve_origin(self.site)

    def resolve_stack(self, tracer: AllocationTracer) -> list[Frame]:
        return tracer.resolve_stack(self.site)


@dataclass(slots=True, eq=False)
class ExternalBlock(Block):
    """Memory from outside the allocator. Its `site` is a line, and several tensors may share it."""

    address: int = 0
    reference_count: int = 0

    def resolve_line(self, tracer: AllocationTracer) -> str:
        return str(self.site)

    def resolve_origin(self, tracer: AllocationTracer) -> Origin:
        return Origin()

    def resolve_stack(self, tracer: AllocationTracer) -> list[Frame]:
        return parse_line(self.site)


@dataclass(slots=True, eq=False)
class SavedTensor:
    created_at: int
    block: Block
    extent: tuple[int, int]  # offset and size
    module_id: int
    save_id: int
    span: Span
    backward_count: int
    """The number of backward passes that had started when it was saved."""
    is_released_unused: bool = False
    is_interrupted: bool = False
    """Whether an allocation failed while it was saved, which may have prevented its use."""

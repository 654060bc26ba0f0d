"""Assigns each live block the subcategory that names its purpose, where one applies."""

from collections.abc import Collection, Iterable

from memrepro.schema.peak import Subcategory
from memrepro.trace.blocks import Block
from memrepro.trace.events import NO_MODULE, AllocationTracer

# These may back parameters or gradients. All others are only in `activations` and `other`.
_STATE_SUBCATEGORIES = ("ddp_buckets", "gathered_weights")
# Logits may have half the precision of the loss's tensors, and one more position than they have.
_MIN_LOGITS_RATIO, _MAX_LOGITS_RATIO = 0.5, 1.1


def assign_subcategories(
    blocks: Iterable[Block],
    saved_blocks: Collection[Block],
    failed_block: Block | None,
    tracer: AllocationTracer,
) -> dict[Block, Subcategory]:
    """`failed_block` is a request that the allocator refused, which may have been the loss's."""
    by_stack = {block: block.resolve_origin(tracer).subcategory for block in blocks}
    loss_blocks = [block for block, subcategory in by_stack.items() if subcategory == "logits"]
    if failed_block and failed_block.resolve_origin(tracer).subcategory == "logits":
        loss_blocks.append(failed_block)
    loss_inputs = {(block.last_layer_id, block.size) for block in loss_blocks}
    saved_loss_sizes = {block.size for block in loss_blocks if block in saved_blocks}

    def infer_subcategory(block: Block) -> Subcategory | None:
        if block.span.optimizer_start_index < block.created_at:
            return "optimizer_temporaries"
        if block.span.stage == "backward":  # such a stack has no frame of the loss function
            return "logits" if block.size in saved_loss_sizes else None
        is_last_layer_output = block.module_id != NO_MODULE and any(
            block.module_id == layer_id
            and _MIN_LOGITS_RATIO * size <= block.size <= _MAX_LOGITS_RATIO * size
            for layer_id, size in loss_inputs
        )
        return "logits" if is_last_layer_output else None

    subcategories: dict[Block, Subcategory] = {}
    for block, stack_subcategory in by_stack.items():
        if stack_subcategory and stack_subcategory in _STATE_SUBCATEGORIES:
            subcategories[block] = stack_subcategory
        elif block.category == "other" and (
            subcategory := block.subcategory or stack_subcategory or infer_subcategory(block)
        ):
            subcategories[block] = subcategory
    return subcategories

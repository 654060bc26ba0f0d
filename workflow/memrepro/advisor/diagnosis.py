"""Selects the changes that address what a record shows at its failure or peak."""

from collections.abc import Iterator

from memrepro.runner.largest import decide_trial
from memrepro.schema.changes import ChangeName
from memrepro.schema.fit import get_required_bytes
from memrepro.schema.peak import Subcategory, is_in_trainer_evaluation
from memrepro.schema.record import Record, subtract_margin

# Fractions of the live bytes, with the request that failed.
MIN_FRACTION, MIN_SHARDED_FRACTION = 0.05, 0.2


def is_fragmented(record: Record) -> bool:
    """Whether it has no headroom although its tensors alone would leave some."""
    capacity_bytes = record.cuda and record.cuda.capacity_bytes
    required_bytes = get_required_bytes(record)
    if not (capacity_bytes and required_bytes) or decide_trial(record) != "does not fit":
        return False
    return required_bytes < subtract_margin(capacity_bytes)


def select_changes(record: Record) -> Iterator[ChangeName]:
    failure = record.failure
    attribution = failure.attribution if failure else record.attribution
    if not attribution or decide_trial(record) != "does not fit":
        return
    if is_in_trainer_evaluation(failure or attribution) and "eval_offload" not in record.changes:
        yield "eval_offload"
        return  # no other change shrinks the predictions. Its trial shows what else is needed.
    parts, asked_bytes = attribution.parts, (failure and failure.asked_bytes) or 0
    total_bytes = sum(parts.values()) + asked_bytes

    def is_large(size_bytes: int | None) -> bool:
        return (size_bytes or 0) >= MIN_FRACTION * total_bytes

    def get_bytes(subcategory: Subcategory) -> int:
        return sum(attribution.subcategories.get(subcategory, {}).values())

    is_update = attribution.stage == "update" or is_large(get_bytes("optimizer_temporaries"))
    state_bytes = parts["parameters"] + parts["gradients"] + parts["optimizer"]
    if is_update:
        yield "fused_optimizer"
    if is_update or is_large(parts["optimizer"]):
        yield "optimizer_8bit"
    if any("`cudnn.benchmark`" in caveat.text for caveat in record.caveats):
        yield "no_cudnn_benchmark"
    if get_bytes("ddp_buckets"):
        yield "bucket_views"
    if state_bytes >= MIN_SHARDED_FRACTION * total_bytes:
        yield "shard"
    is_training = bool(parts["gradients"] or parts["optimizer"])
    if not is_training and is_large(attribution.unused_graph_bytes or get_bytes("autocast_cache")):
        yield "frozen_weights"
    if is_large(total_bytes - state_bytes - get_bytes("optimizer_temporaries")):
        yield "micro_batches"
        if parts["activations"] or not is_update:
            yield "bf16"
        if parts["activations"] or get_bytes("recomputation"):
            yield from ("checkpointing", "activation_offload")
        # The request that failed may be for logits, which are not attributed until they exist.
        if is_large(get_bytes("logits")) or (is_large(asked_bytes) and not is_update):
            yield "chunked_loss"

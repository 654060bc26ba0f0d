"""Formats why a peak is high or an allocation failed, and the remedies, as terminal rows."""

from collections.abc import Iterator

from memrepro.common.units import format_breakdown, format_bytes
from memrepro.formatting.bounds import BOUND_PREFIXES
from memrepro.schema.peak import (
    AllocationFailure,
    Attribution,
    FailureHolder,
    Subcategory,
    is_in_trainer_evaluation,
)
from memrepro.schema.record import Record, is_caused_by_fragmentation

_SUBCATEGORY_LABELS: dict[Subcategory, str] = {
    "inputs": "inputs",
    "logits": "logits and loss",
    "kv_cache": "KV cache",
    "autocast_cache": "autocast's weight cache",
    "ddp_buckets": "DDP's buckets",
    "gathered_weights": "FSDP's gathered weights",
    "optimizer_temporaries": "optimizer temporaries",
    "recomputation": "recomputed activations",
}
# These copies are avoidable, so they are mentioned even if the run fits.
_REMEDIES_FOR_COPIES: dict[Subcategory, str] = {
    "autocast_cache": "autocast caches a copy of each weight that requires a gradient. "
    "Pass cache_enabled=False, or call requires_grad_(False).",
    "ddp_buckets": "DDP's buckets are a copy of the gradients. Pass gradient_as_bucket_view=True.",
}
_REMEDIES_FOR_FAILURES: dict[Subcategory, str] = {
    "optimizer_temporaries": "The optimizer step allocates temporaries for all parameters at "
    "once. Pass fused=True or foreach=False.",
    "logits": "The logits are large. Compute the loss in chunks, or keep fewer of them.",
    "gathered_weights": "FSDP gathers a whole unit at once. Shard each layer separately.",
}
_EVALUATION_LOGITS_REMEDY = (
    "Trainer keeps the logits of the whole evaluation on the GPU. "
    "Set preprocess_logits_for_metrics or eval_accumulation_steps."
)
_MAX_HOLDERS = 3
# Fractions of the live bytes.
_MIN_LISTED_FRACTION, _MIN_REMEDY_FRACTION, _MIN_RECOMPUTATION_FRACTION = 0.01, 0.1, 0.5


def format_subcategories(attribution: Attribution) -> str:
    min_bytes = _MIN_LISTED_FRACTION * sum(attribution.parts.values())
    sizes = [
        (_SUBCATEGORY_LABELS[subcategory], sum(bytes_by_category.values()))
        for subcategory, bytes_by_category in attribution.subcategories.items()
    ]
    return format_breakdown(sorted((s for s in sizes if s[1] >= min_bytes), key=lambda s: -s[1]))


def format_cause_rows(record: Record) -> Iterator[tuple[str, str]]:
    if failure := record.failure:
        for index, holder in enumerate(failure.holders[:_MAX_HOLDERS]):
            yield "" if index else "held by", _format_holder(holder)
        if caught := failure.caught:
            step = f" in step {caught.step:,}" if caught.step else ""
            request = f"{caught.line or 'a library'} asked for {format_bytes(caught.asked_bytes)}"
            yield "earlier failure", f"{request}{step}, and the error was caught"
        if cause := _format_cause(failure, record):
            yield "cause", cause
        if failure.required_bytes:
            yield "would need", _format_requirement(failure, failure.required_bytes)
    for index, remedy in enumerate(list_remedies(record)):
        yield "" if index else "remedy", remedy


def _format_holder(holder: FailureHolder) -> str:
    scope = f" in {holder.function}" if holder.function else ""
    container = f"{holder.type} of {holder.count:,}" if holder.count else holder.type
    return f"{holder.path}{scope} ({container}): {format_bytes(holder.bytes)}, {holder.contents}"


def _format_cause(failure: AllocationFailure, record: Record) -> str:
    if failure.fragmented_bytes is None or failure.free_bytes is None:
        return ""
    fragmented, free = map(format_bytes, (failure.fragmented_bytes, failure.free_bytes))
    if is_caused_by_fragmentation(record):
        return f"fragmentation: {fragmented} is unused, but in segments that live blocks split"
    if failure.fragmented_bytes + failure.free_bytes >= (failure.asked_bytes or 0):
        return f"too little memory: avoiding {fragmented} of fragmentation would gain too little"
    return f"too little memory, not fragmentation: {free} is free, and {fragmented} is fragmented"


def _format_requirement(failure: AllocationFailure, required_bytes: int) -> str:
    prefix = BOUND_PREFIXES[failure.required_direction]
    text = f"{prefix}{format_bytes(required_bytes)} allocated"
    if failure.caught:
        text += " for no attempt to fail"
    if reserved_bytes := failure.required_reserved_bytes:
        text += f"; with unlimited memory it reserves {prefix}{format_bytes(reserved_bytes)}"
    return text


def list_remedies(record: Record) -> Iterator[str]:
    failure = record.failure
    if is_caused_by_fragmentation(record):
        yield "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    if not (attribution := failure.attribution if failure else record.attribution):
        return
    live_bytes = sum(attribution.parts.values())
    min_bytes = max(1, _MIN_REMEDY_FRACTION * live_bytes)
    if (size := attribution.unused_graph_bytes or 0) >= min_bytes:
        yield (
            f"An autograd graph that no backward pass uses holds {format_bytes(size)}. "
            "Run that code under torch.no_grad()."
        )
    elif failure:
        large_holders = (holder for holder in failure.holders if holder.bytes >= min_bytes)
        yield from dict.fromkeys(filter(None, map(_get_holder_remedy, large_holders)))
    if (size := attribution.uncheckpointed_bytes or 0) >= min_bytes:
        yield (
            "Gradient checkpointing is enabled but saves nothing, since the model is in eval mode: "
            f"it keeps {format_bytes(size)} of activations. Call model.train()."
        )
    remedies = _REMEDIES_FOR_COPIES | (_REMEDIES_FOR_FAILURES if failure else {})
    if failure and is_in_trainer_evaluation(failure):
        remedies["logits"] = _EVALUATION_LOGITS_REMEDY
    for subcategory, sizes in attribution.subcategories.items():
        # What autograd saves, or what backs gradients, would exist without the copy too.
        size = sum(sizes.values()) if subcategory == "logits" else sizes.get("other", 0)
        if subcategory in remedies and size >= min_bytes:
            yield remedies[subcategory]
        elif subcategory == "recomputation" and size >= _MIN_RECOMPUTATION_FRACTION * live_bytes:
            yield (
                f"Checkpointing saves little if one segment recomputes {format_bytes(size)} at "
                "once. Checkpoint smaller segments."
            )


def _get_holder_remedy(holder: FailureHolder) -> str | None:
    if holder.cause == "traceback":
        return (
            "An earlier exception's traceback retains the tensors of the call that raised it. "
            "Retry after the except clause, and keep no reference to the exception."
        )
    if holder.cause == "graph" and holder.type in ("list", "collections.deque"):
        return f"{holder.path} retains autograd graphs. If they are not needed, store .detach()."
    if holder.cause == "view" and holder.count:
        return f"The views in {holder.path} retain their whole storages. Store a .clone()."
    return None

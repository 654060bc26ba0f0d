"""Formats the details of a leak test as (label, text) rows for the terminal."""

from collections.abc import Iterator

from memrepro.common.units import format_breakdown, format_bytes, format_number
from memrepro.formatting.leak_summary import MEMORY_KIND_LABELS
from memrepro.schema.leak import MIN_LEAK_STEPS, Holder, LeakCause, LeakResult

_REMEDIES_BY_CAUSE: dict[LeakCause, str] = {
    "graph": "It retains the autograd graph of every step. Store .detach() or .item(), "
    "or use torch.no_grad() if no backward pass follows.",
    "view": "A view retains the whole storage of its base. Store a .clone() or .copy().",
    "shared": "A worker's batch retains its shared memory and a descriptor. Store a .clone().",
    "cycle": "It is in a reference cycle, so only the garbage collector frees it. Break the cycle.",
    "copy_on_write": "A worker copies each page of Python objects that it reads. "
    "Store them in one NumPy or Arrow array.",
    "profiler": "It buffers every event until it stops. Give it a schedule, or remove it.",
}
_REMEDIES_BY_TYPE = {
    "itertools.cycle": "itertools.cycle retains every item. Write `while True: yield from loader`.",
    "functools._lru_cache_wrapper": "The cache retains each argument and result. Set its maxsize.",
}


def format_leak_rows(leak: LeakResult) -> Iterator[tuple[str, str]]:
    if leak.steps < MIN_LEAK_STEPS:
        return
    yield from _format_holder_rows(leak)
    yield from _format_growth_rows(leak)
    if leak.line:
        library_line = f", inside {leak.library_line}" if leak.library_line else ""
        yield "allocated at", leak.line + library_line
    low, high = map(format_bytes, leak.interval)
    yield "99% interval", f"{low} to {high} per step"
    text = f"{format_bytes(leak.detectable_bytes_per_step)} per step"
    if any(leak.after_gc.get("children", ())):
        rate = leak.holders["children"].detectable_bytes_per_step
        text += f" ({format_bytes(rate)} in child processes)"
    if leak.detectable_gap_steps:
        text += f"; jumps up to {leak.detectable_gap_steps:,} steps apart"
    yield "detectable", text


def _format_holder_rows(leak: LeakResult) -> Iterator[tuple[str, str]]:
    for index, holder in enumerate(leak.held_by):
        yield "" if index else "held by", _format_holder(holder)
    remedies = (
        _REMEDIES_BY_CAUSE[holder.cause] if holder.cause else _REMEDIES_BY_TYPE.get(holder.type)
        for holder in leak.held_by
        if holder.cause or not holder.capacity
    )
    for remedy in dict.fromkeys(filter(None, remedies)):
        yield "remedy", remedy
    has_handle_leak = any(growth.verdict == "leak" for growth in leak.counts.values())
    has_memory_leak = any(growth.verdict == "leak" for growth in leak.holders.values())
    if has_memory_leak and not (leak.held_by or has_handle_leak):
        yield "held by", "no Python object was found"


def _format_holder(holder: Holder) -> str:
    container = f"{holder.type} of {holder.count:,}" if holder.count else holder.type
    if holder.capacity:
        container += f", at most {holder.capacity:,}"
    location = " in child processes" if holder.in_child else ""
    text = f"{holder.path}{location} ({container}): {holder.contents}"
    if holder.bytes_per_step:
        text += f"; {format_bytes(holder.bytes_per_step)} per step"
    if holder.full_bytes:
        text += f", up to about {format_bytes(holder.full_bytes)}"
    return text


def _format_growth_rows(leak: LeakResult) -> Iterator[tuple[str, str]]:
    rates = [
        (MEMORY_KIND_LABELS[kind], growth.bytes_per_step)
        for kind, growth in leak.holders.items()
        if growth.verdict in ("leak", "cycle", "inconclusive")
    ]
    if len(rates) > 1:
        yield "held in", format_breakdown(sorted(rates, key=lambda item: -item[1]))
    elif leak.held_in:
        yield "held in", MEMORY_KIND_LABELS[leak.held_in]
    for kind, growth in leak.counts.items():
        if growth.verdict in ("leak", "inconclusive"):
            text = f"{format_number(growth.per_step)} more per step"
            text += f": {growth.examples}" if growth.examples else ""
            yield kind, text + (f", from {growth.line}" if growth.line else "")
    if (epoch := leak.epoch) and epoch.height_bytes != leak.level_bytes:
        size = format_bytes(epoch.height_bytes)
        yield "each epoch", f"{size} more is allocated and released every {epoch.steps:,} steps"
    if leak.resident:
        cause = "heap fragmentation" if leak.fragmented else "first writes to allocated pages"
        rate = format_bytes(leak.resident.bytes_per_step)
        yield "resident memory", f"grows by {rate} per step, more than the bytes in use ({cause})"

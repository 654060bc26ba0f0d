"""The one-line summary of a leak test, shared by the terminal and the report."""

from typing import NamedTuple

from memrepro.common.units import format_bytes, format_number
from memrepro.schema.leak import MIN_LEAK_STEPS, LeakResult, MemoryKind
from memrepro.schema.record import Record

MEMORY_KIND_LABELS: dict[MemoryKind, str] = {
    "gpu": "GPU tensors",
    "gpu_outside": "GPU memory outside torch's allocator",
    "tensors": "tensors",
    "arrays": "NumPy arrays",
    "arrow": "Arrow buffers",
    "python": "Python objects",
    "native": "malloc heap",
    "mapped": "mapped address space",
    "shared": "shared memory",
    "children": "child processes",
}
_EARLY_STOP_NOTES = {"time": " (stopped by the timeout)", "workload": " (the workload ended)"}
_SINGULAR_NOUNS = {"descriptors": "descriptor", "threads": "thread", "processes": "process"}


class LeakSummary(NamedTuple):
    growth: str
    """Such as `5 kB per step`; empty if there were too few steps to estimate a rate."""
    duration: str
    """Such as `still growing after 300 steps`."""


def summarize_leak(record: Record) -> LeakSummary:
    leak, bytes_per_step = record.leak, record.bytes_per_step or 0
    assert leak
    rate = f"{format_bytes(bytes_per_step)} per step"
    stop_note = _EARLY_STOP_NOTES.get(leak.ended_by or "", "")
    steps = f"{leak.steps:,} steps{stop_note}"
    if record.verdict == "leak":
        return LeakSummary(_format_rates(bytes_per_step, leak), f"still growing after {steps}")
    if leak.steps < MIN_LEAK_STEPS:
        return LeakSummary("", f"a rate needs {MIN_LEAK_STEPS} steps, got {leak.steps}{stop_note}")
    if record.verdict == "inconclusive":
        return LeakSummary(rate, f"still growing after {steps}")
    has_plateau = record.verdict == "bounded" and leak.level_bytes is not None
    return LeakSummary(_format_plateau(leak, rate) if has_plateau else rate, f"over {steps}")


def format_leak_summary(record: Record) -> str:
    growth, duration = summarize_leak(record)
    text = f"{record.verdict}, {growth}, {duration}" if growth else f"{record.verdict}: {duration}"
    if record.method == "measured":
        return text
    return f"predicted for GPU memory only: {text}" if is_gpu_only(record) else f"predicted: {text}"


def is_gpu_only(record: Record) -> bool:
    """Whether the leak test ignored host memory, as older ones on the virtual GPU did."""
    return record.leak is not None and record.leak.host_bytes_per_step is None


def _format_rates(bytes_per_step: float, leak: LeakResult) -> str:
    rates = [format_bytes(bytes_per_step)]
    for kind, growth in leak.counts.items():
        if growth.verdict == "leak":
            count = format_number(growth.per_step)
            rates.append(f"{count} {_SINGULAR_NOUNS[kind] if count == '1' else kind}")
    text = f"{' and '.join(rates)} per step"
    if leak.resident and leak.resident.bytes_per_step != bytes_per_step:
        text += f" ({format_bytes(leak.resident.bytes_per_step)} of resident memory)"
    return text


def _format_plateau(leak: LeakResult, rate: str) -> str:
    size = format_bytes(leak.level_bytes or 0)
    if leak.level_from_step is not None:
        return f"constant at {size} from step {leak.level_from_step:,}"
    if (epoch := leak.epoch) and epoch.height_bytes == leak.level_bytes:
        growth = f"grows by {format_bytes(epoch.bytes_per_step)} per step to {size}"
        return f"{growth} and is released every {epoch.steps:,} steps"
    return f"{rate} until it levels off at about {size}"

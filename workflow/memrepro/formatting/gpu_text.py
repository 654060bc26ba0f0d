"""Formats a record's device, CUDA peaks, fit verdict and ranks as terminal text."""

from collections.abc import Iterator

from memrepro.common.units import format_breakdown, format_bytes
from memrepro.formatting.bounds import BOUND_PREFIXES, OPPOSITE_BOUND_PREFIXES
from memrepro.formatting.verdict_text import list_fit_conditions
from memrepro.schema.caveat import Direction, combine_directions, sum_bounds
from memrepro.schema.gpu import HostMemory
from memrepro.schema.record import Record, decide_fit, is_host_oom

# The other kinds concern only the device, as its workspaces do.
_HOST_CAVEAT_KINDS = ("incomplete", "unknown value")


def format_device(record: Record) -> str:
    virtual = "virtual " if record.method == "predicted" else ""
    name = "cpu" if record.environment.device == "cpu" else f"{virtual}{record.environment.gpu}"
    return f"{name}, the largest of {len(record.ranks)} ranks" if len(record.ranks) > 1 else name


def format_gpu_rows(record: Record) -> Iterator[tuple[str, str]]:
    if cuda := record.cuda:
        prefix, suffix = BOUND_PREFIXES[combine_directions(record.caveats)], ""
        if record.status == "oom":
            prefix, suffix = "", ", up to the failure"
        yield "CUDA allocated", prefix + format_bytes(cuda.allocated_peak_bytes) + suffix
        yield "CUDA reserved", prefix + format_bytes(cuda.reserved_peak_bytes) + suffix
        if cuda.managed_bytes:
            size = format_bytes(cuda.managed_bytes)
            yield "CUDA managed", f"{size} more, which moves to the host if the GPU is full"
    if record.host and record.host.peak_bytes:
        yield "host memory", _format_host_memory(record, record.host)
    if text := format_fit(record):
        yield "predicted fit" if record.method == "predicted" else "fit", text


def get_host_direction(record: Record) -> Direction | None:
    """How `record.host` may differ from the true values."""
    return combine_directions(c for c in record.caveats if c.kind in _HOST_CAVEAT_KINDS)


def _format_host_memory(record: Record, host: HostMemory) -> str:
    text = BOUND_PREFIXES[get_host_direction(record)] + format_bytes(host.peak_bytes)
    text += " in the main process's tensors and arrays"
    text += f" ({format_bytes(host.pinned_bytes)} pinned)" if host.pinned_bytes else ""
    return text + (", up to the failure" if record.status == "oom" else "")


def format_fit(record: Record) -> str:
    if is_host_oom(record) and record.environment.device == "cuda":
        return "unknown, since host memory ran out first; --memory-limit sets its limit"
    verdict, cuda, direction = decide_fit(record), record.cuda, combine_directions(record.caveats)
    if verdict is None or cuda is None or cuda.capacity_bytes is None:
        return ""
    text = f"{verdict} in {format_bytes(cuda.capacity_bytes)}"
    if verdict == "does not fit":
        return f"probably {text}" if direction in ("too high", "either") else text
    headroom = format_bytes(cuda.capacity_bytes - cuda.reserved_peak_bytes)
    text += f", with {OPPOSITE_BOUND_PREFIXES[direction]}{headroom} of headroom"
    if omitted_bytes := sum_bounds(record.caveats):
        text += f", of which the caveats may take {format_bytes(omitted_bytes)}"
    elif omitted_bytes is None:
        text += ", of which the caveats may take an unknown amount"
    return ", ".join([text, *list_fit_conditions(record)])


def format_rank_rows(record: Record) -> Iterator[tuple[str, str]]:
    """One row per measured rank. All other rows describe the rank with the largest peak."""
    for rank in record.ranks if record.method == "measured" else ():
        breakdown = format_breakdown(rank.attribution.parts.items() if rank.attribution else ())
        yield f"rank {rank.rank}", f"{format_bytes(rank.peak_bytes)}: {breakdown}"

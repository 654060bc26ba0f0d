"""Finds the source line that causes a leak, by tracing a few more steps."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

import memray

from memrepro.engine.backends.base import WORKSPACE_LINE, Backend
from memrepro.engine.backends.cpu import cpu_tracer
from memrepro.engine.instrumentation import user_code
from memrepro.engine.instrumentation.user_code import (
    UNKNOWN_LINE,
    get_library_filename,
    get_user_filename,
)
from memrepro.schema.leak import MemoryKind
from memrepro.trace.memory_tracker import MemoryTracker

RunSteps = Callable[[int], Generator[None, None, int]]
"""Runs up to the given number of steps, and returns how many ran."""
# These allocate on behalf of any caller, so a frame in another library is more informative.
_GENERIC = ("torch/nn/", "torch/autograd/", "torch/_tensor", "torch/utils/_context", "numpy/_core")


@dataclass(frozen=True)
class AllocationSite:
    line: str | None = None
    library_line: str | None = None
    is_python_objects: bool = False
    """Whether most of the bytes are Python objects, the large ones of which malloc allocates."""


_SurvivorTrace = Generator[None, None, Counter[AllocationSite]]


def find_allocation_site(
    backend: Backend, run_steps: RunSteps, steps: int, rate: float, kind: MemoryKind, collect: bool
) -> Generator[None, None, AllocationSite]:
    """Find the line whose surviving allocations explain `rate`. `collect` frees garbage first.

    Memory that each step replaces survives once however many steps run, so the difference
    between `steps + 1` steps and a single step is what accumulates.
    """
    completed_steps = 0

    def run_and_collect(count: int) -> Iterator[None]:
        nonlocal completed_steps
        completed_steps = yield from run_steps(count)
        if collect:
            gc.collect()

    trace_survivors = partial(_trace_on_device, backend) if kind == "gpu" else _trace_on_host
    gc.collect()
    baseline = yield from trace_survivors(run_and_collect(1))
    gc.collect()
    growth = (yield from trace_survivors(run_and_collect(steps + 1))) - baseline
    expected_bytes = rate * max(completed_steps - 1, 1)
    bytes_by_line: dict[str | None, Counter[str | None]] = {}
    for site, size in growth.items():
        bytes_by_line.setdefault(site.line, Counter())[site.library_line] += size
    line = max(bytes_by_line, key=lambda line: bytes_by_line[line].total(), default=None)
    if line is None or bytes_by_line[line].total() < expected_bytes / 4:
        return AllocationSite()
    [(library_line, _)] = bytes_by_line[line].most_common(1)
    if kind in ("tensors", "arrays") and (library_line or "").startswith(_GENERIC):
        library_line = None
    python_bytes = sum(size for site, size in growth.items() if site.is_python_objects)
    return AllocationSite(line, library_line, python_bytes >= expected_bytes / 2)


def _trace_on_host(steps: Iterator[None]) -> _SurvivorTrace:
    capture = cpu_tracer.MemrayCapture(memray.FileFormat.AGGREGATED_ALLOCATIONS)
    with capture.tracker:
        yield from steps
    sizes: Counter[AllocationSite] = Counter()
    for record in capture.open_reader().get_leaked_allocation_records():
        frames = [(file, line) for _, file, line in record.stack_trace(cpu_tracer.MAX_STACK_DEPTH)]
        if line := user_code.find_known_line(frames):
            is_pymalloc = record.allocator in cpu_tracer.PYMALLOC_ALLOCATORS
            sizes[AllocationSite(line, _find_library_line(frames), is_pymalloc)] += record.size
    return sizes


def _trace_on_device(backend: Backend, steps: Iterator[None]) -> _SurvivorTrace:
    tracer, tracker = backend.create_tracer(), MemoryTracker()
    with tracer:
        yield from steps
    tracker.replay_events(tracer.read_events())
    sizes = tracker.sum_live_bytes_by_line(tracer)
    del sizes[WORKSPACE_LINE], sizes[UNKNOWN_LINE]
    return Counter({AllocationSite(line): size for line, size in sizes.items()})


def _find_library_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return the innermost library line that user code called. `frames` are innermost first."""
    lines = []
    for filename, line_number in frames:
        if get_user_filename(filename):
            break
        if library_filename := get_library_filename(filename):
            lines.append(f"{library_filename}:{line_number}")
    return min(lines, key=lambda line: line.startswith(_GENERIC), default=None)


def find_increasing_line(
    run_steps: RunSteps, step_count: int, rate: float, read_value: Callable[[], int]
) -> Generator[None, None, str | None]:
    """Find the user line across which `read_value()` grows at `rate`, if exactly one does.

    This finds what memray cannot trace: descriptors, threads, and a `malloc` or `cudaMalloc`
    that is called through ctypes.
    """
    increases: Counter[str] = Counter()
    current_line, last_value = UNKNOWN_LINE, read_value()

    def trace_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal current_line, last_value
        if not get_user_filename(frame.f_code.co_filename):
            return None
        value = read_value()
        increases[current_line] += value - last_value
        stack = user_code.walk_stack(frame.f_back if event == "return" else frame)
        current_line = user_code.find_user_line(stack)
        last_value = value
        return trace_line

    # A script's training loop is already running, so its frames need the trace function too.
    frames = [frame for frame, _ in walk_stack(sys._getframe())]
    frames = [frame for frame in frames if get_user_filename(frame.f_code.co_filename)]
    for frame in frames:
        frame.f_trace = trace_line
    sys.settrace(trace_line)
    try:
        expected = rate * (yield from run_steps(step_count))
    finally:
        sys.settrace(None)
        for frame in frames:
            frame.f_trace = None
    lines = [line for line, total in increases.items() if abs(total - expected) < expected / 4]
    return lines[0] if len(lines) == 1 and lines != [UNKNOWN_LINE] else None

"""Formats a record as terminal text: a summary line, then (label, text) rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from memrepro.common.units import format_breakdown, format_bytes
from memrepro.formatting.bounds import BOUND_PREFIXES, CAVEAT_LABELS, format_caveat
from memrepro.formatting.cause_text import format_cause_rows, format_subcategories
from memrepro.formatting.change_text import format_change_clause, format_change_rows
from memrepro.formatting.gpu_text import format_gpu_rows
from memrepro.formatting.leak_summary import format_leak_summary
from memrepro.formatting.leak_text import format_leak_rows
from memrepro.schema.caveat import combine_directions
from memrepro.schema.data import Method
from memrepro.schema.peak import OUTSIDE_MODULES, AllocationFailure, Attribution, Category
from memrepro.schema.record import Record
from memrepro.schema.writes import IsolatedWrites

_STAGE_LABELS = {
    "set-up": "setup",
    "forward": "forward pass",
    "backward": "backward pass",
    "update": "optimizer step",
}
_PHASES_BETWEEN_STEPS = ("evaluation", "saving")
_MAX_MODULES, _MIN_MODULE_FRACTION = 8, 0.03
_MAX_PATHS = 3


def format_summary(record: Record) -> str:
    """One line with the peak, the leak verdict or the reason for the failure."""
    if record.peak_bytes is None or record.status == "oom":  # it may have failed in a later pass
        return f"{record.status}: {record.reason}"
    if record.leak:
        return format_leak_summary(record)
    label = "predicted peak" if record.method == "predicted" else "peak"
    size = BOUND_PREFIXES[combine_directions(record.caveats)] + format_bytes(record.peak_bytes)
    steps = "1 step" if record.steps == 1 else f"{record.steps} steps"
    summary = f"{label} {size} ({record.peak_bytes:,} bytes) over {steps}"
    summary += format_change_clause(record)
    excluded = " and ".join(_list_excluded_memory(record))
    return f"{summary}, excluding {excluded}" if excluded else summary


def _list_excluded_memory(record: Record) -> Iterator[str]:
    if mapped := record.mapped:
        text = f"{format_bytes(mapped.bytes)} of mapped data"
        if record.method == "measured":  # a prediction reads no values, so it touches no pages
            text += f" ({mapped.resident_bytes / mapped.bytes:.0%} resident)"
        yield text
    if children := record.children:
        size = format_bytes(children.peak_bytes) if children.peak_bytes else "an unknown amount"
        yield f"{size} in {children.count} child process{'' if children.count == 1 else 'es'}"


def format_writes(writes: IsolatedWrites, method: Method) -> str:
    names = ", ".join(writes.paths[:_MAX_PATHS])
    if writes.count > _MAX_PATHS:
        names += f" and {writes.count - _MAX_PATHS:,} more"
    if writes.kept_directory:
        return f"its writes to {names} went to {writes.kept_directory}, not to your files"
    hint = "; `writable` keeps them" if method == "measured" else ""
    return f"its writes to {names} were dropped{hint}"


def format_detail_rows(record: Record) -> Iterator[tuple[str, str]]:
    yield from format_change_rows(record)
    if record.leak:
        yield from format_leak_rows(record.leak)
    elif record.attribution:
        yield from _format_attribution_rows("at the peak", record.attribution)
        yield from _format_module_rows(record.attribution, record.peak_bytes or 0)
        yield from _format_peak_rows(record.attribution, record)
        yield "after setup", format_bytes(record.setup_bytes or 0)
        for name, phase in record.phases.items():
            yield f"phase {name}", format_bytes(phase.peak_bytes)
        if time := record.time:
            spread = f" ± {time.spread_seconds:.2g}" if time.spread_seconds is not None else ""
            yield "step time", f"{time.median_seconds:.3g}{spread} s"
    if record.failure:
        yield from _format_failure_rows(record.failure, record)
    yield from format_gpu_rows(record)
    if not record.leak:
        yield from format_cause_rows(record)
    # A measured leak test prints no peak, so its caveats would seem to qualify the verdict.
    if not (record.leak and record.method == "measured"):
        for caveat in record.caveats:
            yield CAVEAT_LABELS[caveat.direction], format_caveat(caveat)
    if record.writes:
        yield "files", format_writes(record.writes, record.method)
    for notice in record.notices:
        yield "notice", notice


def _format_attribution_rows(label: str, attribution: Attribution) -> Iterator[tuple[str, str]]:
    yield label, format_breakdown(attribution.parts.items()) or "nothing"
    if subcategories := format_subcategories(attribution):
        yield "", f"including {subcategories}"
    for line in attribution.lines[:3]:
        text = f"{format_bytes(line.bytes)} from {line.where}"
        for function, size in list(line.functions.items())[:1]:
            fraction = "" if size == line.bytes else f", {format_bytes(size)} of it"
            text += f"{fraction} in {function}"
        yield "", text


def _format_phase(attribution: Attribution) -> str:
    phase, stage = attribution.phase, attribution.stage
    if phase in _PHASES_BETWEEN_STEPS and stage in ("forward", None):
        return phase
    names = [phase if phase != stage else None, _STAGE_LABELS[stage] if stage else None]
    return ", ".join(filter(None, names))


def _format_step(attribution: Attribution, record: Record) -> str:
    """A script's step ends with its optimizer step, so what follows that is "after" the step."""
    if not (step := attribution.step):
        return ""
    is_between_steps = record.args is not None and attribution.phase in _PHASES_BETWEEN_STEPS
    if is_between_steps or (record.status == "ok" and step > record.steps):
        return f"after step {step - 1:,}" if step > 1 else "before step 1"
    return f"step {step:,}"


def format_moment(attribution: Attribution, record: Record) -> str:
    """As in `train, backward pass, step 2`; empty if `attribution` has none of these."""
    return ", ".join(filter(None, [_format_phase(attribution), _format_step(attribution, record)]))


def format_location(source: Attribution | AllocationFailure) -> str:
    """As in `train.py:9 in cross_entropy`."""
    return " in ".join(filter(None, [source.line, source.function]))


def _format_peak_rows(attribution: Attribution, record: Record) -> Iterator[tuple[str, str]]:
    if phase := _format_phase(attribution):
        if attribution.stage == "update" and not attribution.parts["activations"]:
            phase += ", so saving fewer activations would not lower the peak"
        yield "peak phase", phase
    location = format_location(attribution)
    if text := ", ".join(filter(None, [_format_step(attribution, record), location])):
        yield "peak reached", text


def _format_failure_rows(failure: AllocationFailure, record: Record) -> Iterator[tuple[str, str]]:
    location = format_location(failure)
    if attribution := failure.attribution:
        parts = _format_step(attribution, record), _format_phase(attribution), location
        yield "failed", ", ".join(filter(None, parts))
        yield from _format_attribution_rows("at the failure", attribution)
        yield from _format_module_rows(attribution, failure.alive_bytes or 0)
    elif failure.step:
        yield "failed", ", ".join(filter(None, [f"step {failure.step:,}", location]))


def _format_module_rows(attribution: Attribution, peak_bytes: int) -> Iterator[tuple[str, str]]:
    """A tree of the largest modules. Each module's size includes its submodules."""
    sizes: dict[tuple[str, ...], Counter[Category]] = defaultdict(Counter)
    for name, bytes_by_category in attribution.modules.items():
        path = tuple(name.split(".")) if name else ()
        for depth in range(1, len(path) + 1):
            sizes[path[:depth]].update(bytes_by_category)
    if sizes.keys() <= {(OUTSIDE_MODULES,)}:
        return
    large = {path for path in sizes if sizes[path].total() >= _MIN_MODULE_FRACTION * peak_bytes}
    # If one submodule accounts for all of its parent's bytes, only the submodule is shown.
    redundant = {path[:-1] for path in large if path[1:] and sizes[path] == sizes[path[:-1]]}
    paths = sorted(large - redundant, key=lambda path: (-sizes[path].total(), path))
    if len(paths) > _MAX_MODULES:  # modules of equal size are all shown or all omitted
        cutoff_bytes = sizes[paths[_MAX_MODULES]].total()
        paths = [path for path in paths if sizes[path].total() > cutoff_bytes]
    order = list(sizes)
    paths.sort(key=lambda path: [order.index(path[:n]) for n in range(1, len(path) + 1)])
    for index, path in enumerate(paths):
        indent = "  " * sum(path[:depth] in paths for depth in range(1, len(path)))
        total, breakdown = sizes[path].total(), format_breakdown(sizes[path].most_common(3))
        text = f"{indent}{'.'.join(path)}: {format_bytes(total)} ({breakdown})"
        yield "by module" if index == 0 else "", text

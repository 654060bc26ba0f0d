"""Builds a record's leak fields from the assessment and the evidence about the holder."""

from dataclasses import dataclass, field

import numpy as np

from memrepro.engine.leaks.detection import trend
from memrepro.engine.leaks.detection.assessment import GROWING_VERDICTS, Assessment, get_thresholds
from memrepro.engine.leaks.diagnosis import explanation, handles
from memrepro.engine.leaks.diagnosis.holders import HolderGrowth
from memrepro.engine.leaks.diagnosis.source_lines import AllocationSite
from memrepro.engine.leaks.sampling.schedule import FIRST_CHECK_STEP
from memrepro.schema import leak
from memrepro.schema.leak import HandleKind, Holder, LeakStopReason, MemoryGrowth, MemoryKind
from memrepro.schema.record import RecordFields

MAX_REPORTED_HOLDERS = 5
PLATEAU_FRACTION = 0.98
MAX_WARMUP_BYTES = 256 * 1024
# Copy-on-write growth that cannot exceed this, summed over all workers, is `bounded`.
MAX_HARMLESS_COPY_BYTES = 100 * 10**6


@dataclass
class Evidence:
    """Filled in as far as the workload's steps and the timeout allow."""

    stop_reason: LeakStopReason = "steps"
    first_seen_step: int | None = None
    early_growths: list[HolderGrowth] = field(default_factory=list)
    """The result of the last holder search during sampling."""
    latest_growths: list[HolderGrowth] = field(default_factory=list)
    """The result of the search after sampling, or `early_growths` if it could not run."""
    largest_container: Holder | None = None
    cycle: Holder | None = None
    profiler: Holder | None = None
    """torch's profiler, if its events explain the growth."""
    snapshot_error: str | None = None
    site: AllocationSite = field(default_factory=AllocationSite)
    handle_lines: dict[HandleKind, str | None] = field(default_factory=dict)


def build_record_fields(assessment: Assessment, evidence: Evidence) -> RecordFields:
    samples, total = assessment.samples, assessment.compute_total_trend()
    holders, verdict = _select_holders(assessment, evidence), assessment.verdict
    level_bytes, level_from_step = None, None
    growths = {
        kind: _build_memory_growth(assessment, kind, kind_trend)
        for kind, kind_trend in assessment.trends.items()
    }
    detectable_rate = max(
        growth.detectable_bytes_per_step for kind, growth in growths.items() if kind != "children"
    )
    if bounded := _detect_bounded_growth(assessment, evidence, holders):
        verdict, holders = "bounded", bounded.holders
        level_bytes = sum(holder.full_bytes or 0 for holder in holders)
        detectable_rate = max(detectable_rate, bounded.uncertainty_bytes_per_step)
        for kind in assessment.growing_kinds:
            growths[kind] = growths[kind].model_copy(update={"verdict": verdict})
    elif verdict == "leak" and not holders and _is_possible_warmup(assessment, evidence):
        verdict = "inconclusive"
    elif verdict == "bounded" and assessment.epoch:
        level_bytes = assessment.epoch.height_bytes
    elif verdict == "bounded":
        level_bytes, level_from_step = _measure_plateau(assessment)
    resident = assessment.resident
    if assessment.is_fragmented and resident and total.verdict != "leak":
        total = resident
    holders, site = holders[:MAX_REPORTED_HOLDERS], evidence.site
    # A container with a capacity is not the leak, although it may grow fastest for now.
    causes = [holder for holder in holders if verdict != "leak" or not holder.capacity]
    capped_rate = sum(holder.bytes_per_step or 0 for holder in holders if holder not in causes)
    if capped_rate > total.rate / 2:
        site = AllocationSite()
    metrics = [*assessment.trends, "resident"]
    is_flat = verdict in ("none", "bounded") and not bounded
    result = leak.LeakResult(
        steps=samples.last_step,
        ended_by=evidence.stop_reason,
        first_seen_step=evidence.first_seen_step if verdict == "leak" else None,
        interval=_round_outward(*total.interval),
        detectable_bytes_per_step=round(detectable_rate, 1),
        detectable_gap_steps=assessment.gap_steps if is_flat else None,
        host_bytes_per_step=_compute_host_rate(assessment),
        held_in=None if verdict == "none" else _find_dominant_kind(assessment, evidence),
        holder=_format_holder_paths(causes),
        held_by=holders,
        line=site.line,
        library_line=site.library_line,
        level_bytes=level_bytes,
        level_from_step=level_from_step,
        epoch=assessment.epoch,
        resident=_build_memory_growth(assessment, "resident", resident) if resident else None,
        fragmented=assessment.is_fragmented,
        holders=growths,
        counts={
            kind: leak.HandleGrowth(
                verdict=growth.verdict,
                per_step=round(growth.rate, 4),
                examples=handles.describe_most_common(kind) if growth.verdict == "leak" else None,
                line=evidence.handle_lines.get(kind),
            )
            for kind, growth in assessment.handle_trends.items()
        },
        steps_read=samples.steps.tolist(),
        before_gc={name: samples.get_growth(name, after_gc=False).tolist() for name in metrics},
        after_gc={name: samples.get_growth(name).tolist() for name in metrics},
    )
    error, rate = evidence.snapshot_error, round(total.rate, 1)
    notices = [f"The search for the holder failed: {error}"] if error else []
    return {"verdict": verdict, "bytes_per_step": rate, "leak": result, "notices": notices}


def _select_holders(assessment: Assessment, evidence: Evidence) -> list[Holder]:
    if assessment.verdict == "cycle":
        return [evidence.cycle] if evidence.cycle else []
    if assessment.verdict == "none":
        return []
    if assessment.verdict == "bounded" and not assessment.epoch:
        return [growth.holder for growth in evidence.early_growths if growth.holder.capacity]
    samples, growths = assessment.samples, evidence.latest_growths
    child_rate = assessment.trends["children"].rate if "children" in assessment.growing_kinds else 0
    child_holders = explanation.select_holders(growths, child_rate, in_child=True)
    holders = explanation.select_holders(growths, assessment.main_process_rate) + child_holders
    holders += [evidence.profiler] if evidence.profiler else []
    container = evidence.largest_container
    if container and not child_holders and assessment.has_copy_on_write_growth():
        rate = assessment.trends["children"].rate
        process_count = samples.get_growth("processes")[-1] + samples.initial_usage["processes"]
        full_bytes = (container.full_bytes or 0) * max(int(process_count), 1)
        # A container that is much smaller than the copied pages cannot be their source.
        if full_bytes > rate * samples.last_step / 2:
            update = {"bytes_per_step": round(rate, 1), "full_bytes": full_bytes, "in_child": True}
            holders.append(container.model_copy(update=update))
    holders.sort(key=lambda holder: (bool(holder.capacity), -(holder.bytes_per_step or 0)))
    return holders


def _detect_bounded_growth(
    assessment: Assessment, evidence: Evidence, holders: list[Holder]
) -> explanation.BoundedGrowth | None:
    if assessment.verdict not in GROWING_VERDICTS or assessment.has_handle_leak():
        return None
    causes = [holder.cause for holder in holders]
    if causes == ["copy_on_write"] and not assessment.main_process_rate:
        is_harmless = (holders[0].full_bytes or 0) < MAX_HARMLESS_COPY_BYTES
        return explanation.BoundedGrowth(holders, 0) if is_harmless else None
    return explanation.detect_filling_containers(
        evidence.latest_growths, evidence.early_growths, assessment.compute_total_trend()
    )


def _is_possible_warmup(assessment: Assessment, evidence: Evidence) -> bool:
    """Return whether a run that ended early grew no more than libraries do as they warm up."""
    step_count = assessment.samples.last_step
    if evidence.stop_reason not in ("time", "workload") or step_count >= FIRST_CHECK_STEP:
        return False
    growth_bytes = assessment.compute_total_trend().rate * step_count
    return growth_bytes < MAX_WARMUP_BYTES and not assessment.has_handle_leak()


def _measure_plateau(assessment: Assessment) -> tuple[int, int]:
    """Return the permanent growth in bytes, and the step at which it was reached."""
    samples = assessment.samples

    def get_final_bytes(*metrics: str) -> int:
        growth = samples.get_growth(*metrics)
        return int(np.median(growth[-max(len(growth) // trend.BLOCK_COUNT, 1) :]))

    kinds = [kind for kind, growth in assessment.trends.items() if growth.verdict == "bounded"]
    masks = [samples.get_growth(kind) >= PLATEAU_FRACTION * get_final_bytes(kind) for kind in kinds]
    step = max((int(samples.steps[np.argmax(mask)]) for mask in masks), default=1)
    size = get_final_bytes(*(kind for kind in assessment.trends if kind != "mapped"))
    if "mapped" in kinds:  # much of a mapping may never be touched
        heap_bytes = get_final_bytes(*assessment.heap_kinds, "free_heap")
        size += max(min(get_final_bytes("mapped"), get_final_bytes("resident") - heap_bytes), 0)
    return max(size, 0), step


def _find_dominant_kind(assessment: Assessment, evidence: Evidence) -> MemoryKind | None:
    samples = assessment.samples
    if not samples.last_step:
        return None
    if assessment.verdict == "bounded":
        return max(assessment.trends, key=lambda kind: int(np.ptp(samples.get_growth(kind))))
    kind = assessment.fastest_kind
    # Python allocates objects of more than 512 bytes on the native heap.
    return "python" if kind == "native" and evidence.site.is_python_objects else kind


def _compute_host_rate(assessment: Assessment) -> float:
    counted_kinds = {*assessment.heap_kinds, *assessment.growing_kinds}
    kinds = [kind for kind in assessment.host_kinds if kind in counted_kinds]
    return round(assessment.compute_total_trend(kinds).rate, 1)


def _format_holder_paths(holders: list[Holder]) -> str | None:
    min_rate = max((holder.bytes_per_step or 0 for holder in holders), default=0) / 4
    paths = [holder.path for holder in holders if (holder.bytes_per_step or 0) >= min_rate]
    return ", ".join(paths) or None


def _build_memory_growth(assessment: Assessment, metric: str, growth: trend.Trend) -> MemoryGrowth:
    series, thresholds = assessment.samples.get_series(metric), get_thresholds(metric)
    return MemoryGrowth(
        verdict=growth.verdict,
        bytes_per_step=round(growth.rate, 1),
        interval=_round_outward(*growth.interval),
        detectable_bytes_per_step=round(trend.find_detectable_rate(series, thresholds), 1),
    )


def _round_outward(low: float, high: float) -> tuple[float, float]:
    return float(np.floor(low * 10) / 10), float(np.ceil(high * 10) / 10)

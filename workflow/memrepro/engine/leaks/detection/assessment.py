"""The verdict on all samples so far, before the holder of the memory is known."""

from dataclasses import replace
from typing import get_args

import numpy as np

from memrepro.engine.backends.base import Backend
from memrepro.engine.leaks.detection import trend
from memrepro.engine.leaks.detection.trend import BYTE_THRESHOLDS, Thresholds, Trend
from memrepro.engine.leaks.sampling.samples import DENSE_SAMPLE_COUNT, SampleTable
from memrepro.schema.leak import Epoch, HandleKind, LeakVerdict, MemoryKind

VERDICTS_WORST_FIRST: tuple[LeakVerdict, ...] = get_args(LeakVerdict)
GROWING_VERDICTS = ("leak", "inconclusive")
GPU_KINDS: tuple[MemoryKind, ...] = ("gpu", "gpu_outside")
# These are exact to the byte, so a small leak that is spread over them is detected in their sum.
HEAP_KINDS: tuple[MemoryKind, ...] = ("tensors", "arrays", "arrow", "python", "native")
_KIB, _MIB = 2**10, 2**20
_PAGE_THRESHOLDS = Thresholds(min_rate=2 * _KIB, min_bounded_size=32 * _MIB, jitter=_MIB)
_THRESHOLDS = {
    # The jitter covers batches in transit from a worker.
    "shared": Thresholds(min_rate=128, min_bounded_size=_MIB, jitter=16 * _KIB),
    # A healthy worker also copies some pages, as it uses the free heap that it inherited.
    "children": replace(_PAGE_THRESHOLDS, min_rate=6 * _KIB),
    "children_resident": _PAGE_THRESHOLDS,
    "resident": _PAGE_THRESHOLDS,
    "free_heap": replace(_PAGE_THRESHOLDS, min_rate=16 * _KIB),
    # The driver allocates device memory in blocks of 2 MiB.
    "gpu_outside": Thresholds(min_rate=128, min_bounded_size=4 * _MIB),
    **dict.fromkeys(get_args(HandleKind), Thresholds(0.001, min_bounded_size=64, jitter=2)),
}
# Any tensor in a cycle matters, but libraries constantly create cycles of a few Python objects.
_MIN_GARBAGE_BYTES = {"gpu": _KIB, "tensors": _KIB, "arrays": _KIB, "arrow": _KIB}
_DEFAULT_MIN_GARBAGE_BYTES = 64 * _KIB
# Resident memory is reported if it grows this many times as fast as the bytes in use.
MIN_RESIDENT_RATIO = 1.5


class Assessment:
    def __init__(self, samples: SampleTable, backend: Backend, is_final: bool) -> None:
        self.samples, self._is_final = samples, is_final
        kinds: tuple[MemoryKind, ...] = get_args(MemoryKind)
        self.trends = {kind: self._classify_kind(kind) for kind in kinds if kind in samples.metrics}
        self.handle_trends: dict[HandleKind, Trend] = {
            kind: self.classify_sum(kind) for kind in get_args(HandleKind)
        }
        self.host_kinds = [kind for kind in self.trends if kind not in GPU_KINDS]
        self.heap_kinds = [kind for kind in self.trends if kind in HEAP_KINDS]
        trends = [*self.trends.values(), *self.handle_trends.values()]
        if (total := self.classify_sum(*self.heap_kinds)).verdict == "leak":
            trends.append(total)
        self.verdict = min((growth.verdict for growth in trends), key=VERDICTS_WORST_FIRST.index)
        self.gap_steps = min(filter(None, (growth.gap_steps for growth in trends)), default=None)
        self.epoch = self._detect_epoch()
        # A prediction does not touch the pages that a real run would.
        self.resident = self._detect_resident_growth() if backend.computes_values else None
        self.is_fragmented = bool(self.resident) and self._is_leaking("free_heap")
        if self.is_fragmented:
            self.verdict = "leak"
        elif self.epoch and self._is_explained_by_epoch():
            self.verdict = "bounded"

    def classify_sum(self, *metrics: str) -> Trend:
        series = self.samples.get_series(*metrics)
        return trend.classify_series(series, get_thresholds(*metrics), self._is_final)

    def _is_leaking(self, metric: str) -> bool:
        return self.classify_sum(metric).verdict == "leak"

    def _classify_kind(self, kind: MemoryKind) -> Trend:
        growth = self.classify_sum(kind)
        if kind == "children":
            is_slow_leak = self._is_leaking("children_resident") and growth.interval[0] > 0
            return replace(growth, verdict="leak") if is_slow_leak else growth
        min_bytes = _MIN_GARBAGE_BYTES.get(kind, _DEFAULT_MIN_GARBAGE_BYTES)
        cycle = trend.detect_cycle(self.samples.get_garbage_series(kind), min_bytes)
        return cycle if cycle and growth.verdict != "leak" else growth

    @property
    def growing_kinds(self) -> list[MemoryKind]:
        """The kinds that make up the overall rate. A flat, noisy kind would only add variance."""
        if self.verdict == "cycle":
            return [kind for kind, growth in self.trends.items() if growth.verdict == "cycle"]
        kinds = [
            kind
            for kind, growth in self.trends.items()
            if growth.verdict == self.verdict or (kind in HEAP_KINDS and growth.interval[0] > 0)
        ]
        exact_kinds = [kind for kind in self.trends if kind in (*HEAP_KINDS, "gpu")]
        return kinds if kinds and self.verdict in GROWING_VERDICTS else exact_kinds

    @property
    def fastest_kind(self) -> MemoryKind:
        return max(self.growing_kinds, key=lambda kind: self.trends[kind].rate)

    @property
    def main_process_rate(self) -> float:
        """The bytes per step, excluding child processes, that a holder may account for."""
        kinds = [kind for kind in self.growing_kinds if kind != "children"]
        rate = self.classify_sum(*kinds).rate if kinds else 0
        is_significant = rate > BYTE_THRESHOLDS.min_rate or self.is_fragmented
        if self.verdict in GROWING_VERDICTS and is_significant:
            return rate
        return self.epoch.bytes_per_step if self.epoch else 0

    def compute_total_trend(self, kinds: list[MemoryKind] | None = None) -> Trend:
        """Sum `kinds`, by default `growing_kinds`. For a `cycle`, the rate is of their garbage."""
        kinds = kinds or self.growing_kinds
        if self.verdict != "cycle":
            return self.classify_sum(*kinds)
        garbage = self.samples.get_garbage_series(*kinds)
        return trend.detect_cycle(garbage, min_bytes_per_step=0) or self.classify_sum(*kinds)

    def has_handle_leak(self) -> bool:
        return any(growth.verdict == "leak" for growth in self.handle_trends.values())

    def has_copy_on_write_growth(self) -> bool:
        """Return whether children grow by copying pages, which leaves their RSS unchanged."""
        growth = self.trends.get("children")
        if growth is None or growth.verdict not in GROWING_VERDICTS:
            return False
        return self.classify_sum("children_resident").rate < growth.rate / 2

    def _detect_epoch(self) -> Epoch | None:
        """A short epoch is visible only in the first samples, whose stride is 1."""
        kinds = [kind for kind in self.trends if kind in (*HEAP_KINDS, "gpu", "shared")]
        series = self.samples.get_series(*kinds)
        epoch = trend.detect_epoch(self.samples.get_series(*kinds, max_step=DENSE_SAMPLE_COUNT))
        if epoch and 3 * epoch.steps <= DENSE_SAMPLE_COUNT:
            last_quarter = series.values[-len(series.values) // 4 :]
            return epoch if 2 * np.ptp(last_quarter) > epoch.height_bytes else None
        return trend.detect_epoch(series)

    def _is_explained_by_epoch(self) -> bool:
        if self.verdict == "inconclusive" and self._is_final:
            return "children" not in self.trends or self.trends["children"].verdict != self.verdict
        return self.verdict == "none"

    def _detect_resident_growth(self) -> Trend | None:
        """Return the trend of resident memory, if it grows faster than the bytes in use."""
        if (resident := self.classify_sum("resident")).verdict != "leak":
            return None
        leaking = [kind for kind in ("mapped", "shared") if self.trends[kind].verdict == "leak"]
        in_use_rate = self.classify_sum(*HEAP_KINDS, *leaking).rate
        return resident if resident.interval[0] > MIN_RESIDENT_RATIO * in_use_rate + _KIB else None


def get_thresholds(*metrics: str) -> Thresholds:
    return _THRESHOLDS.get(metrics[0], BYTE_THRESHOLDS) if len(metrics) == 1 else BYTE_THRESHOLDS

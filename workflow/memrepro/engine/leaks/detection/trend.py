"""Classifies one series of evenly spaced samples. docs/leaks.md explains the method."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from memrepro.engine.leaks.sampling.samples import DENSE_SAMPLE_COUNT, IntArray, Series
from memrepro.schema.leak import LEAK_WARMUP_FRACTION, MIN_LEAK_STEPS, Epoch, LeakVerdict

BLOCK_COUNT = 10
WARMUP_BLOCKS = round(LEAK_WARMUP_FRACTION * BLOCK_COUNT)
# The number of trailing blocks that must be flat: while more steps can run, and at the end.
FLAT_BLOCKS, FINAL_FLAT_BLOCKS = 7, 3
MIN_JUMP_COUNT = 3
MIN_EPOCH_SAMPLES = 4


@dataclass(frozen=True)
class Thresholds:
    """What counts as growth in one metric."""

    min_rate: float
    """Slower growth per step is not a leak."""
    min_bounded_size: float
    """Growth that stops is `bounded` if it exceeds this, and otherwise `none`."""
    jitter: float = 0
    """Total growth to ignore, for a metric that other processes or threads change."""
    target_rate: float = np.inf
    """A run that is too noisy to detect this rate continues, if it can."""


# Healthy processes grow by some tens of bytes per step, as does a list of losses.
BYTE_THRESHOLDS = Thresholds(min_rate=128, min_bounded_size=64 * 1024, target_rate=1024)


@dataclass(frozen=True)
class Trend:
    verdict: LeakVerdict
    rate: float = 0
    """Growth per step."""
    interval: tuple[float, float] = (0, 0)
    gap_steps: int = 0
    """For a flat series: the longest gap between a leak's jumps that would have been detected."""


def warm_up_numpy() -> None:
    """Make NumPy allocate its first-call caches now, so that they do not appear as growth."""
    classify_series(Series(np.arange(DENSE_SAMPLE_COUNT)), BYTE_THRESHOLDS, is_final=False)


def classify_series(series: Series, thresholds: Thresholds, is_final: bool) -> Trend:
    """Classify samples taken after garbage collection. `is_final` means no more steps can run."""
    values, stride = series.values, series.stride
    if len(values) < MIN_LEAK_STEPS:
        return Trend("inconclusive")
    block_size = max(len(values) // BLOCK_COUNT, 1)
    steady = values[-block_size * min(BLOCK_COUNT - WARMUP_BLOCKS, len(values) - 1) :]
    # A block's minimum is memory that was never freed, regardless of transient allocations.
    minima = steady.reshape(-1, block_size).min(axis=1)
    block_rates = np.diff(minima) / (block_size * stride)
    # The true minimum of a block may fall between two samples.
    sampling_error = float(abs(np.median(np.diff(steady)))) * (stride - 1) / stride
    mean, margin = _compute_mean_and_margin(block_rates)
    margin += sampling_error / (len(block_rates) * block_size * stride)
    slope = np.polyfit(np.arange(len(steady)) * stride, steady - steady[0], 1)[0]
    interval = mean - margin, mean + margin
    rate = float(np.clip(slope, *interval))
    if minima[-1] - minima[0] > thresholds.jitter:
        if jump_trend := _detect_jumps(steady, stride, sampling_error, thresholds):
            return jump_trend
        is_still_growing = block_rates[-2:].mean() > mean / 4
        if is_still_growing and mean > max(margin, thresholds.min_rate):
            return Trend("leak", rate, interval)

    def is_flat(block_count: int) -> bool:
        """Compare the last block and the last sample with the first of `block_count` blocks."""
        tail = steady[-block_count * block_size :]
        first_block = tail[:block_size]
        last = minima[-1] if thresholds.jitter else max(minima[-1], tail[-1] - np.ptp(first_block))
        tolerance = thresholds.min_rate * len(tail) * stride + thresholds.jitter
        return bool(last <= first_block.max() + tolerance)

    block_counts = (FLAT_BLOCKS, FINAL_FLAT_BLOCKS) if is_final else (FLAT_BLOCKS,)
    flat_blocks = next(filter(is_flat, block_counts), None)
    if flat_blocks is None or (not is_final and margin > thresholds.target_rate):
        return Trend("inconclusive", rate, interval)
    has_grown = minima[-1] - series.baseline > thresholds.min_bounded_size
    gap_steps = (min(flat_blocks, len(minima)) - 1) * block_size * stride
    return Trend("bounded" if has_grown else "none", rate, interval, gap_steps)


def _detect_jumps(
    values: IntArray, stride: int, sampling_error: float, thresholds: Thresholds
) -> Trend | None:
    """Detect a leak that grows in a few jumps, about evenly spaced over all of `values`."""
    retained = _compute_suffix_minima(values)
    increments = np.diff(retained)
    jump_indices = np.flatnonzero(increments > increments.max() / 2)
    if len(jump_indices) < MIN_JUMP_COUNT or 2 * increments[jump_indices].sum() < increments.sum():
        return None
    gaps = np.diff(jump_indices)
    max_gap = max(gaps.max(), jump_indices[0], len(increments) - 1 - jump_indices[-1])
    if gaps.min() < 2 or max_gap > 1.25 * gaps.min() + 1:
        return None
    jump_rates = np.diff(retained[jump_indices + 1]) / (gaps.mean() * stride)
    mean, margin = _compute_mean_and_margin(jump_rates)
    # Each jump happened at an unknown step between two samples.
    margin += mean * (stride - 1) / (stride * (gaps.sum() - 1))
    margin += sampling_error / (gaps.sum() * stride)
    if mean <= max(margin, thresholds.min_rate):
        return None
    return Trend("leak", mean, (mean - margin, mean + margin))


def find_max_gap_steps(series: Series) -> int:
    """Return the largest number of steps between two large increments of `series`."""
    increments = np.diff(_compute_suffix_minima(_drop_warmup(series.values)))
    jump_indices = np.flatnonzero(increments > increments.mean() / 2)
    return int(np.diff(jump_indices).max(initial=0) + 1) * series.stride


def _drop_warmup(values: IntArray) -> IntArray:
    return values[len(values) * WARMUP_BLOCKS // BLOCK_COUNT :]


def _compute_suffix_minima(values: IntArray) -> IntArray:
    """Return, for each sample, the amount that is never freed afterwards."""
    return np.minimum.accumulate(values[::-1])[::-1]


def _compute_mean_and_margin(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the mean of `values` and the half-width of its 99% confidence interval."""
    t_quantile = stdtrit(len(values) - 1, 0.995)
    return float(values.mean()), float(t_quantile * values.std(ddof=1) / np.sqrt(len(values)))


def find_detectable_rate(series: Series, thresholds: Thresholds) -> float:
    """Bisect, to 5%, the smallest rate that is a leak when added to the noise of `series`."""
    steps = np.arange(len(series.values)) * series.stride
    trend = classify_series(series, thresholds, is_final=True)
    noise = series.values - (trend.rate * steps if trend.verdict == "leak" else 0)

    def is_detected(rate: float) -> bool:
        synthetic = replace(series, values=(noise + rate * steps).astype(np.int64))
        return classify_series(synthetic, thresholds, is_final=True).verdict == "leak"

    low = high = thresholds.min_rate
    while not is_detected(high) and high < 2**40:
        low, high = high, 2 * high
    while high > 1.05 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_detected(middle) else (middle, high)
    return high


def detect_cycle(garbage: Series, min_bytes_per_step: int) -> Trend | None:
    """Return a `cycle` trend if `garbage` is at least `min_bytes_per_step` throughout the run."""
    if len(garbage.values) < MIN_LEAK_STEPS:
        return None
    steady = _drop_warmup(garbage.values)
    blocks = np.array_split(steady, min(BLOCK_COUNT - WARMUP_BLOCKS, len(steady)))
    block_rates = np.array([block.mean() for block in blocks]) / garbage.stride
    if np.median(block_rates) < min_bytes_per_step:
        return None
    mean, margin = _compute_mean_and_margin(block_rates)
    return Trend("cycle", mean, (mean - margin, mean + margin))


def detect_epoch(series: Series) -> Epoch | None:
    """Detect a sawtooth in a `series` of bytes: steady growth that each drop fully releases."""
    values, stride = series.values, series.stride
    min_slope, min_height = BYTE_THRESHOLDS.min_rate * stride, BYTE_THRESHOLDS.min_bounded_size
    if len(values) < 2 * MIN_EPOCH_SAMPLES:
        return None
    increments = np.diff(values)
    slope = float(np.median(increments))
    drops = np.flatnonzero(increments < min(increments.min() / 2, -min_height / 2)) + 1
    if not len(drops) or slope <= min_slope:
        return None
    period_samples = float(np.diff(drops).mean()) if len(drops) > 1 else float(drops[0] + 1)
    height = slope - float(increments[drops - 1].mean())
    first_minimum = values[drops[0] if len(drops) > 1 else 0]
    retained_bytes = values[drops[-1]] - first_minimum - slope - min_slope * len(values)
    is_steady = abs(slope * period_samples - height) < height / 4
    is_ongoing = len(values) - drops[-1] < 1.5 * period_samples
    is_large = period_samples >= MIN_EPOCH_SAMPLES and height > min_height
    if retained_bytes > 0 or not (is_large and is_steady and is_ongoing):
        return None
    steps = round(period_samples * stride)
    return Epoch(steps=steps, bytes_per_step=round(height / steps, 1), height_bytes=round(height))

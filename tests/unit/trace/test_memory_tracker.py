from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from memrepro.trace import memory_tracker
from memrepro.trace.events import Origin, PhaseEvent
from memrepro.trace.memory_tracker import MemoryTracker
from memrepro.trace.timeline import downsample_min_max

TRACER = SimpleNamespace(resolve_line=str, resolve_origin=lambda site: Origin())
# An address and a size. The request frees the block at that address if there is one.
requests = st.tuples(st.integers(0, 5), st.integers(1, 100))


@given(st.lists(requests, max_size=60))
def test_the_blocks_at_the_peak_equal_a_snapshot_taken_there(sequence):
    live, at_peak, events = {}, {}, []
    for address, size in sequence:
        if live.pop(address, None):
            events.append((address, 0, None))
        else:
            live[address] = size
            events.append((address, size, address))
        at_peak = max(at_peak, dict(live), key=lambda blocks: sum(blocks.values()))
    tracker = MemoryTracker()
    tracker.replay_events(events)
    assert tracker.peak_bytes == sum(at_peak.values())
    lines = tracker.compute_attribution(TRACER).lines
    assert {int(line.where): line.bytes for line in lines} == at_peak


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=400), st.integers(2, 40))
def test_downsampling_keeps_the_maximum(values, max_count):
    indices = downsample_min_max(values, max_count)
    assert max(values[index] for index in indices) == max(values)
    assert len(indices) <= max_count + 3


@given(st.lists(requests | st.sampled_from("ab")))
def test_every_phase_keeps_its_peak_when_the_timeline_is_compacted(sequence):
    live, totals, start_indices, expected_peaks, events = {}, [0], {}, {}, []
    for item in [*sequence, "a", "b", "a", "b"]:
        if item in start_indices:
            phase_totals = totals[start_indices.pop(item) :]
            expected_peaks[item] = max(expected_peaks.get(item, 0), *phase_totals)
            events.append(PhaseEvent(item, is_start=False))
        elif isinstance(item, str):
            start_indices[item] = len(totals) - 1
            events.append(PhaseEvent(item, is_start=True))
        else:
            address, size = item[0], 0 if live.get(item[0]) else item[1]
            live[address] = size
            totals.append(sum(live.values()))
            events.append((address, size, address))
    tracker = MemoryTracker()
    with patch.object(memory_tracker, "MAX_RECENT_TOTALS", 2):
        tracker.replay_events(events)
    points = tracker.timeline.get_points()
    assert tracker.phase_peaks == expected_peaks
    assert len(tracker.timeline.recent) <= 8  # two, and the frees of six blocks
    assert points == [(index, totals[index]) for index in sorted(dict(points))]
    assert max(total for _, total in points) == max(totals)

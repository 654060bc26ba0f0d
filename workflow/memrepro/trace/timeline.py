"""The live bytes after each allocation event, stored compactly."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

MAX_RECENT_TOTALS = 2**17
_MAX_POINTS = 240
# Of older totals, only the minimum and the maximum of each window of this size are kept.
_WINDOW_SIZE = 2**12
_MAX_OLDER_POINTS = 2**14
_MAX_DECLINE_NOISE = 0.01  # a fraction of the total, which allows for a running loss and the like


class Timeline:
    """A total's index is the number of events before it."""

    def __init__(self) -> None:
        self.recent = array("q", [0])
        """`MemoryTracker` appends to this."""
        self._first_recent_index = 0
        self._older_points: list[tuple[int, int]] = []
        self._max_since: dict[int, int] = {}

    @property
    def last_index(self) -> int:
        return self._first_recent_index + len(self.recent) - 1

    def get_max_since(self, index: int) -> int:
        offset = index - self._first_recent_index
        recent_max = max(self.recent[max(0, offset) :])
        return max(recent_max, self._max_since[index]) if offset < 0 else recent_max

    def skip_decline(self, index: int) -> int:
        """Return the index of the lowest total since `index`, unless a higher total precedes it."""
        if (offset := index - self._first_recent_index) < 0:
            return index
        totals = self.recent[offset:]
        length = totals.index(min(totals))
        has_risen = max(totals[: length + 1]) > (1 + _MAX_DECLINE_NOISE) * totals[0]
        return index if has_risen else index + length

    def compact(self, retained_indices: Iterable[int]) -> None:
        """Afterwards, `get_max_since` accepts only `retained_indices` and later events' indices."""
        self._max_since = {index: self.get_max_since(index) for index in retained_indices}
        self._older_points += self._to_points(_find_extrema(self.recent, _WINDOW_SIZE)[:-1])
        if len(points := self._older_points) > _MAX_OLDER_POINTS:
            self._older_points = _downsample_points(points, _MAX_OLDER_POINTS // 4)
        self._first_recent_index += len(self.recent) - 1
        del self.recent[:-1]

    def get_points(self) -> list[tuple[int, int]]:
        """Return downsampled (index, total) pairs."""
        if not self._older_points:
            return self._to_points(downsample_min_max(self.recent))
        points = self._older_points + self._to_points(_find_extrema(self.recent, _WINDOW_SIZE))
        return _downsample_points(points, _MAX_POINTS)

    def _to_points(self, offsets: list[int]) -> list[tuple[int, int]]:
        return [(self._first_recent_index + offset, self.recent[offset]) for offset in offsets]


def _downsample_points(points: list[tuple[int, int]], max_count: int) -> list[tuple[int, int]]:
    """Keep the minimum and the maximum of windows that span equal numbers of events."""
    window_size = 2 * points[-1][0] // max_count + 1
    kept_points = {points[0], points[-1]}
    for _, group in groupby(points, key=lambda point: point[0] // window_size):
        window = list(group)
        kept_points |= {min(window, key=itemgetter(1)), max(window, key=itemgetter(1))}
    return sorted(kept_points)


def downsample_min_max(values: Sequence[int], max_count: int = _MAX_POINTS) -> list[int]:
    """Return about `max_count` indices into `values`: both ends, and each window's min and max."""
    return _find_extrema(values, max(1, -(-2 * len(values) // max_count)))


def _find_extrema(values: Sequence[int], window_size: int) -> list[int]:
    indices = {0, len(values) - 1}
    for start in range(0, len(values), window_size):
        window = values[start : start + window_size]
        indices |= {start + window.index(min(window)), start + window.index(max(window))}
    return sorted(indices)

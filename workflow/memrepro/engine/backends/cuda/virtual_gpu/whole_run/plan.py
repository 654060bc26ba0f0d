"""What the first run of a long script tells the second about its iterations."""

import operator
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Sizes = tuple[int, ...]
Transitions = Mapping[tuple[int, int], int]
"""The allocator's next state, by its state and the kind of the iteration that runs."""
# A path runs this often before it may be skipped, because its first iteration builds state.
MIN_PATH_RUNS = 2


def is_dominated(sizes: Sizes, other: Sizes, factor: float = 1) -> bool:
    """Return whether no element of `sizes` exceeds `factor` times that of `other`."""
    if len(sizes) != len(other):
        return False
    return all(map(operator.le, sizes, other if factor == 1 else (factor * n for n in other)))


class _Kind(NamedTuple):
    path: int
    sizes: Sizes
    first_index: int


@dataclass
class RunPlan:
    """Iterations of one kind make the same calls with the same shapes.

    Those of one path make the same calls, with any shapes.
    """

    first_call_index: int
    """The index of the outermost module call with which the first iteration starts."""
    kind_ids: "array[int]" = field(default_factory=lambda: array("I"))
    """One for each iteration."""
    skipped_kind_ids: set[int] = field(default_factory=set)
    """The kinds that were skipped without an error."""
    unsafe_kind_ids: set[int] = field(default_factory=set)
    """The kinds that free memory which the iteration before left inside a module or a graph."""
    required_indices: set[int] = field(default_factory=set)
    """The iterations that must run, even if the budget does not allow for an exact result."""
    max_live_count: int = 0
    """The most tensors that the script's own code had created and not yet freed."""
    is_exact_affordable: bool = True
    truncation: tuple[int, str] | None = None
    """If the budget ended the script: its step count, and a description of what was left out."""
    _ids_by_signature: dict[Hashable, int] = field(default_factory=dict)
    _kinds: list[_Kind] = field(default_factory=list)
    _path_counts: dict[int, int] = field(default_factory=dict)

    def add_iteration(self, signature: Hashable, path: int, sizes: Sizes) -> int:
        """Return the id of its kind."""
        index = len(self.kind_ids)
        kind_id = self._ids_by_signature.setdefault(signature, len(self._kinds))
        if kind_id == len(self._kinds):
            self._kinds.append(_Kind(path, sizes, index))
        self.kind_ids.append(kind_id)
        count = self._path_counts[path] = self._path_counts.get(path, 0) + 1
        if count <= MIN_PATH_RUNS:
            self.required_indices.add(index)
        return kind_id

    def is_required(self, index: int) -> bool:
        """The predecessor of a required iteration is too, because it leaves tensors behind."""
        return index in self.required_indices or index + 1 in self.required_indices

    def require_largest_iterations(self) -> None:
        """Require each iteration that no other of its path exceeds in every size."""
        largest: dict[int, list[Sizes]] = {}
        for kind in sorted(self._kinds, key=lambda kind: -sum(kind.sizes)):
            others = largest.setdefault(kind.path, [])
            if not any(is_dominated(kind.sizes, other) for other in others):
                others.append(kind.sizes)
                self.required_indices.add(kind.first_index)

    def count_distinct_iterations(self) -> int:
        """Return a lower bound on the iterations that an exact result must run."""
        return max(len(self._kinds), self.max_live_count)

    def find_cycle_end(self, start: int, state: int, transitions: Transitions) -> tuple[int, int]:
        """Follow `transitions` from the iteration `start`, before which the state is `state`.

        Return the last index before which the state is `state` again, and the first index whose
        transition is unknown.
        """
        cycle_end = index = start
        current_state: int | None = state
        while index < len(self.kind_ids):
            assert current_state is not None
            if (current_state := transitions.get((current_state, self.kind_ids[index]))) is None:
                break
            index += 1
            if current_state == state:
                cycle_end = index
        return cycle_end, index

"""Finds the reference cycle that retains the most memory until the garbage collector runs."""

import gc
from collections import deque
from typing import Any

from memrepro.engine.leaks.diagnosis.holders import describe_object, get_type_name, mask_indices
from memrepro.engine.leaks.diagnosis.references import iter_references
from memrepro.engine.leaks.diagnosis.sizes import ObjectSizer
from memrepro.schema.leak import Holder

MAX_CANDIDATES = 1000


def find_largest_cycle() -> Holder | None:
    """Search the garbage that was created since the last collection."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    garbage = {id(obj): obj for obj in gc.garbage}
    gc.garbage.clear()
    # An instance of a class identifies its cycle better than the list or function that closes it.
    candidates = sorted(garbage.values(), key=lambda obj: type(obj).__module__ == "builtins")
    visited_ids: set[int] = set()
    max_bytes, holder = 0, None
    for start in candidates[:MAX_CANDIDATES]:
        if id(start) in visited_ids:
            continue
        cycle_path, reachable = _trace_cycle(start, garbage)
        if cycle_path is None:
            continue
        visited_ids.update(map(id, reachable))
        object_sizes = map(ObjectSizer(include_host=True).measure_object, reachable)
        sizes = [size.data_bytes + size.overhead_bytes for size in object_sizes]
        if sum(sizes) > max_bytes:
            max_bytes = sum(sizes)
            holder = Holder(
                path=mask_indices(type(start).__name__ + cycle_path),
                type=get_type_name(start),
                contents=describe_object(reachable[sizes.index(max(sizes))], plural=True),
                cause="cycle",
            )
    return holder


def _trace_cycle(start: Any, garbage: dict[int, Any]) -> tuple[str | None, list[Any]]:
    """Return the shortest path from `start` to itself, and the objects that are freed with it."""
    cycle_path, reachable, queue = None, {id(start): start}, deque([("", start)])
    while queue:
        path, referrer = queue.popleft()
        for label, obj in iter_references(referrer):
            if obj is start and cycle_path is None:
                cycle_path = path + label
            elif id(obj) not in reachable and (id(obj) in garbage or not gc.is_tracked(obj)):
                reachable[id(obj)] = obj
                if id(obj) in garbage:
                    queue.append((path + label, obj))
    return cycle_path, list(reachable.values())

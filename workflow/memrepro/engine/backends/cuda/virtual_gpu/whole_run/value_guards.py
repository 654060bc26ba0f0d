"""Records how a module reads the known values of its inputs, so that a skipped call can check them.

A model may ask whether its mask has padding, or select the labelled rows. The operations that lead
to such a read are repeated on the CPU for each skipped call, and must give the same result.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ..values.arguments import find_outputs, list_tensors
from ..values.shadow_tensors import ShadowTensors, move_to_host

_MOVES = {"to", "cuda", "cpu", "type", "type_as"}
_hash_identity = object.__hash__


class _Slot(NamedTuple):
    """The tensor at `position` in the result of the operation `index`; -1 is the module's input."""

    index_: int
    position: int


class _Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    sources: set[int]


def _summarize_result(result: Any) -> Hashable:
    if tensors := list_tensors(result):
        return tuple(tensor.shape for tensor in tensors)
    return result if type(result) in (bool, int, float) else repr(result)


def _summarize_values(tensor: torch.Tensor) -> int:
    """A mask decides a size by its count. Any element of another tensor may matter."""
    if tensor.dtype == torch.bool:
        return int(tensor.count_nonzero())
    return hash(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes())


def _fill_slots(argument: Any, results: dict[int, list[torch.Tensor]]) -> Any:
    if type(argument) is _Slot:
        return results[argument.index_][argument.position]
    if type(argument) in (list, tuple):
        return type(argument)(_fill_slots(item, results) for item in argument)
    if type(argument) is dict:
        return {name: _fill_slots(item, results) for name, item in argument.items()}
    return argument


class ValueGuards:
    """Of one call. Call its methods with torch's function modes disabled."""

    def __init__(self, inputs: list[torch.Tensor], shadows: ShadowTensors) -> None:
        self.modifies_input = False
        self._shadows = shadows
        self._operations: dict[int, _Operation] = {}
        self._guard_indices: list[int] = []
        self._has_untracked_write = False
        self._slots: dict[int, tuple[weakref.ref[torch.Tensor], _Slot]] = {}
        self._add_slots(-1, inputs)

    def _add_slots(self, index: int, tensors: list[torch.Tensor]) -> None:
        for position, tensor in enumerate(tensors):
            if self._shadows.is_known(tensor):
                self._slots[_hash_identity(tensor)] = weakref.ref(tensor), _Slot(index, position)

    def _find_slot(self, tensor: torch.Tensor) -> _Slot | None:
        entry = self._slots.get(_hash_identity(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    @property
    def is_recording(self) -> bool:
        return bool(self._slots)

    def record_call(self, func: Any, args: Any, kwargs: Any, result: Any, has_read: bool) -> None:
        """Report a call inside the module. `has_read` is whether it copied from the device."""
        inputs = list_tensors(args, kwargs)
        slots = {slot: tensor for tensor in inputs if (slot := self._find_slot(tensor))}
        if not slots:
            if has_read and self._has_untracked_write:
                self._guard_all_inputs()
            return
        name, results = getattr(func, "__name__", ""), list_tensors(result)
        has_read |= name not in _MOVES and any(tensor.is_cpu for tensor in slots.values())
        if has_read and self._has_untracked_write:
            self._guard_all_inputs()
        outputs = find_outputs(name, args, kwargs, inputs, result)
        if written := [t for t in outputs if any(t is operand for operand in inputs)]:
            self.modifies_input |= any(
                slot.index_ < 0 for slot in map(self._find_slot, written) if slot
            )
            self._has_untracked_write |= any(map(self._shadows.is_known, written))
        if not written and all(map(self._shadows.is_known, inputs + results)):
            arguments = move_to_host((args, kwargs), self._capture_operand)
            function = (
                _return_first if name in _MOVES and not _changes_dtype(inputs, results) else func
            )
            index = self._add_operation(function, arguments, set(slots), has_read)
            self._add_slots(index, results)
        elif has_read:
            for slot in slots:
                self._add_operation(_summarize_values, ((slot,), {}), {slot}, is_guard=True)

    def _capture_operand(self, tensor: torch.Tensor) -> Any:
        return self._find_slot(tensor) or self._shadows.get_value(tensor).clone()

    def _guard_all_inputs(self) -> None:
        self._has_untracked_write = False
        for reference, slot in list(self._slots.values()):
            if slot.index_ < 0 and reference() is not None:
                self._add_operation(_hash_tensor, ((slot,), {}), {slot}, is_guard=True)

    def _add_operation(
        self, function: Callable[..., Any], arguments: Any, slots: set[_Slot], is_guard: bool
    ) -> int:
        index = len(self._operations)
        self._operations[index] = _Operation(function, arguments, {slot.index_ for slot in slots})
        if is_guard:
            self._guard_indices.append(index)
        return index

    def finish_recording(self) -> None:
        """Drop the operations that no read depends on."""
        required = set(self._guard_indices)
        for index in reversed(self._operations):
            if index in required:
                required |= self._operations[index].sources
        self._operations = {i: op for i, op in self._operations.items() if i in required}
        self._slots = {}

    def evaluate(self, values: Callable[[], list[torch.Tensor]]) -> tuple[Hashable, ...] | None:
        """Return what the reads give for the inputs `values()`, or None if an operation fails."""
        if not self._operations:
            return ()
        tensors, summaries = {-1: values()}, {}
        try:
            with torch.no_grad():
                for index, (function, arguments, _) in self._operations.items():
                    args, kwargs = _fill_slots(arguments, tensors)
                    tensors[index] = list_tensors(result := function(*args, **kwargs))
                    if index in self._guard_indices:
                        summaries[index] = _summarize_result(result)
        except Exception:  # the module would have taken another path before that operation
            return None
        return tuple(summaries.values())


def _return_first(tensor: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return tensor


def _changes_dtype(inputs: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    return not results or inputs[0].dtype != results[0].dtype


def _hash_tensor(tensor: torch.Tensor) -> int:
    return _summarize_values(tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor)

"""Assumed values of unknown flags, with which decoding runs to its maximum length.

An unknown integer, such as a sampled token, is assumed to differ from whatever it is compared with.
Flags that are computed from that assumption and from known values are computed on the CPU too. A
tensor with an assumed value is still unknown: the value only selects a branch, which has a caveat.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from memrepro.engine.compat.torch_internals import get_tensor_storage_id

from .arguments import find_outputs, list_tensors
from .shadow_tensors import MAX_FLOAT_BYTES, ShadowTensors, fork_cpu_rng, is_float, move_to_host
from .storages import StorageMap, create_host_storage, create_view, get_layout

_EQUALITY_RESULTS = {"eq": False, "__eq__": False, "isin": False, "ne": True, "__ne__": True}
# An unknown operand is the identity element, so that the other operand decides.
_IDENTITIES = {
    name.format(operator): identity
    for operator, identity in (("and", True), ("or", False))
    for name in "__{}__ __r{}__ __i{}__ logical_{} logical_{}_ bitwise_{} bitwise_{}_".split()
}
_ORDERINGS = {name.format(op) for op in ("lt", "le", "gt", "ge") for name in ("{}", "__{}__")}
_GATHERS = {"gather", "take_along_dim", "index_select", "__getitem__"}
ASSUMPTION_OPERATIONS = {*_EQUALITY_RESULTS, *_IDENTITIES, *_ORDERINGS, "all"}
"""These may have an assumed value although their first argument has none."""


class AssumedValues:
    def __init__(self, shadows: ShadowTensors, record_known_condition: Callable[[], None]) -> None:
        self._shadows, self._record_known_condition = shadows, record_known_condition
        self._storages: StorageMap[torch.UntypedStorage] = StorageMap()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(self._storages.entries) and self._storages.get(tensor) is not None

    def get_value(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the known or assumed value of `tensor` as a CPU tensor."""
        if self._shadows.is_known(tensor):
            return self._shadows.get_value(tensor)
        storage = self._storages.get(tensor)
        return None if storage is None else create_view(storage, get_layout(tensor))

    def discard_value(self, storage_id: int | None) -> None:
        self._storages.entries.pop(storage_id, None)

    def update_outputs(self, func: Any, name: str, args: Any, kwargs: Any, outputs: Any) -> None:
        """Assume values for `outputs`. The call's inputs must not have been marked unknown yet."""
        values = None
        if outputs and all(map(_is_small, outputs)):
            with suppress(Exception), torch.no_grad():  # such as a missing CPU kernel
                values = self._compute_values(func, name, args, kwargs, outputs)
        if values is None or [v.shape for v in values] != [output.shape for output in outputs]:
            for output in outputs:
                self._storages.pop(output)
            return
        for output, value in zip(outputs, values, strict=True):
            if self._shadows.is_known(output) and output.is_cuda:  # it was modified in place
                self._storages.put(output, self._shadows.get_value(output).untyped_storage())
            elif output not in self:
                self._storages.put(output, create_host_storage(output))
            storage = self._storages.entries[get_tensor_storage_id(output)]
            create_view(storage, get_layout(output)).copy_(value)

    def _compute_values(
        self, func: Any, name: str, args: Any, kwargs: Any, outputs: list[torch.Tensor]
    ) -> list[torch.Tensor] | None:
        inputs = list_tensors(args, kwargs)
        assumed = [tensor for tensor in inputs if tensor in self]
        unknown = [t for t in inputs if t not in self and not self._shadows.is_known(t)]
        creates_assumption = name in ASSUMPTION_OPERATIONS or name in _GATHERS
        if not (assumed or creates_assumption or name == "all_reduce"):
            return None
        output, placeholder = outputs[0], 0.0
        if name in _IDENTITIES and len(assumed) + len(unknown) == 1:
            self._record_known_condition()
        if name == "all_reduce":  # every rank is assumed to be like this one
            return None if (value := self.get_value(output)) is None else [value]
        if not unknown:
            if not assumed:  # the call has an `Unknown` argument
                return None
        elif name == "all":  # it mostly validates arguments
            return [_create_filled(output, True)]
        elif name in _EQUALITY_RESULTS and not any(map(is_float, unknown)):
            return [_create_filled(output, _EQUALITY_RESULTS[name] != kwargs.get("invert", False))]
        elif name in _GATHERS and output.dtype == torch.bool:
            if (flags := self.get_value(inputs[0])) is None:
                return None
            return [_create_filled(output, 2 * flags.sum() > flags.numel())]  # the majority
        elif name in _IDENTITIES and len(unknown) == 1:
            placeholder = _IDENTITIES[name]
        elif name == "where" and inputs[0] in self and is_float(output):
            placeholder = torch.nan  # a value is assumed only if no unknown element is selected
        elif name not in _ORDERINGS or not assumed:
            return None

        def get_operand(tensor: torch.Tensor) -> torch.Tensor:
            value = self.get_value(tensor)
            return _create_filled(tensor, placeholder) if value is None else value

        if not all(map(_is_small, unknown)):
            return None
        host_args, host_kwargs = move_to_host((args, kwargs), get_operand)
        with fork_cpu_rng(0):
            result = func(*host_args, **host_kwargs)
        if name == "where" and result.isnan().any():
            return None
        if name in ("cpu", "cuda", "to"):  # a move returns its operand on the host
            return [result]
        host_inputs = list_tensors(host_args, host_kwargs)
        return find_outputs(name, host_args, host_kwargs, host_inputs, result)


def _is_small(tensor: torch.Tensor) -> bool:
    if get_tensor_storage_id(tensor) is None:
        return False
    return max(tensor.nbytes, tensor.untyped_storage().nbytes()) <= MAX_FLOAT_BYTES


def _create_filled(template: torch.Tensor, value: Any) -> torch.Tensor:
    return torch.full(template.shape, value, dtype=template.dtype, device="cpu")

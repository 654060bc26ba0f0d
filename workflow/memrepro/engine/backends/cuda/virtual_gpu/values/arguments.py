"""Finds the tensors that a call of torch reads and writes."""

from typing import Any

import torch

from memrepro.engine.compat.torch_internals import get_tensor_storage_id

from .unknown_scalars import Unknown

# These write data from other ranks, which is unknown, to their first argument.
RECEIVING_COLLECTIVES = {
    *"""all_reduce all_gather all_gather_into_tensor all_gather_single reduce_scatter
    reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single recv irecv""".split()
}
# Training is assumed not to diverge, and torch's checks of its own arguments to pass.
ASSUMED_RESULTS = {"isnan": False, "isinf": False, "isfinite": True, "_is_all_true": True}
RUNNING_STATISTICS_OPERATIONS = {"batch_norm", "instance_norm"}
_ASSIGNMENT_METHODS = {"__setitem__"} | {
    f"__i{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
}


def collect_tensors(values: Any, tensors: list[torch.Tensor]) -> bool:
    """Append the tensors nested in `values` to `tensors`. Return whether an `Unknown` is there."""
    has_unknown = False
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            has_unknown |= collect_tensors(value, tensors)
        elif type(value) is dict:
            has_unknown |= collect_tensors(value.values(), tensors)
        elif type(value) is slice:
            has_unknown |= collect_tensors((value.start, value.stop, value.step), tensors)
        else:
            has_unknown |= isinstance(value, Unknown)
    return has_unknown


def list_tensors(*values: object) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    collect_tensors(values, tensors)
    return tensors


def find_outputs(
    name: str, args: Any, kwargs: Any, inputs: list[torch.Tensor], result: Any
) -> list[torch.Tensor]:
    """Return the tensors that the call `name` created or modified, without views of `inputs`."""
    if name.startswith("_fused_") and name.endswith("_"):
        return list_tensors(args)
    if name in RUNNING_STATISTICS_OPERATIONS:
        return list_tensors(args[1:3], [kwargs.get(f"running_{kind}") for kind in ("mean", "var")])
    is_in_place = name in _ASSIGNMENT_METHODS or (name.endswith("_") and name[-2] != "_")
    if is_in_place or kwargs.get("inplace") or name in RECEIVING_COLLECTIVES:
        return list_tensors(args[:1] or inputs[:1])
    if kwargs.get("out") is not None:
        return list_tensors(kwargs["out"])
    input_ids = set(map(get_tensor_storage_id, inputs)) - {None}
    return [t for t in list_tensors(result) if get_tensor_storage_id(t) not in input_ids]

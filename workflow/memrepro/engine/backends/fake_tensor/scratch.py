"""Bounds the memory that a CPU kernel allocates internally, which shapes do not show.

An operation is trusted only if it is listed here, so an unknown one makes the peak a lower bound.
tests/workloads/operations.py checks these rules against real runs.
"""

import math
from functools import cache

import torch

from memrepro.engine.compat.torch_internals import Operation

_OPERATIONS_BY_KIND = {
    "none": """empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros
        ones ones_like new_ones full full_like new_full scalar_tensor arange eye rand rand_like
        randn randn_like randint randint_like randperm normal_ uniform_ random_ fill_ zero_
        _unsafe_view unsafe_split lift_fresh lift_fresh_copy argmax argmin gather set_ resize_
        _local_scalar_dense is_same_size _record_function_enter_new _record_function_exit""",
    # A transposed input goes through a small tile.
    "copying": "clone copy_ _to_copy repeat scatter scatter_ slice_backward select_backward",
    # An input whose type is not the result's is converted, as in every pointwise operation.
    "converting": "softplus_backward",
    # Both of those, but a mask is read as it is.
    "selecting": "where masked_fill masked_fill_ cat stack",
    # Inputs are converted, and half precision is widened.
    "reducing": "sum mean amax amin linalg_vector_norm",
    # An input that BLAS cannot read in place is copied.
    "matrix": "mm addmm addmm_ bmm baddbmm mv addmv dot",
    # An input that is not contiguous is copied.
    "contiguous": """_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        nll_loss_forward nll_loss_backward native_layer_norm embedding embedding_dense_backward
        index_select exponential_ triu tril gelu_backward""",
}
_KINDS = {name: kind for kind, text in _OPERATIONS_BY_KIND.items() for name in text.split()}
_TILE_ELEMENTS = 120 * 120


@cache
def _classify_operation(operation: Operation) -> str:
    name = operation.overloadpacket.__name__
    if operation.is_view or torch.Tag.inplace_view in operation.tags:
        return "none"
    is_pointwise = torch.Tag.pointwise in operation.tags or name.startswith("_foreach")
    return _KINDS.get(name, "converting" if is_pointwise else "unknown")


def estimate_max_scratch_bytes(
    operation: Operation, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> float:
    match _classify_operation(operation):
        case "none":
            return 0
        case "copying":
            return _estimate_tile_bytes(inputs)
        case "selecting":
            values = [tensor for tensor in inputs if tensor.dtype != torch.bool]
            return _estimate_tile_bytes(inputs) + _estimate_conversion_bytes(values, outputs)
        case "reducing" if _has_half_precision(inputs):
            return 4 * sum(tensor.numel() for tensor in inputs)
        case "converting" | "reducing":
            return _estimate_conversion_bytes(inputs, outputs)
        case "matrix" if not _has_half_precision(inputs):
            return sum(t.nbytes for t in inputs if not _is_blas_compatible(t))
        case "contiguous":
            return sum(t.nbytes for t in inputs if not t.is_contiguous())
    return math.inf


def _estimate_tile_bytes(inputs: list[torch.Tensor]) -> int:
    strided = (t for t in inputs if t.dim() > 1 and t.stride(-1) > 1)
    return max((_TILE_ELEMENTS * tensor.element_size() for tensor in strided), default=0)


def _estimate_conversion_bytes(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    types = {tensor.dtype for tensor in inputs + outputs}
    if len(types) < 2:
        return 0
    return max(4, *(dtype.itemsize for dtype in types)) * sum(t.numel() for t in inputs)


def _has_half_precision(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)


def _is_blas_compatible(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()[-2:]
    return 1 in strides and 0 not in strides

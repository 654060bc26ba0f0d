"""Separates a call's arguments or result into tensors and the rest, and builds a like result."""

import io
import pickle
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from memrepro.engine.compat.torch_internals import get_tensor_storage_id

from ..values.unknown_scalars import Unknown

_REFERENCE_TYPES = (torch.nn.Module, MethodType, Unknown)
_MAX_PICKLE_BYTES = 2**16


class Structure(NamedTuple):
    pickled: bytes
    """With an index in place of each tensor."""
    tensors: list[torch.Tensor]


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO, allows_callables: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # otherwise equal values differ by which of their strings are identical
        self.tensors: list[torch.Tensor] = []
        self._allows_callables = allows_callables

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor):
            if get_tensor_storage_id(value) is None:
                raise pickle.PicklingError("a sparse tensor or a subclass")
            self.tensors.append(value)
            return len(self.tensors) - 1
        if isinstance(value, _REFERENCE_TYPES):
            raise pickle.PicklingError("an object with state of its own")
        if self._allows_callables and type(value) in (FunctionType, BuiltinFunctionType):
            return object.__hash__(value)
        return None


def split_structure(value: object, is_result: bool) -> Structure | None:
    """Return None if `value` holds anything that cannot be compared or rebuilt."""
    splitter = _Splitter(file := io.BytesIO(), allows_callables=not is_result)
    try:
        splitter.dump(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return None
    return Structure(file.getvalue(), splitter.tensors) if file.tell() < _MAX_PICKLE_BYTES else None


class _Joiner(pickle.Unpickler):
    def __init__(self, structure: Structure) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self._tensors = structure.tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


class TensorType(NamedTuple):
    dtype: torch.dtype
    requires_grad: bool
    storage_index: int
    """The index of the first tensor of the result that has the same storage."""


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """None if it is contiguous and fills its storage."""
    offset: int = 0
    storage_bytes: int = 0


class ResultType(NamedTuple):
    """A result without its shapes."""

    pickled: bytes
    tensor_types: tuple[TensorType, ...]


def describe_result(structure: Structure) -> tuple[ResultType, tuple[TensorLayout, ...]]:
    storage_ids = list(map(get_tensor_storage_id, structure.tensors))
    types, layouts = [], []
    for tensor, storage_id in zip(structure.tensors, storage_ids, strict=True):
        types.append(TensorType(tensor.dtype, tensor.requires_grad, storage_ids.index(storage_id)))
        storage_bytes, shape = tensor.untyped_storage().nbytes(), tuple(tensor.shape)
        is_alone = storage_ids.count(storage_id) == 1
        if is_alone and tensor.is_contiguous() and tensor.nbytes == storage_bytes:
            layouts.append(TensorLayout(shape))
        else:
            offset = int(tensor.storage_offset())
            layouts.append(TensorLayout(shape, tensor.stride(), offset, storage_bytes))
    return ResultType(structure.pickled, tuple(types)), tuple(layouts)


class _SkippedCall(torch.autograd.Function):
    """Links tensors to the autograd graph of a call's inputs. Its backward pass never runs."""

    @staticmethod
    def forward(_: Any, create_tensors: Callable[[], Any], *__: torch.Tensor) -> Any:
        return create_tensors()


_ANCHOR = torch.empty(0, requires_grad=True)


def create_tensors(
    types: Sequence[TensorType], layouts: Sequence[TensorLayout], inputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return uninitialized GPU tensors, as a function of `inputs` would."""
    tensors: list[torch.Tensor] = []
    for index, ((dtype, _, storage_index), layout) in enumerate(zip(types, layouts, strict=True)):
        if layout.strides is None:
            tensors.append(torch.empty(layout.shape, dtype=dtype, device="cuda"))
            continue
        if storage_index == index:
            storage = torch.UntypedStorage(layout.storage_bytes, device="cuda")
        else:
            storage = tensors[storage_index].untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cuda")
        tensors.append(tensor.set_(storage, layout.offset, layout.shape, layout.strides))
    if indices := [index for index, tensor_type in enumerate(types) if tensor_type.requires_grad]:
        linked = _SkippedCall.apply(lambda: tuple(tensors[i] for i in indices), _ANCHOR, *inputs)
        for index, tensor in zip(indices, linked, strict=True):
            tensors[index] = tensor
    return tensors


def join_structure(structure: Structure) -> Any:
    return _Joiner(structure).load()

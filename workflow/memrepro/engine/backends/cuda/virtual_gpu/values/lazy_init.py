"""Defers the initialization of large CPU tensors until they are read.

A model that is built on the CPU and then moved is never read there, so it costs neither the time
to draw its weights nor the pages to hold them. The first read of such a tensor initializes it.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.compat import torch_internals

from ..source_analysis.syntax import iter_callers
from .shadow_tensors import MAX_FLOAT_BYTES
from .storages import StorageMap, create_view, exclude_host_allocations, get_layout

_FILLS = {*"normal_ uniform_ kaiming_uniform_ trunc_normal_ constant_ fill_ zero_".split()}
_IN_PLACE = {*"mul_ div_ add_ sub_ clamp_ erfinv_ __imul__ __itruediv__".split()}
_FACTORIES = {torch.randn, torch.rand, torch.zeros, torch.ones}
_COPIES = {*"to float half bfloat16 clone mul div __mul__ __rmul__ __truediv__".split()}
_VIEWS = {*"view t transpose permute narrow chunk split unbind squeeze unsqueeze".split()}
_REARRANGEMENTS = {*"cat stack contiguous reshape flatten".split()}
Initializer = Callable[[torch.UntypedStorage], object]
_Copies = list[weakref.ref[torch.UntypedStorage]]
NOT_DEFERRED = object()


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_floating_point() and tensor.nbytes > MAX_FLOAT_BYTES


class LazyInitializer:
    def __init__(self) -> None:
        self._pending: StorageMap[list[Initializer]] = StorageMap()
        self._copies: StorageMap[_Copies] = StorageMap()
        """For each pending storage, those whose initializers read it, directly or not."""
        self._ancestors: StorageMap[list[_Copies]] = StorageMap()
        """For each deferred copy, the values of `_copies` that contain it."""

    def is_pending(self, tensor: torch.Tensor) -> bool:
        return self._pending.get(tensor) is not None

    def defer_call(
        self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[torch.Tensor]
    ) -> Any:
        """Return the deferred call's result, or initialize `inputs` and return `NOT_DEFERRED`."""
        if not inputs:
            return self._defer_factory(func, args, kwargs) if func in _FACTORIES else NOT_DEFERRED
        first = inputs[0]
        has_host_input = any(tensor.is_cpu for tensor in inputs)
        if not has_host_input or torch_internals.get_tensor_storage_id(first) is None:
            return NOT_DEFERRED
        if name in ("to", "cuda") and len(inputs) == 1:
            moved = self._move_without_reading(func, name, args, kwargs)
            if moved is not NOT_DEFERRED:
                return moved
        is_pending = self.is_pending(first)
        needs_grad = first.requires_grad and torch.is_grad_enabled()
        if len(inputs) == 1:
            if name in _FILLS and (is_pending or _is_deferrable(first)):
                return self._defer_in_place(func, args, kwargs, first)
            if is_pending and name in _IN_PLACE and not needs_grad:
                return self._defer_in_place(func, args, kwargs, first)
            if is_pending and name in _COPIES and args[0] is first and not needs_grad:
                return self._defer_copy(func, args, kwargs)
            if is_pending and (name in _VIEWS or (name == "__getitem__" and _is_slicing(args[1]))):
                return func(*args, **kwargs)
        if (
            name in _REARRANGEMENTS
            and args
            and "out" not in kwargs
            and all(map(self._can_copy, inputs))
        ):
            return self._defer_rearrangement(func, args, kwargs, inputs)
        copies_pending = name == "copy_" and len(inputs) == 2 and self._can_copy(inputs[1])
        if (
            copies_pending
            and _is_deferrable(first)
            and not (needs_grad or _have_same_storage(*inputs))
        ):
            read_source = self._create_reader(inputs[1])
            return self._add_initializer(first, lambda out: out.copy_(read_source()), inputs[1:])
        if name == "copy_" and first.is_cuda and _is_large(inputs[-1]):
            return NOT_DEFERRED
        if name == "copy_" and is_pending and first.nbytes == first.untyped_storage().nbytes():
            self._materialize_copies(first)
            self._pending.pop(first)
        if any(map(self.is_pending, inputs)) and not is_caller_profiler():
            for tensor in inputs:
                self.materialize_tensor(tensor)
        return NOT_DEFERRED

    def materialize_tensor(self, tensor: torch.Tensor) -> None:
        if (pending := self._pending.pop(tensor)) is not None:
            with (
                torch_internals.disable_torch_function(),
                torch.no_grad(),
                exclude_host_allocations(),
            ):
                for initialize in pending:
                    initialize(tensor.untyped_storage())
            self._materialize_copies(tensor)

    def _materialize_copies(self, source: torch.Tensor) -> None:
        """Call this before `source` can change."""
        for reference in self._copies.pop(source) or ():
            if (storage := reference()) is not None:
                self.materialize_tensor(
                    create_view(storage, (torch.uint8, 0, torch.Size([0]), (1,)))
                )

    def _can_copy(self, tensor: torch.Tensor) -> bool:
        return self.is_pending(tensor) and not (tensor.requires_grad and torch.is_grad_enabled())

    def _create_reader(self, source: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives the values of `source`, without keeping it alive.

        A real run frees the source as soon as the workload drops it, as `model.half()` does.
        """
        storage_reference, layout = weakref.ref(source.untyped_storage()), get_layout(source)
        size_bytes, initializers = source.untyped_storage().nbytes(), self._pending.get(source)

        def read_source() -> torch.Tensor:
            if (storage := storage_reference()) is None:
                storage = torch.UntypedStorage(size_bytes, device="cpu")
                for initialize in initializers or ():
                    initialize(storage)
            self.materialize_tensor(original := create_view(storage, layout))
            return original

        return read_source

    def _add_initializer(
        self,
        tensor: torch.Tensor,
        initialize: Callable[[torch.Tensor], object],
        sources: Sequence[torch.Tensor] = (),
    ) -> torch.Tensor:
        self._materialize_copies(tensor)
        for source in sources:
            self._copies.put(source, copies := self._copies.get(source) or [])
            ancestors = [copies, *(self._ancestors.get(source) or ())]
            for copies in ancestors:
                copies[:] = [reference for reference in copies if reference() is not None]
                copies.append(weakref.ref(tensor.untyped_storage()))
            merged = [*(self._ancestors.get(tensor) or ()), *ancestors]
            self._ancestors.put(tensor, list({id(item): item for item in merged}.values()))
        layout, earlier = get_layout(tensor), self._pending.get(tensor) or []
        self._pending.put(tensor, [*earlier, lambda data: initialize(create_view(data, layout))])
        return tensor

    def _defer_factory(self, func: Any, args: Any, kwargs: Any) -> Any:
        options = {name: kwargs[name] for name in ("dtype", "device") if name in kwargs}
        if kwargs.keys() - {*options, "generator", "requires_grad"}:
            return NOT_DEFERRED
        if not torch.empty(0, **options).is_cpu:
            return NOT_DEFERRED
        result = torch.empty(*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if not _is_large(result):
            return NOT_DEFERRED
        generator = {name: kwargs[name] for name in ("generator",) if name in kwargs}
        return self._add_initializer(result, lambda out: func(out.shape, **generator, out=out))

    def _defer_in_place(
        self, func: Any, args: Any, kwargs: Any, target: torch.Tensor
    ) -> torch.Tensor:
        operands, options = args[1:], {k: v for k, v in kwargs.items() if v is not target}
        return self._add_initializer(target, lambda tensor: func(tensor, *operands, **options))

    def _defer_copy(self, func: Any, args: Any, kwargs: Any) -> Any:
        source, operands = args[0], args[1:]
        sample = source.new_empty(0)
        sample_result = func(sample, *operands, **kwargs)
        if sample_result is sample or not sample_result.is_cpu:
            return func(*args, **kwargs)
        read_source = self._create_reader(source)
        return self._add_initializer(
            torch.empty_like(source, dtype=sample_result.dtype),
            lambda out: out.copy_(func(read_source(), *operands, **kwargs)),
            [source],
        )

    def _defer_rearrangement(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]
    ) -> Any:
        """`inputs` are in the first argument, alone or as a sequence."""
        is_sequence, operands = not isinstance(args[0], torch.Tensor), args[1:]

        def call_with(tensors: list[torch.Tensor]) -> Any:
            return func(tensors if is_sequence else tensors[0], *operands, **kwargs)

        samples = [
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            for tensor in inputs
        ]
        if _have_same_storage(sample := call_with(samples), samples[0]):  # a view reads nothing
            return call_with(inputs)
        readers = list(map(self._create_reader, inputs))
        return self._add_initializer(
            torch.empty_like(sample, device="cpu"),
            lambda out: out.copy_(call_with([read() for read in readers])),
            inputs,
        )

    def _move_without_reading(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A move to the GPU reads nothing, unless torch first converts the dtype on the CPU."""
        source = args[0]
        if name == "cuda":
            return func(*args, **kwargs) if self.is_pending(source) else NOT_DEFERRED
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, non_blocking = torch_internals.parse_to_arguments(args[1:], options)
        dtype = dtype or source.dtype
        is_large = dtype.is_floating_point and source.numel() * dtype.itemsize > MAX_FLOAT_BYTES
        if device is None or device.type != "cuda" or not (is_large or self.is_pending(source)):
            return NOT_DEFERRED
        if not non_blocking and not (source.requires_grad and torch.is_grad_enabled()):
            with exclude_host_allocations() if dtype == source.dtype else nullcontext():
                source = torch.empty_like(source, dtype=dtype)
        return func(source, *args[1:], **kwargs)


def is_caller_profiler() -> bool:
    """Return whether memrepro made the current call. It reads only addresses, never values."""
    files = (frame.f_code.co_filename for frame in iter_callers())
    return next(files, "").startswith(ENGINE_PREFIX)


def _is_deferrable(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is large, and shared with neither NumPy nor another process."""
    return _is_large(tensor) and tensor.untyped_storage().resizable() and not tensor.is_shared()


def _have_same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _is_slicing(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part in (None, ...) or type(part) in (int, slice) for part in parts)

"""Tracks integer and boolean tensors, so that control flow is the same as on a real GPU.

Every call runs on the virtual GPU, for its allocations. If all its inputs are known and its
results are small, it is then repeated on CPU shadows. A dispatch mode would see more, but it
changes what autograd does in place, and with that the peak.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from memrepro.engine.compat import torch_internals
from memrepro.engine.instrumentation.user_code import get_user_filename

from ..caveats import RANDOM_SIZE, UNKNOWN_READ, UNKNOWN_SHAPE, CaveatCollector
from ..source_analysis.dataflow import ValueKind, is_result_used
from ..source_analysis.syntax import find_asserted_truth, iter_callers
from .arguments import (
    ASSUMED_RESULTS,
    RECEIVING_COLLECTIVES,
    RUNNING_STATISTICS_OPERATIONS,
    collect_tensors,
    find_outputs,
    list_tensors,
)
from .assumed_values import ASSUMPTION_OPERATIONS, AssumedValues
from .checkpoints import SavedStorages
from .compiled_outputs import CompiledOutputs
from .device_reads import SIZED_BY_VALUES, DeviceReadHandler, TorchCall
from .graph_outputs import GraphOutputs
from .host_sizes import SIZED_BY_FLOATS, is_sized_by
from .lazy_init import NOT_DEFERRED, LazyInitializer, is_caller_profiler
from .safetensors_files import patch_safetensors
from .shadow_tensors import ShadowTensors, fork_cpu_rng, is_float, is_trackable, move_to_host
from .storages import exclude_host_allocations
from .trainer_predictions import patch_trainer_predictions
from .unknown_scalars import (
    create_unknown_like,
    create_unknown_type,
    restore_integers,
    track_through_math,
)


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


METADATA_CALLS = _split_names(
    """__get__ __len__ __hash__ size dim ndimension numel nelement stride storage_offset
    element_size is_floating_point is_complex is_contiguous get_device
    detach detach_ requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad
    record_stream backward grad is_shared is_pinned _is_view _is_zerotensor _is_functional_tensor
    _set_grad_enabled _record_function_enter_new _record_function_exit._RecordFunction
    _has_compatible_shallow_copy_type t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_
    as_strided_"""
)
_MOVES = _split_names("to cuda cpu type type_as tensor as_tensor asarray __deepcopy__")
_LIKE_FACTORIES = _split_names(
    """zeros_like ones_like full_like empty_like randint_like new_zeros new_ones new_full
    new_empty new_tensor"""
)
_LIST_CONSTRUCTORS = _split_names("tensor as_tensor asarray")  # they infer the dtype
_EMPTY_FACTORIES = _split_names("empty empty_like new_empty empty_strided")
_OVERWRITES = _split_names("copy_ fill_ zero_")
_FORMATS = _split_names("__format__ __repr__ __reduce_ex__")
_TRUTH_TESTS = _split_names("__bool__ is_nonzero equal allclose __contains__")
_CONVERSIONS = _split_names("item tolist __int__ __index__ __float__ __complex__")
_READS = _TRUTH_TESTS | _CONVERSIONS
_RNNS = _split_names("lstm gru rnn_tanh rnn_relu")  # they read a dropout seed
_RETURNS_READS = _READS | _FORMATS | _MOVES | _RNNS | {"copy_", "__setitem__"}
_EXPORTS = _split_names("numpy __array__ __dlpack__")
_RAW_ACCESSES = _split_names("untyped_storage data_ptr")
_CONCATENATIONS = _split_names("cat stack")  # their tensors come in a list
# For any other call, nothing is left to do once its first tensor is an unknown one on the GPU.
_SLOW_PATH_CALLS = {
    *_RETURNS_READS - {"__setitem__"},
    *_LIKE_FACTORIES,
    *_OVERWRITES,
    *ASSUMED_RESULTS,
    *SIZED_BY_VALUES,
    *RUNNING_STATISTICS_OPERATIONS,
    *ASSUMPTION_OPERATIONS,
    "__set__",
}


class _Operation(NamedTuple):
    func: Any
    name: str
    args: Any
    kwargs: Any
    inputs: list[torch.Tensor]
    """The tensors in `args` and `kwargs`."""


class _ThreadState(threading.local):
    is_suspended = False


class ValueTrackingMode(TorchFunctionMode):
    def __init__(self, caveats: CaveatCollector) -> None:
        super().__init__()
        self._caveats, self._shadows, self._lazy = caveats, ShadowTensors(), LazyInitializer()
        self._assumed = AssumedValues(self._shadows, caveats.loops.record_known_condition)
        self._saved_storages = SavedStorages(self._shadows)
        self._generator = torch.cuda.default_generators[0]
        self.reads = DeviceReadHandler(self._shadows, caveats)
        self._unknown_type = create_unknown_type(caveats)
        self.graph_outputs = GraphOutputs(self._invalidate_storage)
        self._thread = _ThreadState()

    @property
    def shadows(self) -> ShadowTensors:
        return self._shadows

    @contextmanager
    def track_values(self) -> Iterator[None]:
        patch_safetensors(self._shadows)
        patch_trainer_predictions()
        with (
            self._saved_storages.skip_unknown_data(),
            torch_internals.replace_cuda_kernel("nonzero", self.reads.run_nonzero),
            torch_internals.wrap_sparse_cuda_kernel("_coalesce", self.reads.run_coalesce),
            torch_internals.expose_truncated_normal(),
            torch_internals.preserve_transformer_fast_paths(self),
            torch_internals.wrap_new_threads(self._wrap_in_mode),
            torch_internals.wrap_autograd_engine(self._run_backward),
            torch_internals.call_after_tensor_rebuild(
                self._saved_storages.mark_unknown_if_reloaded
            ),
            track_through_math(self._unknown_type),
            self,
        ):
            yield

    @property
    def is_suspended(self) -> bool:
        return self._thread.is_suspended

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Track nothing in this thread. The caller must invalidate what is written meanwhile."""
        was_suspended, self._thread.is_suspended = self._thread.is_suspended, True
        try:
            with torch_internals.remove_function_mode(self):
                yield
        finally:
            self._thread.is_suspended = was_suspended

    def has_value(self, tensor: torch.Tensor) -> bool:
        """Return whether a write to `tensor` must be reported to `invalidate_values`."""
        with torch_internals.disable_torch_function():
            is_tracked = self._shadows.is_known(tensor) or tensor in self._assumed
        return is_tracked or bool(self.graph_outputs.capture_id)

    def invalidate_values(self, tensors: list[torch.Tensor]) -> None:
        """Mark `tensors` unknown, after a write that this mode has not seen."""
        with torch_internals.disable_torch_function():
            for tensor in tensors:
                self._shadows.mark_unknown(tensor)
                self._assumed.discard_value(torch_internals.get_tensor_storage_id(tensor))
                self.graph_outputs.record_write(tensor)

    def _invalidate_storage(self, storage_id: int | None) -> None:
        self._shadows.discard_shadow(storage_id)
        self._assumed.discard_value(storage_id)

    def compile_graph(self, graph: Graph, compile_backend: Callable[[], Any]) -> Callable[..., Any]:
        """Return the result of `compile_backend()`, wrapped to keep known values consistent."""
        known_outputs, function = CompiledOutputs(graph, self._shadows), compile_backend()
        return lambda *args: self._run_graph(function, known_outputs, args)

    def _run_graph(self, function: Any, known_outputs: CompiledOutputs, args: Any) -> Any:
        with self.suspend(), torch_internals.disable_torch_function():
            # A list is not searched: the graph empties it, to free its tensors early.
            inputs = [argument for argument in args if isinstance(argument, torch.Tensor)]
            for tensor in inputs:
                self._lazy.materialize_tensor(tensor)
            is_exact = all(tensor.is_cpu and self._is_known(tensor) for tensor in inputs)
            versions = [
                (tensor, None if tensor.is_inference() else torch_internals.get_version(tensor))
                for tensor in filter(self.has_value, inputs)
            ]
        with self.suspend():
            result = function(*args)
        with torch_internals.disable_torch_function():
            outputs = find_outputs("", args, {}, inputs, result)
            for tensor, version in versions:
                if version is None or version != torch_internals.get_version(tensor):
                    outputs.append(tensor)
            if not is_exact or _has_cuda_tensor(outputs):
                self.invalidate_values(outputs)
            if not self.graph_outputs.capture_id:
                with exclude_host_allocations():
                    known_outputs.set_values(args, result)
        return result

    def _wrap_in_mode(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_in_mode(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return run_in_mode

    def _run_backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Re-enter this mode, which torch has left, so checkpoints branch as they first did."""
        self._caveats.backward_line = self._caveats.find_user_line()
        return (engine if self.is_suspended else self._wrap_in_mode(engine))(*args, **kwargs)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in METADATA_CALLS:
            return func(*args, **kwargs)
        if name in _RAW_ACCESSES:
            self._saved_storages.record_storage_access(args[0])
            self._record_raw_access(name, args[0])
            return func(*args, **kwargs)
        shadows = self._shadows
        if name in SIZED_BY_FLOATS or shadows.has_inexact_host_tensors():
            self._record_value_dependent_sizes(name, args, kwargs)
        if name == "__getitem__":
            args = args[0], self._widen_slices(args[1])
        is_capturing = bool(self.graph_outputs.capture_id)
        if args and name not in _SLOW_PATH_CALLS and "out" not in kwargs and not is_capturing:
            first = args[0][0] if name in _CONCATENATIONS and args[0] else args[0]
            is_unknown = isinstance(first, torch.Tensor) and shadows.is_unknown_on_device(first)
            if is_unknown and first not in self._assumed:
                return func(*args, **kwargs)
        if name == "__set__":
            if func.__self__.__name__ == "grad" and args[1] is not None and args[1].is_cuda:
                shadows.mark_unknown(args[1])  # the backward pass accumulates into it untracked
            return func(*args, **kwargs)
        inputs: list[torch.Tensor] = []
        has_unknown_number = collect_tensors((*args, *kwargs.values()), inputs)
        if has_unknown_number and name in _LIST_CONSTRUCTORS:
            args = restore_integers(args)
        operation = _Operation(func, name, args, kwargs, inputs)
        if (result := self._lazy.defer_call(*operation)) is not NOT_DEFERRED:
            if isinstance(result, torch.Tensor) and not all(map(shadows.is_known, inputs)):
                shadows.mark_unknown(result)
            return result
        is_first_read = name not in _OVERWRITES and name not in _LIKE_FACTORIES
        operands = inputs[:1] if _is_move(name, args) else inputs if is_first_read else inputs[1:]
        has_unknown_source = has_unknown_number or name in RECEIVING_COLLECTIVES
        is_known = not has_unknown_source and all(map(self._is_known, operands))
        rng_offset = self._generator.get_offset() if is_known and not is_capturing else 0
        result = self._run_on_device(operation)
        with torch_internals.disable_torch_function():
            if name in _READS:
                return self._resolve_read(operation, is_known, result)
            if name in _FORMATS or name in _EXPORTS:
                self._record_export(name, inputs[0], is_known)
            outputs = find_outputs(name, args, kwargs, inputs, result)
            if is_capturing and _has_cuda_tensor(outputs):  # only a replay computes them
                self.invalidate_values(outputs)
                return result
            if not is_known:
                self._assumed.update_outputs(func, name, args, kwargs, outputs)
            if not is_known or not self._repeat_on_host(operation, outputs, rng_offset):
                self._mark_outputs_unknown(name, inputs, outputs, is_known)
        return result

    def _record_raw_access(self, name: str, tensor: torch.Tensor) -> None:
        """Its bytes may be accessed without torch, so a deferred `tensor` is initialized."""
        kind = ValueKind.ADDRESS if name == "data_ptr" else ValueKind.NUMBER
        is_unknown = tensor.is_cpu and not self._shadows.is_known(tensor)
        if is_unknown and get_user_filename(next(iter_callers()).f_code.co_filename):
            self._caveats.record_conversion(kind)
        if not self._lazy.is_pending(tensor) or is_caller_profiler():
            return
        if name != "data_ptr" or is_result_used(kind):
            self._lazy.materialize_tensor(tensor)

    def _record_value_dependent_sizes(self, name: str, args: Any, kwargs: Any) -> None:
        shadows = self._shadows
        with torch_internals.disable_torch_function():
            if is_sized_by(lambda tensor: not shadows.is_known(tensor), name, args, kwargs):
                self._caveats.record_unknown_value(UNKNOWN_SHAPE)
            elif is_sized_by(shadows.is_random, name, args, kwargs):
                self._caveats.record_unknown_value(RANDOM_SIZE)

    def _widen_slices(self, index: Any) -> Any:
        """Let `x[:length]` select every element if the tensor `length` is unknown."""
        if type(index) is tuple:
            return tuple(map(self._widen_slices, index))
        is_prefix = type(index) is slice and index.start is None
        if is_prefix and isinstance(index.stop, torch.Tensor) and not self._is_known(index.stop):
            self._caveats.record_unknown_value(UNKNOWN_SHAPE)
            return slice(None, None, index.step)
        return index

    def _record_export(self, name: str, tensor: torch.Tensor, is_known: bool) -> None:
        """The values of `tensor` leave torch as text or as an array."""
        kind = ValueKind.TEXT if name in _FORMATS else ValueKind.NUMBER
        if not is_known:
            self._caveats.record_conversion(kind)
        elif self._shadows.is_random(tensor):
            self._caveats.record_conversion(kind, RANDOM_SIZE)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return self._shadows.is_known(tensor) and not self._lazy.is_pending(tensor)

    def _run_on_device(self, operation: _Operation) -> Any:
        func, name, args, kwargs, inputs = operation
        # Assigning into a GPU tensor by a mask reads the mask's size.
        is_device_assignment = name == "__setitem__" and inputs[0].is_cuda
        call = TorchCall(inputs, returns_reads=name in _RETURNS_READS and not is_device_assignment)
        if name in SIZED_BY_VALUES and inputs:
            with torch_internals.disable_torch_function():
                self.reads.prepare_sizes(call, name, args, kwargs)
        return self.reads.run_call(call, func, args, kwargs)

    def _resolve_read(self, operation: _Operation, is_known: bool, result: Any) -> Any:
        """Return the value that one of `_READS` gives Python, in place of the device's `result`."""
        func, name, args, kwargs, inputs = operation
        if is_known:
            is_random = self._shadows.is_random(inputs[0]) and name not in _TRUTH_TESTS
            if is_random and (name in ("__int__", "__index__") or is_result_used(ValueKind.NUMBER)):
                self._caveats.record_unknown_value(RANDOM_SIZE)
            if not _has_cuda_tensor(inputs):
                return result
            host_args, host_kwargs = move_to_host((args, kwargs), self._shadows.get_value)
            return func(*host_args, **host_kwargs)
        assumed = self._assumed.get_value(inputs[0]) if len(args) == 1 else None
        if name in _TRUTH_TESTS or (name == "item" and inputs[0].dtype == torch.bool):
            self._caveats.record_dependent_branch()
            if (asserted := find_asserted_truth(next(iter_callers()))) is not None:
                return asserted
            return name in ("equal", "allclose") or bool(assumed)
        if name in ("item", "tolist"):
            self._caveats.record_conversion(ValueKind.TRACKED)
            assumed_numbers = None if assumed is None else assumed.tolist()
            return create_unknown_like(self._unknown_type, result, assumed_numbers)
        if name == "__float__":
            self._caveats.record_conversion(ValueKind.NUMBER)
        else:
            self._caveats.record_dependent_branch(UNKNOWN_READ)
        return type(result)(1)

    def _repeat_on_host(
        self, operation: _Operation, outputs: list[torch.Tensor], rng_offset: int
    ) -> bool:
        """Compute `outputs` on the CPU, and return whether they are now known.

        `rng_offset` is the offset of the GPU's generator before `operation`.
        """
        func, name, args, kwargs, inputs = operation
        shadows = self._shadows
        has_random_input = name not in _LIKE_FACTORIES and any(map(shadows.is_random, inputs))
        if not outputs or not (_has_cuda_tensor(outputs) or _has_cuda_tensor(inputs)):
            if has_random_input:
                for output in outputs:
                    shadows.set_value(output, None, is_random=True)
            return True
        is_random = self._generator.get_offset() != rng_offset or "generator" in kwargs
        if not all(map(is_trackable, outputs)) or (is_random and any(map(is_float, outputs))):
            return False
        if name in _OVERWRITES and not shadows.is_known(target := inputs[0]):
            if is_float(target) or target.nbytes != target.untyped_storage().nbytes():
                return False
            shadows.set_value(target, None, is_random)
        values: list[Any] = [None] * len(outputs)
        seed = self._generator.initial_seed() + rng_offset
        try:
            if _is_move(name, args):
                values = [shadows.get_value(inputs[0])]
            elif name not in _EMPTY_FACTORIES:
                args, kwargs = move_to_host((args, kwargs), shadows.get_value)
                if name in _LIKE_FACTORIES:
                    args = args[0].new_empty((), device="cpu").expand_as(args[0]), *args[1:]
                rng_context = fork_cpu_rng(seed) if is_random else nullcontext()
                with exclude_host_allocations(), rng_context, torch.no_grad():
                    result = func(*args, **kwargs)
                values = find_outputs(name, args, kwargs, list_tensors(args, kwargs), result)
            for output, value in zip(outputs, values, strict=True):
                if value is not None and value.shape != output.shape:
                    self._caveats.record_unknown_value(UNKNOWN_SHAPE)
                    return False
                shadows.set_value(output, value, is_random or has_random_input)
        except Exception:  # such as an operation that has no CPU kernel for this dtype
            return False
        return True

    def _mark_outputs_unknown(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_known: bool
    ) -> None:
        """CPU `outputs` stay known if `inputs` are on the CPU and `is_known` holds for them."""
        has_cuda_input = _has_cuda_tensor(inputs)
        for output in outputs:
            if output.is_cuda or has_cuda_input or not is_known:
                self._shadows.mark_unknown(output)
            if output.is_cpu and not is_float(output) and name in _MOVES and has_cuda_input:
                output.zero_()  # uninitialized host memory could hold an invalid index
        if outputs and name in ASSUMED_RESULTS and is_trackable(outputs[0]) and outputs[0].is_cuda:
            value = torch.tensor(ASSUMED_RESULTS[name])
            self._shadows.set_value(outputs[0], value, is_random=False)


def _is_move(name: str, args: Any) -> bool:
    return name in _MOVES and bool(args) and isinstance(args[0], torch.Tensor)


def _has_cuda_tensor(tensors: list[torch.Tensor]) -> bool:
    return any(tensor.is_cuda for tensor in tensors)

"""Intercepts a script's model calls, to record or skip them, and observes its own calls of torch.

Those also run in a skipped iteration, so the script's counters and branches stay the same.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import replace_attribute, wrap_attribute
from memrepro.engine.compat.torch_internals import disable_torch_function, get_tensor_storage_id

from ..values.arguments import collect_tensors, list_tensors
from ..values.tracking import METADATA_CALLS, ValueTrackingMode
from . import budget, structures
from .call_cache import CallCache, ModuleCall
from .call_context import CallContext, Function
from .scheduler import Scheduler
from .updates import UpdateInterceptor
from .value_guards import ValueGuards


class Interceptor:
    def __init__(
        self, mode: ValueTrackingMode, scheduler: Scheduler, on_model_call: Callable[[], None]
    ) -> None:
        self._scheduler, self._on_model_call = scheduler, on_model_call
        self._work, self._frozen = scheduler.work, scheduler.frozen
        self._cache = CallCache(mode.shadows, mode.has_value)
        self._context = CallContext(mode, scheduler)
        self.updates = UpdateInterceptor(self._context, scheduler)
        self._guards: ValueGuards | None = None
        self._call_count = 0

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        call_module = self._context.create_wrapper(self._call_module)(torch_internals.call_module)
        torch_internals.exclude_from_compilation(torch_internals.call_module, recursively=False)
        with ExitStack() as patches:
            patches.enter_context(replace_attribute(Module, "_compiled_call_impl", call_module))
            patches.enter_context(
                wrap_attribute(ValueTrackingMode, "__torch_function__", self._wrap_mode)
            )
            for target in self.updates.list_patch_targets():
                patches.enter_context(wrap_attribute(*target))
            yield

    def _wrap_mode(self, original: Function) -> Function:
        context, work, get_thread_id = self._context, self._work, threading.get_ident

        def handle_call(
            mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_main_thread = get_thread_id() == context.main_thread_id
            work.total += is_main_thread
            if context.is_inside:
                if self._guards is None or not is_main_thread:
                    return original(mode, func, types, args, kwargs)
                read_count = mode.reads.read_count
                result = original(mode, func, types, args, kwargs)
                if isinstance(result, torch.Tensor) or _get_name(func) not in METADATA_CALLS:
                    with disable_torch_function():
                        has_read = mode.reads.read_count != read_count
                        self._guards.record_call(func, args, kwargs or {}, result, has_read)
                return result
            if not context.is_observing or _get_name(func) in METADATA_CALLS:
                return original(mode, func, types, args, kwargs)
            if args and type(args[0]) is torch.Tensor and args[0].is_cpu and not args[0].dim():
                self.updates.advance_step_counters()  # it may be one of them
            if self._frozen.is_frozen:
                arguments = mode, func, types, args, kwargs
                result = torch_internals.call_without_saving(original, arguments, {})
            else:
                result = original(mode, func, types, args, kwargs)
            with disable_torch_function():
                self._record_script_call(_get_name(func), args, kwargs, result, is_main_thread)
            return result

        return handle_call

    def _record_script_call(
        self, name: str, args: Any, kwargs: Any, result: Any, is_main_thread: bool
    ) -> None:
        inputs: list[torch.Tensor] = []
        collect_tensors((*args, *kwargs.values()) if kwargs else args, inputs)
        outputs = [tensor for tensor in list_tensors(result) if tensor.is_cuda]
        self._work.total += budget.SCRIPT_CALL_WORK * is_main_thread
        if not outputs and not any(tensor.is_cuda for tensor in inputs):
            return
        if not is_main_thread:  # its allocations would fall into any iteration
            self._scheduler.is_disabled = True
            return
        iteration = self._scheduler.iteration
        iteration.path.append(name)
        if name == "__set__":  # such as of `data`
            self.drop_snapshots()
        for tensor in inputs:
            iteration.details += _get_shape(tensor), tensor.dtype
            if tensor.is_cpu:  # it has been loaded, at a cost that no call shows
                self._work.total += tensor.numel() * tensor.itemsize // budget.INPUT_BYTES_PER_WORK
        self._context.track_outputs(outputs, set(map(get_tensor_storage_id, inputs)))

    def _call_module(self, original: Function, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        with disable_torch_function():
            is_model = self._cache.is_model(module)
            call = self._start_model_call(module, (args, kwargs)) if is_model else None
            is_skipped = self._scheduler.iteration.is_skipped
            if call and is_skipped and call.output_layouts is not None:
                return self._skip_model_call(call)
            if call and (is_skipped or call.family.is_irregular):
                call = None
        if not is_model:
            return original(module, *args, **kwargs)
        if call:
            return self._record_model_call(call, original, module, args, kwargs)
        if is_skipped:
            self._scheduler.force_runs()
        self._scheduler.iteration.is_repeatable = False
        result = self._context.run_inside(original, module, *args, **kwargs)
        with disable_torch_function():
            self._context.graphs.add_call(torch_internals.collect_tensors(result))
        return result

    def _start_model_call(self, module: Module, arguments: object) -> ModuleCall | None:
        scheduler, is_new_iteration = self._scheduler, not self._context.graphs
        self._call_count += 1
        self._on_model_call()
        if not self._context.is_observing:
            if scheduler.plan:
                is_due = self._call_count >= scheduler.plan.first_call_index
            else:
                is_due = self._work.total >= budget.OBSERVATION_WORK
            if not (is_due and is_new_iteration):
                return None
            self._context.is_observing = True
            scheduler.start_observation(self._call_count)
        position = 0 if is_new_iteration else len(scheduler.iteration.model_calls)
        call = self._cache.describe_call(module, arguments, position, self._frozen.is_frozen)
        if is_new_iteration:
            scheduler.start_iteration(call)
        iteration = scheduler.iteration
        iteration.models.append(weakref.ref(module))
        iteration.model_calls.append(call.family.ordinal if call else -1)
        iteration.path.append(iteration.model_calls[-1])
        if call:
            self._work.total += call.state.value_count // budget.STATE_VALUES_PER_WORK
            iteration.details.append(call.input_layouts)
            iteration.sizes += call.sizes
        return call

    def _skip_model_call(self, call: ModuleCall) -> Any:
        result_type, layouts = call.family.result_type, call.output_layouts
        assert result_type and layouts is not None
        outputs = structures.create_tensors(
            result_type.tensor_types, layouts, call.arguments.tensors
        )
        self._finish_model_call(call, outputs)
        return structures.join_structure(structures.Structure(result_type.pickled, outputs))

    def _record_model_call(
        self, call: ModuleCall, original: Function, module: Module, args: Any, kwargs: Any
    ) -> Any:
        with disable_torch_function():
            recording = self._cache.start_call(call)
        self._guards = recording.guards if recording.guards.is_recording else None
        count, size_bytes = self._scheduler.read_allocation_totals()
        try:
            with self._cache.monitor_code(call):
                result = self._context.run_inside(original, module, *args, **kwargs)
        except BaseException:
            call.family.is_irregular, self._scheduler.iteration.is_repeatable = True, False
            raise
        finally:
            self._guards = None
        end_count, end_bytes = self._scheduler.read_allocation_totals()
        with disable_torch_function():
            structure = structures.split_structure(result, is_result=True)
            allocations = end_count - count, end_bytes - size_bytes
            self._cache.finish_call(call, recording, (args, kwargs), structure, allocations)
            self._scheduler.iteration.is_repeatable &= call.is_exact
            if structure and not call.family.is_irregular:
                self._finish_model_call(call, structure.tensors)
            else:
                self._context.graphs.add_call(torch_internals.collect_tensors(result))
        return result

    def _finish_model_call(self, call: ModuleCall, outputs: list[torch.Tensor]) -> None:
        self._scheduler.iteration.details.append(call.guard_results)
        self._context.track_outputs(outputs, set())
        self._context.graphs.add_call(outputs)

    def drop_snapshots(self) -> None:
        self._cache.drop_snapshots()


def _get_name(func: Any) -> str:
    return getattr(func, "__name__", "")


def _get_shape(tensor: torch.Tensor) -> Hashable:
    return None if tensor.is_nested else tensor.shape

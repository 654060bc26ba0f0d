"""Reports which blocks are parameters, gradients, optimizer state and saved activations."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from memrepro.engine.attribution import checkpoint_writes
from memrepro.engine.attribution.external_buffers import ExternalBufferTracker
from memrepro.engine.attribution.external_tensors import ExternalTensorTracker
from memrepro.engine.attribution.modules import COMPILED_CODE, ModuleTracker
from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import Order, intercept_calls
from memrepro.schema.peak import Category, Subcategory
from memrepro.trace import events
from memrepro.trace.events import NO_MODULE, AllocationTracer, StageEvent

_create_event = tuple.__new__  # a named tuple's own constructor is written in Python
_KV_CACHE_NAME = re.compile(r"kv_?cache|\b([kv]|key|value)_cache|\bcache_[kv]\b", re.IGNORECASE)
_Label = tuple[Category, torch.Tensor | None, int]  # with the id of the module that owns it


class _PackedTensor:
    """Replaces a saved tensor in the graph, so it lives exactly as long as autograd keeps it."""

    __slots__ = ("categorizer", "save_id", "tensor", "version")

    def __init__(self, categorizer: "TensorCategorizer", tensor: torch.Tensor) -> None:
        """This runs for each saved tensor, so it makes as few Python calls as possible."""
        self.categorizer, self.version = None, torch_internals.get_version(tensor)
        # The tensor itself would form a reference cycle between an output and its graph node.
        self.tensor = tensor if tensor.is_leaf else torch_internals.detach_tensor(tensor)
        if type(tensor) is torch.nn.Parameter or tensor.layout is not torch.strided:
            return
        address = None if categorizer.is_fake else torch_internals.get_dense_address(tensor)
        if addresses := [address] if address else categorizer.get_addresses(tensor):
            self.categorizer, self.save_id = categorizer, next(categorizer.save_ids)
            fields = self.save_id, addresses[0], tensor.storage_offset(), tensor.nbytes
            categorizer.tracer.add_marker(_create_event(events.TensorSaved, fields))

    def __del__(self) -> None:
        if self.categorizer and self.categorizer.is_active:
            event = _create_event(events.TensorReleased, (self.save_id,))
            self.categorizer.tracer.add_marker(event)

    def unpack(self) -> torch.Tensor:
        # Autograd skips its own version check for tensors that went through hooks.
        if torch_internals.get_version(self.tensor) != self.version:
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace "
                f"operation (shape {tuple(self.tensor.shape)})"
            )
        return self.tensor


class TensorCategorizer:
    """Holds no strong reference to a tensor, so its hooks do not change the peak."""

    def __init__(
        self, tracer: AllocationTracer, buffers: ExternalBufferTracker | None, is_fake: bool
    ) -> None:
        self.tracer, self.is_fake = tracer, is_fake
        self._external_tensors = ExternalTensorTracker(buffers, is_fake) if buffers else None
        self.unobserved_contexts: set[str] = set()
        """Where autograd may have saved tensors without calling our hooks."""
        self.modules = ModuleTracker(tracer, self.unobserved_contexts, self._emit_subcategory)
        self.save_ids = itertools.count()
        self.is_active = False
        self._undeclared_parameters = WeakIdKeyDictionary()  # those that are not `nn.Parameter`
        self.optimizer_step_counts: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        torch_internals.exclude_from_compilation(
            *(_PackedTensor.__init__, _PackedTensor.__del__, _PackedTensor.unpack),
            *(self._run_backward, self._start_step, self._end_step, self._register_tensor),
            self._clear_cache,
        )
        with (
            torch_internals.install_saved_tensors_hooks(
                partial(_PackedTensor, self), _PackedTensor.unpack, self.unobserved_contexts
            ),
            torch_internals.wrap_autograd_engine(self._run_backward, Order.ATTRIBUTION),
            register_optimizer_step_pre_hook(self._start_step),
            register_optimizer_step_post_hook(self._end_step),
            module_hooks.register_module_parameter_registration_hook(self._register_tensor),
            module_hooks.register_module_buffer_registration_hook(self._register_tensor),
            self.modules.install_hooks(),
            checkpoint_writes.install_hooks(self.tracer),
            intercept_calls(torch, "clear_autocast_cache", self._clear_cache, Order.ATTRIBUTION),
        ):
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False

    def get_addresses(self, tensor: torch.Tensor) -> list[int]:
        if not self.is_fake and (address := torch_internals.get_dense_address(tensor)):
            return [address]
        return [*map(self.tracer.get_address, torch_internals.get_storages(tensor, self.is_fake))]

    def categorize_objects(self, objects: list[Any], after_setup: bool) -> None:
        """Label the tensors, optimizers and modules in `objects`, which hooks may have missed.

        With `after_setup`, every leaf that requires a gradient counts as a parameter.
        """
        tensors, optimizers, modules = (
            [instance for instance in objects if issubclass(type(instance), base_class)]
            for base_class in (torch.Tensor, Optimizer, torch.nn.Module)
        )
        with torch_internals.disable_torch_function():
            for tensor in tensors if after_setup else ():
                if tensor.requires_grad and tensor.is_leaf and not self._is_parameter(tensor):
                    self._undeclared_parameters[tensor] = True
            members = self.modules.rescan_modules(modules)
            parameters = [*{id(t): t for t in tensors + members if self._is_parameter(t)}.values()]
            if self._external_tensors:
                states = [state for optimizer in optimizers for state in optimizer.state.values()]
                for tensor in parameters + members + torch_internals.collect_tensors(states):
                    self._external_tensors.track_tensor(tensor, count_mapped=True)
                for tensor in tensors:
                    self._external_tensors.track_tensor(tensor)
            labels: list[_Label] = [("other", t, self.modules.owner_ids[id(t)]) for t in members]
            self._emit_labels(labels + self._label_parameters(parameters))
            self._emit_subcategory("kv_cache", _find_kv_caches(modules))
            for optimizer in optimizers:
                # A compiled optimizer step calls no hook, so each scan assumes that one ran.
                has_stepped = COMPILED_CODE in self.unobserved_contexts and bool(optimizer.state)
                self._record_optimizer(optimizer, new_step_count=int(has_stepped))

    def _emit_labels(self, labels: list[_Label]) -> None:
        categories, module_ids = [], []
        for category, tensor, module_id in labels:
            for address in self.get_addresses(tensor) if tensor is not None else ():
                categories.append((address, category))
                module_ids.append(module_id)
        if categories:
            self.tracer.add_marker(events.CategoryEvent(categories, module_ids))

    def _emit_subcategory(self, subcategory: Subcategory, tensors: list[torch.Tensor]) -> None:
        with torch_internals.disable_torch_function():
            addresses = [address for tensor in tensors for address in self.get_addresses(tensor)]
        if addresses:
            self.tracer.add_marker(events.SubcategoryEvent(subcategory, addresses))

    def _clear_cache(self, clear_autocast_cache: Callable[[], None]) -> None:
        """No API lists autocast's cached weights, so they are identified as they are freed."""
        if torch.compiler.is_dynamo_compiling():
            clear_autocast_cache()
            return
        self.tracer.add_marker(events.AutocastCacheEvent(is_start=True))
        try:
            clear_autocast_cache()
        finally:
            self.tracer.add_marker(events.AutocastCacheEvent(is_start=False))

    def _is_parameter(self, tensor: object) -> bool:
        # `Parameter.__instancecheck__` is written in Python, so the exact type is tested first.
        is_declared = type(tensor) is torch.nn.Parameter or isinstance(tensor, torch.nn.Parameter)
        return is_declared or tensor in self._undeclared_parameters

    def _label_parameters(self, parameters: list[torch.Tensor]) -> list[_Label]:
        labels: list[_Label] = []
        for parameter in parameters:
            module_id = self.modules.owner_ids.get(id(parameter), NO_MODULE)
            labels += ("parameters", parameter, module_id), ("gradients", parameter.grad, module_id)
        return labels

    def _register_tensor(self, module: torch.nn.Module, _: str, tensor: Any) -> None:
        if tensor is None or torch.compiler.is_dynamo_compiling():
            return
        if self._external_tensors:
            self._external_tensors.track_tensor(tensor, count_mapped=True)
        module_id = self.modules.owner_ids[id(tensor)] = self.modules.get_module_id(module)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        self._emit_labels([("parameters" if is_parameter else "other", tensor, module_id)])

    def _start_step(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.tracer.add_marker(StageEvent("update", is_start=True))

    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            with torch_internals.disable_torch_function():
                self._record_optimizer(optimizer, new_step_count=1)
            self.tracer.add_marker(StageEvent("update", is_start=False))

    def _record_optimizer(self, optimizer: Optimizer, new_step_count: int) -> None:
        counts = self.optimizer_step_counts
        counts[optimizer] = counts.get(optimizer, 0) + new_step_count
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for parameter in itertools.filterfalse(self._is_parameter, parameters):
            self._undeclared_parameters[parameter] = True
        labels = self._label_parameters(parameters)
        for parameter, state in optimizer.state.items():
            module_id = self.modules.owner_ids.get(id(parameter), NO_MODULE)
            labels += [("optimizer", t, module_id) for t in torch_internals.collect_tensors(state)]
        self._emit_labels(labels)

    def _run_backward(self, engine: Callable[..., Any], outputs: Any, *args: Any, **kw: Any) -> Any:
        if torch_internals.is_tracing_graph():  # no backward pass of the workload
            return engine(outputs, *args, **kw)
        leaves = torch_internals.get_graph_leaves(torch_internals.list_graph_nodes(outputs))
        self.tracer.add_marker(StageEvent("backward", is_start=True))
        try:
            gradients = engine(outputs, *args, **kw)
        finally:
            self.tracer.add_marker(StageEvent("backward", is_start=False))
        with torch_internals.disable_torch_function():
            labels = self._label_parameters(list(filter(self._is_parameter, leaves)))
            self._emit_labels(labels + [("gradients", t, NO_MODULE) for t in gradients or ()])
        return gradients


def _find_kv_caches(modules: list[torch.nn.Module]) -> list[torch.Tensor]:
    """Return the buffers whose own name or module's class denotes a KV cache."""
    return [
        buffer
        for module in modules
        for name, buffer in torch_internals.get_named_buffers(module).items()
        if buffer is not None and _KV_CACHE_NAME.search(f"{type(module).__name__}.{name}")
    ]

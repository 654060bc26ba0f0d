"""Tracks which module is running, which module owns a tensor, and the modules' names."""

import functools
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as hooks

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import Order, Patch, wrap_attribute
from memrepro.schema.peak import Subcategory
from memrepro.trace.events import (
    NO_MODULE,
    AllocationTracer,
    CheckpointingIgnored,
    ModelCalled,
    ModuleEvent,
)

COMPILED_CODE = "compiled code"


class _ThreadState(threading.local):
    def __init__(self, unobserved_contexts: set[str]) -> None:
        """Runs once in each thread that calls a module."""
        self.call_stack = [NO_MODULE]
        if threading.current_thread() is not threading.main_thread() and torch.is_grad_enabled():
            unobserved_contexts.add("another thread")


class ModuleTracker:
    """Gives each module a unique id, because it may be freed before names are resolved."""

    def __init__(
        self,
        tracer: AllocationTracer,
        unobserved_contexts: set[str],
        label_tensors: Callable[[Subcategory, list[torch.Tensor]], None],
    ) -> None:
        self._label_tensors = label_tensors
        self._tracer, self._unobserved_contexts = tracer, unobserved_contexts
        self._id_counter = itertools.count(NO_MODULE + 1)
        self._module_ids: dict[int, int] = {}  # by the `id()` of each live module
        self._live_modules: dict[int, weakref.ref[Module]] = {}
        self._class_names: dict[int, str] = {}
        self._children: dict[int, dict[str, int]] = {}
        self._has_parameters: dict[int, bool] = {}  # of the modules that were called outermost
        self._thread = _ThreadState(unobserved_contexts)
        self._call_hooks, self._has_call_hooks = ExitStack(), True
        self.owner_ids: dict[int, int] = {}
        """The module id of each parameter and buffer, by the tensor's `id()`."""

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        torch_internals.exclude_from_compilation(self._enter_module, self._exit_module)
        with (
            self._call_hooks as call_hooks,
            hooks.register_module_module_registration_hook(self._register_child),
            wrap_attribute(torch.export, "export", self._wrap_export, Order.ATTRIBUTION),
        ):
            call_hooks.enter_context(hooks.register_module_forward_pre_hook(self._enter_module))
            handle = hooks.register_module_forward_hook(self._exit_module, always_call=True)
            call_hooks.callback(torch_internals.remove_global_forward_hook, handle)
            yield

    def _wrap_export(self, original_export: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original_export)
        def export(*args: Any, **kwargs: Any) -> Any:
            self.remove_call_hooks()
            return original_export(*args, **kwargs)

        return export

    def remove_call_hooks(self) -> None:
        """The compiler would trace these hooks and recompile later, and export would fail."""
        self._call_hooks.close()
        self._has_call_hooks = False
        self._unobserved_contexts.add(COMPILED_CODE)
        self._tracer.add_marker(ModuleEvent(NO_MODULE, is_start=False))

    def observe_compiled_calls(self) -> Patch:
        """Report the calls of compiled models, which the removed hooks cannot."""
        return torch_internals.wrap_compiled_module_call(
            self._wrap_compiled_call, Order.ATTRIBUTION
        )

    def _wrap_compiled_call(self, original_call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original_call)
        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (is_dynamo_compiling() or self._has_call_hooks):
                self._record_compiled_call(module)
            return original_call(module, *args, **kwargs)

        torch_internals.exclude_from_compilation(call, recursively=False)
        torch_internals.exclude_from_compilation(self._record_compiled_call)
        return call

    def _record_compiled_call(self, module: Module) -> None:
        self._tracer.add_marker(ModuleEvent(NO_MODULE, is_start=True))
        self._record_model_call(module, self.get_module_id(module))

    def get_module_id(self, module: Module) -> int:
        if (key := id(module)) not in self._module_ids:
            module_id = self._module_ids[key] = next(self._id_counter)
            self._live_modules[module_id] = weakref.ref(module, lambda _: self._remove_module(key))
            self._class_names[module_id] = type(module).__name__
            self._record_members(module, module_id)  # no hook sees the members of a copy
        return self._module_ids[key]

    def _remove_module(self, key: int) -> None:
        del self._live_modules[module_id := self._module_ids.pop(key)]
        self._has_parameters.pop(module_id, None)

    def _record_members(self, module: Module, module_id: int) -> list[torch.Tensor]:
        children, tensors = torch_internals.get_module_members(module)
        self._children[module_id] = {name: self.get_module_id(m) for name, m in children.items()}
        for tensor in tensors:
            self.owner_ids.setdefault(id(tensor), module_id)
        return tensors

    def rescan_modules(self, new_modules: Iterable[Module]) -> list[torch.Tensor]:
        """Add `new_modules`, and return the parameters and buffers of all live modules."""
        for new_module in new_modules:
            self.get_module_id(new_module)
        self.owner_ids.clear()
        tensors = []
        for module_id, reference in list(self._live_modules.items()):
            if (module := reference()) is not None:
                tensors += self._record_members(module, module_id)
        return tensors

    def _register_child(self, parent: Module, name: str, child: Module | None) -> None:
        if child is not None and not is_dynamo_compiling():
            self._children[self.get_module_id(parent)][name] = self.get_module_id(child)

    def _enter_module(self, module: Module, _: object) -> None:
        if not is_dynamo_compiling():
            module_id = self._module_ids.get(id(module)) or self.get_module_id(module)
            self._thread.call_stack.append(module_id)
            self._tracer.add_marker(ModuleEvent(module_id, is_start=True))
            if len(self._thread.call_stack) == 2 and self._record_model_call(module, module_id):
                self._label_tensors("inputs", torch_internals.get_call_tensors(sys._getframe(1)))
            attributes = vars(module)
            is_ignored = attributes.get("gradient_checkpointing") is True and not module.training
            if is_ignored and torch.is_grad_enabled():  # transformers tests both attributes
                self._tracer.add_marker(CheckpointingIgnored())

    def _record_model_call(self, module: Module, module_id: int) -> bool:
        """Return False for a module without parameters, such as a loss. Its mode is irrelevant."""
        if module_id not in self._has_parameters:
            self._has_parameters[module_id] = any(True for _ in Module.parameters(module))
        if has_parameters := self._has_parameters[module_id]:
            is_training_mode = bool(getattr(module, "training", True))
            call = ModelCalled(module_id, is_training_mode, torch.is_grad_enabled())
            self._tracer.add_marker(call)
        return has_parameters

    def _exit_module(self, module: Module, _: object, output: object) -> None:
        if not is_dynamo_compiling():
            call_stack = self._thread.call_stack
            if call_stack[-1] == self._module_ids.get(id(module)):
                call_stack.pop()
                self._tracer.add_marker(ModuleEvent(call_stack[-1], is_start=False))
                if len(call_stack) == 1 and isinstance(output, dict):
                    logits = torch_internals.collect_tensors(dict.get(output, "logits"))
                    self._label_tensors("logits", logits)

    def resolve_names(self, module_ids: Collection[int]) -> dict[int, str]:
        """Names in the largest model are as in `named_modules`. Others start with a class name."""
        child_ids = {child for children in self._children.values() for child in children.values()}
        trees = {root: self._find_paths(root) for root in self._children if root not in child_ids}
        trees |= {module_id: {module_id: ()} for module_id in module_ids if module_id not in trees}
        names: dict[int, str] = {}
        class_counts: Counter[str] = Counter()
        for root, paths in sorted(trees.items(), key=lambda tree: (-len(tree[1]), tree[0])):
            if unnamed_ids := [i for i in paths if i in module_ids and i not in names]:
                class_counts[class_name := self._class_names[root]] += 1
                count = class_counts[class_name]
                label = f"({class_name} {count})" if count > 1 else f"({class_name})"
                prefix = (label,) if names else ()
                names |= {i: ".".join(prefix + paths[i]) for i in unnamed_ids}
        return names

    def _find_paths(self, root_id: int) -> dict[int, tuple[str, ...]]:
        paths: dict[int, tuple[str, ...]] = {}
        pending: list[tuple[int, tuple[str, ...]]] = [(root_id, ())]
        while pending:
            module_id, path = pending.pop()
            if module_id not in paths:
                paths[module_id] = path
                children = reversed(self._children[module_id].items())
                pending += [(child_id, (*path, name)) for name, child_id in children]
        return paths

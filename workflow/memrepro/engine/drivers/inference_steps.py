"""Detects the steps of a script that does not train: the iterations of its loop of model calls."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from itertools import chain
from traceback import walk_stack
from typing import Any

import torch
from torch.nn import Module

from memrepro.engine.compat.patches import Order, wrap_attribute
from memrepro.engine.compat.torch_internals import disable_torch_function, exclude_from_compilation
from memrepro.engine.drivers.training_lookahead import may_train_later
from memrepro.engine.instrumentation import resource_limits

Function = Callable[..., Any]


class InferenceStepDetector:
    """A step ends before a model is called from a call site at which it has run in this step.

    A model is an outermost module with parameters or buffers, which excludes data transforms.
    """

    def __init__(self, on_setup_end: Callable[[], None], on_step_end: Callable[[], None]) -> None:
        self._on_setup_end, self._on_step_end = on_setup_end, on_step_end
        self._main_thread_id = threading.main_thread().ident
        self.is_in_step = False
        """Whether the current step is one of inference."""
        self._is_in_model = False
        self._step_models_by_site: dict[int, list[weakref.ref[Module]]] = {}
        self._may_train_by_site: dict[int, bool] = {}
        exclude_from_compilation(self._record_call)
        self._patch = wrap_attribute(Module, "__call__", self._wrap_call, Order.STEP_DETECTION)

    def stop_detection(self) -> None:
        self.is_in_step = False
        self._patch.undo()

    def _wrap_call(self, original_call: Function) -> Function:
        @functools.wraps(original_call)
        def call_module(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_in_model or not self._record_call(module):
                return original_call(module, *args, **kwargs)
            self._is_in_model = True
            try:
                return original_call(module, *args, **kwargs)
            finally:
                self._is_in_model = False

        exclude_from_compilation(call_module, recursively=False)
        return call_module

    def _record_call(self, module: Module) -> bool:
        """End the setup or a step if one is due, and return whether `module` is a model."""
        if threading.get_ident() != self._main_thread_id:
            return False
        with disable_torch_function():
            if next(chain(Module.parameters(module), Module.buffers(module)), None) is None:
                return False
        positions = [(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(sys._getframe(2))]
        site = hash(tuple((id(code), offset) for code, offset in positions))
        if site not in self._may_train_by_site:
            with resource_limits.exclude_overhead():
                self._may_train_by_site[site] = may_train_later(positions)
        if self._may_train_by_site[site]:
            return True
        self.is_in_step, models_by_site = True, self._step_models_by_site
        if not models_by_site:
            self._on_setup_end()
        # A model that has been freed was built by an earlier iteration.
        elif any(id(ref()) in (id(module), id(None)) for ref in models_by_site.get(site, ())):
            models_by_site.clear()
            self._on_step_end()
        models_by_site.setdefault(site, []).append(weakref.ref(module))
        return True

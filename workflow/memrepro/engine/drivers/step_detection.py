"""Detects the end of the setup and of each step in a script, which does not mark them."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from memrepro.engine.compat.patches import Order, wrap_attribute
from memrepro.engine.compat.torch_internals import exclude_from_compilation
from memrepro.engine.drivers.inference_steps import InferenceStepDetector

# After this many backward passes with no optimizer, a script is assumed to update weights manually.
MANUAL_UPDATE_BACKWARD_COUNT = 16
Function = Callable[..., Any]


class StepDetector:
    """Its patches last until the process exits."""

    def __init__(self, on_setup_end: Callable[[], None], on_step_end: Callable[[], None]) -> None:
        self._on_setup_end, self._on_step_end = on_setup_end, on_step_end
        self.inference = InferenceStepDetector(on_setup_end, on_step_end)
        self._pending_callback: Callable[[], None] | None = None
        self._forward_hook = ExitStack()
        self._has_optimizer = False
        self._call_depth = self._backward_count = 0
        exclude_from_compilation(self._run_pending_callback)
        wrap_attribute(Optimizer, "__init__", self._wrap_init, Order.STEP_DETECTION)
        wrap_attribute(Optimizer, "profile_hook_step", self._wrap_step_hook, Order.STEP_DETECTION)
        wrap_backward = functools.partial(self._wrap_call, callback=self._count_backward)
        wrap_attribute(torch.autograd, "backward", wrap_backward, Order.STEP_DETECTION)

    def _wrap_init(self, original_init: Function) -> Function:
        @functools.wraps(original_init)
        def init(*args: Any, **kwargs: Any) -> None:
            original_init(*args, **kwargs)
            self._has_optimizer = True
            self.inference.stop_detection()
            self._call_before_next_forward(self._on_setup_end)

        return init

    def _wrap_step_hook(self, add_hooks: Function) -> Function:
        # A step post-hook would run while torch iterates over hooks that the passes then remove.
        return staticmethod(lambda step: self._wrap_call(add_hooks(step), self._on_step_end))

    def _wrap_call(self, function: Function, callback: Callable[[], None]) -> Function:
        """Wrap `function` to call `callback` after each outermost call."""

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            self._run_pending_callback()  # for code that has no modules
            self._call_depth += 1  # an optimizer may wrap another, and may run backward passes
            try:
                result = function(*args, **kwargs)
            finally:
                self._call_depth -= 1
            if not self._call_depth:
                callback()
            return result

        exclude_from_compilation(wrapper, recursively=False)
        exclude_from_compilation(callback)
        return wrapper

    def _count_backward(self) -> None:
        self._backward_count += 1
        self.inference.stop_detection()
        if not self._has_optimizer and self._backward_count >= MANUAL_UPDATE_BACKWARD_COUNT:
            is_first = self._backward_count == MANUAL_UPDATE_BACKWARD_COUNT
            self._call_before_next_forward(self._on_setup_end if is_first else self._on_step_end)

    def _call_before_next_forward(self, callback: Callable[[], None]) -> None:
        self._forward_hook.close()
        self._pending_callback = callback
        handle = register_module_forward_pre_hook(self._run_pending_callback)
        self._forward_hook.enter_context(handle)

    def _run_pending_callback(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and (callback := self._pending_callback):
            self._pending_callback = None
            self._forward_hook.close()
            callback()

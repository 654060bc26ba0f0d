"""The state that the interceptors of a script share, such as which call is the outermost."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.torch_internals import get_tensor_storage_id

from ..values.tracking import ValueTrackingMode
from .iterations import PendingGraphs
from .scheduler import Scheduler

Function = Callable[..., Any]


class CallContext:
    def __init__(self, mode: ValueTrackingMode, scheduler: Scheduler) -> None:
        self._mode, self._scheduler, self._frozen = mode, scheduler, scheduler.frozen
        self.graphs = PendingGraphs()
        self.main_thread_id: int | None = threading.get_ident()
        self.is_observing = self.is_inside = False
        """`is_inside` holds during a call that is recorded as a whole."""
        os.register_at_fork(after_in_child=lambda: setattr(self, "main_thread_id", None))

    def create_wrapper(self, handler: Function) -> Callable[[Function], Function]:
        """`handler(original, ...)` receives the outermost eager calls of the main thread."""

        def decorate(original: Function) -> Function:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if (
                    torch.compiler.is_compiling()
                    or self.is_inside
                    or torch_internals.get_compiler_callback() is not None
                    or not self._is_interceptable()
                ):
                    return original(*args, **kwargs)
                return handler(original, *args, **kwargs)

            torch_internals.exclude_from_compilation(wrapper, recursively=False)
            return wrapper

        return decorate

    def _is_interceptable(self) -> bool:
        is_main_thread = threading.get_ident() == self.main_thread_id
        is_capturing = self._mode.graph_outputs.capture_id
        return is_main_thread and not (is_capturing or torch_internals.is_transforming_code())

    def run_inside(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        was_inside, self.is_inside = self.is_inside, True
        try:
            if self._frozen.is_frozen:
                return torch_internals.call_without_saving(function, args, kwargs)
            return function(*args, **kwargs)
        finally:
            self.is_inside = was_inside

    def run_outside(self, function: Function) -> Any:
        self.is_inside = False
        try:
            return function()
        finally:
            self.is_inside = True

    def track_outputs(self, outputs: list[torch.Tensor], old_ids: set[int | None]) -> None:
        iteration = self._scheduler.iteration
        for tensor in outputs:
            if (storage_id := get_tensor_storage_id(tensor)) and storage_id not in old_ids:
                size_bytes = self._frozen.track_tensor(tensor, storage_id, iteration.site)
                iteration.details.append(size_bytes)
                iteration.created_bytes += size_bytes

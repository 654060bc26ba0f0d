"""Marks the phase `saving`: the calls that serialize a checkpoint."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import Order, intercept_calls
from memrepro.engine.instrumentation import import_hooks
from memrepro.trace.events import AllocationTracer, SavingStarted

# `torch.save` and `save_file` are imported by name, so the functions that they call are wrapped.
_WRITERS = {
    torch.serialization.__name__: torch_internals.CHECKPOINT_WRITER_NAME,
    "safetensors.torch": "serialize_file",
}


@contextmanager
def install_hooks(tracer: AllocationTracer) -> Iterator[None]:
    def write_checkpoint(write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tracer.add_marker(SavingStarted())
        return write(*args, **kwargs)

    def wrap_writer(module_name: str) -> None:
        module, name = sys.modules[module_name], _WRITERS[module_name]
        if is_active and hasattr(module, name):
            hooks.enter_context(intercept_calls(module, name, write_checkpoint, Order.ATTRIBUTION))

    with ExitStack() as hooks:
        is_active = True
        for module_name in _WRITERS:
            import_hooks.call_when_imported(module_name, partial(wrap_writer, module_name))
        try:
            yield
        finally:
            is_active = False

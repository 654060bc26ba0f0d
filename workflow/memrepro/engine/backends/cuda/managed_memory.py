"""Traces the managed memory of bitsandbytes' paged optimizers, which bypasses torch's allocator."""

from collections.abc import Callable
from typing import Any

import torch

from memrepro.engine.compat.patches import Order, intercept_calls
from memrepro.engine.instrumentation import import_hooks


def call_after_allocation(callback: Callable[[int, int], None]) -> None:
    """Pass the address and size of each paged tensor to `callback`. None is ever freed."""

    def allocate(get_paged: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = get_paged(*args, **kwargs)
        callback(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def patch_module(module: object) -> None:
        intercept_calls(module, "get_paged", allocate, Order.TRACER)

    import_hooks.patch_on_import("bitsandbytes.functional", patch_module)

"""The private APIs of torch's CUDA caching allocator."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from memrepro.engine.compat.patches import replace_attribute, wrap_attribute

record_history = torch.cuda.memory._record_memory_history_impl
_memory_snapshot: Any = getattr(torch._C, "_cuda_memorySnapshot", None)  # None in a CPU build


def read_statistics(device_index: int) -> dict[str, dict[str, dict[str, int]]]:
    return torch._C._cuda_memoryStats(device_index)


def call_before_statistics_reset(
    kind: Literal["Peak", "Accumulated"], callback: Callable[[], None]
) -> None:
    def reset(original_reset: Callable[..., None], *args: object) -> None:
        callback()
        original_reset(*args)

    for name in (f"_cuda_reset{kind}MemoryStats", f"_accelerator_reset{kind}Stats"):
        if hasattr(torch._C, name):
            wrap_attribute(torch._C, name, lambda inner: partial(reset, inner))


def call_on_out_of_memory(callback: Callable[[int, int], None]) -> None:
    """Call `callback(limit_bytes, device_free_bytes)` before the allocator raises its error."""
    torch._C._cuda_attach_out_of_memory_observer(  # type: ignore[attr-defined]
        lambda _device, _size, limit_bytes, free_bytes: callback(limit_bytes, free_bytes)
    )


def take_snapshot() -> dict[str, Any]:
    """Return the allocator's own snapshot, bypassing `intercept_history`."""
    snapshot: dict[str, Any] = _memory_snapshot(None)
    return snapshot


def list_segments() -> list[dict[str, Any]]:
    can_omit_traces = "include_traces" in torch.cuda.memory_snapshot.__code__.co_varnames
    segments: list[dict[str, Any]] = (
        _memory_snapshot((0, 0, False)) if can_omit_traces else take_snapshot()  # torch 2.10
    )["segments"]
    return segments


def is_storage_unused(storage_id: int) -> bool:
    """Return whether only its Python object references the storage, and so no tensor."""
    return torch._C._storage_Use_Count(storage_id) == 1


def intercept_history(
    set_settings: Callable[[dict[str, Any]], None], get_snapshot: Callable[[], dict[str, Any]]
) -> None:
    """Redirect `_record_memory_history` and `_snapshot`, however they were imported.

    `set_settings` receives every parameter of `record_history` by name.
    """
    record_legacy_history = torch.cuda.memory._record_memory_history_legacy

    def bind_arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def record(*args: Any, **kwargs: Any) -> None:
        set_settings(bind_arguments(record_history, args, kwargs))

    def record_legacy(*args: Any, **kwargs: Any) -> None:
        legacy = bind_arguments(record_legacy_history, args, kwargs)
        context = "alloc" if legacy.pop("trace_alloc_record_context") else "state"
        record(
            enabled="all" if legacy.pop("enabled") else None,
            context=context if legacy.pop("record_context") else None,
            stacks="all" if legacy.pop("record_context_cpp") else "python",
            max_entries=legacy.pop("trace_alloc_max_entries"),
            **legacy,
        )

    def take_user_snapshot(pool: object) -> Any:
        # `memory_snapshot` passes a pool, and reads only the segments.
        return get_snapshot() if pool is None else _memory_snapshot(pool)

    replace_attribute(torch.cuda.memory, "_record_memory_history_impl", record)
    replace_attribute(torch.cuda.memory, "_record_memory_history_legacy", record_legacy)
    replace_attribute(torch._C, "_cuda_memorySnapshot", take_user_snapshot)


def set_allocator_settings(settings: str) -> None:
    """`settings` has the syntax of PYTORCH_CUDA_ALLOC_CONF."""
    torch._C._accelerator_setAllocatorSettings(settings)

"""Shadows: CPU copies of the GPU tensors whose values are known."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from memrepro.engine.compat.torch_internals import get_tensor_storage_id

from .storages import StorageMap, create_host_storage, create_view, get_layout

# Control flow depends on integers, and on small floats such as a mask, a count or a loss scale.
MAX_INTEGER_BYTES = 2**26
MAX_FLOAT_BYTES = 2**20
# The overhead of an entry in a `StorageMap`, and what a shadow adds, measured with torch 2.16.
_ENTRY_PYTHON_BYTES, _ENTRY_NATIVE_BYTES = 528, 80
_SHADOW_PYTHON_BYTES, _SHADOW_NATIVE_BYTES = 144, 170


@dataclass(slots=True)
class ShadowStorage:
    storage: torch.UntypedStorage
    device_address: int = 0
    is_random: bool = False
    """Whether it derives from random integers, which a real GPU draws differently."""
    size_bytes: int = 0
    live_count: ClassVar[int] = 0
    live_bytes: ClassVar[int] = 0

    def __post_init__(self) -> None:
        self.size_bytes = self.storage.nbytes()
        ShadowStorage.live_count += 1
        ShadowStorage.live_bytes += self.size_bytes

    def __del__(self) -> None:
        ShadowStorage.live_count -= 1
        ShadowStorage.live_bytes -= self.size_bytes


def estimate_overhead_bytes() -> dict[str, int]:
    """Return the host memory that value tracking holds, by `MemoryKind`. `tensors` is exact."""
    entry_count, shadow_count = StorageMap.reference_count, ShadowStorage.live_count
    return {
        "tensors": ShadowStorage.live_bytes,
        "python": _ENTRY_PYTHON_BYTES * entry_count + _SHADOW_PYTHON_BYTES * shadow_count,
        "native": _ENTRY_NATIVE_BYTES * entry_count + _SHADOW_NATIVE_BYTES * shadow_count,
    }


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_trackable(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad or get_tensor_storage_id(tensor) is None:
        return False
    max_bytes = MAX_FLOAT_BYTES if is_float(tensor) else MAX_INTEGER_BYTES
    return tensor.nbytes <= max_bytes and tensor.untyped_storage().nbytes() <= max_bytes


class ShadowTensors:
    """A GPU tensor is known if it has a shadow, and a CPU tensor unless it is marked unknown."""

    def __init__(self) -> None:
        self._shadows: StorageMap[ShadowStorage] = StorageMap()
        self._unknown_on_host: StorageMap[bool] = StorageMap()
        self._random_on_host: StorageMap[bool] = StorageMap()

    def is_known(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda:
            return self._shadows.get(tensor) is not None
        return self._unknown_on_host.get(tensor) is None

    def is_unknown_on_device(self, tensor: torch.Tensor) -> bool:
        """This is the fast path, which nearly every call of torch takes."""
        return tensor.is_cuda and get_tensor_storage_id(tensor) not in self._shadows.entries

    def has_inexact_host_tensors(self) -> bool:
        return bool(self._unknown_on_host.entries or self._random_on_host.entries)

    def is_random(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_cuda:
            return self._random_on_host.get(tensor) is not None
        return (shadow := self._shadows.get(tensor)) is not None and shadow.is_random

    def get_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the known `tensor` as a CPU tensor. Writing to the result changes the shadow."""
        if (shadow := self._shadows.get(tensor)) is None:
            return tensor
        return create_view(shadow.storage, get_layout(tensor))

    def set_value(self, tensor: torch.Tensor, value: torch.Tensor | None, is_random: bool) -> None:
        """Record that `tensor` holds `value`. With None, a new shadow holds zeros."""
        if not tensor.is_cuda:
            if value is not None and value is not tensor:
                tensor.copy_(value)
            if is_random:
                self._random_on_host.put(tensor, True)
            return
        if (shadow := self._shadows.get(tensor)) is None:
            shadow = ShadowStorage(create_host_storage(tensor))
            self._shadows.put(tensor, shadow)
        shadow.device_address = tensor.untyped_storage().data_ptr()  # it moves if it is resized
        shadow.is_random |= is_random
        if value is not None:
            self.get_value(tensor).copy_(value)

    def mark_unknown(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:
            self._shadows.pop(tensor)
        else:
            self._unknown_on_host.put(tensor, True)

    def discard_shadow(self, storage_id: int | None) -> None:
        self._shadows.entries.pop(storage_id, None)

    def find_shadow(
        self, address: int, size_bytes: int, tensors: list[torch.Tensor] | None
    ) -> ShadowStorage | None:
        """Return the shadow of `size_bytes` at `address`, from `tensors` or, if None, from all."""
        # After a storage is resized, another may be at its old address.
        items = self._shadows.list_items() if tensors is None else []
        unmoved = [shadow for key, shadow in items if key.data_ptr() == shadow.device_address]
        for shadow in filter(None, (*unmoved, *map(self._shadows.get, tensors or ()))):
            if 0 <= address - shadow.device_address <= shadow.storage.nbytes() - size_bytes:
                return shadow
        return None


def move_to_host(argument: Any, get_value: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return `argument` with each tensor replaced by `get_value(tensor)`, and the CPU as device."""
    if isinstance(argument, torch.Tensor):
        return get_value(argument)
    if isinstance(argument, torch.device | str) and str(argument).startswith(("cuda", "cpu")):
        return "cpu"
    if isinstance(argument, slice):
        return slice(*move_to_host((argument.start, argument.stop, argument.step), get_value))
    if type(argument) in (list, tuple):
        return type(argument)(move_to_host(item, get_value) for item in argument)
    if type(argument) is dict:
        names = argument.keys() - {"device", "generator", "pin_memory", "non_blocking"}
        return {name: move_to_host(argument[name], get_value) for name in names}
    return argument


@contextmanager
def fork_cpu_rng(seed: int) -> Iterator[None]:
    """Draw the GPU's random numbers on the CPU from `seed`, without advancing its generator."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        torch.set_rng_state(state)

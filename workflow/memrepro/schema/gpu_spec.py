"""The properties of a GPU that a prediction depends on."""

from typing import NamedTuple

from memrepro.common.units import MIB


class MultiprocessorLimits(NamedTuple):
    threads: int
    blocks: int
    shared_kib: int
    block_shared_kib: int


MAX_DEVICE_BYTES = 2 * 10**12  # an allocation must fit one address slot of the CUDA stub


class GpuSpec(NamedTuple):
    name: str
    title: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_cache_kib: int
    memory_mib: int
    context_mib: int
    limits: MultiprocessorLimits
    clocks_mhz: tuple[int, int] = (1500, 1500)

    @property
    def context_bytes(self) -> int:
        return self.context_mib * MIB

    @property
    def free_bytes(self) -> int:
        """The memory that torch can allocate if no other process uses the GPU."""
        return (self.memory_mib - self.context_mib) * MIB

"""The parts of a record that describe a GPU's memory."""

from typing import Literal

from memrepro.schema.data import FrozenModel

FitVerdict = Literal["fits", "may fit", "does not fit"]


class NvmlUsage(FrozenModel):
    """NVML's values at the end of the last step. `reasons` explains each null."""

    process_bytes: int | None = None
    device_used_bytes: int | None = None
    device_reserved_bytes: int | None = None
    device_total_bytes: int | None = None
    other_processes: int | None = None
    """How many other processes held memory on this GPU."""
    reasons: dict[str, str] = {}


class HostMemory(FrozenModel):
    """The host memory of a GPU scenario's main process."""

    peak_bytes: int
    """The maximum of the bytes in CPU tensors, NumPy arrays and pinned blocks together."""
    pinned_bytes: int
    """The maximum that torch's pinned allocator held, with its rounding and its cached blocks."""


class CudaMemory(FrozenModel):
    requested_peak_bytes: int
    allocated_peak_bytes: int
    reserved_peak_bytes: int
    managed_bytes: int | None = None
    """Paged optimizer state. It counts in `peak_bytes`, but not in the values above or in the fit:
    it is outside torch's allocator, and the driver moves it to the host when the GPU is full."""
    capacity_bytes: int | None = None
    """The memory available to torch."""
    fit: FitVerdict | None = None
    """Whether the scenario fits in that capacity. Null if host memory or time ran out, in a leak
    test that did not run out of GPU memory, and for a single rank."""
    nvml: NvmlUsage | None = None
    """Null in a prediction."""

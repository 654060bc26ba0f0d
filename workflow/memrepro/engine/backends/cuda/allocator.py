"""The counters and OOM errors of torch's CUDA caching allocator, on a real or the virtual GPU."""

import re

import torch

from memrepro.common.units import format_bytes
from memrepro.engine.backends.cuda.cuda_history import SharedHistory
from memrepro.engine.compat import cuda_internals
from memrepro.engine.instrumentation import out_of_memory
from memrepro.errors import UserError
from memrepro.host import nvml
from memrepro.schema.gpu import CudaMemory, NvmlUsage
from memrepro.schema.record import RecordFields

_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class CudaAllocator:
    """Initializes CUDA on `device_index`. Its counters ignore resets by the workload."""

    synchronize = staticmethod(torch.cuda.synchronize)

    def __init__(self, device_index: int, is_real: bool) -> None:
        if torch.version.cuda is None:
            raise UserError(f"device is cuda, but torch {torch.__version__} is built without CUDA.")
        if torch.cuda.get_allocator_backend() != "native":
            raise UserError("cudaMallocAsync keeps no exact counts. Use the native CUDA allocator.")
        try:
            torch.cuda.init()
            if device_index >= (device_count := torch.cuda.device_count()):
                raise UserError(f"each rank needs a GPU of its own, and there are {device_count}.")
            torch.cuda.set_device(device_index)
            self._initial_free_bytes, self._total_bytes = torch.cuda.mem_get_info(device_index)
        except RuntimeError as error:
            cause = f"{error}{nvml.format_uvm_hint() if is_real else ''}"
            raise UserError(f"device is cuda, but torch cannot use the GPU: {cause}") from None
        self.device_index, self._is_real = device_index, is_real
        self.history = SharedHistory(device_index)
        self._peaks = dict.fromkeys(("requested_bytes", "allocated_bytes", "reserved_bytes"), 0)
        self._call_count_at_reset = 0
        cuda_internals.call_before_statistics_reset("Peak", self._save_peaks)
        cuda_internals.call_before_statistics_reset("Accumulated", self._save_call_count)
        self._usage_at_failure: dict[str, int] = {}
        cuda_internals.call_on_out_of_memory(self._save_usage_at_failure)

    def _save_usage_at_failure(self, limit_bytes: int, device_free_bytes: int) -> None:
        """By the time that the error is handled, the failing expression's temporaries are freed."""
        reserved_bytes = self._read_statistic("reserved_bytes")["current"]
        self._usage_at_failure = {
            "fragmented_bytes": reserved_bytes - self._read_statistic("allocated_bytes")["current"],
            "free_bytes": max(0, min(device_free_bytes, limit_bytes - reserved_bytes)),
        }

    def read_statistics(self) -> dict[str, dict[str, dict[str, int]]]:
        return cuda_internals.read_statistics(self.device_index)

    def _read_statistic(self, name: str) -> dict[str, int]:
        return self.read_statistics()[name]["all"]

    def _save_peaks(self) -> None:
        for name, peak_bytes in self._peaks.items():
            self._peaks[name] = max(peak_bytes, self._read_statistic(name)["peak"])

    def _save_call_count(self) -> None:
        self._call_count_at_reset = self.count_calls()

    def count_calls(self) -> int:
        """Return the number of allocations plus the number of frees so far."""
        counts = self._read_statistic("allocation")
        return self._call_count_at_reset + counts["allocated"] + counts["freed"]

    def read_free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device_index)[0])

    def _read_nvml_usage(self) -> NvmlUsage | None:
        if not self._is_real:
            return None
        return nvml.read_memory_usage(str(torch.cuda.get_device_properties(self.device_index).uuid))

    def read_pool_usage(self) -> dict[str, int]:
        """`gpu_outside` is what this process allocated without torch, such as by `cudaMalloc`.

        It is 0 if other processes share the GPU and the driver has no per-process usage.
        """
        usage = self._read_nvml_usage() or NvmlUsage()
        reserved_bytes = self._read_statistic("reserved_bytes")["current"]
        if (used_bytes := usage.process_bytes) is None:
            free_bytes, total_bytes = torch.cuda.mem_get_info(self.device_index)
            used_bytes = reserved_bytes if usage.other_processes else total_bytes - free_bytes
        requested_bytes = self._read_statistic("requested_bytes")["current"]
        return {"gpu": requested_bytes, "gpu_outside": used_bytes - reserved_bytes}

    def _get_capacity_bytes(self) -> int:
        """Return the initial free memory, or the allocator's memory fraction if that is less."""
        fraction = torch.cuda.get_per_process_memory_fraction(self.device_index)
        return int(min(self._initial_free_bytes, fraction * self._total_bytes))

    def read_peaks(self) -> CudaMemory:
        self._save_peaks()
        return CudaMemory(
            requested_peak_bytes=self._peaks["requested_bytes"],
            allocated_peak_bytes=self._peaks["allocated_bytes"],
            reserved_peak_bytes=self._peaks["reserved_bytes"],
            # A fraction that was lowered later did not apply to the peak.
            capacity_bytes=max(self._get_capacity_bytes(), self._peaks["reserved_bytes"]),
            nvml=self._read_nvml_usage(),
        )

    def build_out_of_memory_fields(self, error: BaseException) -> RecordFields:
        # torch reports the size only in its message, rounded to two decimals.
        match = re.search(r"Tried to allocate ([\d.]+) (\w+)", str(error))
        size = round(float(match[1]) * _BYTES_PER_UNIT[match[2]]) if match else None
        if match:
            out_of_memory.attach_fields(error, **self._usage_at_failure)
        failure = out_of_memory.describe_failure(error, "cuda", size)
        cause = f"asked for {format_bytes(size)}" if size else f"got {str(error).splitlines()[0]!r}"
        if failure.alive_bytes:
            cause += f" with {format_bytes(failure.alive_bytes)} in use"
        capacity = format_bytes(self._get_capacity_bytes())
        reason = f"the GPU's {capacity} ran out: {failure.line or 'a library'} {cause}"
        return {"status": "oom", "reason": reason, "cuda": self.read_peaks(), "failure": failure}

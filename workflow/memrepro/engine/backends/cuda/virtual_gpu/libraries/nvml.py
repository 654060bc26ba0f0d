"""NVML. On a machine with a GPU, the real one would not know the device that torch queries.

Memory is that of the virtual GPU. Utilization, temperature and power are those of an idle card.
"""

import os
import struct
from ctypes import c_uint

from memrepro.schema.gpu_spec import GpuSpec

from ..stub import calls
from ..stub.calls import Constant, pack_int32, to_int32, write_output
from ..stub.loader import STUB

_INVALID_ARGUMENT, _INSUFFICIENT_SIZE = 2, 7
_MEMORY_CLOCK = 2  # of nvmlClockType_t
_DEVICE_HANDLE = calls.pack_int64(1)
_UUID = b"GPU-00000000-0000-0000-0000-000000000000\0"

library = calls.Library(
    {
        "nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown": calls.NO_OP,
        "nvmlErrorString": Constant(result=calls.UNSUPPORTED_MESSAGE),
        "nvmlDeviceGetCount nvmlDeviceGetCount_v2": Constant({0: pack_int32(1)}),
        "nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetHandleByUUID": Constant({1: _DEVICE_HANDLE}),
        # torch calls the first under its allocator's lock, so it cannot be a Python handler.
        """nvmlDeviceGetComputeRunningProcesses nvmlDeviceGetGraphicsRunningProcesses_v3
        nvmlDeviceGetIndex nvmlDeviceGetMinorNumber nvmlDeviceGetFanSpeed nvmlDeviceGetComputeMode
        nvmlDeviceGetPerformanceState""": Constant({1: pack_int32(0)}),
        """nvmlSystemGetCudaDriverVersion
        nvmlSystemGetCudaDriverVersion_v2""": Constant({0: pack_int32(calls.DRIVER_VERSION)}),
        "nvmlSystemGetDriverVersion": Constant({0: b"580.0\0"}),  # the first for CUDA 13.0
        "nvmlSystemGetNVMLVersion": Constant({0: b"13.580.0\0"}),
        "nvmlDeviceGetUUID": Constant({1: _UUID}),
        "nvmlDeviceGetUtilizationRates nvmlDeviceGetTotalEnergyConsumption": Constant(
            {1: bytes(8)}
        ),
        "nvmlDeviceGetMigMode": Constant({1: pack_int32(0), 2: pack_int32(0)}),
        "nvmlDeviceGetTemperature": Constant({2: pack_int32(30)}),
        "nvmlDeviceGetPowerUsage": Constant({1: pack_int32(30_000)}),  # milliwatts
        """nvmlDeviceGetPowerManagementLimit
        nvmlDeviceGetEnforcedPowerLimit""": Constant({1: pack_int32(300_000)}),
        "nvmlDeviceGetGpuFabricInfoV": Constant({1: bytes(32)}),  # not part of a fabric
        "nvmlDeviceGetNvLinkRemoteDeviceType": calls.UNSUPPORTED,
        "nvmlDeviceGetNvLinkRemotePciInfo_v2": calls.UNSUPPORTED,
    },
    soname="libnvidia-ml.so.1",
)


@library.export("nvmlDeviceGetHandleByIndex")
def nvmlDeviceGetHandleByIndex_v2(index: int, handle: int) -> int:
    write_output(handle, _DEVICE_HANDLE)
    return _INVALID_ARGUMENT if to_int32(index) else 0


class Nvml:
    def __init__(self, gpu: GpuSpec) -> None:
        self._gpu = gpu

    def _read_memory_bytes(self) -> tuple[int, int, int]:
        """Return the total, free and used bytes. The last includes the context."""
        total_bytes = STUB.get_variable("total_bytes").value
        used_bytes = self._gpu.context_bytes + STUB.get_variable("used_bytes").value
        return total_bytes, total_bytes - used_bytes, used_bytes

    @library.export()
    def nvmlDeviceGetMemoryInfo(self, _device: int, memory: int) -> None:
        write_output(memory, struct.pack("3Q", *self._read_memory_bytes()))

    @library.export()
    def nvmlDeviceGetMemoryInfo_v2(self, _device: int, memory: int) -> None:
        total_bytes, free_bytes, used_bytes = self._read_memory_bytes()
        # The first field is the struct's version, and the third is what the driver reserves.
        write_output(memory + 8, struct.pack("4Q", total_bytes, 0, free_bytes, used_bytes))

    @library.export("nvmlDeviceGetComputeRunningProcesses_v2")
    def nvmlDeviceGetComputeRunningProcesses_v3(self, _device: int, count: int, output: int) -> int:
        capacity = c_uint.from_address(count).value
        write_output(count, pack_int32(1))
        if not capacity:
            return _INSUFFICIENT_SIZE
        # The last two fields are MIG instances, and -1 is none.
        write_output(output, struct.pack("IQii", os.getpid(), self._read_memory_bytes()[2], -1, -1))
        return 0

    @library.export()
    def nvmlDeviceGetName(self, _device: int, name: int, size_bytes: int) -> None:
        write_output(name, self._gpu.title.encode()[: to_int32(size_bytes) - 1] + b"\0")

    @library.export()
    def nvmlDeviceGetCudaComputeCapability(self, _device: int, major: int, minor: int) -> None:
        write_output(major, pack_int32(self._gpu.capability[0]))
        write_output(minor, pack_int32(self._gpu.capability[1]))

    @library.export("nvmlDeviceGetMaxClockInfo")
    def nvmlDeviceGetClockInfo(self, _device: int, clock_type: int, megahertz: int) -> None:
        is_memory = to_int32(clock_type) == _MEMORY_CLOCK
        write_output(megahertz, pack_int32(self._gpu.clocks_mhz[is_memory]))

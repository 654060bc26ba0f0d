"""The CUDA runtime API. Its calls for device memory are in stub.c."""

import mmap
import struct
from ctypes import addressof, c_char, string_at

from memrepro.schema.gpu_spec import GpuSpec

from ..stub import calls
from ..stub.calls import Constant, pack_int32, pack_int64, to_int32, write_output
from ..stub.loader import STUB

MEMORY_BUS_BITS = 384  # typical; it affects no allocation
_INVALID_DEVICE = 101
_ERROR_MESSAGES = {
    2: b"out of memory",
    _INVALID_DEVICE: b"invalid device ordinal (there is one virtual GPU)",
}
_FIRST_DEVICE_ADDRESS = 2**62
_PROPERTIES_BYTES = 1008  # in CUDA 13. The struct is larger in 12, and torch zeroes the rest.
# Virtual memory management is on, for expandable segments. Sharing it across machines is off.
_DRIVER_ATTRIBUTES = {102: 1, 103: 1, 110: 0, 128: 0, 132: 0}

library = calls.Library(
    {
        """__cudaRegisterFatBinaryEnd __cudaRegisterFunction __cudaRegisterVar __cudaInitModule
        __cudaUnregisterFatBinary __cudaPushCallConfiguration __cudaPopCallConfiguration
        __cudaLaunchKernel cudaLaunchKernel cudaLaunchKernelExC cudaLaunchCooperativeKernel
        cudaFuncSetAttribute cudaGetLastError cudaPeekAtLastError cudaDeviceSynchronize cudaMemset
        cudaMemsetAsync cudaMemcpy2DAsync cudaMemcpyToSymbol cudaStreamDestroy cudaStreamQuery
        cudaStreamSynchronize cudaStreamWaitEvent
        cudaEventDestroy cudaEventQuery cudaEventRecord cudaEventRecordWithFlags
        cudaEventSynchronize cudaProfilerStart cudaProfilerStop""": calls.NO_OP,
        """__cudaGetKernel cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority
        cudaEventCreate cudaEventCreateWithFlags""": calls.CREATE_HANDLE,
        "__cudaRegisterFatBinary": Constant(result=bytes(8)),
        "cudaGetDeviceCount": Constant({0: pack_int32(1)}),
        "cudaGetDevice": Constant({0: pack_int32(0)}),
        "cudaDriverGetVersion": Constant({0: pack_int32(calls.DRIVER_VERSION)}),
        "cudaDeviceGetStreamPriorityRange": Constant({0: pack_int32(0), 1: pack_int32(-5)}),
        "cudaStreamGetPriority": Constant({1: pack_int32(0)}),
        # One millisecond, so that code which logs a rate does not divide by zero.
        "cudaEventElapsedTime": Constant({0: struct.pack("f", 1)}),
    }
)


# torch may call these three on import, before there is a `Device`.
@library.export()
def cudaGetErrorString(error: int) -> int:
    return STUB.allocate_string(_ERROR_MESSAGES.get(to_int32(error), calls.UNSUPPORTED_MESSAGE))


@library.export()
def cudaGetDriverEntryPoint(symbol: int, function: int, _flags: int, status: int) -> None:
    write_output(function, pack_int64(STUB.get_function_address(string_at(symbol).decode())))
    write_output(status, pack_int32(0))


@library.export()
def cudaGetDriverEntryPointByVersion(
    symbol: int, function: int, _version: int, flags: int, status: int
) -> None:
    cudaGetDriverEntryPoint(symbol, function, flags, status)


def _list_properties(gpu: GpuSpec) -> list[tuple[int, int, str, int, int]]:
    """Return each value, its `cudaDeviceAttr`, its format, and its offsets in CUDA 12 and 13."""
    limits = gpu.limits
    return [
        (48 << 10, 8, "q", 296, 296),  # shared memory of a block
        (1 << 16, 12, "i", 304, 304),  # registers of a block
        (32, 10, "i", 308, 308),  # warp size
        (2**31 - 1, 11, "q", 312, 312),  # maximum pitch
        (1024, 1, "i", 320, 320),  # threads of a block, then along each axis
        (1024, 2, "i", 324, 324),
        (1024, 3, "i", 328, 328),
        (64, 4, "i", 332, 332),
        (2**31 - 1, 5, "i", 336, 336),  # blocks along each axis of a grid
        (65535, 6, "i", 340, 340),
        (65535, 7, "i", 344, 344),
        (1 << 16, 9, "q", 352, 352),  # constant memory
        (gpu.capability[0], 75, "i", 360, 360),
        (gpu.capability[1], 76, "i", 364, 364),
        (gpu.multiprocessors, 16, "i", 388, 384),
        (1, 41, "i", 604, 588),  # unified addressing
        (MEMORY_BUS_BITS, 37, "i", 612, 592),
        (gpu.l2_cache_kib << 10, 38, "i", 616, 596),
        (limits.threads, 39, "i", 624, 604),
        (limits.shared_kib << 10, 81, "q", 640, 624),
        (1 << 16, 82, "i", 648, 632),  # registers of a multiprocessor
        (1, 83, "i", 652, 636),  # managed memory
        (1, 89, "i", 676, 656),  # concurrent access to it
        (1, 95, "i", 688, 668),  # cooperative launch
        (limits.block_shared_kib << 10, 97, "q", 696, 672),
        (limits.blocks, 106, "i", 712, 688),
        ((limits.shared_kib - limits.block_shared_kib) << 10, 111, "q", 720, 696),
    ]


class Device:
    """One `gpu` with `free_bytes` for torch, whose kernels were built for `architecture`."""

    def __init__(self, gpu: GpuSpec, free_bytes: int, architecture: int) -> None:
        self._gpu, self._architecture = gpu, architecture
        self._total_bytes = free_bytes + gpu.context_bytes
        self._attributes = {key: value for value, key, *_ in _list_properties(gpu)}
        self._attributes |= _DRIVER_ATTRIBUTES
        self._attributes |= {13: 1000 * gpu.clocks_mhz[0], 36: 1000 * gpu.clocks_mhz[1]}  # in kHz
        self._pinned: dict[int, tuple[int, mmap.mmap | None]] = {}
        STUB.get_variable("limit_bytes").value = free_bytes
        STUB.get_variable("total_bytes").value = self._total_bytes

    @library.export()
    def cudaSetDevice(self, index: int) -> int:
        return _INVALID_DEVICE if to_int32(index) else 0

    @library.export()
    def cudaGetDeviceProperties(self, properties: int) -> None:
        write_output(properties, self._pack_properties(is_cuda13=True))

    @library.export()
    def cudaGetDeviceProperties_v2(self, properties: int) -> None:
        write_output(properties, self._pack_properties(is_cuda13=False))

    def _pack_properties(self, is_cuda13: bool) -> bytes:
        data = bytearray(_PROPERTIES_BYTES)
        struct.pack_into("256s16x", data, 0, self._gpu.title.encode())
        struct.pack_into("q", data, 288, self._total_bytes)
        for value, _, value_format, *offsets in _list_properties(self._gpu):
            struct.pack_into(value_format, data, offsets[is_cuda13], value)
        return bytes(data)

    @library.export("cuDeviceGetAttribute")
    def cudaDeviceGetAttribute(self, value: int, attribute: int) -> None:
        if (key := to_int32(attribute)) not in self._attributes:
            raise LookupError(f"attribute {key}")
        write_output(value, pack_int32(self._attributes[key]))

    @library.export()
    def cudaFuncGetAttributes(self, attributes: int) -> None:
        # Three sizes, then the thread limit, the register count, and the PTX and binary versions.
        data = bytes(24) + pack_int32(1024, 32, self._architecture, self._architecture)
        write_output(attributes, data.ljust(144, b"\0"))

    @library.export("cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
    def cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        self, block_count: int, _kernel: int, block_size: int
    ) -> None:
        limits = self._gpu.limits
        max_blocks = min(limits.blocks, limits.threads // max(to_int32(block_size), 1))
        write_output(block_count, pack_int32(max(1, max_blocks)))

    @library.export()
    def cudaHostAlloc(self, pointer: int, size_bytes: int) -> None:
        memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
        address = addressof(c_char.from_buffer(memory))
        self._pinned[address] = size_bytes, memory
        write_output(pointer, pack_int64(address))

    @library.export()
    def cudaHostRegister(self, address: int, size_bytes: int) -> None:
        self._pinned[address] = size_bytes, None

    @library.export("cudaHostUnregister")
    def cudaFreeHost(self, address: int) -> None:
        self._pinned.pop(address, None)

    @library.export()
    def cudaPointerGetAttributes(self, attributes: int, address: int) -> None:
        # The fields are the memory type, the device index, and the device and host pointers.
        if address >= _FIRST_DEVICE_ADDRESS:
            fields = 2, 0, address, 0
        elif any(0 <= address - start < size for start, (size, _) in list(self._pinned.items())):
            fields = 1, 0, address, address
        else:
            fields = 0, -2, 0, address
        write_output(attributes, struct.pack("iiQQ", *fields))

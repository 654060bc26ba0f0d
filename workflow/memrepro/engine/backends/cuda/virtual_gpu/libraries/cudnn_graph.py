"""cuDNN's graph API, through which torch runs convolution and attention.

Each call is forwarded to the real cuDNN, which selects the kernels and sizes their workspaces. From
9.8 on it accepts a description of the GPU in place of a handle, which NVIDIA calls "deviceless".
"""

import ctypes
import json
import os
from collections.abc import Callable
from ctypes import addressof, c_char_p, c_int, c_size_t, c_uint64
from functools import cache
from itertools import islice

from memrepro.schema.gpu_spec import GpuSpec

from ..stub import calls, loader
from ..stub.calls import pack_int64, to_int32, write_output

MIN_VERSION = 90800
# Descriptor types, attribute names and attribute types, from cudnn_graph.h.
_ENGINE, _HEURISTICS, _PLAN, _DEVICE = 2, 4, 5, 38
_DEVICE_ATTRIBUTES = {_ENGINE: 1307, _HEURISTICS: 204, _PLAN: 407}
_HANDLE_ATTRIBUTES, _DEVICE_JSON = (400, 800), 2702
_PLAN_CONFIG, _PLAN_WORKSPACE, _CONFIG_WORKSPACE = 401, 402, 303
_HEURISTICS_RESULTS = 202
_CANDIDATE_COUNT = 3  # the leading results of the heuristics, among which a real GPU may choose
_INT64, _DESCRIPTOR, _CHAR = 3, 15, 24
_CUBLASLT_SYMBOLS = (b"cublasLtCreate", b"cublasLtDestroy", b"cublasLtMatmulAlgoGetHeuristic")

library = calls.Library({})


@cache
def _open_cudnn() -> ctypes.CDLL:
    """Return the cuDNN that torch has loaded. Raise `LookupError` if it predates `MIN_VERSION`."""
    try:
        cudnn = ctypes.CDLL("libcudnn.so.9", mode=os.RTLD_NOLOAD)
        if ctypes.CFUNCTYPE(c_size_t)(("cudnnGetVersion", cudnn))() >= MIN_VERSION:
            return cudnn
    except OSError:  # cuDNN 8 has another soname
        pass
    raise LookupError("convolution and attention need a torch with cuDNN 9.8 or later")


@cache
def _get_real_function(name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(c_int, *[c_uint64] * 6)((f"cudnnBackend{name}", _open_cudnn()))


def _call_cudnn(name: str, *arguments: int) -> int:
    return _get_real_function(name)(*arguments, *[0] * (6 - len(arguments)))


def _query_workspace_bytes(config: int) -> int | None:
    """Return None if cuDNN rejects the engine configuration `config`."""
    count, size = c_uint64(), c_uint64()
    query = _CONFIG_WORKSPACE, _INT64, 1, addressof(count), addressof(size)
    return None if _call_cudnn("GetAttribute", config, *query) else size.value


def _redirect_cublaslt_symbols() -> None:
    """cuDNN would find the real cuBLASLt, which has no GPU, and drop the kernels that use it."""
    from memrepro.engine.compat import elf  # it imports NumPy, which the host does not need

    dlsym_type = ctypes.CFUNCTYPE(c_uint64, c_uint64, c_char_p)
    original_dlsym = dlsym_type(("dlsym", ctypes.CDLL(None)))

    def find_symbol(handle: int, name: bytes) -> int:
        if name in _CUBLASLT_SYMBOLS:
            return loader.STUB.get_function_address(name.decode())
        return int(original_dlsym(handle, name))

    directory = loader.find_library_path(_get_real_function("Finalize")).parent
    # If this library needs a symbol that the stub lacks, the error names it. cuDNN's would not.
    ctypes.CDLL(str(directory / "libcudnn_engines_runtime_compiled.so.9"))
    for slot in elf.find_got_slots(directory / "libcudnn_engines_precompiled.so.9", "dlsym"):
        slot.value = elf.retain_callback(dlsym_type(find_symbol))


def _describe_device(gpu: GpuSpec) -> dict[str, object]:
    """Return the fields in which cuDNN serializes a real device, as in openxla/xla pull 41021."""
    limits = gpu.limits
    return {
        "deviceName": gpu.title,
        "deviceVer": 100 * gpu.capability[0] + 10 * gpu.capability[1],
        "driverVer": calls.DRIVER_VERSION,
        "multiProcessorCount": gpu.multiprocessors,
        "totalGlobalMem": gpu.memory_mib << 20,
        "smClockRateKHz": 1000 * gpu.clocks_mhz[0],
        "memClockRateKHz": 1000 * gpu.clocks_mhz[1],
        "memoryBusWidth": 5120,  # an H100's; it affected no kernel choice on any GPU
        "l2CacheSize": gpu.l2_cache_kib << 10,
        "maxCtasPerSM": limits.blocks,
        "maxThreadsPerSM": limits.threads,
        "maxSharedMemoryPerBlockOptin": limits.block_shared_kib << 10,
        "reservedSharedMemoryPerBlock": (limits.shared_kib - limits.block_shared_kib) << 10,
        "maxSharedMemoryPerBlock": 48 << 10,
        "maxRegistersPerSM": 1 << 16,
        "regsPerBlock": 1 << 16,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "warpSize": 32,
        "supportCoopLaunch": 1,
        **dict.fromkeys(["cudaDeviceId", "pciDeviceId", "isTccDriver"], 0),
    }


class CudnnGraph:
    """Plans for `gpu`. When torch first executes a plan, `record_execution` receives the most by
    which another candidate's workspace is larger."""

    def __init__(self, gpu: GpuSpec, record_execution: Callable[[int], None]) -> None:
        self._gpu, self._record_execution = gpu, record_execution
        self._device = c_uint64()
        self._pending_plans: dict[int, int] = {}
        """Workspace bytes by plan. Finalizing a plan may compile a kernel, so that is deferred
        until torch queries another attribute."""
        self._unexecuted_plans: dict[int, int] = {}
        """Workspace bytes by plan."""
        # Workspace bytes for the operation that is being planned.
        self._candidate_sizes: list[int] = []
        self._executed_sizes: list[int] = []

    def _ensure_device_descriptor(self) -> int:
        """Create it on first use, because cuDNN then loads its larger libraries."""
        if not self._device:
            _redirect_cublaslt_symbols()
            text, device = json.dumps(_describe_device(self._gpu)).encode(), c_uint64()
            attribute = _DEVICE_JSON, _CHAR, len(text), loader.STUB.allocate_string(text)
            if (
                _call_cudnn("CreateDescriptor", _DEVICE, addressof(device))
                or _call_cudnn("SetAttribute", device.value, *attribute)
                or _call_cudnn("Finalize", device.value)
            ):
                raise LookupError(f"cuDNN rejects the description of the {self._gpu.title}")
            self._device = device
        return addressof(self._device)

    @library.export()
    def cudnnBackendCreateDescriptor(self, descriptor_type: int, output: int) -> int:
        descriptor_type, device = to_int32(descriptor_type), self._ensure_device_descriptor()
        status = _call_cudnn("CreateDescriptor", descriptor_type, output)
        if status or descriptor_type not in _DEVICE_ATTRIBUTES:
            return status
        attribute = _DEVICE_ATTRIBUTES[descriptor_type], _DESCRIPTOR, 1, device
        return _call_cudnn("SetAttribute", c_uint64.from_address(output).value, *attribute)

    @library.export()
    def cudnnBackendSetAttribute(self, descriptor: int, name: int, *arguments: int) -> int:
        if to_int32(name) in _HANDLE_ATTRIBUTES:
            return 0
        if to_int32(name) == _PLAN_CONFIG:
            size_bytes = _query_workspace_bytes(c_uint64.from_address(arguments[2]).value)
            if size_bytes is not None:
                self._pending_plans[descriptor] = self._unexecuted_plans[descriptor] = size_bytes
        return _call_cudnn("SetAttribute", descriptor, name, *arguments[:3])

    @library.export()
    def cudnnBackendFinalize(self, descriptor: int) -> int:
        return 0 if descriptor in self._pending_plans else _call_cudnn("Finalize", descriptor)

    @library.export()
    def cudnnBackendGetAttribute(self, descriptor: int, name: int, *arguments: int) -> int:
        if descriptor in self._pending_plans:
            if to_int32(name) == _PLAN_WORKSPACE:
                count, values = arguments[2:4]
                write_output(count, pack_int64(1))
                write_output(values, pack_int64(self._pending_plans[descriptor]))
                return 0
            del self._pending_plans[descriptor]
            _call_cudnn("Finalize", descriptor)
        status = _call_cudnn("GetAttribute", descriptor, name, *arguments[:4])
        if to_int32(name) == _HEURISTICS_RESULTS and not status and arguments[1]:
            config_count = min(arguments[1], c_uint64.from_address(arguments[2]).value)
            self._record_candidates((c_uint64 * config_count).from_address(arguments[3])[:])
        return status

    def _record_candidates(self, configs: list[int]) -> None:
        if self._executed_sizes:  # those belong to the previous operation
            self._candidate_sizes, self._executed_sizes = [], []
        if not self._candidate_sizes:  # a second list has the fallback engines
            sizes = (size for size in map(_query_workspace_bytes, configs) if size is not None)
            self._candidate_sizes = list(islice(sizes, _CANDIDATE_COUNT))

    @library.export()
    def cudnnBackendDestroyDescriptor(self, descriptor: int) -> int:
        self._pending_plans.pop(descriptor, None)
        self._unexecuted_plans.pop(descriptor, None)
        return _call_cudnn("DestroyDescriptor", descriptor)

    @library.export()
    def cudnnBackendExecute(self, _handle: int, plan: int) -> None:
        """`cudnn.benchmark` executes several plans for one operation, and any may win."""
        if (size_bytes := self._unexecuted_plans.pop(plan, None)) is not None:
            self._executed_sizes.append(size_bytes)
            max_bytes = max(self._candidate_sizes + self._executed_sizes)
            self._record_execution(max_bytes - min(self._executed_sizes))

"""Replaces Triton's compiler and its C driver. Its launch logic and autotuner run unchanged."""

import math
import re
import subprocess
import sys
import uuid
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch

from memrepro.engine.compat import inductor_internals
from memrepro.engine.compat.patches import replace_attribute
from memrepro.schema.gpu_spec import GpuSpec

from ..libraries.runtime import MEMORY_BUS_BITS
from ..values.tracking import ValueTrackingMode


class UnbuiltKernel:
    """Has the interface of Triton's `CompiledKernel`. A launch computes nothing."""

    function = module = None
    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def __init__(
        self,
        mode: ValueTrackingMode,
        compile_kernel: Any,
        src: Any,
        target: Any = None,
        options: Any = None,
        **_: Any,
    ) -> None:
        self._build = partial(compile_kernel, src, target, options)
        self._mode, self.src, self.name, self.hash = mode, src, src.name, uuid.uuid4().hex
        metadata = {"num_warps": 4, "num_ctas": 1, "shared": 0, "cluster_dims": (1, 1, 1)}
        self.metadata = SimpleNamespace(**metadata | (options or {}) | {"name": self.name})
        self.packed_metadata = ()
        self._written_names: list[str] | None = None

    def count_registers(self) -> int | None:
        """Build the kernel, as only that gives its register count. None if the build fails."""
        try:
            cubin = self._build().metadata_group[f"{self.name[:150]}.cubin"]
            tool = sys.modules["triton"].knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "--dump-resource-usage", cubin], text=True)
            return int(re.findall(r"REG:(\d+)", usage)[0])
        except Exception:
            return None

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def launch_metadata(self, *_: object) -> None:
        """No profiler sees a launch."""

    def run(self, *args: Any) -> None:
        self._launch(args[:3], args[3], args[9:])  # the function, metadata and hooks come between

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, stream=None: self._launch(grid, stream, args)

    def _launch(self, grid: tuple[int, ...], stream: int | None, args: tuple[Any, ...]) -> None:
        if layout := self._scratch_layout:
            size_bytes, alignment = layout
            allocate = sys.modules["triton.runtime._allocation"]._allocator.get()
            allocate(math.prod(grid) * self.metadata.num_ctas * size_bytes, alignment, stream)
        self._invalidate_outputs(args)

    @cached_property
    def _scratch_layout(self) -> tuple[int, int] | None:
        """The bytes and alignment of each program's TMA descriptors, which only a build gives."""
        if not _creates_descriptors(self.src.fn, set()) or not _has_tma():
            return None
        metadata = self._build().metadata
        size_bytes = metadata.global_scratch_size
        return (size_bytes, metadata.global_scratch_align) if size_bytes else None

    def _invalidate_outputs(self, args: tuple[Any, ...]) -> None:
        if self._mode.is_suspended:  # in a compiled graph, which is invalidated as a whole
            return
        arguments = dict(zip(self.src.fn.arg_names, args, strict=False))
        for name, argument in arguments.items():
            tracked = [t for t in _list_tensors(argument) if self._mode.has_value(t)]
            if tracked and (tracked[0] is not argument or self._is_written(name, arguments)):
                self._mode.invalidate_values(tracked)

    def _is_written(self, name: str, arguments: dict[str, Any]) -> bool:
        if self._written_names is None:
            with self._mode.suspend():
                kernel = self.src.fn
                self._written_names = inductor_internals.find_written_arguments(kernel, arguments)
        return name in self._written_names


def _has_tma() -> bool:
    return torch.cuda.get_device_capability() >= (9, 0)


def _creates_descriptors(function: Any, visited_ids: set[int]) -> bool:
    """Search the source of the Triton `function`, and of those that it names."""
    if not isinstance(function, sys.modules["triton"].JITFunction) or id(function) in visited_ids:
        return False
    visited_ids.add(id(function))
    if "make_tensor_descriptor" in function.src:
        return True
    scope = function.get_capture_scope()
    for name in set(re.findall(r"([\w.]+)\(", function.src)):
        root, *attributes = name.split(".")
        callee = scope.get(root)
        for attribute in attributes:
            callee = getattr(callee, attribute, None)
        if _creates_descriptors(callee, visited_ids):
            return True
    return False


def _list_tensors(argument: Any) -> list[torch.Tensor]:
    """Tuples, tensor descriptors and reinterpreted tensors contain the tensors that they pass."""
    if isinstance(argument, torch.Tensor):
        return [argument]
    if isinstance(argument, tuple):
        return [tensor for item in argument for tensor in _list_tensors(item)]
    return _list_tensors(argument.base) if hasattr(argument, "base") else []


def _create_driver_utilities(gpu: GpuSpec) -> SimpleNamespace:
    properties = {
        "max_shared_mem": gpu.limits.block_shared_kib << 10,
        "max_num_regs": 1 << 16,
        "multiprocessor_count": gpu.multiprocessors,
        "warpSize": 32,
        "sm_clock_rate": 1000 * gpu.clocks_mhz[0],
        "mem_clock_rate": 1000 * gpu.clocks_mhz[1],
        "mem_bus_width": MEMORY_BUS_BITS,
    }
    return SimpleNamespace(get_device_properties=lambda _: dict(properties))


def patch_triton(gpu: GpuSpec, mode: ValueTrackingMode, triton: Any) -> None:
    create_kernel = partial(UnbuiltKernel, mode, triton.compile)
    for module in (triton, triton.compiler, triton.compiler.compiler):
        replace_attribute(module, "compile", create_kernel)
    replace_attribute(triton.runtime.cache, "triton_key", str)  # it would hash Triton's binaries
    driver = triton.backends.backends["nvidia"].driver
    driver_module = triton.backends.nvidia.driver
    replace_attribute(driver_module, "CudaUtils", partial(_create_driver_utilities, gpu))
    # Each iteration of a benchmark allocates the same.
    benchmark = partial(triton.testing.do_bench, warmup=0, rep=0)
    replace_attribute(driver, "get_benchmarker", lambda _: benchmark)
    replace_attribute(triton.runtime.Autotuner, "check_disk_cache", _tune_without_cache)


def _tune_without_cache(
    _autotuner: object, _key: object, _configs: object, benchmark: Callable[[], None]
) -> bool:
    benchmark()
    return False

"""Runs one scenario on a GPU of the catalog, over the CUDA stub."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from memrepro.common.units import format_bytes
from memrepro.contract import Skip
from memrepro.engine.compat import torch_internals
from memrepro.engine.instrumentation.out_of_memory import is_oom
from memrepro.errors import UserError
from memrepro.schema.caveat import Caveat
from memrepro.schema.gpu_spec import MAX_DEVICE_BYTES, GpuSpec
from memrepro.schema.options import Options

from .caveats import UNKNOWN_SHAPE, CaveatCollector, PredictionAborted
from .compile.compiler import VirtualCompiler
from .flash_attention import provide_flash_attention
from .libraries import (
    cudnn,
    cudnn_graph,
    cudnn_rnn,
    cufft,
    cusolver,
    cusparse,
    graphs,
    managed,
    nvml,
    runtime,
)
from .stub.loader import STUB
from .values.tracking import ValueTrackingMode

_HUB_KERNELS_VARIABLE = "USE_HUB_KERNELS"
_HUB_KERNELS_CAVEAT = Caveat(
    kind="other kernels",
    direction="either",
    text="lacks the kernels that transformers fetches on a real GPU, unless USE_HUB_KERNELS=NO",
)


def configure_device(gpu: GpuSpec, options: Options, caveats: CaveatCollector) -> None:
    """Make the stub report `gpu`. Call this before torch first queries the device."""
    caveats.loops.spans_steps = options.whole_script
    if int((torch.version.cuda or "0").partition(".")[0]) not in (12, 13):
        raise UserError(
            f"the virtual GPU needs torch built for CUDA 12 or 13, not {torch.__version__}."
        )
    if (free_bytes := options.gpu_memory or gpu.free_bytes) > MAX_DEVICE_BYTES:
        raise UserError(
            f"gpu_memory={free_bytes} bytes exceeds the virtual GPU's maximum of "
            f"{MAX_DEVICE_BYTES} bytes."
        )
    major, minor = gpu.capability
    # A kernel runs on its own architecture, and on later ones of the same major version.
    compatible = set(range(10 * major, 10 * major + minor + 1))
    if not (architectures := compatible.intersection(torch_internals.get_cuda_architectures())):
        raise UserError(f"torch {torch.__version__} has no kernels for the {gpu.title}.")
    legacy_cudnn = cudnn.Cudnn(gpu, caveats)
    STUB.bind_handlers(
        runtime.Device(gpu, free_bytes, max(architectures)),
        managed.ManagedMemory(),
        legacy_cudnn,
        cudnn_rnn.CudnnRnn(legacy_cudnn.tensors, caveats),
        cudnn_graph.CudnnGraph(gpu, partial(_record_cudnn_plan, caveats)),
        cufft.Cufft(caveats),
        cusolver.Cusolver(caveats),
        cusparse.Cusparse(caveats, partial(caveats.record_unknown_value, UNKNOWN_SHAPE)),
        nvml.Nvml(gpu),
    )


def _record_cudnn_plan(caveats: CaveatCollector, bound_bytes: int) -> None:
    description = (
        "arbitrary winners of `cudnn.benchmark`, which picks kernels by their time"
        if torch.backends.cudnn.benchmark
        else "the workspaces that cuDNN plans for such a GPU"
    )
    caveats.record_estimated_workspace(description, bound_bytes)


@contextmanager
def guard_preload() -> Iterator[None]:
    """Wrap an import in the worker. If it fails or needs the device, each scenario repeats it."""
    original_environment = dict(os.environ)
    os.environ.setdefault(_HUB_KERNELS_VARIABLE, "NO")
    with (
        suppress(Exception, PredictionAborted),
        torch_internals.block_cuda_initialization(PredictionAborted),
    ):
        yield
    os.environ.clear()
    os.environ.update(original_environment)


@contextmanager
def _disable_hub_kernels(caveats: CaveatCollector) -> Iterator[None]:
    """On a GPU, transformers fetches compiled kernels for a pretrained model. None can run here."""
    is_set_by_user = _HUB_KERNELS_VARIABLE in os.environ
    os.environ.setdefault(_HUB_KERNELS_VARIABLE, "NO")
    try:
        yield
    finally:
        module = sys.modules.get("transformers.modeling_utils")
        if module and "kernels" in sys.modules and not is_set_by_user:
            models = (o for o in gc.get_objects() if issubclass(type(o), module.PreTrainedModel))
            if any(model.name_or_path for model in models):
                caveats.other_caveats.append(_HUB_KERNELS_CAVEAT)


def track_device_writes(mode: ValueTrackingMode) -> None:
    """Only DDP needs this, and it slows every copy to the device."""
    callback = STUB.create_callback("a write", mode.reads.write_device)
    STUB.get_variable("write_device").value = callback


@contextmanager
def run_on_virtual_gpu(
    gpu: GpuSpec, caveats: CaveatCollector
) -> Iterator[tuple[Callable[[], None], ValueTrackingMode]]:
    """Track values, and raise `Skip` for what the virtual GPU cannot model.

    It yields the function to call after each step, and the mode that tracks values.
    """
    skip_reasons: list[str] = []

    def report_unsupported(call: str) -> None:
        skip_reasons.append(
            f"the virtual GPU does not model {call}, called at {caveats.find_user_line()}. "
            "Measure it instead."
        )

    def end_step() -> None:
        # The workload may have caught the CUDA error, and taken a path that a real run would not.
        if skip_reasons:
            raise PredictionAborted(skip_reasons[0])
        caveats.loops.end_step()

    provide_flash_attention(caveats)
    STUB.report_unsupported = report_unsupported
    mode = ValueTrackingMode(caveats)
    STUB.get_variable("read_device").value = STUB.create_callback("a read", mode.reads.read_device)
    outputs = mode.graph_outputs
    STUB.bind_handlers(graphs.StreamCapture(outputs.set_capture, outputs.invalidate_outputs))
    try:
        with (
            _disable_hub_kernels(caveats),
            VirtualCompiler(gpu, mode, caveats),
            mode.track_values(),
        ):
            yield end_step, mode
    except PredictionAborted as error:
        skip_reasons.append(str(error))
    except Exception as error:
        if not skip_reasons:
            is_result = is_oom(error) or isinstance(error, Skip | UserError)
            if is_result or not (reason := caveats.explain_error(error)):
                raise
            skip_reasons.append(reason)
    if (raw_bytes := STUB.get_variable("used_bytes").value - torch.cuda.memory_reserved()) > 0:
        text = f"leaves out {format_bytes(raw_bytes)} taken with cudaMalloc, past torch's allocator"
        caveats.other_caveats.append(
            Caveat(kind="outside torch", direction="too low", text=text, bound_bytes=raw_bytes)
        )
    if skip_reasons:
        raise Skip(f"cannot predict: {skip_reasons[0]}")

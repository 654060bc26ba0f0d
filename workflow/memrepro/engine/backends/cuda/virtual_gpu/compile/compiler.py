"""Runs the real Dynamo and Inductor, whose generated Python code makes every allocation.

Value tracking is suspended while they compile and while a graph runs. It stays active in the code
between graphs, so a graph break branches and adds caveats as uncompiled code does.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from memrepro.common.files import INDUCTOR_CACHE_MARKER
from memrepro.engine.compat import dynamo_internals, inductor_internals, torch_internals
from memrepro.engine.instrumentation import import_hooks
from memrepro.schema.caveat import Caveat
from memrepro.schema.gpu_spec import GpuSpec

from ..caveats import UNKNOWN_READ, CaveatCollector
from ..values import unknown_scalars
from ..values.tracking import ValueTrackingMode
from .triton_kernels import patch_triton

_VIRTUAL_GPU_PREFIX = f"{Path(__file__).parents[1]}/"
_UNCERTAIN_TUNING_CAVEAT = Caveat(
    kind="other kernels",
    direction="too high",
    text="includes the autotuning of a reduction, which only some CUDA builds of torch do",
)


class VirtualCompiler(ExitStack):
    """Its patches last until the process exits. Its cache is deleted on exit."""

    def __init__(self, gpu: GpuSpec, mode: ValueTrackingMode, caveats: CaveatCollector) -> None:
        super().__init__()
        self._mode, self._caveats = mode, caveats
        patches = inductor_internals.create_patches(
            around_graph=mode.suspend,
            around_constant_folding=lambda: mode,
            around_argument_backup=mode.reads.allow_transfers,
            around_uncertain_tuning=self._track_uncertain_peak,
            around_kernel_trial=self._track_kernel_trial,
            on_padding=self._record_padding,
        )
        patches["triton"] = partial(patch_triton, gpu, mode)
        patches["torch._dynamo"] = self._patch_dynamo
        for name, patch in patches.items():
            import_hooks.patch_on_import(name, patch)

    def _patch_dynamo(self, _: object) -> None:
        dynamo_internals.wrap_compilation(self._prepare_compilation, _VIRTUAL_GPU_PREFIX)
        dynamo_internals.wrap_compiled_graphs(self._mode.compile_graph)
        dynamo_internals.hide_function_mode(self._mode)
        dynamo_internals.substitute_traced_values(self._get_real_value)

    @cached_property
    def _cache_directory(self) -> str:
        prefix = INDUCTOR_CACHE_MARKER.lstrip("/")
        return self.enter_context(tempfile.TemporaryDirectory(prefix=prefix))

    @contextmanager
    def _prepare_compilation(self) -> Iterator[None]:
        """The workload may have changed the settings since the last compilation."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self._cache_directory
        os.environ["TRITON_CACHE_DIR"] = f"{self._cache_directory}/triton"
        inductor_internals.configure_compiler()
        with self._mode.suspend():
            yield

    def _get_real_value(self, value: Any) -> Any:
        """Return what a real run has in place of `value`, which may be one of value tracking's."""
        if issubclass(type(value), unknown_scalars.Unknown):
            self._caveats.record_unknown_value(UNKNOWN_READ)
            return unknown_scalars.get_placeholder(unknown_scalars.restore_integers(value))
        if type(value) is unknown_scalars.MathFunction:
            return value.__wrapped__
        return torch_internals.unwrap_has_torch_function(value)

    @contextmanager
    def _track_uncertain_peak(self) -> Iterator[None]:
        previous_peak_bytes = torch.cuda.max_memory_allocated()
        yield
        if (peak_bytes := torch.cuda.max_memory_allocated()) > previous_peak_bytes:
            self.callback(self._check_uncertain_peak, peak_bytes)

    def _check_uncertain_peak(self, peak_bytes: int) -> None:
        is_final_peak = torch.cuda.max_memory_allocated() <= peak_bytes
        if is_final_peak and _UNCERTAIN_TUNING_CAVEAT not in self._caveats.other_caveats:
            self._caveats.other_caveats.append(_UNCERTAIN_TUNING_CAVEAT)

    @contextmanager
    def _track_kernel_trial(self) -> Iterator[None]:
        """A candidate needs no more temporary memory than the sum of its trial's allocations."""
        start_bytes = _read_cumulative_bytes()
        yield
        description = "the first of the kernels among which torch.compile chooses by timing"
        self._caveats.record_approximate_kernel(description, _read_cumulative_bytes() - start_bytes)

    def _record_padding(self) -> None:
        text = "pads a matrix product, which torch.compile does only where it is timed as faster"
        if all(caveat.text != text for caveat in self._caveats.other_caveats):
            line = self._caveats.find_user_line()
            caveat = Caveat(kind="other kernels", direction="too high", text=text, line=line)
            self._caveats.other_caveats.append(caveat)


def _read_cumulative_bytes() -> int:
    """Return the bytes of all allocations so far, freed ones included."""
    return int(torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["allocated"])

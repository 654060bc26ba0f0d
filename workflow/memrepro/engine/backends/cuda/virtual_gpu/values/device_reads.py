"""Handles the device-to-host copies with which torch sizes results such as `x[mask]`."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.compat import torch_internals
from memrepro.engine.instrumentation.user_code import walk_stack

from ..caveats import MAX_NONZEROS, RANDOM_SIZE, UNKNOWN_READ, UNKNOWN_SHAPE, CaveatCollector
from ..stub.loader import walk_native_stack
from .arguments import list_tensors
from .shadow_tensors import ShadowTensors

# A larger read transfers a result to the host. Zeroing it would only commit its pages.
MAX_ZEROED_BYTES = 2**20
SIZED_BY_VALUES = {*"unique unique_consecutive bincount one_hot repeat_interleave".split()}
_DDP_FILE = "/torch/nn/parallel/distributed.py"
_SERIALIZATION_FILES = ("/torch/storage.py", "/torch/serialization.py")


@dataclass(slots=True)
class TorchCall:
    """A call of torch that is in progress."""

    arguments: Any
    """None if the call is not tracked, and so may read any tensor."""
    returns_reads: bool = False
    """Whether its reads are its result, and so do not affect its own control flow."""
    pending_sizes: list[int] | None = None
    """The values that its next reads receive."""
    caveat_text: str | None = None
    """Why `pending_sizes` may be wrong."""


class DeviceReadHandler(threading.local):
    def __init__(self, shadows: ShadowTensors, caveats: CaveatCollector) -> None:
        self._shadows, self._caveats = shadows, caveats
        self.call = TorchCall(None)
        self.read_count = 0
        self._ddp_writes: dict[tuple[int, int], bytes] = {}

    def run_call(self, call: TorchCall, func: Any, args: Any, kwargs: Any) -> Any:
        outer_call, self.call = self.call, call
        try:
            return func(*args, **kwargs)
        finally:
            self.call = outer_call

    @contextmanager
    def allow_transfers(self) -> Iterator[None]:
        """Add no caveat for reads whose bytes only return to the GPU."""
        outer_call, self.call = self.call, TorchCall([], returns_reads=True)
        try:
            yield
        finally:
            self.call = outer_call

    def write_device(self, address: int, source: int, size_bytes: int) -> None:
        """DDP copies the layout of its buckets to the GPU, from C++, and reads it back."""
        if size_bytes <= MAX_ZEROED_BYTES and _find_caller_filename().endswith(_DDP_FILE):
            self._ddp_writes[address, size_bytes] = ctypes.string_at(source, size_bytes)

    def read_device(self, target: int, address: int, size_bytes: int) -> None:
        """Fill the host's `target` with the known, expected or zero bytes for `address`."""
        call, filename = self.call, _find_caller_filename()
        self.read_count += 1
        data = self._ddp_writes.pop((address, size_bytes), None)
        if data and filename.endswith(_DDP_FILE):
            ctypes.memmove(target, data, size_bytes)
            return
        is_saving = filename.endswith(_SERIALIZATION_FILES)
        with torch_internals.disable_torch_function():
            tensors = None if is_saving or call.arguments is None else list_tensors(call.arguments)
            shadow = self._shadows.find_shadow(address, size_bytes, tensors)
        if shadow:
            offset = address - shadow.device_address
            ctypes.memmove(target, shadow.storage.data_ptr() + offset, size_bytes)
            caveat_text = RANDOM_SIZE if shadow.is_random and not is_saving else None
        elif call.pending_sizes:
            data = call.pending_sizes.pop(0).to_bytes(size_bytes, "little", signed=True)
            ctypes.memmove(target, data, size_bytes)
            caveat_text = call.caveat_text
        else:
            ctypes.memset(target, 0, size_bytes if size_bytes <= MAX_ZEROED_BYTES else 0)
            caveat_text = None if is_saving else UNKNOWN_READ
            if not (is_saving or call.returns_reads) and (status := _find_solver_status()):
                ctypes.memmove(target, status, len(status))
                caveat_text = None
        if caveat_text and not call.returns_reads:
            self._caveats.record_unknown_value(caveat_text)

    def _get_known_value(self, tensor: torch.Tensor, call: TorchCall) -> torch.Tensor | None:
        if not self._shadows.is_known(tensor):
            call.caveat_text = UNKNOWN_SHAPE
            return None
        call.caveat_text = RANDOM_SIZE if self._shadows.is_random(tensor) else None
        return self._shadows.get_value(tensor)

    def run_nonzero(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace the CUDA kernel, which all indexing by a mask calls, in the backward pass too."""
        call = TorchCall([], self.call.returns_reads)
        with torch_internals.disable_torch_function():
            value = self._get_known_value(tensor, call)
            call.pending_sizes = [tensor.numel() if value is None else int(value.count_nonzero())]
            result = tensor.new_empty(0, dtype=torch.long)
            self.run_call(call, torch.nonzero, (tensor,), {"out": result})
        return result

    def run_coalesce(self, kernel: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        """Wrap the `kernel` for sparse COO tensors, which reads the number of distinct indices."""
        call = TorchCall([], self.call.returns_reads)
        with torch_internals.disable_torch_function():
            indices = torch_internals.get_sparse_indices(tensor)
            if indices.shape[1] > 1:
                value = self._get_known_value(indices, call)
                max_count = min(indices.shape[1], tensor.shape[: tensor.sparse_dim()].numel())
                call.pending_sizes = [max_count if value is None else _count_columns(value)]
                call.caveat_text = MAX_NONZEROS if value is None else call.caveat_text
            return self.run_call(call, kernel, (tensor,), {})

    def prepare_sizes(self, call: TorchCall, name: str, args: Any, kwargs: Any) -> None:
        """Set the sizes that the operation `name` of `SIZED_BY_VALUES` will read, in order."""
        first = call.arguments[0]
        size_source = call.arguments[-1] if name == "repeat_interleave" else first
        if not size_source.is_cuda or not size_source.numel():
            return
        value = self._get_known_value(size_source, call)
        if name == "repeat_interleave":
            dim = kwargs.get("dim", args[2] if len(args) > 2 else None)
            slices = first.numel() if dim is None else first.shape[dim]
            total = slices if value is None else int(value.sum()) * slices // value.numel()
            call.pending_sizes = [total, 1]
        elif name == "bincount":
            call.pending_sizes = [0, 0 if value is None else int(value.max())]
        elif name == "one_hot":
            call.pending_sizes = [0 if value is None else int(value.max())]
        elif kwargs.get("dim") is None:
            unique_count = first.numel() if value is None else len(getattr(torch, name)(value))
            call.pending_sizes = [unique_count]


def _count_columns(indices: torch.Tensor) -> int:
    """Return the number of distinct columns. `unique(dim=1)` takes seconds for a million."""
    flat_indices = indices[0]
    for row in indices[1:]:
        flat_indices = flat_indices * (int(row.max()) + 1) + row
    return len(flat_indices.unique())


def _find_solver_status() -> bytes | None:
    """If `torch.linalg` is reading the result of a check, return a first byte that passes it.

    Every input is assumed to be finite, and every factorization to succeed.
    """
    status = None
    for filename, symbol in walk_native_stack():
        if filename == "libtorch_cuda_linalg.so" or "_linalg_check_errors" in symbol:
            return b"\0"
        if re.search(r"linalg_eig(?!h|valsh)", symbol):  # it reads `isfinite(input).all()`
            status = b"\1"
    return status


def _find_caller_filename() -> str:
    """Return the file of the innermost frame outside the engine."""
    files = (file for file, _ in walk_stack(sys._getframe()) if not file.startswith(ENGINE_PREFIX))
    return next(files, "")

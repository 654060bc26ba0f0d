"""Keeps a tensor unknown through `torch.save` and `torch.load`."""

import ctypes
from contextlib import AbstractContextManager
from itertools import islice

import torch

from memrepro.engine.compat import torch_internals

from ..source_analysis.syntax import iter_callers
from .device_reads import MAX_ZEROED_BYTES
from .shadow_tensors import ShadowTensors


class SavedStorages:
    """A loaded storage is unknown if it has the signature of an unknown one that was saved."""

    def __init__(self, shadows: ShadowTensors) -> None:
        self._shadows = shadows
        self._signatures: set[tuple[int, int]] = set()

    def record_storage_access(self, tensor: torch.Tensor) -> None:
        if not self._shadows.is_known(tensor) and _is_in_serialization():
            self._signatures.add(_compute_signature(tensor))

    def skip_unknown_data(self) -> AbstractContextManager[None]:
        """Have `torch.save` leave a hole in its file for each large unknown storage."""
        return torch_internals.skip_saved_records(
            lambda size: size > MAX_ZEROED_BYTES and (size, 0) in self._signatures
        )

    def mark_unknown_if_reloaded(self, tensor: torch.Tensor) -> None:
        is_loaded = bool(self._signatures) and tensor.is_cpu and _is_in_serialization()
        if is_loaded and _compute_signature(tensor) in self._signatures:
            self._shadows.mark_unknown(tensor)


def _is_in_serialization() -> bool:
    callers = islice(iter_callers(), 6)
    return any(frame.f_code.co_filename.endswith("/torch/serialization.py") for frame in callers)


def _compute_signature(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the storage's size in bytes and a hash of what `torch.save` writes for it."""
    with torch_internals.disable_torch_function():
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) > MAX_ZEROED_BYTES:
            return size, 0
        content = ctypes.string_at(storage.data_ptr(), size) if tensor.is_cpu else bytes(size)
    return size, hash(content)

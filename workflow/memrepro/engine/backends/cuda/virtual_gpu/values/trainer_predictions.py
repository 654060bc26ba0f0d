"""Concatenates the logits that transformers' `Trainer` collects on the host, without copying them.

Their values are unknown. Copying them would take quadratic time, and the RAM of the real run.
"""

import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from memrepro.engine.backends.cuda.host_memory import create_placeholders
from memrepro.engine.compat.patches import intercept_calls
from memrepro.engine.instrumentation.import_hooks import patch_on_import

_MIN_UNCOPIED_BYTES = 2**26
_MAP_NORESERVE = 0x4000  # `mmap` has it from Python 3.13


class _SparseBuffer(mmap.mmap):
    """Zeros whose pages are committed only when they are written."""

    placeholders: list[object]


def _concatenate_arrays(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first, second = args[:2]
    is_large = first.nbytes + second.nbytes >= _MIN_UNCOPIED_BYTES
    is_regular = first.ndim == second.ndim > 1 and first.shape[2:] == second.shape[2:]
    if not (is_large and is_regular and first.dtype == second.dtype and first.dtype.kind == "f"):
        return original(*args, **kwargs)
    shape = len(first) + len(second), max(first.shape[1], second.shape[1]), *first.shape[2:]
    size_bytes = math.prod(shape) * first.itemsize
    buffer = _SparseBuffer(-1, size_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    buffer.placeholders = create_placeholders(size_bytes)
    return np.ndarray(shape, first.dtype, buffer)


def patch_trainer_predictions() -> None:
    def patch_module(module: object) -> None:
        intercept_calls(module, "numpy_pad_and_concatenate", _concatenate_arrays)

    patch_on_import("transformers.trainer_pt_utils", patch_module)

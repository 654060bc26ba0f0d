"""Distinguishes a failed allocation from other errors, and reports its size and source line."""

import dis
import errno
import math
import re
import traceback

from memrepro.engine.instrumentation.origins import find_origin, list_frames
from memrepro.engine.instrumentation.user_code import (
    UNKNOWN_LINE,
    find_known_line,
    get_user_filename,
)
from memrepro.schema.data import Device
from memrepro.schema.peak import AllocationFailure, Attribution, CaughtFailure

# torch raises a plain RuntimeError, which a DataLoader may have re-raised from a worker.
_TORCH_OOM_PATTERN = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|^(\w+Error: )?std::bad_alloc$"
    r"|unable to mmap \d+ bytes .*: Cannot allocate memory",
    re.M,
)
_DEVICE_OOM_PATTERN = re.compile(
    r"CUDA (driver )?(error: )?out of memory|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_\w*ALLOC(ATION)?_FAILED"
)
_REQUESTED_BYTES_PATTERN = re.compile(r"(?:tried to allocate|unable to mmap) (\d+) bytes")
_FIELDS_ATTRIBUTE = "_memrepro_failure_fields"


class MemoryLimitExceeded(BaseException):
    """The monitor found that the scenario's resident memory exceeds `memory_limit`."""


def is_host_oom(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return not is_raised_by_user_code(error)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_torch_oom = type(error) is RuntimeError and _TORCH_OOM_PATTERN.search(str(error))
    return isinstance(error, MemoryLimitExceeded) or bool(is_torch_oom)


def is_raised_by_user_code(error: BaseException) -> bool:
    """Whether `error` comes from a `raise` statement in user code, and not from an allocator."""
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    if innermost is None or not get_user_filename(innermost.tb_frame.f_code.co_filename):
        return False
    is_raise = innermost.tb_frame.f_code.co_code[innermost.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and not (error.__context__ and is_host_oom(error.__context__))


def is_device_oom(error: BaseException) -> bool:
    """Whether `error` reports a device OOM, from torch's allocator or an NVIDIA library."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_OOM_PATTERN.search(str(error)))


def is_oom(error: BaseException) -> bool:
    return is_device_oom(error) or is_host_oom(error)


def attach_fields(error: BaseException, **fields: object) -> None:
    """Store fields of `AllocationFailure` on `error`, for `describe_failure`."""
    vars(error).setdefault(_FIELDS_ATTRIBUTE, {}).update(fields)


def attach_attribution(error: BaseException, attribution: Attribution) -> None:
    alive_bytes, step, phase = sum(attribution.parts.values()), attribution.step, attribution.phase
    attach_fields(error, attribution=attribution, alive_bytes=alive_bytes, step=step, phase=phase)


def attach_caught_failure(error: BaseException, asked_bytes: int, line: str, step: int) -> None:
    known_line = None if line == UNKNOWN_LINE else line
    caught = CaughtFailure(asked_bytes=asked_bytes, line=known_line, step=step or None)
    attach_fields(error, caught=caught)


def describe_failure(
    error: BaseException, device: Device, asked_bytes: int | None = None
) -> AllocationFailure:
    """Describe `error`. It has an attribution only if it propagated through the peak pass."""
    if match := _REQUESTED_BYTES_PATTERN.search(str(error)):
        asked_bytes = int(match[1])
    elif hasattr(error, "shape") and hasattr(error, "dtype"):  # NumPy's
        asked_bytes = math.prod(error.shape) * error.dtype.itemsize
    frames = list_frames(traceback.walk_tb(error.__traceback__))[::-1]
    return AllocationFailure(
        device=device,
        asked_bytes=asked_bytes,
        line=find_known_line(frame[:2] for frame in frames),
        function=find_origin(frames).function,
        **vars(error).get(_FIELDS_ATTRIBUTE, {}),
    )

"""cuFFT. Only a real device can size its workspace, so that is empty and has a caveat."""

import math
from ctypes import c_int64

from ..stub import calls
from .workspaces import CUDA_ELEMENT_BYTES, WorkspaceRecorder

_MAX_COPIES = 8  # cuFFT's manual gives this worst case, in complex copies of the data

library = calls.Library(
    {
        "cufftCreate": calls.Constant({0: calls.pack_int32(1)}),
        "cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea": calls.NO_OP,
        "cufftXtExec": calls.NO_OP,
    }
)


class Cufft:
    def __init__(self, recorder: WorkspaceRecorder) -> None:
        self._recorder = recorder

    @library.export()
    def cufftXtMakePlanMany(self, _plan: int, rank: int, shape: int, *arguments: int) -> None:
        batch_size, size, complex_type = arguments[8:11]
        element_count = batch_size * math.prod((c_int64 * calls.to_int32(rank)).from_address(shape))
        data_bytes = element_count * CUDA_ELEMENT_BYTES[calls.to_int32(complex_type)]
        self._recorder.record_unknown_workspace("cuFFT's workspace", _MAX_COPIES * data_bytes)
        calls.write_output(size, calls.pack_int64(0))

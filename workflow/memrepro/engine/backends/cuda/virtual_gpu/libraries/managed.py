"""The CUDA runtime's managed memory. The driver can page it out, so it takes no device memory."""

import mmap
import sys
import traceback
from ctypes import addressof, c_char

from ..stub import calls
from ..stub.calls import pack_int64, write_output

library = calls.Library(
    {"cudaMemAdvise cudaMemAdvise_v2 cudaMemPrefetchAsync cudaMemPrefetchAsync_v2": calls.NO_OP}
)


class ManagedMemory:
    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    @library.export()
    def cudaMallocManaged(self, pointer: int, size_bytes: int) -> None:
        """The host may access it, so it has a mapping, whose untouched pages cost nothing."""
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if "get_paged" not in callers:  # the tracer would leave it out of the peak
            raise LookupError("except for bitsandbytes' paged tensors")
        self._mappings.append(mapping := mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE))
        write_output(pointer, pack_int64(addressof(c_char.from_buffer(mapping))))

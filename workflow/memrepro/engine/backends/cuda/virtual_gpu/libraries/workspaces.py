"""The interface through which a library's handlers report a workspace of uncertain size."""

from typing import Protocol

from memrepro.common.units import MIB

FIXED_BOUND_BYTES = 4 * MIB
"""Added to a bound, for counters, alignment and buffers whose size does not depend on the input."""
CUDA_ELEMENT_BYTES = {0: 4, 1: 8, 2: 2, 3: 1, 4: 8, 5: 16, 6: 4, 10: 4, 14: 2, 15: 4}
"""By cudaDataType."""


class WorkspaceRecorder(Protocol):
    def record_unknown_workspace(self, description: str, bound_bytes: int) -> None:
        """A workspace was reported as empty, and a real one has at most `bound_bytes`."""

    def record_estimated_workspace(self, description: str, bound_bytes: int) -> None:
        """A workspace was estimated, and a real one is at most `bound_bytes` larger."""

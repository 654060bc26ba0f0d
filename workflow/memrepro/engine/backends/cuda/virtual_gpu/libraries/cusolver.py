"""cuSOLVER's dense routines, which serve `torch.linalg`.

Only a real device can size their workspaces, so each is empty and has a caveat with an upper bound.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from memrepro.common.units import MIB

from ..stub import calls
from ..stub.calls import pack_int32, pack_int64, to_int32, write_output
from .workspaces import CUDA_ELEMENT_BYTES, FIXED_BOUND_BYTES, WorkspaceRecorder

_PREFIX_BYTES = {"S": 4, "D": 8, "C": 8, "Z": 16}
_PANEL_WIDTH = 256  # a blocked algorithm keeps a panel of this many rows and one of columns
# A factorization may hold a transposed copy of its matrix, and a block of updates.
_FACTORIZATION = 2
# An eigenvalue or singular value solver holds up to two sets of vectors and a working copy of the
# matrix, each with a second buffer for its updates.
_DECOMPOSITION = 6


class _SizeQuery(NamedTuple):
    """The signature of a routine's `_bufferSize` call. All but `copy_count` and `matrix_bytes` are
    argument indices."""

    copy_count: int
    """The bound, in copies of a matrix."""
    rows: int
    columns: int
    output: int
    """A count of elements; with `data_type`, device bytes, and the next argument is host bytes."""
    data_type: int | None = None
    """Present in the 64-bit API, whose names have the prefix X."""
    batch_size: int | None = None
    is_economical: int | None = None
    """If this argument is false, the singular vectors are square matrices."""
    matrix_bytes: int = 0
    """Added to the bound for each matrix of a batch."""


_SIZE_QUERIES = {
    "getrf geqrf": _SizeQuery(_FACTORIZATION, 1, 2, 5),
    "potrf": _SizeQuery(_FACTORIZATION, 2, 2, 5),
    "sytrf": _SizeQuery(_FACTORIZATION, 1, 1, 4),
    "orgqr ungqr": _SizeQuery(_FACTORIZATION, 1, 2, 7),
    "ormqr unmqr": _SizeQuery(_FACTORIZATION, 3, 4, 11),
    "gesvd": _SizeQuery(_DECOMPOSITION, 1, 2, 3),
    "gesvdj": _SizeQuery(_DECOMPOSITION, 3, 4, 12, is_economical=2),
    "gesvdjBatched": _SizeQuery(_DECOMPOSITION, 2, 3, 11, batch_size=13),
    "gesvdaStridedBatched": _SizeQuery(_DECOMPOSITION, 3, 4, 16, batch_size=17),
    "syevd heevd syevj heevj": _SizeQuery(_DECOMPOSITION, 3, 3, 7),
    "syevjBatched heevjBatched": _SizeQuery(_DECOMPOSITION, 3, 3, 7, batch_size=9),
    "Xgeqrf": _SizeQuery(_FACTORIZATION, 2, 3, 10, data_type=4),
    "Xpotrf": _SizeQuery(_FACTORIZATION, 3, 3, 8, data_type=4),
    "Xsytrs": _SizeQuery(_FACTORIZATION, 2, 3, 11, data_type=4),
    "Xsyevd": _SizeQuery(_DECOMPOSITION, 4, 4, 11, data_type=5),
    "Xgeev": _SizeQuery(2 * _DECOMPOSITION, 4, 4, 17, data_type=5),  # its vectors are complex
    # Each matrix may get the fixed-size buffers of an unbatched call.
    "XsyevBatched": _SizeQuery(_DECOMPOSITION, 4, 4, 11, 5, batch_size=13, matrix_bytes=2 * MIB),
}


def _expand_names(routines: str) -> list[str]:
    """Some of the combinations do not exist in cuSOLVER, and exporting them is harmless."""
    return [
        f"cusolverDn{prefix}{routine}"
        for routine in routines.split()
        for prefix in ([""] if routine.startswith("X") else _PREFIX_BYTES)
    ]


_QUERIES_BY_CALL = {
    f"{name}_bufferSize": query
    for routines, query in _SIZE_QUERIES.items()
    for name in _expand_names(routines)
}
_ROUTINES = " ".join([*_SIZE_QUERIES, "getrs potrs potrfBatched potrsBatched Xpotrs"])

library = calls.Library(
    {
        " ".join(_expand_names(_ROUTINES)): calls.NO_OP,
        """cusolverDnCreate cusolverDnCreateParams cusolverDnCreateGesvdjInfo
        cusolverDnCreateSyevjInfo""": calls.CREATE_HANDLE,
        """cusolverDnDestroy cusolverDnDestroyParams cusolverDnDestroyGesvdjInfo
        cusolverDnDestroySyevjInfo cusolverDnSetStream cusolverDnXgesvdjSetMaxSweeps
        cusolverDnXgesvdjSetSortEig cusolverDnXgesvdjSetTolerance""": calls.NO_OP,
        **{name: calls.Handler(name) for name in _QUERIES_BY_CALL},
    }
)


def _bound_workspace_bytes(query: _SizeQuery, element_bytes: int, arguments: Sequence[int]) -> int:
    rows, columns = to_int32(arguments[query.rows]), to_int32(arguments[query.columns])
    if query.is_economical and not to_int32(arguments[query.is_economical]):
        matrix_size = (rows**2 + columns**2) // 2
    else:
        matrix_size = rows * columns
    batch_size = to_int32(arguments[query.batch_size]) if query.batch_size else 1
    matrix_bytes = query.copy_count * matrix_size * element_bytes + query.matrix_bytes
    panel_bytes = min(_PANEL_WIDTH, rows, columns) * (rows + columns) * element_bytes
    return FIXED_BOUND_BYTES + batch_size * (matrix_bytes + panel_bytes)


class Cusolver:
    def __init__(self, recorder: WorkspaceRecorder) -> None:
        self._recorder = recorder
        for name in _QUERIES_BY_CALL:
            setattr(self, name, partial(self._size_workspace, name))

    def _size_workspace(self, name: str, *arguments: int) -> None:
        query = _QUERIES_BY_CALL[name]
        if query.data_type:
            element_bytes = CUDA_ELEMENT_BYTES[to_int32(arguments[query.data_type])]
            write_output(arguments[query.output], pack_int64(0))
            write_output(arguments[query.output + 1], pack_int64(0))
        else:
            element_bytes = _PREFIX_BYTES[name.removeprefix("cusolverDn")[0]]
            write_output(arguments[query.output], pack_int32(0))
        bound_bytes = _bound_workspace_bytes(query, element_bytes, arguments)
        self._recorder.record_unknown_workspace("cuSOLVER's workspace", bound_bytes)

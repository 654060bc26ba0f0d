"""cuSPARSE. Only a real device can size its workspaces, so each is empty and has a caveat.

A bound allows a sorted or transposed copy of each sparse operand, and a copy of each dense one.
"""

from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from ..stub import calls
from ..stub.calls import pack_int32, pack_int64, to_int32, write_output
from .cublas import expand_dtypes
from .workspaces import CUDA_ELEMENT_BYTES, FIXED_BOUND_BYTES, WorkspaceRecorder

_INDEX_BYTES = 3 * 8  # of a nonzero: its row, its column and its index in a permutation
_MAX_ELEMENT_BYTES = max(CUDA_ELEMENT_BYTES.values())

library = calls.Library(
    {
        """cusparseCreate cusparseCreateMatDescr cusparseSpGEMM_createDescr cusparseSpSM_createDescr
        cusparseSpSV_createDescr""": calls.CREATE_HANDLE,
        expand_dtypes("cusparse", "bsrmm bsrmv csrgeam2"): calls.NO_OP,
        """cusparseDestroy cusparseSetStream cusparseSetPointerMode cusparseDestroyMatDescr
        cusparseSetMatDiagType cusparseSetMatFillMode cusparseSetMatIndexBase cusparseSetMatType
        cusparseSpMatSetAttribute cusparseCsrSetPointers cusparseCreateIdentityPermutation
        cusparseXcoo2csr cusparseXcsr2coo cusparseXcoosortByRow cusparseXcsrsort cusparseSpMM
        cusparseSpMV cusparseSDDMM cusparseSDDMM_preprocess cusparseSpGEMM_copy
        cusparseSpGEMM_destroyDescr cusparseSpSM_analysis cusparseSpSM_solve
        cusparseSpSM_destroyDescr cusparseSpSV_analysis cusparseSpSV_solve
        cusparseSpSV_destroyDescr""": calls.NO_OP,
        # Triangular solves with blocks, and the 2:4 sparsity of cuSPARSELt.
        "cusparseCreateBsrsm2Info cusparseCreateBsrsv2Info cusparseLtInit": calls.UNSUPPORTED,
    }
)


class _Matrix(NamedTuple):
    rows: int
    columns: int
    entry_count: int
    entry_bytes: int
    batch_size: int = 1

    @property
    def size_bytes(self) -> int:
        return self.batch_size * self.entry_count * self.entry_bytes


def _describe_sparse(rows: int, columns: int, nonzero_count: int, data_type: int) -> _Matrix:
    entry_bytes = _INDEX_BYTES + CUDA_ELEMENT_BYTES[to_int32(data_type)]
    return _Matrix(rows, columns, nonzero_count, entry_bytes)


class Cusparse:
    """`record_unknown_shape` is called when a result's number of nonzeros is assumed."""

    def __init__(self, recorder: WorkspaceRecorder, record_unknown_shape: Callable[[], None]):
        self._recorder, self._record_unknown_shape = recorder, record_unknown_shape
        self._handles = count(1)
        self._matrices: dict[int, _Matrix] = {}

    def _create_descriptor(self, output: int, matrix: _Matrix) -> None:
        self._matrices[handle := next(self._handles)] = matrix
        write_output(output, pack_int64(handle))

    def _write_unknown_size(self, output: int, bound_bytes: int) -> None:
        bound_bytes += FIXED_BOUND_BYTES
        self._recorder.record_unknown_workspace("cuSPARSE's workspace", bound_bytes)
        write_output(output, pack_int64(0))

    def _sum_operand_bytes(self, descriptors: Iterable[int]) -> int:
        return sum(self._matrices[descriptor].size_bytes for descriptor in descriptors)

    @library.export()
    def cusparseCreateCoo(self, output: int, *arguments: int) -> None:
        rows, columns, nonzero_count = arguments[:3]
        self._create_descriptor(
            output, _describe_sparse(rows, columns, nonzero_count, arguments[8])
        )

    @library.export()
    def cusparseCreateCsr(self, output: int, *arguments: int) -> None:
        rows, columns, nonzero_count = arguments[:3]
        self._create_descriptor(
            output, _describe_sparse(rows, columns, nonzero_count, arguments[9])
        )

    @library.export()
    def cusparseCreateDnMat(self, output: int, rows: int, columns: int, *arguments: int) -> None:
        element_bytes = CUDA_ELEMENT_BYTES[to_int32(arguments[2])]
        self._create_descriptor(output, _Matrix(rows, columns, rows * columns, element_bytes))

    @library.export()
    def cusparseCreateDnVec(self, output: int, size: int, _values: int, data_type: int) -> None:
        element_bytes = CUDA_ELEMENT_BYTES[to_int32(data_type)]
        self._create_descriptor(output, _Matrix(size, 1, size, element_bytes))

    @library.export("cusparseCsrSetStridedBatch", "cusparseCooSetStridedBatch")
    def cusparseDnMatSetStridedBatch(self, descriptor: int, batch_size: int) -> None:
        matrix = self._matrices[descriptor]
        self._matrices[descriptor] = matrix._replace(batch_size=to_int32(batch_size))

    @library.export("cusparseDestroyDnMat", "cusparseDestroyDnVec")
    def cusparseDestroySpMat(self, descriptor: int) -> None:
        self._matrices.pop(descriptor, None)

    @library.export()
    def cusparseSpMatGetSize(self, descriptor: int, rows: int, columns: int, nonzeros: int) -> None:
        matrix = self._matrices[descriptor]
        write_output(rows, pack_int64(matrix.rows))
        write_output(columns, pack_int64(matrix.columns))
        write_output(nonzeros, pack_int64(matrix.entry_count))

    @library.export("cusparseSDDMM_bufferSize")
    def cusparseSpMM_bufferSize(self, *arguments: int) -> None:
        operands = arguments[4], arguments[5], arguments[7]
        self._write_unknown_size(arguments[10], self._sum_operand_bytes(operands))

    @library.export()
    def cusparseSpSM_bufferSize(self, *arguments: int) -> None:
        self._write_unknown_size(arguments[10], self._sum_operand_bytes(arguments[4:7]))

    @library.export()
    def cusparseSpMV_bufferSize(self, *arguments: int) -> None:
        operands = arguments[3], arguments[4], arguments[6]
        self._write_unknown_size(arguments[9], self._sum_operand_bytes(operands))

    @library.export()
    def cusparseSpSV_bufferSize(self, *arguments: int) -> None:
        self._write_unknown_size(arguments[9], self._sum_operand_bytes(arguments[3:6]))

    @library.export("cusparseXcsrsort_bufferSizeExt")
    def cusparseXcoosort_bufferSizeExt(self, *arguments: int) -> None:
        self._write_unknown_size(arguments[6], to_int32(arguments[3]) * _INDEX_BYTES)

    @library.export(*expand_dtypes("cusparse", "csrgeam2_bufferSizeExt").split())
    def cusparseXcsrgeam2_bufferSizeExt(self, *arguments: int) -> None:
        nonzero_count = to_int32(arguments[5]) + to_int32(arguments[11])
        self._write_unknown_size(arguments[19], nonzero_count * (_INDEX_BYTES + _MAX_ELEMENT_BYTES))

    @library.export()
    def cusparseXcsrgeam2Nnz(self, *arguments: int) -> None:
        """A sum is assumed to have the nonzeros of both operands, with no overlap."""
        rows, columns, left_count, right_count = (to_int32(arguments[i]) for i in (1, 2, 4, 8))
        self._record_unknown_shape()
        write_output(arguments[13], pack_int32(min(left_count + right_count, rows * columns)))

    @library.export("cusparseSpGEMM_workEstimation")
    def cusparseSpGEMM_compute(self, *arguments: int) -> None:
        """Nonzeros are assumed to be spread evenly, and each product of two to give a new one."""
        left, right, result = (self._matrices[arguments[index]] for index in (4, 5, 7))
        product_count = left.entry_count * right.entry_count // max(left.columns, 1)
        entry_count = min(product_count, result.rows * result.columns)
        self._matrices[arguments[7]] = result._replace(entry_count=entry_count)
        self._record_unknown_shape()
        # Both calls have a workspace, and the two are live together.
        self._write_unknown_size(arguments[11], 2 * product_count * result.entry_bytes)

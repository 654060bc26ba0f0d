"""cuBLAS and cuBLASLt. torch allocates their workspaces, so no call takes device memory."""

from ..stub import calls
from ..stub.calls import Constant, pack_int32


def expand_dtypes(prefix: str, routines: str) -> str:
    return " ".join(f"{prefix}{dtype}{name}" for dtype in "SDCZ" for name in routines.split())


library = calls.Library(
    {
        expand_dtypes("cublas", "gemm_v2 gemv_v2 gemmBatched gemmStridedBatched"): calls.NO_OP,
        expand_dtypes("cublas", "trsm_v2 trsmBatched getrfBatched"): calls.NO_OP,
        # These three report invalid arguments through a host pointer.
        expand_dtypes("cublas", "geqrfBatched"): Constant({6: pack_int32(0)}),
        expand_dtypes("cublas", "gelsBatched getrsBatched"): Constant({9: pack_int32(0)}),
        """cublasGemmEx cublasSgemmEx cublasGemmStridedBatchedEx cublasDotEx cublasSdot_v2
        cublasDdot_v2 cublasCdotc_v2 cublasCdotu_v2 cublasZdotc_v2 cublasZdotu_v2 cublasDestroy_v2
        cublasSetStream_v2 cublasSetWorkspace_v2 cublasSetMathMode cublasSetPointerMode_v2
        cublasSetSmCountTarget cublasLtMatmul cublasLtDestroy cublasLtMatmulDescDestroy
        cublasLtMatmulDescSetAttribute cublasLtMatmulPreferenceDestroy cublasLtMatrixLayoutDestroy
        cublasLtMatmulPreferenceSetAttribute cublasLtMatrixLayoutSetAttribute""": calls.NO_OP,
        """cublasCreate_v2 cublasLtCreate cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate
        cublasLtMatrixLayoutCreate""": calls.CREATE_HANDLE,
        "cublasGetMathMode cublasGetPointerMode_v2": Constant({1: pack_int32(0)}),
        "cublasLtMatmulAlgoGetHeuristic": Constant({8: bytes(96), 9: pack_int32(1)}),
    }
)

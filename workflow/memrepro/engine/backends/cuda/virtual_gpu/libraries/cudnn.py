"""cuDNN's legacy API for batch norm, dropout and the CTC loss.

Only a real device can size their workspaces, so each is empty and has a caveat with an upper bound.
"""

import math
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

from memrepro.schema.gpu_spec import GpuSpec

from ..stub import calls
from ..stub.calls import pack_int32, pack_int64, to_int32, write_output
from .workspaces import FIXED_BOUND_BYTES, WorkspaceRecorder

ELEMENT_BYTES = {0: 4, 1: 8, 2: 2, 9: 2}  # by cudnnDataType_t
_SPATIAL_PERSISTENT = 2  # the cudnnBatchNormMode_t that torch uses for channels last
_MAX_CTC_STATES = 2 * 255 + 1  # cuDNN takes up to 255 labels, with a blank on each side of each
_RNG_STATE_BYTES = 64  # the largest of cuRAND's per-thread generators, Philox
_DESCRIPTORS = "Activation CTCLoss Filter SpatialTransformer".split()

library = calls.Library(
    {
        **{f"cudnnCreate{name}Descriptor": calls.CREATE_HANDLE for name in _DESCRIPTORS},
        **{f"cudnnDestroy{name}Descriptor": calls.NO_OP for name in _DESCRIPTORS},
        "cudnnCreate cudnnCreateTensorDescriptor": calls.CREATE_HANDLE,
        "cudnnGetStream": calls.Constant({1: pack_int64(0)}),
        "cudnnGetErrorString": calls.Constant(result=calls.UNSUPPORTED_MESSAGE),
        # The reserve serves a fused activation or addition, and torch fuses neither.
        "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": calls.Constant({5: pack_int64(0)}),
        """cudnnDestroy cudnnSetStream cudnnBatchNormalizationForwardInference cudnnCTCLoss
        cudnnBatchNormalizationForwardTrainingEx cudnnBatchNormalizationBackwardEx cudnnCTCLoss_v8
        cudnnSetActivationDescriptor cudnnSetCTCLossDescriptorEx cudnnSetCTCLossDescriptor_v9
        cudnnSetFilterNdDescriptor cudnnSetSpatialTransformerNdDescriptor
        cudnnSpatialTfGridGeneratorForward cudnnSpatialTfGridGeneratorBackward
        cudnnSpatialTfSamplerForward cudnnSpatialTfSamplerBackward""": calls.NO_OP,
        # Only convolution through the API of cuDNN 7 and quantized pooling call these.
        "cudnnCreateConvolutionDescriptor cudnnCreatePoolingDescriptor": calls.UNSUPPORTED,
    }
)


class TensorDescriptor(NamedTuple):
    data_type: int
    shape: Sequence[int]


class Cudnn:
    def __init__(self, gpu: GpuSpec, recorder: WorkspaceRecorder) -> None:
        self._gpu, self._recorder = gpu, recorder
        self.tensors: dict[int, TensorDescriptor] = {}
        """By the descriptor's handle."""

    def _write_unknown_size(self, address: int, description: str, bound_bytes: int) -> None:
        self._recorder.record_unknown_workspace(f"cuDNN's {description}", bound_bytes)
        write_output(address, pack_int64(0))

    @library.export()
    def cudnnSetTensorNdDescriptor(
        self, descriptor: int, dtype: int, ndim: int, shape: int
    ) -> None:
        sizes = (c_int * to_int32(ndim)).from_address(shape)[:]
        self.tensors[descriptor] = TensorDescriptor(to_int32(dtype), sizes)

    @library.export()
    def cudnnGetTensorNdDescriptor(
        self, descriptor: int, _max_ndim: int, dtype: int, ndim: int, shape: int, strides: int
    ) -> None:
        data_type, sizes = self.tensors[descriptor]
        write_output(dtype, pack_int32(data_type))
        write_output(ndim, pack_int32(len(sizes)))
        write_output(shape, pack_int32(*sizes))
        write_output(strides, pack_int32(*(math.prod(sizes[i + 1 :]) for i in range(len(sizes)))))

    @library.export()
    def cudnnDestroyTensorDescriptor(self, descriptor: int) -> None:
        self.tensors.pop(descriptor, None)

    def _size_batch_norm(self, arguments: Sequence[int], output: int, operand_count: int) -> None:
        """The bound is two float sums per channel and resident block of 256 threads.

        For channels last, it adds a copy of each of the `operand_count` activation tensors.
        """
        data_type, shape = self.tensors[arguments[3]]
        block_count = self._gpu.multiprocessors * self._gpu.limits.threads // 256
        bound_bytes = FIXED_BOUND_BYTES + 2 * 4 * shape[1] * block_count
        if to_int32(arguments[1]) == _SPATIAL_PERSISTENT:
            bound_bytes += operand_count * math.prod(shape) * ELEMENT_BYTES[data_type]
        self._write_unknown_size(output, "workspace for batch norm", bound_bytes)

    @library.export()
    def cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(self, *arguments: int) -> None:
        self._size_batch_norm(arguments, arguments[8], operand_count=2)

    @library.export()
    def cudnnGetBatchNormalizationBackwardExWorkspaceSize(self, *arguments: int) -> None:
        self._size_batch_norm(arguments, arguments[10], operand_count=3)

    def _size_ctc_loss(self, probabilities: int, output: int) -> None:
        """The bound is the forward and backward variables, the softmax and its gradient."""
        length, batch_size, class_count = self.tensors[probabilities].shape[:3]
        element_count = length * batch_size * 2 * (_MAX_CTC_STATES + class_count)
        bound_bytes = FIXED_BOUND_BYTES + 8 * element_count  # it may accumulate in doubles
        self._write_unknown_size(output, "workspace for the CTC loss", bound_bytes)

    @library.export()
    def cudnnGetCTCLossWorkspaceSize(self, *arguments: int) -> None:
        self._size_ctc_loss(arguments[1], arguments[8])

    @library.export()
    def cudnnGetCTCLossWorkspaceSize_v8(self, *arguments: int) -> None:
        self._size_ctc_loss(arguments[3], arguments[5])

    @library.export()
    def cudnnDropoutGetStatesSize(self, _handle: int, size: int) -> None:
        """The bound is one generator for each resident thread."""
        bound_bytes = self._gpu.multiprocessors * self._gpu.limits.threads * _RNG_STATE_BYTES
        self._recorder.record_unknown_workspace("cuDNN's state for dropout", bound_bytes)
        write_output(size, pack_int64(1))  # torch rejects an empty state

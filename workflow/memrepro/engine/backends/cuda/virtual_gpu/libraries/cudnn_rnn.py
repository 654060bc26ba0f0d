"""cuDNN's RNNs: the layout of their weights, and a model of their reserve and workspace.

cuDNN sizes both only on a real device. docs/validation.md gives the evidence for each term.
"""

from ctypes import c_int
from typing import NamedTuple

from memrepro.common.units import MIB

from ..stub import calls
from ..stub.calls import pack_int64, to_int32, write_output
from .cudnn import ELEMENT_BYTES, TensorDescriptor
from .workspaces import WorkspaceRecorder

_STANDARD_ALGORITHM = 0  # of cudnnRNNAlgo_t; the others are persistent kernels
_GEMM_WORKSPACE_BYTES = 8 * MIB
_VALIDATED_LAYER_COUNT = 4

library = calls.Library(
    {
        """cudnnCreateRNNDescriptor cudnnCreateRNNDataDescriptor
        cudnnCreateDropoutDescriptor""": calls.CREATE_HANDLE,
        "cudnnRNNBackwardWeights_v8": calls.NO_OP,
    }
)


class _Cell(NamedTuple):
    gate_count: int
    saved_vector_count: int
    """The vectors of `hidden_size` that the backward pass needs from each time step."""


# By cudnnRNNMode_t. A plain cell saves its activation, and an LSTM its gates and cell state. A GRU
# scales the recurrent term of a gate, so it saves the input term and the recurrent term of each.
_CELLS = (_Cell(1, 1), _Cell(1, 1), _Cell(4, 5), _Cell(3, 6))


class _Rnn(NamedTuple):
    """A pseudo-layer is one direction of one layer. In the weights, biases follow all matrices."""

    cell: _Cell
    is_persistent: bool
    has_dropout: bool
    has_bias: bool
    direction_count: int
    data_type: int
    input_size: int
    hidden_size: int
    output_size: int
    layer_count: int

    @property
    def pseudo_layer_count(self) -> int:
        return self.layer_count * self.direction_count

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.data_type]

    @property
    def weight_bytes(self) -> int:
        return self.get_bias_offset_bytes(self.pseudo_layer_count)

    @property
    def inner_output_size(self) -> int:
        """The elements per token that pass between layers."""
        return (self.layer_count - 1) * self.direction_count * self.output_size

    def list_matrix_shapes(self, pseudo_layer: int) -> list[tuple[int, int]]:
        """Return the shapes of the input matrices, the state matrices and an LSTM's projection."""
        is_first = pseudo_layer < self.direction_count
        input_size = self.input_size if is_first else self.output_size * self.direction_count
        shapes = [(self.hidden_size, input_size)] * self.cell.gate_count
        shapes += [(self.hidden_size, self.output_size)] * self.cell.gate_count
        if self.output_size != self.hidden_size:
            shapes.append((self.output_size, self.hidden_size))
        return shapes

    def get_matrix_offset_bytes(self, pseudo_layer: int, index: int = 0) -> int:
        shapes = [s for layer in range(pseudo_layer) for s in self.list_matrix_shapes(layer)]
        shapes += self.list_matrix_shapes(pseudo_layer)[:index]
        return sum(rows * columns for rows, columns in shapes) * self.element_bytes

    def get_bias_offset_bytes(self, pseudo_layer: int, index: int = 0) -> int:
        bias_count = 2 * self.cell.gate_count * pseudo_layer + index if self.has_bias else 0
        bias_bytes = bias_count * self.hidden_size * self.element_bytes
        return self.get_matrix_offset_bytes(self.pseudo_layer_count) + bias_bytes

    def estimate_reserve_bytes(self, token_count: int) -> int:
        """What training keeps from the forward pass until the backward pass."""
        has_projection = self.output_size != self.hidden_size  # its input is saved too
        saved_size = (self.cell.saved_vector_count + has_projection) * self.hidden_size
        inner_size = (1 + self.has_dropout) * self.inner_output_size  # before and after dropout
        token_size = self.pseudo_layer_count * saved_size + inner_size
        return token_count * token_size * self.element_bytes

    def estimate_workspace_bytes(self, token_count: int) -> int:
        """What one call needs: transposed weights, and the inner outputs or their gradients."""
        token_size = self.inner_output_size
        if self.is_persistent:
            # One kernel runs all time steps of a layer, so each buffer spans the sequence: that
            # layer's input and recurrent term of each gate, and every layer's two states.
            vector_count = 2 * self.cell.gate_count + 2 * self.layer_count
            token_size += self.direction_count * vector_count * self.hidden_size
        size_bytes = token_count * token_size * self.element_bytes
        return _GEMM_WORKSPACE_BYTES + self.weight_bytes + size_bytes

    def bound_workspace_error_bytes(self, token_count: int, is_training: bool) -> int:
        """Upper bound on how much larger the real workspace is.

        Real values exist for one depth, so a shallower RNN is not assumed to need less. cuDNN may
        also repack the input, and inference may keep what training has in the reserve.
        """
        deep_rnn = self._replace(layer_count=max(self.layer_count, _VALIDATED_LAYER_COUNT))
        max_bytes = deep_rnn.estimate_workspace_bytes(token_count) * 3 // 2
        max_bytes += 2 * token_count * self.input_size * self.element_bytes
        max_bytes += 0 if is_training else self.estimate_reserve_bytes(token_count)
        return max_bytes - self.estimate_workspace_bytes(token_count)

    def bound_reserve_error_bytes(self, token_count: int) -> int:
        """Upper bound on how much larger the real reserve is.

        It allows one more vector per pseudo-layer and a dropout mask, both in float or wider.
        """
        token_size = self.pseudo_layer_count * self.hidden_size
        token_size += self.has_dropout * self.inner_output_size
        return token_count * token_size * max(self.element_bytes, 4)


class CudnnRnn:
    def __init__(self, tensors: dict[int, TensorDescriptor], recorder: WorkspaceRecorder) -> None:
        self._tensors, self._recorder = tensors, recorder
        # These three are keyed by a descriptor's handle.
        self._has_dropout: dict[int, bool] = {}
        self._rnns: dict[int, _Rnn] = {}
        self._token_counts: dict[int, int] = {}
        self._reserve_errors: dict[int, int] = {}
        """The error bound of each live reserve, by the address of the output saved with it."""
        self._total_reserve_error_bytes = 0

    @library.export("cudnnRestoreDropoutDescriptor")
    def cudnnSetDropoutDescriptor(self, descriptor: int, _handle: int, states: int) -> None:
        """The probability is a float argument, which takes no integer register."""
        self._has_dropout[descriptor] = bool(states)

    @library.export()
    def cudnnSetRNNDescriptor_v8(self, descriptor: int, *arguments: int) -> None:
        algorithm, cell, bias, is_bidirectional, _, data_type = map(to_int32, arguments[:6])
        input_size, hidden_size, projection_size, layer_count = map(to_int32, arguments[8:12])
        self._rnns[descriptor] = _Rnn(
            _CELLS[cell],
            algorithm != _STANDARD_ALGORITHM,
            self._has_dropout.get(arguments[12], False),
            bool(bias),
            1 + is_bidirectional,
            data_type,
            input_size,
            hidden_size,
            projection_size or hidden_size,
            layer_count,
        )

    @library.export()
    def cudnnSetRNNDataDescriptor(self, descriptor: int, *arguments: int) -> None:
        batch_size, lengths = to_int32(arguments[3]), arguments[5]
        self._token_counts[descriptor] = sum((c_int * batch_size).from_address(lengths))

    @library.export("cudnnDestroyRNNDataDescriptor", "cudnnDestroyDropoutDescriptor")
    def cudnnDestroyRNNDescriptor(self, descriptor: int) -> None:
        for table in (self._has_dropout, self._rnns, self._token_counts):
            table.pop(descriptor, None)

    @library.export()
    def cudnnGetRNNWeightSpaceSize(self, _handle: int, descriptor: int, size: int) -> None:
        write_output(size, pack_int64(self._rnns[descriptor].weight_bytes))

    @library.export()
    def cudnnGetRNNWeightParams(self, _handle: int, descriptor: int, *arguments: int) -> None:
        layer, _, weights, index, matrix, matrix_pointer, bias, bias_pointer = arguments[:8]
        rnn, layer, index = self._rnns[descriptor], to_int32(layer), to_int32(index)
        has_bias = rnn.has_bias and index < 2 * rnn.cell.gate_count
        matrix_shape = 1, *rnn.list_matrix_shapes(layer)[index]
        bias_shape = (1, rnn.hidden_size, 1) if has_bias else ()
        self._tensors[matrix] = TensorDescriptor(rnn.data_type, matrix_shape)
        self._tensors[bias] = TensorDescriptor(rnn.data_type, bias_shape)
        bias_address = weights + rnn.get_bias_offset_bytes(layer, index) if has_bias else 0
        matrix_address = weights + rnn.get_matrix_offset_bytes(layer, index)
        write_output(matrix_pointer, pack_int64(matrix_address))
        write_output(bias_pointer, pack_int64(bias_address))

    @library.export()
    def cudnnGetRNNTempSpaceSizes(
        self, _handle: int, descriptor: int, mode: int, data: int, workspace: int, reserve: int
    ) -> None:
        rnn, token_count = self._rnns[descriptor], self._token_counts[data]
        reserve_bytes = rnn.estimate_reserve_bytes(token_count) if to_int32(mode) else 0
        write_output(workspace, pack_int64(rnn.estimate_workspace_bytes(token_count)))
        write_output(reserve, pack_int64(reserve_bytes))

    @library.export()
    def cudnnRNNForward(self, _handle: int, descriptor: int, mode: int, *arguments: int) -> None:
        data, output_address = arguments[1], arguments[4]
        rnn, token_count = self._rnns[descriptor], self._token_counts[data]
        is_training = bool(to_int32(mode))
        self._release_reserve(output_address)  # its previous owner had no backward pass
        if is_training:
            self._reserve_errors[output_address] = rnn.bound_reserve_error_bytes(token_count)
            self._total_reserve_error_bytes += self._reserve_errors[output_address]
        self._recorder.record_estimated_workspace(
            "a model of cuDNN's workspace and reserve for RNNs",
            self._total_reserve_error_bytes
            + rnn.bound_workspace_error_bytes(token_count, is_training),
        )

    @library.export()
    def cudnnRNNBackwardData_v8(self, *arguments: int) -> None:
        self._release_reserve(arguments[4])

    def _release_reserve(self, output_address: int) -> None:
        self._total_reserve_error_bytes -= self._reserve_errors.pop(output_address, 0)

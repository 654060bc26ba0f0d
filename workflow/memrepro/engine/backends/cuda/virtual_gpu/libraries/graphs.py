"""The CUDA runtime's stream capture and graphs. Their private pools are torch's own."""

import itertools
from collections.abc import Callable

from ..stub import calls
from ..stub.calls import Constant, pack_int32, pack_int64, write_output
from ..stub.loader import STUB

# torch's allocator makes these queries while it holds its lock, so they cannot be Python handlers.
_IDLE_QUERIES = {
    "cudaStreamIsCapturing": Constant({1: pack_int32(0)}),
    "cudaStreamGetCaptureInfo": Constant({1: pack_int32(0)}),
    "cudaStreamGetCaptureInfo_v2": Constant({1: pack_int32(0)}),
}

library = calls.Library(
    {
        **_IDLE_QUERIES,
        """cudaThreadExchangeStreamCaptureMode cudaGraphDestroy cudaGraphExecDestroy
        cudaGraphUpload cudaGraphRetainUserObject cudaUserObjectRelease""": calls.NO_OP,
        "cudaUserObjectCreate": calls.CREATE_HANDLE,
        "cudaGraphGetNodes": Constant({2: pack_int64(1)}),  # torch warns of an empty graph
    }
)


class StreamCapture:
    """During a capture every stream reports it, as a stream that has joined the capture does.

    A capture, its graph and the executable graph share one id, which the callbacks receive.
    """

    def __init__(
        self, set_capture: Callable[[int | None], None], on_launch: Callable[[int], None]
    ) -> None:
        self._set_capture, self._on_launch = set_capture, on_launch
        self._graph_ids, self._graph_id = itertools.count(1), 0

    @library.export()
    def cudaStreamBeginCapture(self) -> None:
        self._graph_id = next(self._graph_ids)
        status, graph_id = pack_int32(1), pack_int64(self._graph_id)
        STUB.set_constant("cudaStreamIsCapturing", Constant({1: status}))
        for name in ("cudaStreamGetCaptureInfo", "cudaStreamGetCaptureInfo_v2"):
            STUB.set_constant(name, Constant({1: status, 2: graph_id, 3: graph_id}))
        self._set_capture(self._graph_id)

    @library.export()
    def cudaStreamEndCapture(self, _stream: int, graph: int) -> None:
        for name, constant in _IDLE_QUERIES.items():
            STUB.set_constant(name, constant)
        write_output(graph, pack_int64(self._graph_id))
        self._set_capture(None)

    @library.export("cudaGraphInstantiateWithFlags")
    def cudaGraphInstantiate(self, executable: int, graph: int) -> None:
        write_output(executable, pack_int64(graph))

    @library.export()
    def cudaGraphLaunch(self, executable: int) -> None:
        self._on_launch(executable)

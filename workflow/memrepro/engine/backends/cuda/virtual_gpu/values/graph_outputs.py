"""Records the storages that each CUDA graph writes, since a replay makes no call of torch."""

from collections import defaultdict
from collections.abc import Callable

import torch

from .storages import StorageMap


class GraphOutputs:
    def __init__(self, invalidate_storage: Callable[[int | None], None]) -> None:
        self._invalidate_storage = invalidate_storage
        self._outputs: dict[int | None, StorageMap[bool]] = defaultdict(StorageMap)
        self.capture_id: int | None = None
        """The id of the graph that is being captured."""

    def set_capture(self, graph_id: int | None) -> None:
        self.capture_id = graph_id

    def record_write(self, tensor: torch.Tensor) -> None:
        if self.capture_id and tensor.is_cuda:
            self._outputs[self.capture_id].put(tensor, True)

    def invalidate_outputs(self, graph_id: int) -> None:
        for storage_id in list(self._outputs[graph_id].entries):
            self._invalidate_storage(storage_id)

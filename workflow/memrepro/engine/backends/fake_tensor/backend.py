"""The backend that predicts host memory from tensor shapes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from memrepro.contract import Skip
from memrepro.engine.backends.base import Backend, SendFields
from memrepro.schema.scenario import Scenario
from memrepro.trace.events import AllocationTracer


class FakeTensorBackend(Backend):
    computes_values = False
    uses_fake_tensors = True
    preloads_transformers = True

    def __init__(self, scenario: Scenario) -> None:
        self._rank_count = scenario.options.ranks

    def prepare_worker(self) -> tuple[str, ...]:
        return "torch", "torch._dynamo", f"{__package__}.shape_tracer"

    @contextmanager
    def activate(self, send_fields: SendFields) -> Iterator[None]:
        if self._rank_count:
            raise Skip(
                "cannot predict: ranks are predicted only for a GPU. Name one, or measure them."
            )
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # allocations on a GPU would not be counted
        # transformers would load weights in threads, where the fake mode is not active.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        yield

    def create_tracer(self) -> AllocationTracer:
        from memrepro.engine.backends.fake_tensor.shape_tracer import ShapeTracer

        return ShapeTracer()

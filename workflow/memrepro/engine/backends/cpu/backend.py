"""The backend that measures host memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from memrepro.engine.backends.base import Backend, SendFields
from memrepro.engine.backends.cpu.cpu_tracer import CpuTracer
from memrepro.schema.scenario import Scenario
from memrepro.trace.events import AllocationTracer


class CpuBackend(Backend):
    def __init__(self, scenario: Scenario) -> None:
        self.supports_parallel_scenarios = self.preloads_transformers = not scenario.options.ranks

    @contextmanager
    def activate(self, send_fields: SendFields) -> Iterator[None]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # allocations on a GPU would not be counted
        yield

    def create_tracer(self) -> AllocationTracer:
        return CpuTracer()

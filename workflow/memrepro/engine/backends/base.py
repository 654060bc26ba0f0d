"""The interface through which the engine uses a scenario's device and method."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, Protocol

from memrepro.schema.caveat import Caveat
from memrepro.schema.record import RecordFields
from memrepro.trace.events import AllocationTracer
from memrepro.trace.snapshot import SnapshotRecorder

SendFields = Callable[[RecordFields], None]
WORKSPACE_LINE = "(cuBLAS's workspaces)"


class RunSummary(NamedTuple):
    step_count: int
    truncation_text: str | None
    """What was left out, if the budget ended the script."""
    caveats: list[Caveat]


class WholeRun(Protocol):
    """Takes a script to its end within a work budget, by skipping the steps that repeat."""

    is_interrupted: bool
    """Whether it has stopped the script inside a step."""

    @property
    def is_skipping(self) -> bool:
        """Whether the tracer sees no allocations at present."""

    @property
    def should_stop(self) -> bool: ...

    def set_flush_callback(self, flush_events: Callable[[], None]) -> None:
        """It is called at intervals, and before the tracer sees allocations again."""

    def enforce_budget(self, stop_script: Callable[[], None]) -> None:
        """From now on, call `stop_script` if a step does not end within the budget."""

    def end_step(self) -> None: ...

    def explain_late_error(self, error: BaseException) -> str | None:
        """Describe `error` if it leaves the result for the steps before it valid."""

    def finish(self, is_stopped: bool, unreached_functions: str | None) -> RunSummary: ...

    def get_next_plan(self) -> object:
        """Return None if the result is final, or else the `run_plan` of a second run."""


@contextmanager
def _hide_gpus() -> Iterator[None]:
    original_environment = dict(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with suppress(Exception):
        yield
    os.environ.clear()
    os.environ.update(original_environment)


class Backend(Protocol):
    """The defaults describe a measurement in host memory. Creating one must not import torch."""

    computes_values: bool = True
    """False in a prediction, whose tensor values, times and host memory usage are meaningless."""
    uses_host_memory: bool = True
    """Whether the traced allocations are in host memory, as opposed to a device's."""
    uses_fake_tensors: bool = False
    skips_kernels: bool = False
    """Whether a step costs the same whatever the size of its tensors."""
    supports_parallel_scenarios: bool = True
    preloads_transformers: bool = False
    """Whether the worker should import transformers, inside `guard_preload`, before it forks."""
    snapshot_recorder: SnapshotRecorder | None = None
    """A device's tracer feeds it the allocator's history. On the host it gets replayed blocks."""
    whole_run: WholeRun | None = None
    """Set by `activate`."""
    run_plan: object = None
    """Set before `activate` in the second run of a script."""

    def prepare_worker(self) -> tuple[str, ...]:
        """Prepare the worker process, and return the modules to import in it before it forks."""
        return ()

    def guard_preload(self) -> AbstractContextManager[object]:
        """Prevent an import in the worker from initializing a GPU. A scenario reports its error."""
        return _hide_gpus()

    def activate(self, send_fields: SendFields) -> AbstractContextManager[None]:
        """Enter in the scenario process, before the workload is imported.

        It passes caveats to `send_fields`, and likewise a device OOM error, which it suppresses.
        """

    def create_tracer(self) -> AllocationTracer: ...

    def track_host_memory(self, send_fields: SendFields) -> AbstractContextManager[None]:
        """Enter around the peak pass. A GPU's backend passes the field `host` to `send_fields`."""
        return nullcontext()

    def read_simulation_bytes(self) -> dict[str, int]:
        """Return the host memory in use that a real run would not have, by `MemoryKind`."""
        return {}

    def synchronize(self) -> None:
        """Wait for the device. Drivers call this after the setup and after each step."""
        return

    def read_device_usage(self) -> dict[str, int]:
        """Return the bytes in use in the pools `gpu` and `gpu_outside`; empty without a GPU."""
        return {}

    def read_free_device_bytes(self) -> int:
        return 0

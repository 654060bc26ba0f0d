"""The interface between the passes, which observe steps, and the drivers, which run them.

A pass is a generator. It yields once to request the workload's setup, and then once for each step.
It never calls the workload, so it can also observe code that runs its own loop.
"""

from collections.abc import Callable, Generator
from typing import Protocol

from memrepro.schema.record import RecordFields

Pass = Generator[None, None, RecordFields]


class ScriptEnded(StopIteration):
    """A script has run to its end, so there are no more steps."""


class Driver(Protocol):
    step: object
    """What `setup` returned; None for a script."""
    workload_seconds: float
    """Time spent in the workload's own code so far."""
    metrics: dict[str, float | None]
    """The scalars of the last step."""
    synchronize: Callable[[], None]
    """Waits for the device."""
    has_script_ended: bool
    is_inferring: bool
    """Whether a script's recent steps were model calls without an optimizer. Its peak then needs
    the following steps too."""

    def load_workload(self) -> None:
        """Run what precedes the setup: the import of the workload's file."""

    def run_passes(self, passes: Generator[None]) -> None:
        """Run the setup and then one step for each yield of `passes`, until it returns.

        The workload's errors are thrown into `passes`, as is StopIteration after the last step.
        """


def resume_passes(passes: Generator[None], error: BaseException | None = None) -> bool:
    """Resume `passes`, throwing `error` if given. Return whether it requests another step."""
    try:
        passes.throw(error) if error else next(passes)
    except StopIteration:
        return False
    except RuntimeError as runtime_error:
        # Python turns a StopIteration that leaves a generator into this.
        if not isinstance(error, StopIteration) or runtime_error.__cause__ is not error:
            raise
    else:
        return True
    raise error

"""Collects the source lines at which a prediction depends on an unknown value or size."""

import re
import sys

from memrepro.common.units import format_bytes
from memrepro.engine.instrumentation.user_code import (
    find_known_line,
    find_user_line,
    list_error_frames,
    walk_stack,
)
from memrepro.schema.caveat import Caveat, Direction

from .source_analysis.dataflow import ValueKind, is_caller_output_library, is_result_used
from .source_analysis.loops import LoopMonitor

MAX_VALUE_CAVEATS = 8

UNKNOWN_BRANCH = "a branch depends on a value that the virtual GPU does not compute"
UNKNOWN_SHAPE = "a shape depends on values that the virtual GPU does not compute"
UNKNOWN_READ = "values that the virtual GPU does not compute are read, and may affect execution"
RANDOM_SIZE = "a size depends on random integers, which a real GPU draws differently"
MAX_NONZEROS = "a sparse tensor's indices are not computed, so all are taken to be distinct"


class PredictionAborted(BaseException):
    """Ends a scenario from inside the workload's code, bypassing its `except Exception`."""


class CaveatCollector:
    def __init__(self) -> None:
        self._values: dict[tuple[str, str | None], None] = {}
        self._workspaces: dict[str, Caveat] = {}
        self.loops = LoopMonitor()
        self.other_caveats: list[Caveat] = []
        self.backward_line: str | None = None
        """The line that called `backward`, for autograd's thread, which has no Python frames."""

    def find_user_line(self) -> str | None:
        return find_known_line(walk_stack(sys._getframe())) or self.backward_line

    def record_unknown_value(self, text: str) -> None:
        self._values[text, self.find_user_line()] = None

    def record_dependent_branch(self, text: str = UNKNOWN_BRANCH) -> None:
        """Record that the workload may branch on an assumed value. Abort an endless loop."""
        if is_caller_output_library():
            return
        self.record_unknown_value(text)
        if endless_loop := self.loops.record_test():
            location, test_count = endless_loop
            raise PredictionAborted(
                f"a loop at {location} waits on a value that the virtual GPU does not compute, "
                f"and has tested it {test_count} times at {self.find_user_line()}. Give the loop a "
                "maximum number of iterations, or measure it."
            )

    def record_conversion(self, kind: ValueKind, text: str = UNKNOWN_READ) -> None:
        """Add a caveat if the value that the workload is about to receive is more than logged."""
        if is_result_used(kind):
            self.record_dependent_branch(text)

    def record_unknown_workspace(self, description: str, bound_bytes: int) -> None:
        text = f"leaves out {description}, at most {format_bytes(bound_bytes)}"
        self._record_workspace("unknown workspace", "too low", description, text, bound_bytes)

    def record_estimated_workspace(self, description: str, bound_bytes: int) -> None:
        text = f"uses {description}; a real GPU may take {_format_difference(bound_bytes)}"
        self._record_workspace("estimated workspace", "either", description, text, bound_bytes)

    def record_approximate_kernel(self, description: str, bound_bytes: int) -> None:
        text = f"uses {description}; the real kernels may take {_format_difference(bound_bytes)}"
        self._record_workspace("other kernels", "either", description, text, bound_bytes)

    def _record_workspace(
        self, kind: str, direction: Direction, description: str, text: str, bound_bytes: int
    ) -> None:
        """A workspace lives for one call, so each `description` keeps only its largest bound."""
        previous = self._workspaces.get(description)
        if previous is None or bound_bytes > (previous.bound_bytes or 0):
            line = self.find_user_line()
            self._workspaces[description] = Caveat(
                kind=kind, direction=direction, text=text, line=line, bound_bytes=bound_bytes
            )

    def explain_error(self, error: Exception) -> str | None:
        """Return a reason to skip, if an assumed value may have caused `error`."""
        message = str(error).partition("\n")[0]
        if isinstance(error, TypeError) and re.search(r"\bUnknown(Integer)?\b", str(error)):
            # An integer from `item()` is a `float` here, which some functions reject.
            self._values[UNKNOWN_READ, find_user_line(list_error_frames(error))] = None
        if not self._values:
            return None
        text, line = next(reversed(self._values))
        return (
            f"at {line}, {text}. With an assumed value, the workload raised "
            f"{type(error).__name__}({message!r}). Measure it instead."
        )

    def get_caveats(self) -> list[Caveat]:
        # Those that cannot hide memory come last, so that the limit never drops one that can.
        entries = sorted(self._values, key=lambda entry: entry[0] == MAX_NONZEROS)
        values = [
            Caveat(
                kind="unknown value",
                direction="too high" if text == MAX_NONZEROS else "either",
                text=text,
                line=line,
            )
            for text, line in entries[:MAX_VALUE_CAVEATS]
        ]
        return [*values, *self.other_caveats, *self._workspaces.values()]


def _format_difference(bound_bytes: int) -> str:
    return f"up to {format_bytes(bound_bytes)} more" if bound_bytes else "less"

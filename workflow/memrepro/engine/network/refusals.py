"""Logs what a prediction withheld, and recognizes the errors that follow from a refusal."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from subprocess import CalledProcessError
from typing import IO, NamedTuple, NoReturn

from memrepro.engine.filesystem.file_log import Entry, FileLog, Use, read_entries
from memrepro.engine.instrumentation import out_of_memory
from memrepro.engine.instrumentation.user_code import (
    format_user_location,
    list_error_frames,
    walk_stack,
)

REASON = "Withheld by memrepro: a prediction publishes nothing"
"""In each exception and HTTP response that stands for a refusal."""
UNTRACED_NOTICE = (
    "Without ptrace, outside effects of native code and child processes were not blocked."
)
_NETWORK_RULE = "prediction publishes nothing"
_PROCESS_RULE = "prediction has no effect outside its own processes"
# An exception at most this many lines after a blocked command reports its exit status.
_MAX_STATUS_CHECK_LINES = 5
_MAX_LISTED_CALLS = 12


class RefusalLog(NamedTuple):
    """The scenario's log, which its processes and the tracer share."""

    writer: FileLog
    file: IO[bytes]


active_log: RefusalLog | None = None
"""Set in a prediction's process."""


def log_withheld(call: str) -> None:
    """`call` goes into the record, so it must hold no host name and no credentials."""
    if active_log:
        active_log.writer.log_refusal(
            "withheld", call + format_user_location(walk_stack(sys._getframe()))
        )


def refuse_call(call: str) -> NoReturn:
    log_withheld(call)
    raise PermissionError(errno.EACCES, REASON)


def log_blocked(call: str, should_raise: bool) -> None:
    if active_log:
        location = format_user_location(walk_stack(sys._getframe()))
        active_log.writer.log_refusal("blocked", call + location)
    if should_raise:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))


def format_notices(entries: Sequence[Entry]) -> list[str]:
    """Return a notice that lists the network calls in `entries`, and one for the other calls."""
    calls_by_prefix = {
        f"A {_NETWORK_RULE}, so it withheld": _list_calls(entries, "withheld", "refused"),
        f"A {_PROCESS_RULE}, so it refused": _list_calls(entries, "blocked"),
    }
    for calls in calls_by_prefix.values():
        if (extra_count := len(calls) - _MAX_LISTED_CALLS) > 0:
            calls[_MAX_LISTED_CALLS:] = [f"and {extra_count} more"]
    return [f"{prefix}: {'; '.join(calls)}." for prefix, calls in calls_by_prefix.items() if calls]


def _list_calls(entries: Sequence[Entry], *uses: Use) -> list[str]:
    calls = list(dict.fromkeys(call for use, call, _ in entries if use in uses))
    # The tracer and a background thread have no line of the user's, and repeat a call that has one.
    located_calls = {call.rpartition(" at ")[0] for call in calls}
    return [call for call in calls if call not in located_calls]


def is_explanation(text: str) -> bool:
    """Whether `text` contains a result of `explain_error`."""
    return any(f"a {rule}, so it refused" in text for rule in (_NETWORK_RULE, _PROCESS_RULE))


def explain_error(error: BaseException) -> str | None:
    """Name the refusal that `error` follows from, in one line; None if it has another cause."""
    causes = list(_walk_causes(error))
    # Running out of memory is a result, also in the handler of a refusal.
    if not active_log or any(map(out_of_memory.is_oom, causes)):
        return None
    # A client that parsed the body of a refusal as JSON has that body in `doc`.
    messages = " ".join(f"{cause.args} {getattr(cause, 'doc', '')}" for cause in causes)
    has_exited = any(isinstance(cause, SystemExit) for cause in causes)
    has_failed_child = any(isinstance(c, CalledProcessError | BrokenPipeError) for c in causes)
    frames = list_error_frames(error)
    entries = list(read_entries(active_log.file))
    if REASON in messages:
        matches = [entry for entry in entries if entry[0] == "withheld"]
    elif has_exited or has_failed_child or os.strerror(errno.EPERM) in messages:
        # The tracer can only set errno or an exit status.
        matches = [entry for entry in entries if entry[0] in ("refused", "blocked")]
    else:
        is_raised_by_user = out_of_memory.is_raised_by_user_code(error)
        locations = _list_preceding_locations(frames[0]) if is_raised_by_user else ()
        matches = [e for e in entries if e[0] == "blocked" and e[1].endswith(locations)]
    if not matches:
        return None
    use, call, _ = matches[-1]
    # The tracer's entry for a command follows the one that has its line.
    call = next((text for _, text, _ in matches[::-1] if text.startswith(f"{call} at ")), call)
    ending = (
        "exited" if has_exited else f"raised {type(error).__name__}{format_user_location(frames)}"
    )
    rule = _PROCESS_RULE if use == "blocked" else _NETWORK_RULE
    return f"a {rule}, so it refused {call}, and the workload {ending}"


def _list_preceding_locations(frame: tuple[str, int]) -> tuple[str, ...]:
    filename, last_line = frame
    lines = range(last_line - _MAX_STATUS_CHECK_LINES, last_line + 1)
    return tuple(format_user_location([(filename, line)]) for line in lines)


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen_ids = set()
    while error and id(error) not in seen_ids:
        seen_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

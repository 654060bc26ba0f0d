"""The channels and messages between a scenario's process and its monitor."""

import signal
from multiprocessing.connection import Connection
from typing import IO, NamedTuple

from memrepro.engine.instrumentation.resource_limits import SharedCounters
from memrepro.schema.record import RecordFields

MEMORY_LIMIT_SIGNAL = signal.SIGRTMIN + 7
"""Sent by the monitor when resident memory exceeds `memory_limit`."""


class FieldsUpdate(NamedTuple):
    fields: RecordFields


class TimingRequest(NamedTuple):
    """The monitor replies with an empty message once no other scenario is running."""

    has_threads_or_children: bool


class ScenarioEnd(NamedTuple):
    """The last message. Without an `error`, the fields sent so far form a record."""

    error: str | None = None
    snapshot: bytes | None = None
    has_script_ended: bool = False
    imported_libraries: tuple[str, ...] = ()
    model_library_modules: tuple[str, ...] = ()
    package_versions: dict[str, str] | None = None
    next_plan: object = None
    """If set, the scenario must run again with it, for a better result."""


type Message = FieldsUpdate | TimingRequest | ScenarioEnd


class Channels(NamedTuple):
    pipe: "Connection[Message, Message]"
    counters: SharedCounters
    crash_log: IO[bytes]

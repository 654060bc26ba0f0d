"""The guard in a prediction's process. Unlike the tracer, it sees HTTP methods and source lines."""

import os
import socket
from collections.abc import Callable
from typing import Any

from memrepro.engine.compat import patches
from memrepro.engine.filesystem import connection_policy
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.network import commands, http_clients, refusals, trackers

# hf_xet downloads from native threads, whose connections cannot be told from uploads.
_HUB_SETTINGS = ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY")


def install_guard(
    log: refusals.RefusalLog, approve_connection: Callable[[], object], is_traced: bool
) -> None:
    """`approve_connection` makes the tracer allow this thread's next TCP connection."""
    refusals.active_log = log
    os.environ.update(dict.fromkeys(_HUB_SETTINGS, "1"))
    import_hooks.patch_on_import("huggingface_hub.constants", _configure_hub)
    http_clients.guard_clients()
    trackers.disable_trackers()
    commands.guard_commands(is_traced)
    import_hooks.patch_on_import("smtplib", _guard_mail)
    for name in ("connect", "connect_ex"):
        _guard_connect(name, os.getpid(), approve_connection)
    for name in ("send", "sendall", "sendto"):
        _guard_send(name)


def _configure_hub(constants: Any) -> None:
    """The worker may have imported it, and so read the variables, before the fork."""
    vars(constants).update(dict.fromkeys(_HUB_SETTINGS, True))


def _guard_mail(smtplib: Any) -> None:
    """Refuse before the server's name is resolved, which fails on a machine that is offline."""
    patches.replace_attribute(
        smtplib.SMTP, "connect", lambda *_, **__: refusals.refuse_call("mail by SMTP")
    )


def _guard_connect(name: str, root_pid: int, approve_connection: Callable[[], object]) -> None:
    def connect(original: Any, client: socket.socket, address: Any) -> Any:
        if client.family in connection_policy.IP_FAMILIES and client.type == socket.SOCK_STREAM:
            if not http_clients.is_guarded_connection():
                host, port = address[:2]
                host = str(socket.getaddrinfo(host or None, port, client.family)[0][4][0])
                try:
                    if not connection_policy.is_internal(host, port, root_pid):
                        refusals.refuse_call(f"a connection to port {port}")
                except OSError as error:
                    if name == "connect":
                        raise
                    return error.errno
            approve_connection()
        return original(client, address)

    patches.intercept_calls(socket.socket, name, connect)


def _guard_send(name: str) -> None:
    """A datagram, such as a StatsD metric, is dropped, as the network itself may drop it."""

    def send(original: Any, client: socket.socket, data: Any, *args: Any) -> Any:
        if client.type == socket.SOCK_DGRAM and client.family in connection_policy.IP_FAMILIES:
            port = (args[-1] if name == "sendto" else client.getpeername())[1]
            if port != connection_policy.DNS_PORT:
                refusals.log_withheld(f"a datagram to port {port}")
                return len(data)
        return original(client, data, *args)

    patches.intercept_calls(socket.socket, name, send)

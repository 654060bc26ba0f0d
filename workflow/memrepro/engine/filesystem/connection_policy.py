"""Decides which connections a prediction may open. The tracer imports it: standard library only."""

import errno
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
DNS_PORT = 53
_TCP_LISTEN = "0A"
# The C library resolves host and user names through these Unix sockets.
_NAME_SERVICE = re.compile(r"/(nscd|nslcd|sss|avahi-daemon|winbindd|systemd/(resolve|userdb))/")
# Options that send data or name a file of further options. The arguments are joined by NUL.
UPLOAD_OPTIONS = {
    "curl": r"\0(--(data|form|upload|json|config|quote|mail|expand)|-[^-\0AbCcDeHoruwx]*[dFTKQ]"
    r"|(--request|-[^-\0AbCcDeHoruwx]*X)(?!\0?(GET|HEAD)\0))",
    "wget": r"\0(--(pos|met|bo|exe|conf)|-e)",
}
GIT_OPTIONS = r"[^\0]*\0(-[cC]\0[^\0]*\0|--[^\0]*\0)*(lfs\0)?"
"""Matches a command line of git up to its subcommand."""
_GIT_DOWNLOAD = re.compile(GIT_OPTIONS + r"(clone|fetch|pull|ls-remote|smudge|filter-process)\0")


class ConnectionPolicy:
    """Checks each `connect` of a prediction, whichever library or program makes it."""

    def __init__(self, root_pid: int, log_refusal: Callable[[str], None]) -> None:
        self._root_pid, self._log_refusal = root_pid, log_refusal
        self.approved_threads: set[int] = set()
        """Threads whose next TCP connection the guard in their process has approved."""
        self._bound_names: set[bytes] = set()
        """The names of the Unix sockets that the scenario has bound."""

    def check_call(self, thread_id: int, descriptor: int, address: bytes, is_bind: bool) -> None:
        """Raise OSError unless `descriptor` may use `address`, a `struct sockaddr`."""
        family = int.from_bytes(address[:2], sys.byteorder)
        if family == socket.AF_UNIX:
            name = address[2:3] + address[3:].partition(b"\0")[0]  # an abstract one starts with NUL
            if is_bind:
                self._bound_names.add(name)
            else:
                self._check_unix(thread_id, name)
        elif family in IP_FAMILIES and not is_bind:
            address = address.ljust(24, b"\0")
            packed_host = address[4:8] if family == socket.AF_INET else address[8:24]
            host, port = socket.inet_ntop(family, packed_host), int.from_bytes(address[2:4])
            self._check_ip(thread_id, descriptor & 0xFFFFFFFF, host, port)

    def _check_ip(self, thread_id: int, descriptor: int, host: str, port: int) -> None:
        protocol = os.getxattr(f"/proc/{thread_id}/fd/{descriptor}", "system.sockprotoname")
        if protocol.startswith((b"UDP\0", b"UDPv6\0")):
            return  # it sends nothing, and getaddrinfo makes one to sort its results
        if thread_id in self.approved_threads:
            self.approved_threads.remove(thread_id)
            return
        if not (_is_downloader(thread_id) or is_internal(host, port, self._root_pid)):
            self._refuse_connection(thread_id, f"port {port}")

    def _check_unix(self, thread_id: int, name: bytes) -> None:
        """Refuse a daemon that could act for the scenario, such as Docker or an SSH multiplexer."""
        path = os.fsdecode(name)
        exists = path.startswith("\0") or Path(f"/proc/{thread_id}/cwd", path).exists()
        is_allowed = not exists or name in self._bound_names or _NAME_SERVICE.search(path)
        if not (is_allowed or _is_downloader(thread_id)):
            self._refuse_connection(thread_id, "a Unix socket")

    def _refuse_connection(self, thread_id: int, destination: str) -> None:
        program = _get_program(thread_id)
        self._log_refusal(f"a connection to {destination} by {program}")
        # wget would retry any other error for minutes.
        raise OSError(errno.ECONNREFUSED if program == "wget" else errno.EPERM, "refused")


def is_internal(host: str, port: int, root_pid: int) -> bool:
    """Whether a TCP connection reaches only a name server, `root_pid` or one of its descendants.

    Raise ConnectionRefusedError for a local `port` with no listener, so that a client can retry.
    """
    if port == DNS_PORT:
        return True
    try:
        with socket.socket(IP_FAMILIES[":" in host], socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except OSError:
        return False  # `host` is not an address of this machine
    if not (listeners := set(_find_listeners(port))):
        raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
    for directory in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            if root_pid in walk_ancestors(int(directory.parent.name)):
                listeners -= {descriptor.resolve().name for descriptor in directory.iterdir()}
    return not listeners


def _find_listeners(port: int) -> Iterator[str]:
    """Yield each socket that listens on `port`, named as in /proc/<pid>/fd."""
    for table in Path("/proc/net").glob("tcp*"):
        for columns in map(str.split, table.read_text().splitlines()):
            if columns[1].endswith(f":{port:04X}") and columns[3] == _TCP_LISTEN:
                yield f"socket:[{columns[9]}]"


def walk_ancestors(pid: int) -> Iterator[int]:
    """Yield `pid`, its parent, and so on."""
    while pid:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _get_program(pid: int) -> str:
    return Path(f"/proc/{pid}/exe").readlink().name


def _is_downloader(thread_id: int) -> bool:
    """Whether the thread is in curl, wget or git, and the command line uploads nothing."""
    for pid in walk_ancestors(thread_id):
        program, argv = _get_program(pid), os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
        if program in UPLOAD_OPTIONS:
            return not re.search(UPLOAD_OPTIONS[program], argv)
        if not program.startswith(("git", "ssh")):
            break
        if program.startswith("git") and _GIT_DOWNLOAD.match(argv):
            return True
    return False

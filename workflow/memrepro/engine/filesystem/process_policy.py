"""Keeps a prediction from acting on other processes and on the machine. It runs in the tracer."""

import ctypes
import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from memrepro.engine.filesystem import command_policy, syscalls
from memrepro.engine.filesystem.connection_policy import walk_ancestors
from memrepro.engine.filesystem.tracee import StoppedCall

# Such as /proc/sysrq-trigger and /sys/power/state.
_KERNEL_SETTING = re.compile(r"/sys/|/proc/(?!\d)")
_POINTER_BYTES = 8


class ProcessPolicy:
    def __init__(self, root_pid: int, log_refusal: Callable[[str], None]) -> None:
        self._root_pid, self._log_refusal = root_pid, log_refusal

    def check_call(self, call: StoppedCall) -> None:
        """Raise OSError unless `call`, of `SIGNAL_CALLS` or `REBOOT_CALLS`, may run."""
        if name := syscalls.REBOOT_CALLS.get(call.number):
            self._refuse(f"the system call `{name}`")
        target, signal_number = (
            ctypes.c_int(call.arguments[index]).value
            for index in (0, syscalls.SIGNAL_CALLS[call.number])
        )
        if signal_number and any(map(self._is_external, _list_recipients(call, target))):
            self._refuse("a signal to another process")

    def check_execution(self, call: StoppedCall, path: str, argv_index: int) -> bool:
        """Return whether `call` may execute `path`. Otherwise its process exits with status 1."""
        if os.path.basename(path) not in command_policy.CHECKED_PROGRAMS:
            return True
        argv = [path, *list(_read_strings(call, call.arguments[argv_index]))[1:]]
        if not (program := command_policy.find_refused_program(argv)):
            return True
        if call.thread_id == self._root_pid:  # it still has to report the result
            self._refuse(f"`{program}`")
        self._log_refusal(f"`{program}`")
        call.set_number(syscalls.EXIT_GROUP)
        call.set_argument(0, 1)
        return False

    def check_write(self, path: str, is_fifo: bool) -> None:
        """Raise OSError if another process or the kernel would act on a write to `path`."""
        if _KERNEL_SETTING.match(path):
            self._refuse(f"a write to {path}")
        if is_fifo and not path.startswith("/proc/"):  # there it is an inherited descriptor
            self._refuse("a write to a named pipe")

    def _refuse(self, description: str) -> NoReturn:
        self._log_refusal(description)
        raise OSError(errno.EPERM, "refused")

    def _is_external(self, pid: int) -> bool:
        """An orphan of the scenario is still traced, and a zombie is still a descendant."""
        try:
            is_traced = f"\nTracerPid:\t{os.getpid()}\n" in Path(f"/proc/{pid}/status").read_text()
            return not is_traced and self._root_pid not in walk_ancestors(pid)
        except OSError:  # it has ended, or belongs to a user whose processes are hidden
            return False


def _list_recipients(call: StoppedCall, target: int) -> Iterator[int]:
    """`target` is the first argument of `call`: a pid, a negated process group, or a pidfd."""
    if call.number == syscalls.PIDFD_SEND_SIGNAL:
        with suppress(OSError):
            process = f"/proc/{call.thread_id}"
            text = f"{os.readlink(f'{process}/fd/{target}')}\n"
            text += Path(f"{process}/fdinfo/{target}").read_text()
            yield from map(int, re.findall(r"(?:^/proc/|\nPid:\t)(\d+)", text))
    elif target > 0:
        yield target
    elif call.number == syscalls.KILL:
        group = -target or os.getpgid(call.thread_id)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError):
                if target == -1 or os.getpgid(pid) == group:
                    yield pid


def _read_strings(call: StoppedCall, address: int) -> Iterator[str]:
    """Yield the strings of the null-terminated array at `address`, each cut to one page."""
    while address and (
        pointer := int.from_bytes(call.read_memory(address, _POINTER_BYTES), sys.byteorder)
    ):
        yield os.fsdecode(call.read_memory(pointer).partition(b"\0")[0])
        address += _POINTER_BYTES

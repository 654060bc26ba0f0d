"""The process that intercepts the file system calls of scenarios, from any library or program.

A seccomp filter stops a scenario and its descendants at the system calls that name a file or a
socket's address, and a prediction also at signals and reboots; ptrace hands those stops to this
process. Unlike a seccomp listener's wait, such a stop cannot be interrupted, so the workload never
sees an EINTR that it would not have seen alone. This module and its imports use only the standard
library.
"""

import errno
import fcntl
import json
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from memrepro.engine.filesystem import syscalls
from memrepro.engine.filesystem.connection_policy import ConnectionPolicy
from memrepro.engine.filesystem.file_log import FileLog, Scope
from memrepro.engine.filesystem.interception import CallInterceptor
from memrepro.engine.filesystem.layer import WritePolicy
from memrepro.engine.filesystem.process_policy import ProcessPolicy
from memrepro.engine.filesystem.syscalls import libc
from memrepro.engine.filesystem.tracee import StoppedCall

_PTRACE_CONT, _PTRACE_SYSCALL, _PTRACE_SEIZE, _PTRACE_LISTEN = 7, 24, 0x4206, 0x4208
# TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACESECCOMP and EXITKILL.
_PTRACE_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
_EVENT_SECCOMP, _EVENT_STOP, _WAIT_ALL = 7, 128, 0x40000000
_SYSCALL_EXIT_SIGNAL = signal.SIGTRAP | 0x80
_PR_SET_PTRACER = 0x59616D61
_MAX_REQUEST_BYTES = 2**16


class TraceRequest(NamedTuple):
    """Describes a scenario. Its ranks send equal requests, and so share one layer and one log."""

    layer_root: str
    policy: WritePolicy
    is_parallel: bool
    """Whether to kill it before its first call that another scenario could observe."""
    is_prediction: bool


def attach(channel: socket.socket, tracer_pid: int, request: TraceRequest, log_fd: int) -> bool:
    """Put the calling process under the tracer. Return False if the system forbids it."""
    if not syscalls.IS_SUPPORTED:
        return False
    libc.prctl(_PR_SET_PTRACER, tracer_pid, 0, 0, 0)
    read_fd, write_fd = os.pipe()
    with suppress(OSError):
        socket.send_fds(channel, [json.dumps([os.getpid(), request]).encode()], [log_fd, write_fd])
    os.close(write_fd)
    is_seized = os.read(read_fd, 1) == b"y"
    os.close(read_fd)
    program = syscalls.PREDICTION_FILTER if request.is_prediction else syscalls.TRACING_FILTER
    return is_seized and syscalls.install_filter(program)


class _Tracer:
    def __init__(self, channel: socket.socket, scope: Scope) -> None:
        self._channel, self._scope = channel, scope
        self._interceptor: CallInterceptor | None = None
        self._log_fd = -1
        self._thread_ids: set[int] = set()
        self._edited_calls: dict[int, StoppedCall] = {}

    def handle_requests(self) -> None:
        """A message with descriptors attaches a process. Any other ends the scenario."""
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._channel, _MAX_REQUEST_BYTES, 2)
            except BlockingIOError:
                return
            if descriptors:
                self._attach_process(message, *descriptors)
                continue
            self._end_scenario()
            if not message:
                os._exit(0)

    def _attach_process(self, message: bytes, log_fd: int, reply_fd: int) -> None:
        pid, fields = json.loads(message)
        request = TraceRequest(*fields)
        if self._interceptor:
            os.close(log_fd)
        else:
            self._log_fd, policy = log_fd, WritePolicy(*map(tuple, request.policy))
            log = FileLog(log_fd, self._scope)
            self._interceptor = CallInterceptor(
                log, request.layer_root, policy, request.is_parallel
            )
            if request.is_prediction:
                log_refusal = partial(log.log_refusal, "refused")
                self._interceptor.connections = ConnectionPolicy(pid, log_refusal)
                log_refusal = partial(log.log_refusal, "blocked")
                self._interceptor.processes = ProcessPolicy(pid, log_refusal)
        with suppress(BrokenPipeError):
            if libc.ptrace(_PTRACE_SEIZE, pid, None, _PTRACE_OPTIONS) == 0:
                os.write(reply_fd, b"y")
        os.close(reply_fd)

    def _end_scenario(self) -> None:
        """Kill all that the scenario started. A thread id is not reused until it is waited for."""
        for thread_id in self._thread_ids:
            with suppress(ProcessLookupError):
                os.kill(thread_id, signal.SIGKILL)
        if self._interceptor:
            os.close(self._log_fd)
            self._interceptor.layer.discard()
        self._interceptor = None

    def handle_stop(self) -> bool:
        """Handle one stopped or ended thread. Return False if there is none."""
        try:
            thread_id, status = os.waitpid(-1, os.WNOHANG | _WAIT_ALL)
        except ChildProcessError:
            return False
        if not thread_id:
            return False
        edited_call = self._edited_calls.pop(thread_id, None)
        if not os.WIFSTOPPED(status):
            self._thread_ids.discard(thread_id)
            return True
        self._thread_ids.add(thread_id)
        event, stop_signal, resume_request = status >> 16, os.WSTOPSIG(status), _PTRACE_CONT
        if self._interceptor is None:
            os.kill(thread_id, signal.SIGKILL)
        elif stop_signal == _SYSCALL_EXIT_SIGNAL:
            stop_signal = 0
            if edited_call:
                edited_call.restore_registers()
        elif event == _EVENT_SECCOMP and self._intercept_call(thread_id, self._interceptor):
            resume_request = _PTRACE_SYSCALL
        elif event == _EVENT_STOP and stop_signal != signal.SIGTRAP:
            resume_request = _PTRACE_LISTEN
        libc.ptrace(resume_request, thread_id, None, 0 if event else stop_signal)
        return True

    def _intercept_call(self, thread_id: int, interceptor: CallInterceptor) -> bool:
        """Return whether the thread has to stop again when its system call returns."""
        try:
            call = StoppedCall(thread_id)
        except ProcessLookupError:
            return False
        try:
            interceptor.handle_call(call)
        except OSError as error:  # a call that could not be redirected must never run as it is
            call.skip(-(error.errno or errno.EIO))
        if interceptor.must_stop:
            self._end_scenario()
        if is_edited := call.apply_edits():
            self._edited_calls[thread_id] = call
        return is_edited


def main(channel_fd: str, scope_json: str) -> None:
    wake_signals = {signal.SIGCHLD, signal.SIGIO}
    # It ends when the channel closes, after it has deleted the layer.
    termination_signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, wake_signals | termination_signals)
    channel = socket.socket(fileno=int(channel_fd))
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    tracer = _Tracer(channel, Scope(json.loads(scope_json)))
    tracer.handle_requests()
    while True:
        if signal.sigwaitinfo(wake_signals).si_signo == signal.SIGIO:
            tracer.handle_requests()
        # At most 64 stops at a time, so that a busy scenario cannot delay the request to end it.
        if all(tracer.handle_stop() for _ in range(64)):
            tracer.handle_requests()
            signal.raise_signal(signal.SIGCHLD)

"""Logs each intercepted system call of a scenario, and redirects it to the scenario's layer."""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections import deque

from memrepro.engine.filesystem import syscalls
from memrepro.engine.filesystem.connection_policy import ConnectionPolicy
from memrepro.engine.filesystem.file_log import FileLog, Use
from memrepro.engine.filesystem.layer import Layer, WritePolicy
from memrepro.engine.filesystem.process_policy import ProcessPolicy
from memrepro.engine.filesystem.syscalls import Operation, PathArgument
from memrepro.engine.filesystem.tracee import StoppedCall

HINT = "/\x01"
"""A scenario tells the tracer what Python is doing by testing a path that starts with this."""

_READ_USES: dict[Operation, Use | None] = {
    Operation.STAT: "stat",
    Operation.EXECUTE: "read",
    Operation.READ_LINK: "link",
    Operation.QUERY: None,
}
_MAX_SOCKET_PATH_BYTES = 107
# A merged listing is identified by the offset that its descriptor is given, from this one on.
_FIRST_LISTING_OFFSET = 2**30
_DT_DIR, _DT_REG, _DT_LNK, _DT_UNKNOWN = 4, 8, 10, 0


class CallInterceptor:
    """Handles the calls of one scenario. Raising OSError makes a call fail with that errno."""

    def __init__(self, log: FileLog, root: str, policy: WritePolicy, is_parallel: bool) -> None:
        """With `is_parallel`, a call that another scenario could observe sets `must_stop`."""
        self._log, self._is_parallel = log, is_parallel
        self.layer = Layer(root, policy, log.log_isolated_write, self._log_shared_write)
        self.must_stop = False
        self.connections: ConnectionPolicy | None = None
        """Set for a prediction. A measurement may connect to anything."""
        self.processes: ProcessPolicy | None = None
        """Likewise."""
        self._importing_threads: set[int] = set()
        self._socket_aliases: dict[str, str] = {}
        self._listings: list[deque[bytes] | None] = []

    def handle_call(self, call: StoppedCall) -> None:
        if arguments := syscalls.PATH_CALLS.get(call.number):
            self._handle_path_call(call, *arguments)
        elif call.number in syscalls.DESCRIPTOR_CALLS:
            if self._redirect_descriptor(call, call.arguments[0], path_index=0):
                call.set_number(syscalls.DESCRIPTOR_CALLS[call.number])
        elif call.number in (syscalls.BIND, syscalls.CONNECT):
            self._handle_socket_call(call)
        elif call.number in syscalls.SIGNAL_CALLS or call.number in syscalls.REBOOT_CALLS:
            if self.processes:  # otherwise the workload's own filter has stopped it
                self.processes.check_call(call)
        elif self.layer.is_empty:
            return
        elif call.number == syscalls.GETDENTS64:
            self._handle_getdents(call)
        elif call.number == syscalls.GETCWD:
            self._handle_getcwd(call)

    def _log_shared_side_effect(self, description: str) -> None:
        self._log.log_side_effect(description)
        if self._is_parallel:
            self.must_stop = True
            raise OSError(errno.EAGAIN, "the scenario has to run alone")

    def _log_shared_write(self, path: str) -> None:
        self._log_shared_side_effect("shared write")
        self._log.log_use("write", path)

    def _handle_path_call(
        self, call: StoppedCall, first: PathArgument, second: PathArgument | None = None
    ) -> None:
        operation, raw_path = first.operation, call.read_path(first.path_index)
        flags = 0 if first.flags_index is None else call.arguments[first.flags_index] & 0xFFFFFFFF
        if raw_path.startswith(HINT):
            self._handle_hint(call, *raw_path.removeprefix(HINT).split(":", 1))
        elif operation is Operation.OPEN:
            if call.number == syscalls.CREAT:
                flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
            self._handle_open(call, first, raw_path, flags)
        elif operation in _READ_USES:
            policy = self.processes if operation is Operation.EXECUTE else None
            if policy and not policy.check_execution(call, raw_path, first.path_index + 1):
                return
            if raw_path:
                follow = first.follows_symlink and not flags & syscalls.AT_SYMLINK_NOFOLLOW
                path = self._make_absolute(call, first, raw_path)
                self._redirect_read(call, first, path, follow, _READ_USES[operation])
        elif operation is Operation.SET_METADATA and not raw_path and first.directory_index == 0:
            if flags & syscalls.AT_EMPTY_PATH or not call.arguments[first.path_index]:
                self._redirect_descriptor(call, call.arguments[0], first.path_index)
        else:
            self._handle_write(call, first, second, raw_path, flags)

    def _handle_write(
        self,
        call: StoppedCall,
        first: PathArgument,
        second: PathArgument | None,
        raw_path: str,
        flags: int,
    ) -> None:
        layer, operation, follow = self.layer, first.operation, first.follows_symlink
        if operation is Operation.SET_METADATA:
            follow = follow and not flags & syscalls.AT_SYMLINK_NOFOLLOW
        elif operation is Operation.LINK_FROM:
            follow = bool(flags & syscalls.AT_SYMLINK_FOLLOW)
        path = self._resolve_path(call, first, raw_path, follow)
        destination = second and self._resolve_path(
            call, second, call.read_path(second.path_index), False
        )
        if operation is Operation.REMOVE:
            layer.remove(path, call.number == syscalls.RMDIR or bool(flags & syscalls.AT_REMOVEDIR))
            call.skip()
        elif operation is Operation.RENAME and destination:
            layer.rename(path, destination, flags)
            call.skip()
        elif operation is Operation.CREATE:
            _set_path(call, first.path_index, layer.prepare_create(path))
        elif operation is Operation.TRUNCATE and stat.S_ISREG(layer.get_mode(path) or 0):
            _set_path(call, first.path_index, layer.prepare_overwrite(path, truncate=False))
        elif real_path := layer.prepare_inode_change(path):
            _set_path(call, first.path_index, real_path)
            if second and destination:
                _set_path(call, second.path_index, layer.prepare_create(destination))
                layer.copy_origin(path, destination)
        else:
            call.skip(0 if operation is Operation.SET_METADATA else -errno.EISDIR)

    def _handle_open(
        self, call: StoppedCall, argument: PathArgument, raw_path: str, flags: int
    ) -> None:
        layer, path = self.layer, self._make_absolute(call, argument, raw_path)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or is_exclusive)
        access = flags & os.O_ACCMODE
        if flags & os.O_TMPFILE == os.O_TMPFILE or flags & os.O_PATH:
            self._redirect_read(call, argument, path, follow, "stat" if flags & os.O_PATH else None)
        elif access == os.O_RDONLY and not flags & (os.O_CREAT | os.O_TRUNC):
            is_import_listing = call.thread_id in self._importing_threads
            self._importing_threads.discard(call.thread_id)
            if self._log.is_user_bytecode(path):
                raise OSError(errno.ENOENT, "bytecode is hidden")
            self._redirect_read(call, argument, path, follow, None if is_import_listing else "read")
        else:
            resolved, entered_layer = layer.resolve(path, follow, call.thread_id)
            if access != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
                self._log_read("read", path, resolved, entered_layer)
            mode = layer.get_mode(resolved)
            if self.processes and not entered_layer:
                self.processes.check_write(resolved, is_fifo=stat.S_ISFIFO(mode or 0))
            if is_exclusive or (mode is None and flags & os.O_CREAT):
                real_path = layer.prepare_create(resolved)
            elif mode is None:
                raise OSError(errno.ENOENT, "no such file")
            elif stat.S_ISREG(mode):
                real_path = layer.prepare_overwrite(resolved, truncate=bool(flags & os.O_TRUNC))
            elif entered_layer:
                real_path = layer.get_real_path(resolved)
            else:
                return  # a device or a pipe holds no data, and opening a directory will fail
            if not real_path.startswith("/proc/"):
                _set_path(call, argument.path_index, real_path + "/" * path.endswith("/"))

    def _redirect_read(
        self, call: StoppedCall, argument: PathArgument, path: str, follow: bool, use: Use | None
    ) -> None:
        resolved, entered_layer, suffix = path, False, "/" * path.endswith("/")
        if not self.layer.is_empty:
            resolved, entered_layer = self.layer.resolve(
                path, follow or bool(suffix), call.thread_id
            )
        if use:
            self._log_read(use, path, resolved, entered_layer)
        if entered_layer:
            _set_path(call, argument.path_index, self.layer.get_real_path(resolved) + suffix)

    def _log_read(self, use: Use, path: str, resolved: str, entered_layer: bool) -> None:
        """What the scenario wrote itself is no input."""
        if origin := self.layer.find_origin(resolved) if entered_layer else path:
            self._log.log_use(use, origin)

    def _redirect_descriptor(self, call: StoppedCall, descriptor: int, path_index: int) -> bool:
        """Set metadata by path if `descriptor` is an original's. Return whether that is done."""
        path, _ = self.layer.resolve(
            f"/proc/self/{_get_proc_link_name(descriptor)}", True, call.thread_id
        )
        if path.startswith("/proc/"):
            return False
        if real_path := self.layer.prepare_inode_change(path):
            _set_path(call, path_index, real_path)
        else:
            call.skip()
        return bool(real_path)

    def _make_absolute(self, call: StoppedCall, argument: PathArgument, raw_path: str) -> str:
        if raw_path.startswith("/"):
            return raw_path
        if not raw_path:
            raise OSError(errno.ENOENT, "the path is empty")
        index = argument.directory_index
        descriptor = syscalls.AT_FDCWD if index is None else call.arguments[index]
        directory = os.readlink(f"/proc/{call.thread_id}/{_get_proc_link_name(descriptor)}")
        if not directory.startswith("/"):
            raise OSError(errno.ENOTDIR, f"descriptor {descriptor} is no directory")
        return f"{directory}/{raw_path}"

    def _resolve_path(
        self, call: StoppedCall, argument: PathArgument, raw_path: str, follow: bool
    ) -> str:
        path = self._make_absolute(call, argument, raw_path)
        return self.layer.resolve(path, follow, call.thread_id)[0]

    def _handle_hint(self, call: StoppedCall, kind: str, path: str = "") -> None:
        if kind == "listing":
            self._importing_threads.add(call.thread_id)  # its next open is importlib's listing
        elif kind == "connect" and self.connections:
            self.connections.approved_threads.add(call.thread_id)
        elif kind == "isolate":
            self.layer.isolate(self.layer.resolve(path, False, call.thread_id)[0])
            call.skip()
        elif not self.layer.is_isolated(path):
            self._log.log_use("import", path)

    def _handle_socket_call(self, call: StoppedCall) -> None:
        is_bind = call.number == syscalls.BIND
        address = call.read_memory(call.arguments[1], min(call.arguments[2] & 0xFFFFFFFF, 128))
        family, port = struct.unpack_from("HH", address.ljust(4, b"\0"))
        if self.connections:
            self.connections.check_call(call.thread_id, call.arguments[0], address, is_bind)
        if family in (socket.AF_INET, socket.AF_INET6):
            if port or not is_bind:
                self._log_shared_side_effect("network")
        elif family == socket.AF_UNIX:
            if raw_path := os.fsdecode(address[2:].partition(b"\0")[0]):
                self._redirect_unix_socket(call, raw_path, is_bind)
            elif is_bind:  # an abstract name, which all scenarios share
                self._log_shared_side_effect("network")

    def _redirect_unix_socket(self, call: StoppedCall, raw_path: str, is_bind: bool) -> None:
        layer, path = (
            self.layer,
            self._make_absolute(call, PathArgument(Operation.OPEN, 1), raw_path),
        )
        path, entered_layer = layer.resolve(path, not is_bind, call.thread_id)
        if is_bind and layer.get_mode(path) is not None:
            raise OSError(errno.EADDRINUSE, "the socket's path exists")
        real_path = layer.prepare_create(path) if is_bind else layer.get_real_path(path)
        if real_path == path and not entered_layer:
            return
        if is_bind and real_path != path and len(os.fsencode(real_path)) > _MAX_SOCKET_PATH_BYTES:
            os.mknod(real_path, stat.S_IFSOCK | 0o700)
            self._socket_aliases[real_path] = layer.create_short_path()
        real_path = self._socket_aliases.get(real_path, real_path)
        address = struct.pack("H", socket.AF_UNIX) + os.fsencode(real_path)
        if is_bind and self.connections:  # a client may get this address from `getsockname`
            self.connections.check_call(call.thread_id, call.arguments[0], address, is_bind)
        call.set_buffer(1, address)
        call.set_argument(2, len(address) + 1)

    def _handle_getcwd(self, call: StoppedCall) -> None:
        real_path = os.readlink(f"/proc/{call.thread_id}/cwd")
        if (path := self.layer.strip_root(real_path)) != real_path:
            data = os.fsencode(path) + b"\0"
            if len(data) > call.arguments[1]:
                raise OSError(errno.ERANGE, "the buffer is too small")
            call.write_memory(call.arguments[0], data)
            call.skip(len(data))

    def _handle_getdents(self, call: StoppedCall) -> None:
        """List a directory that has both original and isolated entries."""
        descriptor, address, capacity = (call.arguments[0] & 0xFFFFFFFF, *call.arguments[1:3])
        directory = os.readlink(f"/proc/{call.thread_id}/fd/{descriptor}")
        if not self.layer.is_merged(directory):
            return
        with open(f"/proc/{call.thread_id}/fdinfo/{descriptor}", "rb") as info:
            offset = int(info.readline().split()[1])
        if offset == 0:
            offset = _FIRST_LISTING_OFFSET + len(self._listings)
            self._listings.append(deque(_pack_entries(self.layer, directory, offset)))
        if not 0 <= (index := offset - _FIRST_LISTING_OFFSET) < len(self._listings):
            return  # the listing began before the directory was changed
        pending, data = self._listings[index], bytearray()
        while pending and len(data) + len(pending[0]) <= capacity & 0xFFFFFFFF:
            data += pending.popleft()
        self._listings[index] = pending or None
        if data:
            call.write_memory(address, bytes(data))
        call.set_number(syscalls.LSEEK, result=len(data))
        call.set_argument(1, offset)
        call.set_argument(2, os.SEEK_SET)


def _get_proc_link_name(register_value: int) -> str:
    """Return the link below /proc/<pid> for a descriptor argument."""
    descriptor = ctypes.c_int(register_value).value
    return "cwd" if descriptor == syscalls.AT_FDCWD else f"fd/{descriptor}"


def _set_path(call: StoppedCall, index: int, real_path: str) -> None:
    call.set_buffer(index, os.fsencode(real_path))


def _pack_entries(layer: Layer, directory: str, offset: int) -> list[bytes]:
    """Return each entry of `directory` as a `struct linux_dirent64`."""

    def pack_entry(name: str, inode: int, file_type: int) -> bytes:
        encoded_name = os.fsencode(name)
        size = (struct.calcsize("QqHB") + len(encoded_name) + 8) & ~7
        return (struct.pack("QqHB", inode, offset, size, file_type) + encoded_name).ljust(
            size, b"\0"
        )

    def get_type(entry: os.DirEntry[str]) -> int:
        if entry.is_symlink():
            return _DT_LNK
        return _DT_DIR if entry.is_dir() else _DT_REG if entry.is_file() else _DT_UNKNOWN

    return [
        *(pack_entry(name, os.stat(f"{directory}/{name}").st_ino, _DT_DIR) for name in (".", "..")),
        *(pack_entry(e.name, e.inode(), get_type(e)) for e in layer.list_directory(directory)),
    ]

"""The x86_64 system calls that name a file, and the seccomp filters that intercept them."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class Operation(Enum):
    """What a system call does to the file at one of its paths."""

    OPEN = auto()
    STAT = auto()
    EXECUTE = auto()
    READ_LINK = auto()
    QUERY = auto()
    """Needs the right file, but reads nothing that a result can depend on."""
    CREATE = auto()
    TRUNCATE = auto()
    SET_METADATA = auto()
    LINK_FROM = auto()
    REMOVE = auto()
    RENAME = auto()


class PathArgument(NamedTuple):
    operation: Operation
    path_index: int
    directory_index: int | None = None
    """The index of the `dirfd` argument of an `*at` call."""
    follows_symlink: bool = True
    flags_index: int | None = None


def _define_path(
    operation: Operation, *arguments: object, **keywords: object
) -> tuple[PathArgument]:
    return (PathArgument(operation, *arguments, **keywords),)  # type: ignore[arg-type]


_O = Operation
CREAT, RMDIR, TRUNCATE, LSEEK = 85, 84, 76, 8
CONNECT, BIND, GETCWD, GETDENTS64 = 42, 49, 79, 217
KILL, EXIT_GROUP, PIDFD_SEND_SIGNAL = 62, 231, 424
SIGNAL_CALLS = {KILL: 1, 129: 1, 200: 1, 234: 2, 297: 2, PIDFD_SEND_SIGNAL: 1}
"""Also rt_sigqueueinfo, tkill, tgkill and rt_tgsigqueueinfo, each with the index of its signal."""
REBOOT_CALLS = {169: "reboot", 246: "kexec_load", 320: "kexec_file_load"}
PATH_CALLS: dict[int, tuple[PathArgument, ...]] = {
    2: _define_path(_O.OPEN, 0, flags_index=1),  # open
    CREAT: _define_path(_O.OPEN, 0),
    257: _define_path(_O.OPEN, 1, 0, flags_index=2),  # openat
    **dict.fromkeys((4, 21), _define_path(_O.STAT, 0)),  # stat, access
    6: _define_path(_O.STAT, 0, None, False),  # lstat
    269: _define_path(_O.STAT, 1, 0),  # faccessat
    **dict.fromkeys((262, 439), _define_path(_O.STAT, 1, 0, flags_index=3)),  # fstatat, faccessat2
    332: _define_path(_O.STAT, 1, 0, flags_index=2),  # statx
    59: _define_path(_O.EXECUTE, 0),  # execve
    322: _define_path(_O.EXECUTE, 1, 0, flags_index=4),  # execveat
    89: _define_path(_O.READ_LINK, 0, None, False),  # readlink
    267: _define_path(_O.READ_LINK, 1, 0, False),  # readlinkat
    # chdir, statfs, getxattr, listxattr
    **dict.fromkeys((80, 137, 191, 194), _define_path(_O.QUERY, 0)),
    **dict.fromkeys((192, 195), _define_path(_O.QUERY, 0, None, False)),  # lgetxattr, llistxattr
    254: _define_path(_O.QUERY, 1),  # inotify_add_watch
    **dict.fromkeys((83, 133), _define_path(_O.CREATE, 0, None, False)),  # mkdir, mknod
    **dict.fromkeys((258, 259), _define_path(_O.CREATE, 1, 0, False)),  # mkdirat, mknodat
    88: _define_path(_O.CREATE, 1, None, False),  # symlink
    266: _define_path(_O.CREATE, 2, 1, False),  # symlinkat
    86: _define_path(_O.LINK_FROM, 0, None, False)
    + _define_path(_O.CREATE, 1, None, False),  # link
    265: _define_path(_O.LINK_FROM, 1, 0, False, 4)
    + _define_path(_O.CREATE, 3, 2, False),  # linkat
    TRUNCATE: _define_path(_O.TRUNCATE, 0),
    # chmod, chown, utime, setxattr, removexattr, utimes
    **dict.fromkeys((90, 92, 132, 188, 197, 235), _define_path(_O.SET_METADATA, 0)),
    # lchown, lsetxattr, lremovexattr
    **dict.fromkeys((94, 189, 198), _define_path(_O.SET_METADATA, 0, None, False)),
    **dict.fromkeys((261, 268), _define_path(_O.SET_METADATA, 1, 0)),  # futimesat, fchmodat
    # utimensat, fchmodat2
    **dict.fromkeys((280, 452), _define_path(_O.SET_METADATA, 1, 0, flags_index=3)),
    260: _define_path(_O.SET_METADATA, 1, 0, flags_index=4),  # fchownat
    **dict.fromkeys((87, RMDIR), _define_path(_O.REMOVE, 0, None, False)),  # unlink
    263: _define_path(_O.REMOVE, 1, 0, False, 2),  # unlinkat
    82: _define_path(_O.RENAME, 0, None, False) + _define_path(_O.RENAME, 1, None, False),  # rename
    264: _define_path(_O.RENAME, 1, 0, False) + _define_path(_O.RENAME, 3, 2, False),  # renameat
    316: _define_path(_O.RENAME, 1, 0, False, 4)
    + _define_path(_O.RENAME, 3, 2, False),  # renameat2
}
DESCRIPTOR_CALLS = {91: 90, 93: 92, 190: 188, 199: 197}
"""fchmod, fchown, fsetxattr and fremovexattr, each with its counterpart that takes a path."""
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
AT_EMPTY_PATH = 0x1000

# These could change a file unseen: pivot_root, chroot, mount, open_by_handle_at, io_uring_setup,
# move_mount, openat2, setxattrat and removexattrat. So could a call newer than this table.
_UNSUPPORTED_CALLS = (155, 161, 165, 304, 425, 429, 437, 463, 466)
_LAST_KNOWN_CALL = 468
_FSTAT_FLAGS_INDEX = {262: 3, 332: 2}  # glibc's fstat is one of these, with AT_EMPTY_PATH
_AUDIT_ARCH_X86_64 = 0xC000003E
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_GREATER, _JUMP_IF_SET, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _ERRNO = 0x7FFF0000, 0x7FF00000, 0x00050000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2

IS_SUPPORTED = os.uname().machine == "x86_64"
libc = ctypes.CDLL(None, use_errno=True)
libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


def _compile_filter(actions: dict[int, int]) -> bytes:
    """Return a classic BPF program that applies `actions`, keyed by system call number."""
    allow, unsupported = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, _AUDIT_ARCH_X86_64), unsupported]
    program += [(_LOAD, 0, 0, 0), (_JUMP_IF_GREATER, 0, 1, _LAST_KNOWN_CALL), unsupported]
    for number, action in (dict.fromkeys(_UNSUPPORTED_CALLS, unsupported[3]) | actions).items():
        branch = [(_RETURN, 0, 0, action)]
        if index := _FSTAT_FLAGS_INDEX.get(number):
            branch[:0] = [(_LOAD, 0, 0, 16 + 8 * index), (_JUMP_IF_SET, 0, 1, AT_EMPTY_PATH), allow]
        program += [(_JUMP_IF_EQUAL, 0, len(branch), number), *branch]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def _find_metadata_calls() -> Iterable[int]:
    yield from DESCRIPTOR_CALLS
    yield from (number for number, (path, *_) in PATH_CALLS.items() if path[0] is _O.SET_METADATA)


_TRACED_CALLS = (*PATH_CALLS, *DESCRIPTOR_CALLS, CONNECT, BIND, GETCWD, GETDENTS64)
TRACING_FILTER = _compile_filter(dict.fromkeys(_TRACED_CALLS, _TRACE))
PREDICTION_FILTER = _compile_filter(
    dict.fromkeys((*_TRACED_CALLS, *SIGNAL_CALLS, *REBOOT_CALLS), _TRACE)
)
NO_REBOOT_FILTER = _compile_filter(dict.fromkeys(REBOOT_CALLS, _ERRNO | errno.EPERM))
"""For a prediction without the tracer."""
LANDLOCK_FILTER = _compile_filter(
    dict.fromkeys(_find_metadata_calls(), _ERRNO | 0) | {TRUNCATE: _ERRNO | errno.EACCES}
)
"""Covers what Landlock does not. A change of mode, owner or times succeeds and does nothing."""


def forbid_new_privileges() -> bool:
    """Set `no_new_privs`, which an unprivileged process needs for seccomp and for Landlock."""
    return bool(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0)


def install_filter(program: bytes) -> bool:
    """Apply `program` to this thread and its descendants. Return False if the kernel refuses."""
    instructions = ctypes.create_string_buffer(program, len(program))
    header = ctypes.create_string_buffer(
        struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    )
    return forbid_new_privileges() and not libc.prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header), 0, 0
    )

"""Refuses a process's writes in the kernel, for a system on which ptrace cannot redirect them."""

import os
import stat
import struct
from collections.abc import Iterable
from ctypes import c_size_t

from memrepro.engine.filesystem import syscalls
from memrepro.engine.filesystem.syscalls import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _RULE_PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_SCOPE_SIGNAL = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def restrict_writes(allowed_paths: Iterable[str], is_prediction: bool) -> bool:
    """Let this process and its descendants write only at or below the existing `allowed_paths`.

    With `is_prediction`, they can neither reboot nor, from Linux 6.12, signal other processes.
    Return False if the kernel has no Landlock.
    """
    version = libc.syscall(_CREATE_RULESET, None, c_size_t(0), _GET_VERSION)
    if version < 1:
        return False
    file_rights = _WRITE_FILE | _TRUNCATE * (version >= 3)
    all_rights = file_rights | _REMOVE_AND_MAKE | _REFER * (version >= 2)
    # An older kernel accepts the fields that it does not know if they are zero.
    ruleset = struct.pack("3Q", all_rights, 0, _SCOPE_SIGNAL * (is_prediction and version >= 6))
    ruleset_fd = libc.syscall(_CREATE_RULESET, ruleset, c_size_t(len(ruleset)), 0)
    for path in filter(os.path.exists, allowed_paths):
        path_fd = os.open(path, os.O_PATH)
        rights = all_rights if stat.S_ISDIR(os.fstat(path_fd).st_mode) else file_rights
        rule = struct.pack("=Qi", rights, path_fd)
        libc.syscall(_ADD_RULE, ruleset_fd, _RULE_PATH_BENEATH, rule, 0)  # fails for a pipe
        os.close(path_fd)
    is_restricted = syscalls.forbid_new_privileges() and not libc.syscall(
        _RESTRICT_SELF, ruleset_fd, 0
    )
    os.close(ruleset_fd)
    if syscalls.IS_SUPPORTED:
        syscalls.install_filter(syscalls.LANDLOCK_FILTER)
        if is_prediction:
            syscalls.install_filter(syscalls.NO_REBOOT_FILTER)
    return is_restricted

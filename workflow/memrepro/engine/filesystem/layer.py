"""A copy-on-write view of the file system, for all the processes of one scenario.

A path that the scenario creates, changes or removes becomes *isolated*: it and everything below it
then resolve under `Layer.root`, where a removed file is simply absent. Any other path resolves to
the original. Paths are the scenario's own, absolute and free of symlinks, unless called real.
"""

import errno
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_MAX_SYMLINK_COUNT = 40
_RENAME_NOREPLACE = 1
_KERNEL_PREFIXES = ("/dev/", "/proc/", "/sys/")
_SHARED_MEMORY = "/dev/shm"
# What a downloader rewrites in its cache: branch pointers, locks, partial files and transfer state.
_DOWNLOAD_STATE = re.compile(r"/(refs|xet)/|\.(lock|incomplete)$")


class WritePolicy(NamedTuple):
    """The paths whose writes reach the real file system. Each has no symlink and ends in `/`."""

    writable: tuple[str, ...]
    compiler_caches: tuple[str, ...]
    download_caches: tuple[str, ...]
    """These gain files. A file that was there before the scenario is never changed."""


def _make_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def remove_tree(real_path: str) -> None:
    """Remove a file or a directory if it exists, whatever the modes of its subdirectories."""
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(real_path).st_mode):
            os.unlink(real_path)
            return
        shutil.rmtree(real_path, ignore_errors=True)
        if os.path.lexists(real_path):
            subprocess.run(["chmod", "-Rf", "u+rwX", real_path], check=False)
            shutil.rmtree(real_path, ignore_errors=True)


class Layer:
    def __init__(
        self,
        root: str,
        policy: WritePolicy,
        on_isolate: Callable[[str], None],
        on_shared_write: Callable[[str], None],
    ) -> None:
        """`root` is created on the first write.

        `on_isolate` receives each path that becomes isolated. `on_shared_write` is called before a
        write that other processes could observe, and may raise OSError to refuse it.
        """
        self.root, self._policy = root, policy
        self._on_isolate, self._on_shared_write = on_isolate, on_shared_write
        self._isolated: set[str] = set()
        self._isolated_children: dict[str, set[str]] = {}
        """For each ancestor of an isolated path, the names directly in it that are isolated."""
        self._origins: dict[str, str] = {}
        """For each isolated path that began as a copy, the original's path."""
        self._created: set[str] = set()
        """What the scenario has added to the download caches and to shared memory."""

    @property
    def is_empty(self) -> bool:
        return not self._isolated

    def is_isolated(self, path: str) -> bool:
        while path and path not in self._isolated:
            path = _get_parent(path)
        return bool(path)

    def get_real_path(self, path: str) -> str:
        return self.root + path if self.is_isolated(path) else path

    def strip_root(self, real_path: str) -> str:
        """The inverse of `get_real_path`, for a path that the kernel reports."""
        return real_path.removeprefix(self.root)

    def create_short_path(self) -> str:
        """Return an unused real path that fits a socket's address, however long `root` is."""
        path = f"{_SHARED_MEMORY}/{os.path.basename(self.root)}-{len(self._created)}"
        self._created.add(path)
        return path

    def find_origin(self, path: str) -> str | None:
        """Return the original file whose content `path` has; None if the scenario wrote it."""
        if not self.is_isolated(path):
            return path
        ancestor = path
        while ancestor and ancestor not in self._origins:
            ancestor = _get_parent(ancestor)
        return self._origins[ancestor] + path[len(ancestor) :] if ancestor else None

    def resolve(self, path: str, follow_last: bool, thread_id: int) -> tuple[str, bool]:
        """Resolve the symlinks in `path` as `thread_id` would see them.

        Also return whether the lookup entered the layer, so that the kernel could not repeat it.
        """
        names = [name for name in reversed(path.split("/")) if name]
        current, entered_layer, symlink_count = "", False, 0
        while names:
            name = names.pop()
            if name in (".", ".."):
                if not os.path.isdir(self.get_real_path(current) + "/"):
                    return f"{current}/-", entered_layer  # any use of it fails with ENOTDIR
                current = current if name == "." else _get_parent(current)
                continue
            current += f"/{name}"
            if current == self.root:
                current, entered_layer = "", True
                continue
            if current in ("/proc/self", "/proc/thread-self"):
                current = f"/proc/{thread_id}"
                continue
            real_path = self.get_real_path(current)
            entered_layer |= real_path != current
            if not (names or follow_last):
                break
            try:
                target = os.readlink(real_path)
            except OSError as error:
                if error.errno == errno.EINVAL or not names:
                    continue
                return f"{current}/{name}", entered_layer  # any use of it fails in the same way
            if current.startswith("/proc/") and _is_opaque_link(current, target):
                return "/".join([current, *reversed(names)]), False
            if (symlink_count := symlink_count + 1) > _MAX_SYMLINK_COUNT:
                raise _make_error(errno.ELOOP)
            current = "" if target.startswith("/") else _get_parent(current)
            names += [name for name in reversed(target.split("/")) if name]
        return current or "/", entered_layer

    def get_mode(self, path: str) -> int | None:
        """Return the `st_mode` of `path` without following it; None if it does not exist."""
        try:
            return os.lstat(self.get_real_path(path)).st_mode
        except FileNotFoundError:
            return None

    def is_merged(self, directory: str) -> bool:
        """Whether a listing of the original `directory` would miss a change."""
        return bool(self._isolated_children.get(directory.rstrip("/")))

    def list_directory(self, directory: str) -> list[os.DirEntry[str]]:
        entries = list(os.scandir(self.get_real_path(directory)))
        if self.is_isolated(directory) or not self.is_merged(directory):
            return entries
        names = self._isolated_children[directory.rstrip("/")]
        return [entry for entry in entries if entry.name not in names] + [
            entry for entry in os.scandir(self.root + directory) if entry.name in names
        ]

    def prepare_create(self, path: str) -> str:
        """Return the real path at which to create `path`."""
        if self.get_mode(path) is not None:
            raise _make_error(errno.EEXIST)
        self._check_parent_writable(path)
        return self._prepare_write(path, copy=False)

    def prepare_overwrite(self, path: str, truncate: bool) -> str:
        """Return the real path at which to write to the existing regular file `path`."""
        if not os.access(self.get_real_path(path), os.W_OK):
            raise _make_error(errno.EACCES)
        real_path = self._prepare_write(path, copy=not truncate)
        if truncate:
            self._origins.pop(path, None)
            if not os.path.lexists(real_path):
                os.mknod(real_path)
                shutil.copymode(path, real_path)
        return real_path

    def prepare_inode_change(self, path: str) -> str | None:
        """Return the real path at which to set metadata or add a hard link.

        None means an original directory, which is not copied for that.
        """
        mode = os.lstat(self.get_real_path(path)).st_mode
        if stat.S_ISDIR(mode) and not (self.is_isolated(path) or self._passes_through(path)):
            return None
        return self._prepare_write(path, copy=True)

    def remove(self, path: str, is_directory: bool) -> None:
        self._check_removable(path, is_directory)
        real_path = self._prepare_write(path, copy=False)
        self._origins.pop(path, None)
        with suppress(FileNotFoundError):  # an original is only hidden
            (os.rmdir if is_directory else os.unlink)(real_path)

    def rename(self, source: str, destination: str, flags: int) -> None:
        is_directory = stat.S_ISDIR(os.lstat(self.get_real_path(source)).st_mode)
        if flags & ~_RENAME_NOREPLACE or destination.startswith(f"{source}/"):
            raise _make_error(errno.EINVAL)
        exists = self.get_mode(destination) is not None
        if exists and flags:
            raise _make_error(errno.EEXIST)
        if source == destination:
            return
        if exists:
            self._check_removable(destination, is_directory)
        self._check_parent_writable(source)
        self._check_parent_writable(destination)
        real_source = self._prepare_write(source, copy=True)
        real_destination = self._prepare_write(destination, copy=False)
        try:
            os.rename(real_source, real_destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._run_coreutils("mv", "-fT", real_source, real_destination)
        self._move_origins(source, destination)

    def copy_origin(self, source: str, destination: str) -> None:
        """Record that `destination` has the content of `source`."""
        self._origins.pop(destination, None)
        if origin := self.find_origin(source):
            self._origins[destination] = origin

    def discard(self) -> None:
        """Delete the layer, and the shared memory that the scenario left behind."""
        for path in (self.root, *(p for p in self._created if _get_parent(p) == _SHARED_MEMORY)):
            with suppress(OSError):
                remove_tree(path)

    def _move_origins(self, source: str, destination: str) -> None:
        self.copy_origin(source, destination)
        for path in [path for path in self._origins if f"{path}/".startswith(f"{source}/")]:
            self._origins[destination + path[len(source) :]] = self._origins.pop(path)

    def _check_parent_writable(self, path: str) -> None:
        real_parent = self.get_real_path(_get_parent(path)) + "/"
        os.stat(real_parent)
        if not os.access(real_parent, os.W_OK | os.X_OK):
            raise _make_error(errno.EACCES)

    def _check_removable(self, path: str, is_directory: bool) -> None:
        if stat.S_ISDIR(os.lstat(self.get_real_path(path)).st_mode) != is_directory:
            raise _make_error(errno.ENOTDIR if is_directory else errno.EISDIR)
        if is_directory and self.list_directory(path):
            raise _make_error(errno.ENOTEMPTY)
        self._check_parent_writable(path)

    def _passes_through(self, path: str) -> bool:
        policy, prefix = self._policy, f"{path}/"
        if prefix.startswith(policy.writable + policy.compiler_caches) or path in self._created:
            return True
        if prefix.startswith(_KERNEL_PREFIXES) and not prefix.startswith(f"{_SHARED_MEMORY}/"):
            return True
        in_download_cache = prefix.startswith(policy.download_caches)
        if os.path.lexists(path):
            return in_download_cache and bool(_DOWNLOAD_STATE.search(path))
        parent = _get_parent(path)
        return (
            in_download_cache
            or parent == _SHARED_MEMORY
            or (parent in self._created and parent.startswith(_SHARED_MEMORY))
            or any(allowed.startswith(prefix) for group in policy for allowed in group)
        )

    def _prepare_write(self, path: str, copy: bool) -> str:
        """Return the real path for a write. `copy` keeps the content of an original."""
        if self.is_isolated(path):
            return self.root + path
        if self._passes_through(path):
            if path.startswith(f"{_SHARED_MEMORY}/") or not f"{path}/".startswith(
                _KERNEL_PREFIXES + self._policy.compiler_caches
            ):
                self._on_shared_write(path)
                if not (os.path.lexists(path) or f"{path}/".startswith(self._policy.writable)):
                    self._created.add(path)
            return path
        return self.isolate(path, copy)

    def isolate(self, path: str, copy: bool = False) -> str:
        """Resolve `path` in the layer from now on, whatever the policy. Return its real path."""
        if self.is_isolated(path):
            return self.root + path
        if not self._isolated_children:
            os.mkdir(self.root, 0o700)
            self._isolated_children[""] = set()
        parent, _, name = path.rpartition("/")
        os.makedirs(self.root + parent, exist_ok=True)
        if copy:
            self._copy_original(path)
            self._origins[path] = path
        else:
            remove_tree(self.root + path)
        self._isolated.add(path)
        self._isolated_children.setdefault(parent, set()).add(name)
        while parent := _get_parent(parent):
            self._isolated_children.setdefault(parent, set())
        self._on_isolate(path)
        return self.root + path

    def _copy_original(self, path: str) -> None:
        if path in self._isolated_children:  # a directory of which a part is isolated already
            for name in set(os.listdir(path)) - self._isolated_children[path]:
                self._copy_original(f"{path}/{name}")
            return
        remove_tree(self.root + path)
        # cp keeps holes and times, and shares blocks where the file system can.
        self._run_coreutils("cp", "-aT", "--reflink=auto", path, self.root + path)

    @staticmethod
    def _run_coreutils(*command: str) -> None:
        if subprocess.run(command, check=False).returncode:  # it has printed the cause
            raise _make_error(errno.EIO)


def _is_opaque_link(path: str, target: str) -> bool:
    """Whether a link in /proc leads to no named file, or to one that is already open to write."""
    is_writable_descriptor = "/fd/" in path and bool(os.lstat(path).st_mode & stat.S_IWUSR)
    return is_writable_descriptor or not target.startswith("/") or target.endswith(" (deleted)")

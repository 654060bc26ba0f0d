"""Finds what grows by comparing two heap snapshots, in this process and in its children.

Each snapshot is taken in a fork, which leaves the measured process unchanged.
"""

import marshal
import os
import pickle
import re
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from pathlib import Path

from memrepro.engine.drivers.driver import Driver
from memrepro.engine.instrumentation import resource_limits
from memrepro.engine.leaks.diagnosis import heap_snapshot, holders
from memrepro.engine.leaks.diagnosis.holders import HolderGrowth
from memrepro.engine.leaks.sampling.child_usage import list_child_pids, read_child_usage
from memrepro.engine.leaks.sampling.gc_control import GcController
from memrepro.schema.leak import Holder

# A process without a handler ignores this signal, so it is safe to send to any child.
SNAPSHOT_SIGNAL = signal.SIGURG
# These only guard against a hang, as when a fork needs a lock that another thread held.
SNAPSHOT_TIMEOUT_SECONDS, ACKNOWLEDGE_TIMEOUT_SECONDS = 120, 10
RELEASE_TIMEOUT_SECONDS, RELEASE_TOLERANCE_BYTES = 2, 2**18
MAX_SEARCHED_CHILDREN = 8


@dataclass(frozen=True)
class SnapshotDiff:
    growths: list[HolderGrowth] = field(default_factory=list)
    largest_container: Holder | None = None
    error: str | None = None


class _SharedBuffer:
    """Bytes in a temporary file, which forks share and which does not count as memory in use."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def write(self, content: bytes) -> None:
        os.ftruncate(self._file.fileno(), 0)
        os.pwrite(self._file.fileno(), content, 0)

    def read(self) -> bytes:
        return os.pread(self._file.fileno(), os.fstat(self._file.fileno()).st_size, 0)


class HolderSearch:
    """Create it before `setup`, so that workers forked later install the signal handler."""

    def __init__(self, driver: Driver, gc_controller: GcController) -> None:
        self._driver, self._gc = driver, gc_controller
        self._baselines_by_pid: dict[int, _SharedBuffer] = {}
        self._request, self._response = _SharedBuffer(), _SharedBuffer()
        self._parent_end, self._child_end = Pipe(duplex=False)
        self._child_pids: list[int] = []
        self._include_libraries = False
        os.register_at_fork(after_in_child=self._install_signal_handler)

    def take_baseline(self, include_children: bool, include_libraries: bool) -> None:
        self._include_libraries = include_libraries
        self._child_pids = list(filter(_has_handler, list_child_pids())) if include_children else []
        self._request_snapshots(step_count=0)

    def compare_with_baseline(self, step_count: int) -> SnapshotDiff:
        """Return what has grown in the `step_count` steps since `take_baseline`."""
        diff, *child_diffs = self._request_snapshots(step_count)
        merged: dict[str, HolderGrowth] = {}
        for growth in (growth for child_diff in child_diffs for growth in child_diff.growths):
            path = growth.holder.path
            growth = replace(growth, holder=growth.holder.model_copy(update={"in_child": True}))
            merged[path] = _merge_growths(merged[path], growth) if path in merged else growth
        container = None if self._include_libraries else diff.largest_container
        return SnapshotDiff([*diff.growths, *merged.values()], container, diff.error)

    @resource_limits.exclude_overhead()
    def _request_snapshots(self, step_count: int) -> list[SnapshotDiff]:
        self._request.write(marshal.dumps((step_count, self._include_libraries)))
        diffs, child_bytes = [], read_child_usage()["children"]
        for pid in (os.getpid(), *self._child_pids[:MAX_SEARCHED_CHILDREN]):
            self._response.write(b"")
            if pid == os.getpid():
                self._handle_request_in_fork()
            else:
                self._signal_child(pid)
            response = self._response.read()
            diffs.append(pickle.loads(response) if response else SnapshotDiff())
        _wait_for_fork_release(child_bytes)
        return diffs

    def _signal_child(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, SNAPSHOT_SIGNAL)
            if self._wait_for_status(pid, "started", ACKNOWLEDGE_TIMEOUT_SECONDS):
                self._wait_for_status(pid, "done", SNAPSHOT_TIMEOUT_SECONDS)

    def _wait_for_status(self, pid: int, status: str, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            if self._parent_end.poll(0.05):
                if self._parent_end.recv() == (pid, status):
                    return True
            elif not _has_handler(pid):
                break
        return False

    def _install_signal_handler(self) -> None:
        def handle_signal(*_: object) -> None:
            self._child_end.send((os.getpid(), "started"))
            self._handle_request_in_fork()
            self._child_end.send((os.getpid(), "done"))

        if signal.getsignal(SNAPSHOT_SIGNAL) == signal.SIG_DFL:
            signal.signal(SNAPSHOT_SIGNAL, handle_signal)

    def _handle_request_in_fork(self) -> None:
        if os.getpid() not in self._baselines_by_pid:
            self._baselines_by_pid[os.getpid()] = _SharedBuffer()
        baseline_buffer = self._baselines_by_pid[os.getpid()]
        step, frames = self._driver.step, heap_snapshot.list_running_frames()
        # A finalizer that ran in the fork could delete the workload's files.
        if pid := self._gc.fork_without_collection():
            with suppress(ChildProcessError):  # the workload ignores SIGCHLD
                os.waitpid(pid, 0)
            return
        try:
            resource_limits.remove_memory_limit()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(SNAPSHOT_TIMEOUT_SECONDS)
            step_count, include_libraries = marshal.loads(self._request.read())
            baseline = baseline_buffer.read()
            baseline_buffer.write(b"")
            root = heap_snapshot.take_snapshot(
                step, frames, include_host=True, include_libraries=include_libraries
            )
            if not step_count:
                baseline_buffer.write(marshal.dumps(root.dump_totals()))
            elif baseline:
                baseline_root = heap_snapshot.load_totals(*marshal.loads(baseline))
                growths = holders.compare_snapshots(root, baseline_root, step_count)
                diff = SnapshotDiff(growths, holders.find_largest_container(root))
                self._response.write(pickle.dumps(diff))
        except Exception as error:
            self._response.write(pickle.dumps(SnapshotDiff(error=repr(error))))
        finally:
            os._exit(0)


def _wait_for_fork_release(child_bytes: int) -> None:
    """Wait until the `children` metric is back at `child_bytes`, its value before the snapshots.

    A fork's memory outlives it while any process, such as the supervisor, reads its sizes. Until
    then it takes a share of the PSS of the pages that it shared, which looks like a decrease.
    """
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
    min_bytes = child_bytes - RELEASE_TOLERANCE_BYTES
    while read_child_usage()["children"] < min_bytes and time.monotonic() < deadline:
        time.sleep(0.01)


def _merge_growths(first: HolderGrowth, second: HolderGrowth) -> HolderGrowth:
    """Sum the growth of the same object in two workers."""
    sums = {
        name: getattr(first.holder, name) + getattr(second.holder, name)
        for name in ("count", "bytes_per_step", "capacity", "full_bytes")
        if None not in (getattr(first.holder, name), getattr(second.holder, name))
    }
    overhead_rate = first.overhead_bytes_per_step + second.overhead_bytes_per_step
    return HolderGrowth(first.holder.model_copy(update=sums), overhead_rate, first.has_new_objects)


def _has_handler(pid: int) -> bool:
    """Return whether `pid` catches `SNAPSHOT_SIGNAL`. A spawned or exec'd child does not."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        masks = re.findall(r"State:\t[^Z].*SigCgt:\s+(\w+)", status, re.S)
        return bool(masks and int(masks[0], 16) >> (SNAPSHOT_SIGNAL - 1) & 1)
    return False

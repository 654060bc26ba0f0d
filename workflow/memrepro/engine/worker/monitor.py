"""Receives a scenario process's messages, samples its RSS, and enforces its limits."""

import os
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import memory_profiler
import psutil

from memrepro.engine.backends.base import Backend
from memrepro.engine.worker import failures, messages
from memrepro.engine.worker.child_processes import ChildProcessMonitor
from memrepro.engine.worker.rwlock import ReadWriteLock
from memrepro.host import procfs
from memrepro.host.machine import is_alive
from memrepro.schema.peak import RssUsage
from memrepro.schema.record import Limits, RecordFields
from memrepro.trace.timeline import downsample_min_max

SAMPLE_SECONDS = 0.01
# The interval when no RSS timeline is recorded. It is longer, so that timed steps are undisturbed.
LIMIT_CHECK_SECONDS = 0.1
# A process over its memory limit has this long to report its source line before it is killed.
GRACE_SECONDS = 2
# Inside `exclude_overhead`, this much may be overhead that has not been subtracted yet.
PENDING_OVERHEAD_BYTES = 2 * 2**30
# Other scenarios may slow one down, so it runs in parallel for only this fraction of its timeout.
PARALLEL_TIMEOUT_FRACTION = 1 / 3
_FIELDS_KEPT_IF_KILLED = ("params", "steps", "cuda", "caveats", "applied", "changes")


class PoolSlot(NamedTuple):
    """The constraints on a scenario that runs in parallel with others."""

    memory_bytes: int
    timing_lock: ReadWriteLock


class MustRunAlone(Exception):
    """A scenario in a `PoolSlot` was stopped before it had any effect on other scenarios."""


class ProcessMonitor:
    def __init__(
        self,
        pid: int,
        channels: messages.Channels,
        backend: Backend,
        limits: Limits,
        slot: PoolSlot | None,
    ) -> None:
        self.fields: RecordFields = {"status": "ok", "steps": 0}
        self.max_memory_bytes = 0
        """Of the process and its children, including profiler overhead."""
        self.must_run_alone = False
        """It neared its timeout, or had other threads or processes before its timed steps."""
        self.lock_wait_seconds = 0.0
        self._pid, self._pipe, self._counters = pid, channels.pipe, channels.counters
        self._backend, self._limits, self._slot = backend, limits, slot
        self._has_exclusive_lock = False
        self._start_time = time.monotonic()
        self._inherited_bytes = procfs.get_unreclaimable_bytes(procfs.read_status_sizes())
        self._kill_after_seconds: float | None = None
        self._rss_samples: list[tuple[float, int]] = []
        self._children = ChildProcessMonitor(pid, channels.counters)

    def wait_for_end(self, owner: psutil.Process | None) -> messages.ScenarioEnd | None:
        """Return None if the process crashed. Exit if `owner`, the user's command, has exited."""
        next_check_time = time.monotonic() + SAMPLE_SECONDS
        while True:
            if self._pipe.poll(max(0, next_check_time - time.monotonic())):
                try:
                    message = self._pipe.recv()
                except (EOFError, OSError):
                    return None
                match message:
                    case messages.FieldsUpdate(fields):
                        self._merge_fields(fields)
                    case messages.TimingRequest(has_threads_or_children):
                        # They would keep running during another scenario's timed steps.
                        self.must_run_alone |= has_threads_or_children
                        self._grant_timing_request()
                    case messages.ScenarioEnd():
                        return message
                continue
            # The pipe stays open for as long as any child of the crashed process is alive.
            if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._pipe.poll():
                    continue
                return None
            if owner and not is_alive(owner):
                sys.exit("The command that started this worker has exited.")
            self._sample_rss()
            failure_fields = self._detect_limit_violation()
            self._raise_if_must_run_alone()
            if failure_fields:
                names = self.fields.keys() & _FIELDS_KEPT_IF_KILLED
                self.fields = {name: self.fields[name] for name in names} | failure_fields
                return messages.ScenarioEnd()
            interval_seconds = SAMPLE_SECONDS if self._is_sampling else LIMIT_CHECK_SECONDS
            next_check_time = time.monotonic() + interval_seconds

    def _grant_timing_request(self) -> None:
        self._raise_if_must_run_alone()
        if self._slot:
            start_time = time.monotonic()
            self._slot.timing_lock.upgrade_to_exclusive()
            self.lock_wait_seconds, self._has_exclusive_lock = time.monotonic() - start_time, True
            self._counters.overhead_seconds += self.lock_wait_seconds
        with suppress(BrokenPipeError):
            self._pipe.send_bytes(b"")

    def _raise_if_must_run_alone(self) -> None:
        if self._slot and (
            self.max_memory_bytes > self._slot.memory_bytes
            or (self.must_run_alone and not self._has_exclusive_lock)
        ):
            raise MustRunAlone

    @property
    def _is_sampling(self) -> bool:
        return self._backend.computes_values and "peak_bytes" not in self.fields

    def _merge_fields(self, fields: RecordFields) -> None:
        for name in ("caveats", "notices"):
            fields[name] = self.fields.get(name, []) + fields.get(name, [])
        self.fields |= fields
        if "rss" in fields:
            self.fields["rss"] = _insert_samples(fields["rss"], self._rss_samples)
        if "peak_bytes" in fields:
            is_host_peak = self._backend.uses_host_memory
            self._merge_fields(self._children.build_fields(fields["peak_bytes"], is_host_peak))

    def _sample_rss(self) -> None:
        if self._is_sampling and not self._counters.overhead_start_time:
            mib, timestamp = memory_profiler.memory_usage(self._pid, interval=0, timestamps=True)[0]
            rss_bytes = round(mib * 2**20) - self._counters.overhead_bytes
            self._rss_samples.append((timestamp, rss_bytes))

    def _detect_limit_violation(self) -> RecordFields | None:
        """Return the fields of the failure, if the process must be killed."""
        counters, limits = self._counters, self._limits
        self._children.poll_children()
        # The process is running, so this is read both before and after its size.
        in_overhead = counters.overhead_start_time or counters.is_importing
        status = procfs.read_process_sizes(self._pid)
        added_bytes = procfs.get_unreclaimable_bytes(status) - self._inherited_bytes
        excess_bytes = added_bytes - counters.overhead_bytes - limits.memory_bytes
        in_overhead = in_overhead or counters.overhead_start_time or counters.is_importing
        children_bytes = self._children.current_bytes
        self.max_memory_bytes = max(self.max_memory_bytes, added_bytes + children_bytes)
        seconds = time.monotonic() - self._start_time - counters.get_overhead_seconds()
        self.must_run_alone |= seconds > PARALLEL_TIMEOUT_FRACTION * limits.timeout_seconds
        if excess_bytes + children_bytes > (PENDING_OVERHEAD_BYTES if in_overhead else 0):
            if self._kill_after_seconds is None:
                self._kill_after_seconds = seconds + GRACE_SECONDS
                os.kill(self._pid, messages.MEMORY_LIMIT_SIGNAL)
            # A process that grows fast could exhaust the machine's memory during the grace period.
            max_excess_bytes = max(PENDING_OVERHEAD_BYTES, limits.memory_bytes // 8)
            if excess_bytes > max_excess_bytes or seconds > self._kill_after_seconds:
                return failures.build_host_oom_fields(None, limits, self._backend)
        elif seconds > limits.timeout_seconds:
            return {"status": "timeout", "reason": f"passed {limits.timeout_seconds:g} s"}
        return None


def _insert_samples(rss: RssUsage, samples: list[tuple[float, int]]) -> RssUsage:
    """Add the `samples` that lie between the two points of `rss.timeline`, and start it at 0 s."""
    first, last = rss.timeline
    points = [first, *(sample for sample in samples if first[0] < sample[0] < last[0]), last]
    points = [points[index] for index in downsample_min_max([size for _, size in points])]
    timeline = [(round(timestamp - first[0], 4), size) for timestamp, size in points]
    return rss.model_copy(update={"timeline": timeline})

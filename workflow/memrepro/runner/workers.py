"""Starts workers, and keeps idle ones so that a later call does not repeat their imports.

A worker is reused only if a new one would inherit the same state from this process, and if the
worker itself confirms that what it has loaded is current and suits the workload.
"""

import atexit
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memrepro.schema.scenario import REUSABLE_REPLY, Scenario, Sweep

# Each holds the libraries' memory. Two serve a caller that alternates `measure` and `predict`.
MAX_IDLE_WORKERS = 2
_INHERITED_STATUS = re.compile(r"^(?:Umask|Uid|Gid|Groups|Cpus_allowed|Mems_allowed):.*", re.M)


class Worker:
    def __init__(self, command: list[str], env: dict[str, str], key: object) -> None:
        self.key = key
        self.process = subprocess.Popen(
            [*command, "memrepro.engine.worker.server", str(os.getpid())],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def write_line(self, line: str) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def read_line(self) -> bytes:
        """Return b"" if the worker has exited."""
        assert self.process.stdout
        return self.process.stdout.readline()

    def confirm_reuse(self, scenario: Scenario) -> bool:
        self.write_line(Sweep(scenarios=[scenario], is_reuse_query=True).model_dump_json())
        return self.read_line().strip() == REUSABLE_REPLY.encode()

    def close(self) -> None:
        with self.process:
            self.write_line("")  # a fork of this process may keep the pipe open


class _IdleWorkers:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._lock = threading.Lock()
        atexit.register(self.close_excess, 0)
        os.register_at_fork(after_in_child=self._forget_workers)

    def pop_worker(self, key: object) -> Worker | None:
        with self._lock:
            if worker := next((worker for worker in self._workers if worker.key == key), None):
                self._workers.remove(worker)
            return worker

    def add_worker(self, worker: Worker) -> None:
        with self._lock:
            self._workers.append(worker)
        self.close_excess(MAX_IDLE_WORKERS)

    def close_excess(self, max_count: int) -> None:
        """Close the least recently used workers, until `max_count` remain."""
        with self._lock:
            while len(self._workers) > max_count:
                self._workers.pop(0).close()

    def _forget_workers(self) -> None:
        """They belong to the parent process."""
        for worker in self._workers:
            with worker.process:  # closes this process's copies of the pipes
                pass
        self._workers, self._lock = [], threading.Lock()


_idle_workers = _IdleWorkers()


def _describe_inherited_state() -> list[object]:
    """Return what a child process inherits, apart from its environment variables."""
    state: list[object] = [Path.cwd(), os.getpriority(os.PRIO_PROCESS, 0)]
    for file in (".", sys.executable, 2):  # a worker prints to descriptor 2
        with suppress(OSError):
            state.append(((status := os.stat(file)).st_dev, status.st_ino))  # noqa: PTH116
    status_text, *texts = (
        Path("/proc/thread-self", name).read_bytes().decode(errors="replace")
        for name in ("status", "limits", "cgroup")
    )
    return state + texts + _INHERITED_STATUS.findall(status_text)


@contextmanager
def acquire_worker(command: list[str], env: dict[str, str], scenario: Scenario) -> Iterator[Worker]:
    """Yield a worker for the exclusive use of a call that starts with `scenario`."""
    key = command, env, _describe_inherited_state()
    idle_worker = _idle_workers.pop_worker(key)
    worker = idle_worker or Worker(command, env, key)
    try:
        if idle_worker and not idle_worker.confirm_reuse(scenario):
            idle_worker.close()
            worker = Worker(command, env, key)
        yield worker
    except BaseException:
        with worker.process:
            worker.process.terminate()
        raise
    _idle_workers.add_worker(worker)

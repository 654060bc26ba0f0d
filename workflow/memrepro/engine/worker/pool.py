"""Runs a sweep's scenarios in parallel, where that cannot change a result.

The first runs alone, which measures how much memory one needs. Each process of the pool is a fork
of the worker. It stops a scenario that is about to affect another, and the worker reruns it alone.
"""

import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from signal import SIGKILL
from traceback import print_exc
from typing import Any

from memrepro.engine.worker.monitor import MustRunAlone, PoolSlot
from memrepro.engine.worker.rwlock import ReadWriteLock
from memrepro.engine.worker.sandbox import start_tracer
from memrepro.engine.worker.supervisor import Supervisor
from memrepro.errors import UserError
from memrepro.host import procfs
from memrepro.host.machine import get_available_memory_bytes
from memrepro.schema.scenario import Outcome, Scenario

# A slot gets at least twice the memory of the largest scenario so far, plus this margin.
SLOT_MARGIN_BYTES = 256 * 2**20
# Collapsing the worker's memory into huge pages costs about as much as it saves on this many forks.
MIN_FORKS_FOR_HUGE_PAGES = 80


def run_sweep(
    supervisor: Supervisor, scenarios: Sequence[Scenario], cores: int
) -> Iterator[tuple[int, Outcome]]:
    """Yield (index, outcome) as each of `scenarios` finishes. All must have the same options."""
    pending = deque(enumerate(scenarios))
    while pending:
        index, scenario = pending.popleft()
        yield index, supervisor.run_with_diagnosis(scenario)
        if len(pending) >= MIN_FORKS_FOR_HUGE_PAGES:
            supervisor.use_huge_pages()
        slot_count = min(cores // scenario.options.threads, len(pending))
        if slot_count > 1 and not supervisor.must_run_serially:
            # The other half is for the rest of the machine, and for growth between two checks.
            pool_bytes = get_available_memory_bytes() // 2
            min_slot_bytes = 2 * supervisor.max_scenario_bytes + SLOT_MARGIN_BYTES
            if (slot_count := min(slot_count, pool_bytes // min_slot_bytes)) > 1:
                yield from _run_pool(supervisor, pending, slot_count, pool_bytes // slot_count)


def _run_pool(
    supervisor: Supervisor, pending: deque[tuple[int, Scenario]], slot_count: int, slot_bytes: int
) -> Iterator[tuple[int, Outcome]]:
    """Consume `pending` until it is empty or a scenario must run alone, which is then put first."""
    running: dict[Any, tuple[int, Scenario]] = {}
    stopped: dict[int, Scenario] = {}

    def submit_next(pipe: Any) -> None:
        if pending and not stopped:
            running[pipe] = pending.popleft()
            pipe.send(running[pipe][1])

    with tempfile.TemporaryFile() as lock_file, ExitStack() as stack:
        slot = PoolSlot(slot_bytes, ReadWriteLock(lock_file))
        pipes_by_pid = dict(_start_process(supervisor, slot) for _ in range(slot_count))
        stack.callback(_kill_processes, pipes_by_pid)
        for pipe in pipes_by_pid.values():
            submit_next(pipe)
        while running:
            pipe = wait(running)[0]  # type: ignore[assignment]
            index, scenario = running.pop(pipe)
            try:
                outcome: Outcome | None = pipe.recv()
            except EOFError:
                raise UserError("a process of the worker's pool exited unexpectedly.") from None
            if outcome:
                submit_next(pipe)
                yield index, outcome
            else:
                stopped[index] = scenario
    pending.extendleft(sorted(stopped.items(), reverse=True))


def _start_process(supervisor: Supervisor, slot: PoolSlot) -> tuple[int, Connection]:
    """Fork a process that answers each scenario with its outcome, or None if it must run alone."""
    parent_end, child_end = Pipe()
    if pid := os.fork():
        child_end.close()
        return pid, parent_end
    try:
        procfs.set_parent_death_signal()
        start_tracer()
        with suppress(EOFError, KeyboardInterrupt, SystemExit):
            while True:
                scenario, outcome = child_end.recv(), None
                with suppress(MustRunAlone), slot.timing_lock.hold_shared():
                    outcome = supervisor.run_with_diagnosis(scenario, slot)
                child_end.send(outcome)
    except Exception:
        print_exc()
    finally:
        os._exit(0)


def _kill_processes(pipes_by_pid: dict[int, Connection]) -> None:
    for pid in pipes_by_pid:
        os.kill(pid, SIGKILL)
    for pid, pipe in pipes_by_pid.items():
        os.waitpid(pid, 0)
        pipe.close()

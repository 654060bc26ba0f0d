"""The commands' worker. It reads a sweep from each line of stdin, and prints outcomes in order."""

import os
import select
from collections.abc import Iterator
from typing import IO

import psutil

from memrepro.engine.worker.pool import run_sweep
from memrepro.engine.worker.supervisor import Supervisor
from memrepro.host.machine import is_alive
from memrepro.schema.scenario import REUSABLE_REPLY, Outcome, Sweep

OWNER_CHECK_MILLISECONDS = 500


def main(owner_pid: str) -> None:
    sweeps = _read_sweeps(os.fdopen(os.dup(0)), psutil.Process(int(owner_pid)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a workload must not read the next sweep
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a workload's output must not mix with the records
    supervisor = Supervisor(int(owner_pid))
    for sweep in sweeps:
        if sweep.is_reuse_query:
            if not supervisor.prepare_reuse(sweep.scenarios[0]):
                return
            print(REUSABLE_REPLY, file=output, flush=True)
            continue
        buffered_outcomes: dict[int, Outcome] = {}
        next_index = 0
        for index, outcome in run_sweep(supervisor, sweep.scenarios, sweep.cores):
            buffered_outcomes[index] = outcome
            while next_index in buffered_outcomes:
                print(buffered_outcomes.pop(next_index).model_dump_json(), file=output, flush=True)
                next_index += 1


def _read_sweeps(pipe: IO[str], owner: psutil.Process) -> Iterator[Sweep]:
    """End at an empty line, or when `owner` exits. A fork of it may keep `pipe` open."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while is_alive(owner):
        if poller.poll(OWNER_CHECK_MILLISECONDS):
            if not (line := pipe.readline().strip()):
                return
            yield Sweep.model_validate_json(line)

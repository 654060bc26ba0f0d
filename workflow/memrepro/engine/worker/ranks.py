"""Runs a scenario as several ranks, under torch's elastic launcher.

Each rank is a whole scenario, with its own monitor, instruments and limits. They share one view of
the files, and their records are merged. A prediction runs only rank 0: see `distributed.py`.
"""

import ctypes
import logging
import mmap
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

from memrepro.engine.backends.base import Backend
from memrepro.engine.drivers.driver import resume_passes
from memrepro.host import procfs
from memrepro.schema.leak import LeakVerdict
from memrepro.schema.record import Rank, Record, RecordFields
from memrepro.schema.scenario import Outcome

MAX_MEASURED_RANKS = 64
# A failed rank waits this long to exit, or the launcher could kill the rank that has the cause.
GRACE_SECONDS = 2
_VERDICTS = (*get_args(LeakVerdict), None)  # the worst first


class _RankProgress(ctypes.Structure):
    _fields_ = (("step_count", ctypes.c_int64), ("is_done", ctypes.c_bool))


type SharedProgress = ctypes.Array[_RankProgress]  # in memory that all ranks share


def run_ranks(
    rank_count: int | None,
    backend: Backend,
    run_process: Callable[[SharedProgress | None], Outcome],
) -> Outcome:
    """Call `run_process` in each rank, or once if there are no ranks or they are predicted."""
    if rank_count is None or not backend.computes_values:
        return _replicate_rank_zero(run_process(None), rank_count)
    if rank_count > MAX_MEASURED_RANKS:
        error = f"at most {MAX_MEASURED_RANKS} ranks can run. Predict more with --gpu."
        return Outcome(error=error)
    array_type = _RankProgress * rank_count
    progress = array_type.from_buffer(mmap.mmap(-1, ctypes.sizeof(array_type)))
    with tempfile.TemporaryDirectory() as directory:
        # The launcher installs signal handlers and starts threads, so it needs its own process.
        if not (pid := os.fork()):
            try:
                _launch_ranks(partial(run_process, progress), rank_count, Path(directory))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        files = sorted(Path(directory).glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
        outcomes = {int(file.stem): Outcome.model_validate_json(file.read_text()) for file in files}
    return _merge_outcomes(outcomes, rank_count)


def _launch_ranks(run_process: Callable[[], Outcome], rank_count: int, directory: Path) -> None:
    """Write RANK.json to `directory` for each rank. The launcher's error is rank `rank_count`."""

    def run_rank() -> None:
        procfs.set_parent_death_signal()
        outcome = run_process()
        (temporary_path := directory / os.environ["RANK"]).write_text(outcome.model_dump_json())
        temporary_path.rename(temporary_path.with_suffix(".json"))
        if not _is_ok(outcome):
            time.sleep(GRACE_SECONDS)
            os._exit(1)

    procfs.set_parent_death_signal()
    try:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        from memrepro.engine.compat import torch_internals

        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        # LaunchConfig queries the CUDA device count, after which no forked rank could use CUDA.
        with torch_internals.block_cuda_initialization(RuntimeError):
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=rank_count,
                run_id=uuid.uuid4().hex,
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",
                local_addr="127.0.0.1",
                max_restarts=0,
                start_method="fork",
                logs_specs=DefaultLogsSpecs(log_dir=str(directory)),
            )
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all the ranks are on this machine
        elastic_launch(config, run_rank)()
    except Exception as error:
        outcome = Outcome(error=f"torch's launcher failed: {error}")
        (directory / f"{rank_count}.json").write_text(outcome.model_dump_json())


def synchronize_ranks(passes: Generator[None], progress: SharedProgress) -> Generator[None]:
    """After `passes` returns, keep stepping while another rank does, whose collectives need it."""
    this_rank, error = progress[int(os.environ["RANK"])], None
    while resume_passes(passes, error):
        this_rank.step_count += 1
        try:
            error = None
            yield
        except BaseException as step_error:
            error = step_error
    this_rank.is_done, has_steps = True, error is None
    while True:
        are_all_done = all(rank.is_done for rank in progress)
        if has_steps and this_rank.step_count < max(rank.step_count for rank in progress):
            this_rank.step_count, has_steps = this_rank.step_count + 1, False
            with suppress(StopIteration):
                yield
                has_steps = True
        elif are_all_done:
            return
        else:
            time.sleep(0.002)


def _is_ok(outcome: Outcome) -> bool:
    return outcome.record is not None and outcome.record.status == "ok"


def _summarize_rank(rank: int, record: Record) -> Rank:
    peak_bytes = record.peak_bytes or 0
    return Rank(rank=rank, peak_bytes=peak_bytes, attribution=record.attribution, cuda=record.cuda)


def _replicate_rank_zero(outcome: Outcome, rank_count: int | None) -> Outcome:
    """Give every rank the peak of rank 0. The backend adds a caveat for that assumption."""
    if not rank_count or outcome.record is None or outcome.record.status != "ok":
        return outcome
    first = _summarize_rank(0, outcome.record)
    others = [Rank(rank=rank, peak_bytes=first.peak_bytes) for rank in range(1, rank_count)]
    return outcome.update_record({"ranks": [first, *others]})


def _merge_outcomes(outcomes: dict[int, Outcome], rank_count: int) -> Outcome:
    """`outcomes` maps each rank to its outcome, in order of completion."""
    if failed_ranks := [rank for rank, outcome in outcomes.items() if not _is_ok(outcome)]:
        # A rank that has lost a peer fails too, but it is not the cause.
        rank = min(
            failed_ranks,
            key=lambda rank: (not outcomes[rank].record, "gloo" in str(outcomes[rank].error)),
        )
        prefix = f"rank {rank}: " if rank < rank_count else ""
        if (record := outcomes[rank].record) is None:
            return Outcome(error=f"{prefix}{outcomes[rank].error}")
        return outcomes[rank].update_record({"reason": f"{prefix}{record.reason}"})
    records = [record for rank in sorted(outcomes) if (record := outcomes[rank].record)]
    if len(records) < rank_count:
        return Outcome(error="torch's launcher exited before every rank had a result.")
    largest = max(records, key=lambda record: record.peak_bytes or 0)
    worst = min(
        records, key=lambda record: (_VERDICTS.index(record.verdict), -(record.bytes_per_step or 0))
    )
    fields: RecordFields = {
        "ranks": [_summarize_rank(rank, record) for rank, record in enumerate(records)],
        "caveats": list(dict.fromkeys(caveat for record in records for caveat in record.caveats)),
        "notices": list(dict.fromkeys(notice for record in records for notice in record.notices)),
        "wall_seconds": max(record.wall_seconds for record in records),
    }
    if worst.verdict in ("leak", "cycle"):
        fields["notices"].append(f"The verdict is that of rank {records.index(worst)}.")
    fields |= worst.model_dump(include={"verdict", "bytes_per_step"}) | {"leak": worst.leak}
    return outcomes[records.index(largest)].update_record(fields)

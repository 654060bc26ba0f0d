"""Describes a scenario that raised an error, ran out of host memory, or crashed."""

import re
import signal
import traceback
from contextlib import suppress
from pathlib import Path

from memrepro.common.repository import find_dependency_files
from memrepro.common.units import format_bytes
from memrepro.engine.backends.base import Backend
from memrepro.engine.instrumentation import out_of_memory, resource_limits, source_roots, user_code
from memrepro.schema.peak import AllocationFailure
from memrepro.schema.record import Limits, RecordFields


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of `error`, starting at the first frame in user code."""
    start = error.__traceback__
    while start and not user_code.get_user_filename(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    if start is None and not isinstance(error, SyntaxError):
        start = error.__traceback__
    text = "".join(traceback.format_exception(type(error), error, start))
    text = text.replace(f'"{user_code.PROJECT_ROOT}/', '"').rstrip()  # errors go into bundles
    remedy = _find_remedy(error)
    return f"{text.removesuffix('.')}. {remedy}" if remedy else text


def _find_remedy(error: BaseException) -> str | None:
    """Explain an `error` that occurs only because the workload runs in an image."""
    if not source_roots.IS_IN_IMAGE:
        return None
    if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
        if names := find_dependency_files(user_code.PROJECT_ROOT):
            command = " ".join(["./reproduce lock", *(f"--from {name}" for name in names)])
            return f"With its package listed in {names[0]}, run: {command}"
        return "Add its package to envs/image.in, and run: ./reproduce lock"
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
        path = Path(error.filename)
        for link in (path, *path.parents):
            if link.is_symlink() and not link.exists():
                return (
                    f"{link} is a symlink whose target does not exist, or is not mounted in the "
                    "container. To mount it, list it under the experiment's `inputs`."
                )
    return None


def attach_holders(error: BaseException, backend: Backend, step: object) -> None:
    """If `error` is a refused request for the traced device's memory, find what holds that."""
    if backend.uses_host_memory:
        # Other host failures may come from millions of objects, whose traversal needs memory too.
        is_refusal = out_of_memory.is_host_oom(error) and backend.computes_values
        is_refusal = is_refusal and bool(out_of_memory.describe_failure(error, "cpu").asked_bytes)
    else:
        is_refusal = out_of_memory.is_device_oom(error)
    if is_refusal:
        # The result stands without holders, whatever an unusual object raises when it is read.
        with resource_limits.exclude_overhead(), suppress(Exception):
            from memrepro.engine.leaks.diagnosis.failure_holders import find_failure_holders

            holders = find_failure_holders(error, step, backend.uses_host_memory)
            out_of_memory.attach_fields(error, holders=holders)


def build_host_oom_fields(
    error: BaseException | None, limits: Limits, backend: Backend
) -> RecordFields:
    """`error` is None if the monitor had to kill the process."""
    failure = AllocationFailure(device="cpu", asked_bytes=None, line=None)
    if error:
        failure = out_of_memory.describe_failure(error, "cpu")
    prefix = "host memory ran out"
    if not backend.uses_host_memory:  # the attribution describes device memory
        failure = failure.model_copy(
            update={"alive_bytes": None, "attribution": None, "caught": None}
        )
        prefix += ", not the GPU's"
    if error is None or isinstance(error, out_of_memory.MemoryLimitExceeded):
        location = f" at {failure.line}" if failure.line else ""
        reason = f"resident memory passed the limit{location}"
    else:
        size = format_bytes(failure.asked_bytes) if failure.asked_bytes else "more memory"
        reason = f"{failure.line or 'the workload'} asked for {size}"
    if failure.alive_bytes is not None:
        reason += f", with {format_bytes(failure.alive_bytes)} of tensors and arrays alive"
    reason = f"{prefix}: {reason} (memory_limit is {limits.memory_bytes} bytes)"
    return {"status": "oom", "reason": reason, "failure": failure}


def format_crash(exit_code: int, stack_dump: str) -> str:
    """`stack_dump` is faulthandler's output, if any. A negative `exit_code` is a signal."""
    frames = re.findall(r'File "(.*)", line (\d+) in', stack_dump)
    location = user_code.format_user_location((file, int(number)) for file, number in frames)
    signal_names = {number.value: number.name for number in signal.Signals}
    signal_name = signal_names.get(-exit_code, f"signal {-exit_code}")
    cause = f"was killed by {signal_name}" if exit_code < 0 else f"exited ({exit_code})"
    return f"the scenario's process {cause}{location} before it had a result."

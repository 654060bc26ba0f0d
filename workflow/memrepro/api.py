"""The commands as Python functions, for a notebook or a test."""

import keyword
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from memrepro.errors import UserError

if TYPE_CHECKING:
    from memrepro.runner.client import CommandName
    from memrepro.schema.fit import FitResult
    from memrepro.schema.record import Record

Workload = str | os.PathLike[str] | list[str] | Callable[..., Callable[[], object]]


class _Call(NamedTuple):
    """The arguments of exactly one scenario."""

    workload: str
    grid: dict[str, Any]
    options: dict[str, Any]
    args: list[str] | None
    largest: str | None
    snapshot: Path | None


def measure(
    workload: Workload, params: Mapping[str, Any] | None = None, **options: Any
) -> "Record":
    """Measure a workload's peak in a fresh process.

    `workload` is a file, a `setup` function, or a launch command as a string or a list.
    """
    return _run_command("measure", workload, params or {}, options)


def predict(
    workload: Workload, params: Mapping[str, Any] | None = None, **options: Any
) -> "Record":
    """Predict a workload's peak: on the GPU that `gpu` names, or else on the CPU."""
    return _run_command("predict", workload, params or {}, options)


def leak(workload: Workload, params: Mapping[str, Any] | None = None, **options: Any) -> "Record":
    """Test a workload for a leak. The result is the record's `verdict`."""
    return _run_command("leak", workload, params or {}, options)


def fit(workload: Workload, params: Mapping[str, Any] | None = None, **options: Any) -> "FitResult":
    """Find the least costly changes with which a workload fits the GPU that `gpu` names."""
    from memrepro.advisor.search import fit_workload

    with _resolve_call("predict", workload, params or {}, options) as call:
        if call.largest or call.snapshot:
            name = "largest" if call.largest else "snapshot"
            raise UserError(f"fit takes no `{name}`. Use predict for that.")
        [(_, result)] = fit_workload(call.workload, call.grid, call.options, call.args)
    return result


def _run_command(
    command: "CommandName", workload: Workload, params: Mapping[str, Any], keywords: dict[str, Any]
) -> "Record":
    # Workloads import this package for `phase`, so slow imports are deferred.
    from memrepro.formatting.outcome_text import format_error
    from memrepro.runner.client import run_sweep

    with _resolve_call(command, workload, params, keywords) as call:
        [(scenario, outcome)] = run_sweep(command, **call._asdict())
    if outcome.record is None:
        raise UserError(format_error(scenario, outcome))
    return outcome.record


@contextmanager
def _resolve_call(
    command: "CommandName", workload: Workload, params: Mapping[str, Any], keywords: dict[str, Any]
) -> Iterator[_Call]:
    from memrepro.config.gpu_catalog import parse_gpu_names
    from memrepro.config.launch_commands import parse_workload
    from memrepro.schema import parameters
    from memrepro.schema.options import Settings

    # A keyword that is not an option is a parameter.
    options = {name: keywords.pop(name) for name in list(keywords) if name in Settings.model_fields}
    for name in options.keys() & {"gpu", "apply"}:
        if isinstance(options[name], list | tuple):
            options[name] = ",".join(map(str, options[name])) or None
    if options.get("gpu") and len(parse_gpu_names(str(options["gpu"]))) > 1:
        raise UserError(f"gpu={options['gpu']!r} names several GPUs. Call it once for each.")
    signature: parameters.Signature | None
    if callable(workload):
        signature = parameters.inspect_signature(workload)
    else:
        workload = shlex.join(map(str, workload)) if isinstance(workload, list) else workload
        file = parse_workload(os.fspath(workload)).file
        signature = parameters.parse_signature(file) if file else None
    declared_names = set(signature.types if signature else ())
    # `args` holds a script's arguments, unless `setup` has a parameter of that name.
    args = None if "args" in declared_names else keywords.pop("args", None)
    argv = shlex.split(args) if isinstance(args, str) else args and list(map(str, args))
    supports_largest = command != "leak" and "largest" not in declared_names
    largest = keywords.pop("largest", None) if supports_largest else None
    supports_snapshot = command != "leak" and "snapshot" not in declared_names
    snapshot = keywords.pop("snapshot", None) if supports_snapshot else None
    for name in (options.keys() & declared_names) - {*parameters.INJECTED_PARAMETERS, *params}:
        raise UserError(f"{name} is both an option and a parameter. Put the parameter in a dict.")
    grid: dict[str, Any] = parameters.serialize_params({**params, **keywords})
    with ExitStack() as stack:
        if callable(workload):
            options.setdefault("image", "none")  # a pickle needs the same Python environment
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            workload = _write_workload_file(workload, Path(directory))
        snapshot_path = Path(snapshot) if snapshot else None
        yield _Call(os.fspath(workload), grid, options, argv, largest, snapshot_path)


def _write_workload_file(setup: Callable[..., object], directory: Path) -> Path:
    import cloudpickle

    file, pickled = directory / "function.py", cloudpickle.dumps(setup)
    file.write_text(
        f"import pickle, sys\nsys.path[:0] = {list(map(str, sys.path))!r}\n"
        f"setup = pickle.loads({pickled!r})\n{_format_preload_hint(setup, pickled)}"
    )
    return file


def _format_preload_hint(setup: Callable[..., object], pickled: bytes) -> str:
    """Return dead code with the names that `setup` uses, so that the worker can preload them."""
    import inspect
    import pickletools
    import pkgutil

    texts = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    module = inspect.getmodule(setup)
    if module and module.__name__ != "__main__":  # the pickle may only refer to `setup` by name
        with suppress(OSError, TypeError):
            texts.append(inspect.getsource(module))
    names = set(re.findall(r"[A-Za-z_]\w*", " ".join(texts), re.ASCII)) - set(keyword.kwlist)
    modules = {"sys"} | names & {entry.name for entry in pkgutil.iter_modules()}
    return f"if False:\n    import {', '.join(sorted(modules))}\n# {' '.join(sorted(names))}\n"

"""Parses the workload, `name=value` arguments and sizes."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from memrepro.config.launch_commands import SUPPORTED_COMMANDS, is_launch_command, parse_workload
from memrepro.errors import UserError
from memrepro.schema.changes import NO_CHANGES
from memrepro.schema.config import Grid
from memrepro.schema.data import ParameterValue
from memrepro.schema.parameters import UnquotedString, parse_signature


def split_workload(
    positionals: Sequence[str], module: str | None, args: list[str] | None
) -> tuple[str, Sequence[str], list[str] | None]:
    """Return the file or launch command, the `name=value` arguments, and the script's `args`."""
    if positionals and ("=" not in positionals[0] or os.path.isfile(positionals[0])):  # noqa: PTH113
        if module:
            raise UserError(f"give either -m {module} or the file {positionals[0]}, not both.")
        if Path(positionals[0]).is_file():
            return positionals[0], positionals[1:], args
        if is_launch_command(list(positionals)):
            raise UserError(f"a launch command follows --, as in: -- {positionals[0]} ...")
        problem = "is a directory" if Path(positionals[0]).is_dir() else "does not exist"
        raise UserError(f"the workload {positionals[0]} {problem}.")
    if module:
        return shlex.join(["-m", module]), positionals, args
    if not is_launch_command(args or []):
        raise UserError(
            f"expected a FILE, -m MODULE, or -- and a launch command: {SUPPORTED_COMMANDS}."
        )
    return shlex.join(args or []), positionals, None


def parse_assignments(arguments: Iterable[str]) -> dict[str, str]:
    values = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not (name and equals):
            raise UserError(f"expected name=value, not {argument!r}. A sweep is name=a,b,c.")
        if name in values:
            raise UserError(f"{name} is given twice. A sweep is {name}=a,b,c.")
        values[name] = value
    return values


def parse_grid(arguments: Iterable[str]) -> dict[str, list[ParameterValue]]:
    """Split each value at the commas that are outside brackets."""
    return {
        name: [UnquotedString(value.strip()) for value in re.split(r",(?![^\[(]*[\])])", text)]
        for name, text in parse_assignments(arguments).items()
    }


def parse_grid_and_options(
    workload: str, assignments: Iterable[str], flags: Mapping[str, Any]
) -> tuple[Grid, dict[str, Any]]:
    """Return the parameters and the unvalidated options. `apply=a,b+c` sweeps that option."""
    grid = parse_grid(assignments)
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    options["env"] = parse_assignments(flags["env"])
    for name in options.keys() & {"gpu", "apply"}:
        options[name] = ",".join(options[name])
    if "device" in grid:
        options["device"] = ",".join(map(str, grid.pop("device")))
    if "apply" in grid and not _declares_parameter(workload, "apply"):
        common_changes = options.get("apply", NO_CHANGES)
        options["apply"] = [f"{common_changes},{changes}" for changes in grid.pop("apply")]
    return dict(grid), options


def _declares_parameter(workload: str, name: str) -> bool:
    file = parse_workload(workload).file
    signature = parse_signature(file) if file else None
    return signature is not None and name in signature.types


def parse_budget(text: str) -> int:
    with suppress(ValidationError):
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
        if size_bytes >= 1000 or text.strip()[-1].isalpha():  # a smaller number lacks its unit
            return size_bytes
    raise UserError(f"--budget takes a size such as 8GB or 512MiB, not {text!r}.")

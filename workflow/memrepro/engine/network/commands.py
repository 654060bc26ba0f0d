"""Names a refused command with its source line, also if the program is not installed."""

import os
import subprocess
from typing import Any

from memrepro.engine.compat import patches
from memrepro.engine.filesystem import command_policy
from memrepro.engine.network import refusals


def guard_commands(is_traced: bool) -> None:
    """With `is_traced`, the tracer makes a refused command exit. Otherwise its call raises."""

    def check_command(argv: list[Any]) -> None:
        for program in command_policy.list_refused_programs(list(map(os.fsdecode, argv))):
            refusals.log_blocked(f"`{program}`", should_raise=not is_traced)

    def run_system(original_system: Any, command: Any) -> Any:
        check_command(["sh", "-c", command])
        return original_system(command)

    def init_process(
        original_init: Any, process: Any, /, args: Any, *options: Any, **keywords: Any
    ) -> None:
        args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
        argv = args if isinstance(args, list) else [args]
        check_command(["sh", "-c", *argv] if keywords.get("shell") else argv)
        original_init(process, args, *options, **keywords)

    patches.intercept_calls(os, "system", run_system)
    patches.intercept_calls(subprocess.Popen, "__init__", init_process)

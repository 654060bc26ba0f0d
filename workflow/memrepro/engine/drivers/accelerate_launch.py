"""Sets the variables that `accelerate launch` would pass to the script, with accelerate's code."""

import importlib
import os
from typing import NoReturn

from memrepro.engine.compat.patches import replace_attribute
from memrepro.errors import UserError

# memrepro starts the processes, selects their devices and sets their threads.
_IGNORED_PREFIXES = ("CUDA_VISIBLE_DEVICES", "MASTER_", "OMP_", "KMP_", "ACCELERATE_CPU_AFFINITY")


def set_accelerate_environment(options: list[str], rank_count: int | None) -> None:
    try:
        command = importlib.import_module("accelerate.commands.launch")
        utilities = importlib.import_module("accelerate.utils.launch")
    except ModuleNotFoundError as error:
        raise UserError(f"accelerate launch needs the package {error.name}.") from None
    parser = command.launch_command_parser()
    parser.error = _raise_launch_error
    arguments = parser.parse_args([*options, "script.py"])
    if arguments.num_processes not in (None, rank_count) and rank_count:
        _raise_launch_error("write --num_processes in full.")
    arguments.num_processes = rank_count or 1
    try:
        with replace_attribute(command.logger, "disabled", True):
            arguments, config, has_config_precision = command._validate_launch_command(arguments)
        # All ranks are already running, so the launcher's machines and ports do not apply.
        arguments.num_machines, arguments.main_process_port = 1, None
        with replace_attribute(utilities, "is_port_in_use", lambda _: False):
            if not rank_count:
                environment = utilities.prepare_simple_launcher_cmd_env(arguments)[1]
            elif arguments.use_deepspeed:
                names = list(config.deepspeed_config) if config else []
                names += ["mixed_precision"] * has_config_precision
                arguments.deepspeed_fields_from_accelerate_config = ",".join(names)
                environment = utilities.prepare_deepspeed_cmd_env(arguments)[1]
            else:
                environment = utilities.prepare_multi_gpu_env(arguments)
    except (ValueError, TypeError) as error:
        _raise_launch_error(str(error))
    for name, value in environment.items():
        if not name.startswith(_IGNORED_PREFIXES):
            os.environ[name] = value


def _raise_launch_error(message: str) -> NoReturn:
    raise UserError(f"accelerate launch: {message}") from None

"""Parses a workload that is a launch command: `-m`, `python`, `torchrun` or `accelerate launch`."""

import re
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from memrepro.common import hub
from memrepro.common.repository import list_source_roots
from memrepro.errors import UserError, format_unknown_name
from memrepro.schema import scripts
from memrepro.schema.config import Experiment
from memrepro.schema.launch import Launch
from memrepro.schema.options import MAX_RANKS

SUPPORTED_COMMANDS = "python, torchrun or accelerate launch"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate-launch",
}
# Options are spelled with hyphens here. A switch takes no value.
_TORCHRUN_SWITCHES = "standalone module no-python run-path use-env virtual-local-rank".split()
_TORCHRUN_OPTIONS = """nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf
    max-restarts monitor-interval start-method event-log-handler role log-dir redirects tee
    log-line-prefix-template local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters
    node-rank master-addr master-port local-addr logs-specs numa-binding signals-to-handle
    shutdown-timeout exit-barrier-timeout""".split()
_ACCELERATE_SWITCHES = """quiet cpu multi-gpu tpu enable-cpu-affinity dynamo-use-fullgraph
    dynamo-use-dynamic dynamo-use-regional-compilation use-deepspeed use-fsdp use-parallelism-config
    use-megatron-lm same-network module no-python tpu-cluster no-tpu-cluster tpu-use-sudo
    downcast-bf16 fp8-use-autocast-during-eval debug""".split()
_SHORT_OPTIONS = {"-m": "module", "-q": "quiet", "-r": "redirects", "-t": "tee"}


@dataclass
class LaunchCommand:
    target: str
    """A file, or with `is_module` a module."""
    is_module: bool = False
    launcher: list[str] = field(default_factory=list)
    """The arguments before `target`, without `env`. Empty for a plain file."""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    is_distributed: bool = False
    rank_count: int | None = None
    """None if the command leaves it to the number of GPUs."""
    accelerate_options: list[str] | None = None
    config_file: str | None = None
    passes_local_rank: bool = False

    @property
    def file(self) -> Path | None:
        """The target's source; None for a module that is not below the working directory."""
        if not self.is_module:
            return Path(self.target)
        paths = (
            Path(root, *self.target.split(".")) for root in (Path(), *list_source_roots(Path()))
        )
        files = (file for path in paths for file in (path / "__main__.py", Path(f"{path}.py")))
        return next(filter(Path.is_file, files), None)

    @property
    def launch(self) -> Launch:
        return Launch(
            module=self.target if self.is_module else None,
            accelerate_options=self.accelerate_options,
            passes_local_rank=self.passes_local_rank,
        )

    def is_script(self, args: list[str] | None) -> bool:
        """Only a plain file or a bare `-m` can be a workload with `setup`."""
        if self.file is None or self.launcher not in ([], ["-m"]):
            return True
        return scripts.is_script(self.file, self.args or args)


def is_launch_command(argv: list[str]) -> bool:
    program = Path(next(iter(_split_environment(argv)[1]), "")).name
    launchers = ("-m", "torchrun", "accelerate", "accelerate-launch")
    return program in launchers or bool(_PYTHON.fullmatch(program))


def parse_workload(workload: str) -> LaunchCommand:
    """`workload` is the path of a file, or a command line."""
    try:
        argv = [] if _is_file(workload) else shlex.split(workload)
    except ValueError as error:
        raise UserError(f"cannot split the workload's command line: {error}.") from None
    if not is_launch_command(argv):
        return LaunchCommand(workload)
    env, argv = _split_environment(argv)
    program, arguments = _find_launcher(argv)
    if program == "python":
        is_module = arguments[:1] == ["-m"]
        command = _split_target(arguments[is_module:], is_module, program)
    elif program == "accelerate-launch":
        command = _parse_accelerate(arguments)
    else:
        command = _parse_torchrun(arguments, is_legacy=program != "torchrun")
    command.env, command.launcher = env, argv[: -len(command.args) - 1]
    if match := scripts.PLACEHOLDER.search(" ".join([*env.values(), *command.launcher])):
        raise UserError(f"{match[0]} precedes the script. Only its own arguments can be swept.")
    if command.is_module and not re.fullmatch(r"[\w-]+(\.[\w-]+)*(?<!\.py)", command.target):
        raise UserError(f"-m takes a module's name, such as pkg.train, not {command.target!r}.")
    if command.file and not command.file.is_file():
        raise UserError(f"the workload {command.target} does not exist.")
    return command


def expand_launch_command(experiment: Experiment) -> Experiment:
    """Move a launch command's arguments, variables and rank count to the keys for them."""
    command = parse_workload(experiment.workload)
    if not command.launcher:
        return experiment
    if command.rank_count and experiment.ranks not in (None, command.rank_count):
        raise UserError(
            f"ranks={experiment.ranks}, but the launch command starts {command.rank_count}."
        )
    update: dict[str, Any] = {"workload": shlex.join([*command.launcher, command.target])}
    if command.args:
        update["args"] = [*command.args, *(experiment.args or [])]
    if command.env:
        update["env"] = experiment.env | command.env
    if command.is_distributed:
        update["ranks"] = command.rank_count or experiment.ranks
        if not update["ranks"]:
            raise UserError(
                "the launch command starts one process for each GPU. Give their number, as in "
                "--ranks 8."
            )
    return experiment.model_copy(update=update)


def _is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:  # a command line can exceed the maximum length of a name
        return False


def _split_environment(argv: list[str]) -> tuple[dict[str, str], list[str]]:
    env, argv = {}, argv[argv[:1] == ["env"] :]
    while argv and (match := _ASSIGNMENT.fullmatch(argv[0])):
        env[match[1]], argv = match[2], argv[1:]
    return env, argv


def _find_launcher(argv: list[str]) -> tuple[str, list[str]]:
    """Return the launcher's name and its arguments, without the interpreter's own options."""
    program, arguments = Path(argv[0]), argv[1:]
    if program.parent not in (Path(), Path(sys.executable).parent) and (
        program.parent.resolve() != Path(sys.executable).parent.resolve()
    ):
        raise UserError(
            f"{program} belongs to another environment. Install memrepro there, or write "
            f"{program.name} to run the workload in this one."
        )
    if program.name == "accelerate":
        if arguments[:1] != ["launch"]:
            raise UserError("expected `accelerate launch`, followed by a script.")
        return "accelerate-launch", arguments[1:]
    if program.name in ("torchrun", "accelerate-launch"):
        return program.name, arguments
    arguments = argv if program.name == "-m" else arguments
    while arguments and arguments[0].startswith("-") and arguments[0] != "-m":
        # These affect only buffering, bytecode files and warnings.
        if not re.fullmatch(r"-[uB]+|-W.*", arguments[0]):
            raise UserError(f"python {arguments[0]} is not supported. Allowed: -m, -u, -B and -W.")
        arguments = arguments[2 if arguments[0] == "-W" else 1 :]
    if len(arguments) > 1 and arguments[0] == "-m" and arguments[1] in _LAUNCHER_MODULES:
        return _LAUNCHER_MODULES[arguments[1]], arguments[2:]
    return "python", arguments


def _split_target(arguments: list[str], is_module: bool, program: str) -> LaunchCommand:
    if not arguments:
        raise UserError(f"{program} needs a script, or -m and a module.")
    return LaunchCommand(arguments[0], is_module, args=arguments[1:])


def _parse_options(
    arguments: list[str], program: str, switches: Collection[str], known_names: Collection[str] = ()
) -> tuple[dict[str, str], LaunchCommand]:
    """Parse up to the script. As in argparse, a unique prefix stands for one of `known_names`."""
    options = {}
    while arguments and arguments[0].startswith("-"):
        (flag, has_value, value), arguments = arguments[0].partition("="), arguments[1:]
        name = _SHORT_OPTIONS.get(flag, flag.lstrip("-").replace("_", "-"))
        if flag == "--":
            break
        if known_names and name not in known_names:
            matches = [known for known in known_names if known.startswith(name)]
            if len(matches) != 1:
                raise UserError(f"{program}: {format_unknown_name('option', name, known_names)}")
            name = matches[0]
        if not has_value and name not in switches and arguments:
            value, arguments = arguments[0], arguments[1:]
        options[name] = value
    if "no-python" in options:
        raise UserError(f"{program} --no-python is not supported: the workload must be Python.")
    return options, _split_target(arguments, "module" in options, program)


def _parse_count(name: str, value: object) -> int:
    if not str(value).isdecimal() or not 1 <= int(str(value)) <= MAX_RANKS:
        raise UserError(f"{name} must be a number from 1 to {MAX_RANKS}, not {value!r}.")
    return int(str(value))


def _parse_torchrun(arguments: list[str], is_legacy: bool) -> LaunchCommand:
    known_names = [*_TORCHRUN_OPTIONS, *_TORCHRUN_SWITCHES]
    options, command = _parse_options(arguments, "torchrun", _TORCHRUN_SWITCHES, known_names)
    command.is_distributed, command.passes_local_rank = True, is_legacy and "use-env" not in options
    # Of an elastic range, MIN:MAX, the fewest nodes have the largest shards.
    node_count = _parse_count("--nnodes", options.get("nnodes", "1").partition(":")[0])
    if (process_count := options.get("nproc-per-node", "1")) not in ("auto", "gpu", "cpu"):
        rank_count = node_count * _parse_count("--nproc-per-node", process_count)
        command.rank_count = _parse_count("the number of ranks", rank_count)
    return command


def _parse_accelerate(arguments: list[str]) -> LaunchCommand:
    """Find the script and the number of ranks. accelerate checks the rest, in the scenario."""
    options, command = _parse_options(arguments, "accelerate launch", _ACCELERATE_SWITCHES)
    command.accelerate_options = arguments[: -len(command.args) - 1]
    default_file = hub.get_hf_home() / "accelerate/default_config.yaml"
    has_default = default_file.is_file() and "cpu" not in options
    command.config_file = options.get("config-file", str(default_file) if has_default else None)
    config = _read_accelerate_config(command.config_file) if command.config_file else {}
    count = options.get("num-processes", config.get("num_processes"))
    command.is_distributed = "cpu" not in options and bool(
        options.keys() & {"multi-gpu", "use-fsdp", "use-deepspeed", "use-megatron-lm"}
        or config.get("distributed_type") not in (None, False, "NO", "MULTI_CPU")
        # Without a config, several processes imply --multi_gpu on a machine that has the GPUs.
        or (not config and count not in (None, "1"))
    )
    if command.is_distributed and count is not None:
        command.rank_count = _parse_count("num_processes", count)
    return command


def _read_accelerate_config(path: str) -> dict[str, Any]:
    try:
        config = YAML(typ="safe", pure=True).load(Path(path))
    except OSError as error:
        raise UserError(f"cannot read accelerate's config {path}: {error.strerror}.") from None
    except YAMLError:
        config = None
    if not isinstance(config, dict):
        raise UserError(f"accelerate's config {path} does not hold keys and values in YAML.")
    return config

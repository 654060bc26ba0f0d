"""Reads a config file as YAML 1.2, and formats its validation errors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from memrepro.config.claim_fields import check_field_path
from memrepro.config.launch_commands import expand_launch_command, parse_workload
from memrepro.errors import UserError, format_unknown_name, reject_misspelling
from memrepro.schema.config import Config, Experiment
from memrepro.schema.options import Options
from memrepro.schema.parameters import Signature, UnquotedString, parse_literal, parse_signature

MAX_NODES = 1_000_000


class _Int(int):
    """A number that keeps its source text, in case its parameter takes a string."""

    source_text: str


class _Float(float):
    source_text: str


class _Constructor(SafeConstructor):
    def _construct_number(self, node: Node) -> _Int | _Float:
        value = SafeConstructor.yaml_constructors[node.tag](self, node)
        number = _Int(value) if isinstance(value, int) else _Float(value)
        number.source_text = node.value
        return number


for _tag in ("int", "float"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor._construct_number)


def _map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """A deep copy of `value` with `function` applied to each scalar."""
    if isinstance(value, Mapping):
        return {key: _map_values(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_values(function, item) for item in value]
    return function(value)


def _mark_unquoted(value: Any) -> Any:
    """Snakemake passes the nested values of --config as strings, even numbers."""
    return UnquotedString(value) if isinstance(value, str) else value


def _find_signature(experiment: dict[str, Any]) -> Signature | None:
    with suppress(UserError):  # reported after validation, with the experiment's name
        command = parse_workload(str(experiment.get("workload")))
        if command.file and not command.is_script(experiment.get("args")):
            return parse_signature(command.file)
    return None


def _resolve_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Convert each unquoted parameter to a string or a number, by its type in the workload."""

    def resolve_value(signature: Signature, name: str, value: Any) -> Any:
        if isinstance(value, _Int | _Float):
            return signature.resolve_unquoted(name, value.source_text, value.real)
        if isinstance(value, UnquotedString):
            return signature.resolve_unquoted(name, value, parse_literal(value))
        return value

    config = dict(_map_values(lambda value: value, config))  # so that aliases share nothing
    experiments = config.get("experiments")
    for experiment in experiments.values() if isinstance(experiments, dict) else ():
        if isinstance(experiment, dict):
            signature = _find_signature(experiment) or Signature({}, {}, accepts_kwargs=True)
            for grid in (experiment.get(key) for key in ("params", "small", "paper")):
                for name in grid if isinstance(grid, dict) else ():
                    grid[name] = _map_values(partial(resolve_value, signature, name), grid[name])  # type: ignore[index]
    return config


def load_config(files: Sequence[Path], overrides: Mapping[str, Any]) -> Config:
    """Merge `files` and then `overrides`. Each experiment gets the run's options filled in."""
    layers = [read_yaml(file, keep_source_text=True) for file in files]
    merged = reduce(_merge_mappings, [*layers, _map_values(_mark_unquoted, overrides)])
    config = validate_model(Config, _resolve_parameters(merged), "config: ")
    if config.run == "reference":
        raise UserError("config: run: results/reference holds committed runs. Choose another name.")
    for name, claim in config.claims.items():
        quantity = claim.quantity
        try:
            # A claim whose experiment is absent is `not tested`. A misspelling is an error.
            reject_misspelling("experiment", quantity.experiment, config.experiments)
            for field in filter(None, (quantity.field, quantity.against_field)):
                check_field_path(field)
        except UserError as error:
            raise UserError(f"config: claims.{name}.quantity: {error}") from None
    experiments = {}
    for name, experiment in config.experiments.items():
        unset_names = Options.model_fields.keys() - experiment.model_fields_set
        inherited = {option: getattr(config, option) for option in unset_names}
        try:
            experiments[name] = expand_launch_command(experiment.model_copy(update=inherited))
        except UserError as error:
            raise UserError(f"config: experiments.{name}: {error}") from None
    return config.model_copy(update={"experiments": experiments})


def read_yaml(path: Path, keep_source_text: bool = False) -> dict[str, Any]:
    """Load the mapping in `path`. With `keep_source_text`, each number has a `source_text`."""
    try:
        with path.open("rb") as stream:
            yaml = YAML(typ="safe", pure=True)
            yaml.Constructor = _Constructor if keep_source_text else SafeConstructor
            root = yaml.compose(stream)
            if not isinstance(root, MappingNode):
                raise UserError(f"{path} must hold keys and values, such as `experiments:`.")
            if _count_expanded_nodes(root, {}) > MAX_NODES:
                raise UserError(f"{path}: its aliases expand to more than {MAX_NODES:,} values.")
            return dict(yaml.constructor.construct_document(root))
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, or an alias contains itself.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{location}: {getattr(error, 'problem', None) or error}") from None


def _count_expanded_nodes(node: Node, counts: dict[int, int]) -> int:
    """The size of `node` with its aliases expanded. `counts` memoizes it by node ID."""
    if id(node) not in counts:
        children = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            children = [child for pair in node.value for child in pair]
        counts[id(node)] = 1 + sum(_count_expanded_nodes(child, counts) for child in children)
    return counts[id(node)]


def _merge_mappings(base: Any, override: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(override, Mapping):
        merged = {key: _merge_mappings(base.get(key), value) for key, value in override.items()}
        return {**base, **merged}
    return override


def validate_model[Model: BaseModel](
    model: type[Model], data: Mapping[str, Any], prefix: str = ""
) -> Model:
    """Validate `data`, or raise a `UserError` that starts with `prefix` and the invalid key."""
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        # A misspelled key is reported as both extra and missing. The first is more informative.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
    path, owner = _resolve_location(model, error["loc"])
    if error["type"] == "extra_forbidden":
        path, problem = path[:-1], format_unknown_name("key", path[-1], owner.model_fields)
        if owner is Experiment:
            problem += " A workload's parameters go under `params`."
    elif error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ",").split(",")
        problem = format_unknown_name("value", error["input"], [c.strip("' ") for c in choices])
    elif error["type"] == "missing":
        problem = "this key is required."
    elif error["type"] == "string_pattern_mismatch":
        problem = f"{error['input']!r} is not a valid name. Use letters, digits and _ (or . and -)."
    elif path[-1:] == ["apply"]:
        problem = error["msg"].removeprefix("Value error, ")
    elif path[-1:] == ["args"] or "env" in path[-2:]:  # the input may hold a secret
        problem = f"{error['msg'].removeprefix('Value error, ')}."
    elif path[-2:-1] and path[-2] in ("params", "small", "paper", "where"):
        problem = "expected a number, a string, true, false or null, or a list of them."
    else:
        problem = f"{error['msg'].removeprefix('Value error, ')}, not {str(error['input'])[:60]!r}."
    raise UserError(f"{prefix}{'.'.join(path)}{': ' if path else ''}{problem}")


def _resolve_location(model: Any, location: Sequence[int | str]) -> tuple[list[str], Any]:
    """The config keys in a pydantic error's `location`, and the model that owns the last one."""
    path, owner, annotation = [], model, model
    for key in map(str, location):
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            owner, field = annotation, annotation.model_fields.get(key)
            annotation = field.annotation if field else None
        elif getattr(annotation, "__origin__", None) is dict:
            annotation = get_args(annotation)[1]
        else:
            break
        path.append(key)
    return path, owner

"""Checks a scenario's parameters against its workload's `setup`, and expands grids."""

import ast
import inspect
import itertools
import math
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from memrepro.errors import UserError, format_unknown_name
from memrepro.schema.data import ParameterValue
from memrepro.schema.options import Options

MAX_SCENARIOS = 100_000
INJECTED_PARAMETERS = ("device", "seed")  # the runner passes these to a `setup` that takes them
REQUIRED = inspect.Parameter.empty
_LEADING_ZERO = re.compile(r"0\d+$")  # as in an ID, whose leading zero a number would lose
_OPAQUE = object()  # a default that cannot be evaluated without importing the file


class UnquotedString(str):
    """An unquoted value, as on a command line. It may denote a number or a constant."""

    __slots__ = ()


@dataclass(frozen=True)
class Signature:
    types: dict[str, Any]
    defaults: dict[str, Any]
    accepts_kwargs: bool

    def get_literal_defaults(self) -> dict[str, ParameterValue]:
        """The scalar defaults, converted as they would be if they were passed explicitly."""
        literal_defaults = {}
        for name, default in self.defaults.items():
            if name not in INJECTED_PARAMETERS and isinstance(default, bool | int | float):
                with suppress(UserError):
                    literal_defaults[name] = _convert_value(name, self.types[name], default)
            elif name not in INJECTED_PARAMETERS and isinstance(default, str):
                literal_defaults[name] = default
        return serialize_params(literal_defaults)

    def bind(self, params: Mapping[str, ParameterValue]) -> dict[str, Any]:
        """Convert `params` to the declared types, and add the defaults."""
        if "device" in params:
            raise UserError("`device` is a setting of the run, not a parameter.")
        for name in params:
            if name not in self.types and not self.accepts_kwargs:
                allowed = sorted(set(self.types) - {"device"})
                message = format_unknown_name("parameter", name, allowed)
                if name in Options.model_fields:
                    message += f" The option {name} is a flag, or a key beside `params`."
                raise UserError(message)
        bound = {}
        for name, default in self.defaults.items():
            if name in params:
                bound[name] = _convert_value(name, self.types[name], params[name])
            elif name in INJECTED_PARAMETERS or default is _OPAQUE:
                continue
            elif default is REQUIRED:
                raise UserError(f"parameter {name!r} has no default. Give it a value.")
            else:
                bound[name] = default
        extra_names = [name for name in params if name not in bound]
        return bound | {name: _convert_value(name, REQUIRED, params[name]) for name in extra_names}

    def resolve_unquoted(self, name: str, text: str, fallback: ParameterValue) -> ParameterValue:
        """The unquoted `text` if the parameter `name` takes a string, and otherwise `fallback`."""
        annotation = self.types.get(name, REQUIRED)
        if annotation in (REQUIRED, Any):
            return text if _LEADING_ZERO.match(text) else fallback
        with suppress(UserError):
            if isinstance(_convert_value(name, annotation, UnquotedString(text)), str | Path):
                return text
        return fallback


def _infer_type(annotation: Any, default: Any) -> Any:
    """`annotation` or, if there is none, the type of a built-in or torch `default`."""
    is_builtin = isinstance(default, bool | int | float | str | tuple | list)
    is_inferable = is_builtin or type(default).__module__ == "torch"
    return type(default) if annotation is REQUIRED and is_inferable else annotation


def _get_parameters(setup: Callable[..., Any]) -> list[inspect.Parameter]:
    """An annotation that is imported only under `TYPE_CHECKING` counts as absent."""
    with suppress(NameError):
        return list(inspect.signature(setup, eval_str=True).parameters.values())
    options: dict[str, Any] = {}
    with suppress(ImportError):  # before Python 3.14, such an annotation is already a string
        from annotationlib import Format

        options["annotation_format"] = Format.STRING
    parameters = []
    for parameter in inspect.signature(setup, **options).parameters.values():
        if isinstance(annotation := parameter.annotation, str):
            try:
                annotation = eval(annotation, inspect.unwrap(setup).__globals__)
            except (NameError, TypeError):
                annotation = REQUIRED
        parameters.append(parameter.replace(annotation=annotation))
    return parameters


def inspect_signature(setup: Callable[..., Any]) -> Signature:
    parameters = _get_parameters(setup)
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return Signature(
        {p.name: _infer_type(p.annotation, p.default) for p in named},
        {p.name: p.default for p in named},
        any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def parse_signature(path: Path) -> Signature | None:
    """Parse `setup` in `path` without importing it; None unless it is an undecorated `def`."""
    if not path.is_file():
        raise UserError(f"the workload {path} does not exist.")
    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return None  # the scenario will fail with Python's own message
    definitions = [n for n in body if isinstance(n, ast.FunctionDef) and n.name == "setup"]
    if not definitions or definitions[-1].decorator_list:
        return None
    namespace = {"__builtins__": {}, "Literal": typing.Literal, "Optional": typing.Optional}
    namespace |= {annotation.__name__: annotation for annotation in (int, float, bool, str, Path)}

    def evaluate_node(node: ast.expr, fallback: Any) -> Any:
        if not any(isinstance(child, ast.Call | ast.Attribute) for child in ast.walk(node)):
            with suppress(Exception):
                return eval(compile(ast.Expression(node), path, "eval"), namespace)
        return fallback

    for node in body:
        match node:
            case ast.Assign([ast.Name(alias)], ast.Subscript(ast.Name("Literal")) as value):
                namespace[alias] = evaluate_node(value, Any)
    spec = definitions[-1].args
    padding = [None] * (len(spec.args) - len(spec.defaults))
    types, defaults = {}, {}
    for argument, default in zip(
        spec.args + spec.kwonlyargs, [*padding, *spec.defaults, *spec.kw_defaults], strict=False
    ):
        name = argument.arg
        defaults[name] = evaluate_node(default, _OPAQUE) if default else REQUIRED
        declared = evaluate_node(argument.annotation, Any) if argument.annotation else REQUIRED
        types[name] = Any if isinstance(declared, str) else _infer_type(declared, defaults[name])
    return Signature(types, defaults, spec.kwarg is not None)


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def preload_validators() -> None:
    """Build the validators of the common types in advance."""
    for annotation in (int, float, bool, str):
        _get_adapter(annotation)


def parse_literal(value: ParameterValue) -> ParameterValue:
    """The number or constant that the string `value` denotes, or else `value` unchanged."""
    if isinstance(value, str) and not _LEADING_ZERO.match(value):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value) if math.isfinite(number_type(value)) else value
        return {"true": True, "false": False, "null": None, "none": None}.get(value.lower(), value)
    return value


def _convert_value(name: str, annotation: Any, value: ParameterValue) -> Any:
    if annotation is REQUIRED:
        return parse_literal(value) if isinstance(value, UnquotedString) else value
    if annotation is Any:
        return value
    if parse_literal(value) is None and NoneType in typing.get_args(annotation):
        return None
    candidates: list[Any] = [value]
    if value is not None:
        candidates.append(parse_literal(value))
        # 1.10 and 1.1 are equal, so a float's source text cannot be recovered.
        if not isinstance(value, float):
            candidates += [str(value), str(value).lower()]
    if isinstance(value, str) and value.startswith(("[", "(")):
        with suppress(ValueError, SyntaxError):
            candidates.append(ast.literal_eval(value))
    errors = []
    for candidate in candidates:
        try:
            return _get_adapter(annotation).validate_python(candidate)
        except ValidationError as error:
            errors.append(error.errors()[0]["msg"])
        except PydanticSchemaGenerationError:
            return _convert_to_object(name, annotation, value)
    if typing.get_origin(annotation) is typing.Literal:
        raise UserError(format_unknown_name(name, value, typing.get_args(annotation)))
    hint = " Put it in quotes." if annotation is str and isinstance(value, float) else ""
    raise UserError(f"parameter {name}={value!r}: {errors[0].lower()}.{hint}")


def _convert_to_object(name: str, annotation: Any, value: ParameterValue) -> Any:
    """A library's constant by its name, as with `torch.dtype`, or else `annotation(value)`."""
    annotation = next((t for t in typing.get_args(annotation) if t is not NoneType), annotation)
    library = sys.modules.get(str(getattr(annotation, "__module__", "")).partition(".")[0])
    constants = {
        key: item
        for key, item in (vars(library) if library and isinstance(annotation, type) else {}).items()
        if issubclass(type(item), annotation) and not key.startswith("_")
    }
    with suppress(KeyError):
        return constants[str(value).rpartition(".")[2]]
    with suppress(Exception):
        return annotation(value)
    if constants:
        raise UserError(format_unknown_name(name, value, constants))
    raise UserError(f"parameter {name}={value!r}: cannot convert to {annotation}. Declare it str.")


def _serialize_value(value: Any) -> ParameterValue:
    value = value.value if isinstance(value, Enum) else value
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return value if is_finite and isinstance(value, ParameterValue) else str(value)


def serialize_params(params: Mapping[str, Any]) -> dict[str, ParameterValue]:
    """`params` as JSON scalars, as a record stores them."""
    return {name: _serialize_value(value) for name, value in params.items()}


def count_combinations(grid: Mapping[str, ParameterValue | list[ParameterValue]]) -> int:
    return math.prod(len(values) for values in grid.values() if isinstance(values, list))


def check_scenario_count(count: int) -> None:
    if count > MAX_SCENARIOS:
        raise UserError(f"the grids hold {count:,} scenarios; the limit is {MAX_SCENARIOS:,}.")


def expand_grid(
    grid: Mapping[str, ParameterValue | list[ParameterValue]], signature: Signature | None
) -> Iterator[dict[str, ParameterValue]]:
    """Each distinct combination of the values in `grid`, converted to the types in `signature`."""
    check_scenario_count(count_combinations(grid))
    axes = [values if isinstance(values, list) else [values] for values in grid.values()]
    if [] in axes:
        raise UserError(f"parameter {list(grid)[axes.index([])]!r} has an empty list of values.")
    seen = set()
    for values in itertools.product(*axes):
        params = dict(zip(grid, values, strict=True))
        if signature:
            bound = serialize_params(signature.bind(params))
            params = {name: bound[name] for name in grid}
        if (key := repr(params)) not in seen:
            seen.add(key)
            yield params


def may_use_gpu(path: Path, signature: Signature | None) -> bool:
    """A workload that neither takes `device` nor names CUDA runs on the CPU in any run."""
    return signature is None or "device" in signature.types or b"cuda" in path.read_bytes()

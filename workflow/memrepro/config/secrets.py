"""Keeps credentials out of everything that is stored or printed.

A secret under `env` moves to `secrets`. One in a parameter or an argument is replaced by a
reference, `$SECRET_<NAME>`, which is expanded only in the scenario that a worker runs.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, cast

from pydantic import BaseModel

from memrepro.config.secret_detection import (
    MIN_PASSWORD_LENGTH,
    MIN_TOKEN_LENGTH,
    URL_PASSWORD,
    find_tokens,
    is_named_secret,
)
from memrepro.schema import parameters, scripts
from memrepro.schema.config import Experiment, Grid
from memrepro.schema.data import ParameterValue
from memrepro.schema.options import Options
from memrepro.schema.parameters import Signature
from memrepro.schema.scenario import Outcome, Scenario

_GENERATED_PREFIX = "SECRET_"
_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"([-+]*[\w.-]+)=(.*)", re.DOTALL)
# As in a URL's query, in JSON, or in an HTTP header.
_EMBEDDED_PAIR = re.compile(
    r"""(?<![\w-])([\w-]+)(?:=|["']?: *(?!/))["']?(?:Bearer |Basic )?(?=([^\s"'&,;}]+))"""
)
_GRID_FIELDS = ("params", "small", "paper")


@cache
def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable holds a credential. It does not load the token patterns."""
    return is_named_secret(name, value, is_variable=True) or bool(_find_embedded_secrets(value))


def _find_embedded_secrets(text: str) -> list[str]:
    pairs = _EMBEDDED_PAIR.findall(text)
    return URL_PASSWORD.findall(text) + [
        value for name, value in pairs if _is_secret_setting(name, value)
    ]


def _is_secret_setting(name: str, value: str) -> bool:
    """Whether a parameter or argument is a credential. No path is: it must be mounted."""
    is_path = bool({"/", "."} & set(value)) and os.path.exists(value)  # noqa: PTH110
    return not is_path and is_named_secret(name, value)


def extract_env_secrets[AnyOptions: Options](
    options: AnyOptions,
) -> tuple[AnyOptions, dict[str, str]]:
    """`options` with each secret under `env` moved to `secrets`, and the secrets' values."""
    variables = {name: str(value) for name, value in options.env.items()}
    tokens = find_tokens(variables.items())
    values = {
        name: value
        for name, value in variables.items()
        if is_secret(name, value) or any(token in value for token in tokens)
    }
    env = {name: value for name, value in options.env.items() if name not in values}
    names = sorted({*options.secrets, *values})
    return options.model_copy(update={"env": env, "secrets": names}), values


def extract_secrets(experiment: Experiment) -> tuple[Experiment, dict[str, str]]:
    """`experiment` without the secrets of its `env`, `args` and grids, and their values by name."""
    experiment, values = extract_env_secrets(experiment)
    arguments = list(_parse_arguments(experiment.args or []))
    # The flag of `--password {p}` also names the parameter `p`.
    flags = {text: name for name, _, text in arguments}
    grids: dict[str, Grid] = {field: getattr(experiment, field) for field in _GRID_FIELDS}
    settings = [(name, text) for name, _, text in arguments] + [
        (name, str(value))
        for grid in grids.values()
        for name, swept in grid.items()
        for value in (swept if isinstance(swept, list) else [swept])
    ]
    tokens = find_tokens(settings)

    def create_reference(name: str, secret: str) -> str:
        stem = _GENERATED_PREFIX + "_".join(re.findall(r"[A-Z0-9]+", name.upper()) or ["ARGUMENT"])
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        variable = next(
            candidate
            for candidate in candidates
            if values.get(candidate) == secret
            or (candidate not in values and candidate not in experiment.secrets)
        )
        values[variable] = secret
        return f"${variable}"

    def replace_secrets(name: str, value: Any, is_argument: bool = False) -> Any:
        if isinstance(value, list):
            return [replace_secrets(name, element) for element in value]
        text = str(value)

        def is_literal(secret: str) -> bool:
            has_placeholder = is_argument and scripts.PLACEHOLDER.search(secret)
            return not (has_placeholder or find_references([secret], experiment.secrets))

        aliases = (name, flags.get(f"{{{name}}}", ""))
        matches = [text] if any(_is_secret_setting(alias, text) for alias in aliases) else []
        matches += [*_find_embedded_secrets(text), *(token for token in tokens if token in text)]
        if not (matches := sorted(filter(is_literal, matches), key=len, reverse=True)):
            return value
        # A reference ends at a non-word character, so it includes the rest of the word.
        pattern = rf"(?<![A-Za-z0-9])(?:{'|'.join(map(re.escape, matches))})\w*"
        return re.sub(pattern, lambda match: create_reference(name, match[0]), text)

    update: dict[str, Any] = {
        field: {name: replace_secrets(name, value) for name, value in grid.items()}
        for field, grid in grids.items()
    }
    if experiment.args is not None:
        update["args"] = [
            prefix + replace_secrets(name, text, is_argument=True)
            for name, prefix, text in arguments
        ]
    update["secrets"] = sorted({*experiment.secrets, *values})
    return experiment.model_copy(update=update), values


def _parse_arguments(args: Sequence[str]) -> Iterable[tuple[str, str, str]]:
    """(name, prefix, value) of each argument: `--name value`, `--name=value` or `name=value`."""
    flag = ""
    for argument in args:
        assignment = _ASSIGNMENT.fullmatch(argument)
        is_flag = bool(re.fullmatch(r"--[\w.-]*|-[a-z_]+", argument))
        # After `--token`, `abc=` is a value with Base64 padding.
        if assignment and (argument.startswith("-") or not _is_secret_setting(flag, argument)):
            yield assignment[1], f"{assignment[1]}=", assignment[2]
        else:
            yield "" if is_flag else flag, "", argument
        flag = argument if is_flag else ""


def expand_grid(
    grid: Grid, signature: Signature | None, names: Sequence[str]
) -> Iterator[dict[str, ParameterValue]]:
    """As `parameters.expand_grid`. The worker converts parameters that refer to `names`."""
    if signature:
        text_types = {
            name: str
            for name, swept in grid.items()
            if name in signature.types
            and find_references(swept if isinstance(swept, list) else [swept], names)
        }
        signature = replace(signature, types=signature.types | text_types)
    return parameters.expand_grid(grid, signature)


def get_public_defaults(signature: Signature) -> dict[str, ParameterValue]:
    """The literal defaults of `setup`, except those named like a credential."""
    defaults = signature.get_literal_defaults().items()
    return {name: value for name, value in defaults if not _is_secret_setting(name, str(value))}


def find_references(values: Iterable[ParameterValue], names: Iterable[str]) -> set[str]:
    """The `names` that occur in `values` as `$NAME`."""
    texts = (value for value in values if isinstance(value, str))
    return {name for text in texts for name in _REFERENCE.findall(text)}.intersection(names)


def expand_references(scenario: Scenario, environment: Mapping[str, str]) -> Scenario:
    """`scenario` as its workload gets it. As in a shell, an unset variable expands to nothing."""
    names = scenario.options.secrets

    def substitute_names(text: str, get_text: Callable[[str], str]) -> str:
        return _REFERENCE.sub(lambda m: get_text(m[1]) if m[1] in names else m[0], text)

    params = {
        key: substitute_names(str(value), lambda name: environment.get(name, ""))
        if find_references([value], names)
        else value
        for key, value in scenario.params.items()
    }
    # Through placeholders, so that braces in a secret are not read as one.
    args = scenario.args and [
        substitute_names(argument, "{{{}}}".format) for argument in scenario.args
    ]
    params |= {
        name: environment.get(name, "") for name in find_references(scenario.args or [], names)
    }
    return scenario.model_copy(update={"params": params, "args": args})


def redact_outcome(outcome: Outcome, scenario: Scenario, environment: Mapping[str, str]) -> Outcome:
    """Replace each secret in `outcome` by its reference. `scenario` is the unexpanded one."""
    names = scenario.options.secrets
    credentials = {
        text: name
        for name, value in environment.items()
        if is_secret(name, value) or (name in names and name.startswith(_GENERATED_PREFIX))
        for text in (value, *_find_embedded_secrets(value))
    }
    declared = {environment.get(name, ""): name for name in names}
    # An inherited variable may hold a short word, which any message could contain.
    message_secrets = {
        text: name
        for text, name in (credentials | declared).items()
        if len(text) >= (MIN_PASSWORD_LENGTH if name in names else MIN_TOKEN_LENGTH)
    }
    if not (record := outcome.record):
        return cast(Outcome, _replace_texts(outcome, message_secrets))

    params: dict[str, ParameterValue] = {}
    for name, value in record.params.items():
        if name in scenario.params:
            has_reference = find_references([scenario.params[name]], names)
            params[name] = scenario.params[name] if has_reference else value
        elif scenario.args is None:  # a default of `setup`, such as `token=os.getenv("HF_TOKEN")`
            value = _replace_texts(value, message_secrets)
            is_literal = isinstance(value, str) and not _REFERENCE.fullmatch(value)
            params[name] = "<redacted>" if is_literal and _is_secret_setting(name, value) else value
    # Elsewhere, replacing words, a number or part of a path would corrupt hashes and input names.
    paths = [record.workload, *(name for name, state in record.inputs.items() if state != "absent")]
    distinctive_secrets = {
        text: name
        for text, name in credentials.items()
        if len(text) >= MIN_TOKEN_LENGTH
        and not re.fullmatch(r"[A-Za-z]{1,15}([_.-][A-Za-z]{1,15})*|\d+", text)
        and not any(text in path for path in paths)
        and not os.path.exists(text)  # noqa: PTH110
    }
    update = {
        "params": params,
        "args": None if scenario.args is None else scenario.argv,
        "reason": _replace_texts(record.reason, message_secrets),
    }
    record = _replace_texts(record.model_copy(update=update), distinctive_secrets)
    return Outcome(record=record, snapshot=outcome.snapshot)


def _replace_texts(value: Any, names: Mapping[str, str]) -> Any:
    """Replace each key of `names` by its reference, in every string that `value` contains."""
    if not names:
        return value
    if isinstance(value, str):
        for text in sorted(names, key=len, reverse=True):
            for variant in (text, repr(text)[1:-1]):
                value = value.replace(variant, f"${names[text]}")
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update={key: _replace_texts(item, names) for key, item in value})
    if isinstance(value, dict):
        return dict(_replace_texts(list(value.items()), names))
    if type(value) in (list, tuple):
        return type(value)(_replace_texts(item, names) for item in value)
    return value

"""Finds what differs between two scenarios that could explain a difference in their results."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from memrepro.analysis.results import ScenarioResult
from memrepro.schema.data import format_parameter_value
from memrepro.schema.record import Record

_SHA256_LENGTH, _MAX_VALUE_LENGTH = 64, 40


def flatten_environment(record: Record) -> dict[str, str]:
    """The environment, model revisions and rank count of `record`, as label-to-text pairs."""
    environment = record.environment
    scalars = environment.model_dump(exclude={"versions", "variables"}, exclude_none=True)
    if record.method == "predicted" and environment.gpu:
        scalars["device"] = f"{environment.device} (virtual)"
        scalars["virtual GPU"] = scalars.pop("gpu")
    return (
        {name: str(value) for name, value in scalars.items()}
        | {f"{name} version": version for name, version in environment.versions.items()}
        | {f"variable {name}": value for name, value in environment.variables.items()}
        | {f"model {model.name}": model.revision for model in record.models}
        | ({"ranks": str(len(record.ranks))} if record.ranks else {})
    )


def diff_settings(old: ScenarioResult, new: ScenarioResult) -> dict[str, tuple[str, str]]:
    """Map each parameter, version or other setting that differs to its old and new value."""
    differences = diff_parameters(old, new)
    if old.record and new.record:
        differences |= _diff_values(_flatten_settings(old.record), _flatten_settings(new.record))
    return differences


def diff_parameters(old: ScenarioResult, new: ScenarioResult) -> dict[str, tuple[str, str]]:
    """A default that only one side records is ignored, since a failed scenario records none."""
    names = {*old.entry.params, *new.entry.params, *(old.params.keys() & new.params.keys())}
    before, after = (
        {f"parameter {name}": format_parameter_value(params[name]) for name in names & {*params}}
        for params in (old.params, new.params)
    )
    return _diff_values(before, after)


def _flatten_settings(record: Record) -> dict[str, str]:
    settings = flatten_environment(record) | {"steps measured": str(record.steps)}
    optional = {"arguments": " ".join(record.args or []), "applied": "+".join(record.applied)}
    return settings | {name: text for name, text in optional.items() if text}


def _diff_values(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    return {
        name: (before.get(name, "none"), after.get(name, "none"))
        for name in sorted({*before, *after})
        if before.get(name) != after.get(name)
    }


def diff_inputs(old: ScenarioResult, new: ScenarioResult) -> dict[str, tuple[str, str]]:
    """Map each file whose content differs, or that only one side read, to its hash prefixes."""
    if not (old.record and new.record):
        return {}
    return _diff_values(_list_input_hashes(old.record), _list_input_hashes(new.record))


def _list_input_hashes(record: Record) -> dict[str, str]:
    """A directory's listing is omitted, as it differs between any two copies of a project."""
    paths = {PurePosixPath(name): state for name, state in record.inputs.items()}
    directories = {parent for path in paths for parent in path.parents}
    return {
        # Two checkouts have different directories.
        f"input {path.name if path.is_absolute() else path}": state[:12]
        for path, state in paths.items()
        if len(state) == _SHA256_LENGTH and path not in directories
    }


def list_causes(old: ScenarioResult, new: ScenarioResult) -> list[str]:
    """As in `input net.py` and `torch version (2.10.0 to 2.16.0)`, the most specific first."""
    settings = diff_settings(old, new)
    if any(name.startswith("parameter ") for name in settings):
        settings.pop("arguments", None)  # they contain the parameters
    ranked = sorted(settings, key=lambda name: not name.startswith(("parameter ", "torch ")))
    return [*diff_inputs(old, new), *format_differences({name: settings[name] for name in ranked})]


def format_differences(differences: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    for name, values in differences.items():
        is_short = max(map(len, values)) <= _MAX_VALUE_LENGTH
        yield f"{name} ({' to '.join(values)})" if is_short else name

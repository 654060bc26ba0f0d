"""A scenario's manifest entry paired with its record, and hashable keys of its parameters."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from memrepro.schema.caveat import Direction, combine_directions
from memrepro.schema.data import ParameterValue, format_parameter_value
from memrepro.schema.record import Record, is_host_oom
from memrepro.schema.run import ManifestEntry, Run

ParamKey = tuple[tuple[str, bool, ParameterValue], ...]
"""(name, is_bool, value) for each parameter, so that 1 equals 1.0 but not True."""


def make_param_key(params: Mapping[str, ParameterValue], names: Iterable[str]) -> ParamKey:
    return tuple((name, isinstance(params.get(name), bool), params.get(name)) for name in names)


def format_param_key(key: ParamKey) -> str:
    """As in `base_ff, layers=2`: `variant` is shown without its name."""
    texts = ((name, format_parameter_value(value)) for name, _, value in key)
    return ", ".join(text if name == "variant" else f"{name}={text}" for name, text in texts)


class ScenarioResult(NamedTuple):
    entry: ManifestEntry
    record: Record | None
    """None if the scenario failed."""

    @property
    def params(self) -> dict[str, ParameterValue]:
        """The workload's defaults, overridden by the configured parameters."""
        return (self.record.params if self.record else {}) | self.entry.params

    @property
    def variant(self) -> str | None:
        params = self.entry.params
        return format_parameter_value(params["variant"]) if "variant" in params else None

    @property
    def status(self) -> str:
        return self.record.status if self.record else "failed"

    @property
    def outcome(self) -> str:
        """`status`, but `host oom` if host memory ran out, so that `oom` refers to a GPU."""
        return "host oom" if self.record and is_host_oom(self.record) else self.status

    @property
    def has_result(self) -> bool:
        """Whether the scenario completed, or showed that it does not fit its GPU."""
        return self.outcome in ("ok", "oom")

    @property
    def peak_bytes(self) -> int | None:
        """None unless the scenario completed."""
        return self.record.peak_bytes if self.record and self.status == "ok" else None

    @property
    def caveat_direction(self) -> Direction | None:
        return combine_directions(self.record.caveats) if self.record else None

    def make_key(self, names: Iterable[str]) -> ParamKey:
        """The key of the configured parameters `names`."""
        return make_param_key(self.entry.params, names)


def list_results(run: Run) -> list[ScenarioResult]:
    return [ScenarioResult(_mark_unapplied(entry, record), record) for entry, record in run.results]


def _mark_unapplied(entry: ManifestEntry, record: Record | None) -> ManifestEntry:
    """Make every label of a swept `apply` say which of its changes the workload did not take."""
    reports = record.changes.items() if record else ()
    names = [name for name, report in reports if report.status == "not applicable"]
    if not names or "apply" not in entry.params:
        return entry
    subject = "" if len(names) == len(reports) else f"{'+'.join(names)} "
    label = f"{entry.params['apply']} ({subject}not applied)"
    return entry.model_copy(update={"params": entry.params | {"apply": label}})


def group_results(
    results: Iterable[ScenarioResult], names: list[str]
) -> dict[ParamKey, list[ScenarioResult]]:
    """Group `results` by their values of the configured parameters `names`."""
    groups: dict[ParamKey, list[ScenarioResult]] = {}
    for result in results:
        groups.setdefault(result.make_key(names), []).append(result)
    return groups

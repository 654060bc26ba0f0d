"""A worker's requests and responses."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, model_validator

from memrepro.schema import scripts
from memrepro.schema.changes import ChangeSet, parse_changes
from memrepro.schema.data import Device, FrozenModel, Method, ParameterValue
from memrepro.schema.gpu_spec import GpuSpec
from memrepro.schema.launch import Launch
from memrepro.schema.options import Options
from memrepro.schema.parameters import UnquotedString
from memrepro.schema.record import Record, RecordFields
from memrepro.schema.writes import IsolatedWrites


class Scenario(FrozenModel):
    workload: str
    """A file, or the name of an installed module."""
    launch: Launch = Launch()
    params: dict[str, ParameterValue]
    args: list[str] | None = None
    """A script's arguments, with `{name}` for a parameter. Null for a workload with `setup`."""
    test: Literal["peak", "leak"]
    method: Method
    device: Device
    options: Options
    """Its `gpu` is set only if it runs on the virtual GPU."""
    gpu_spec: GpuSpec | None = None
    """The catalog's entry for `options.gpu`. Only this entry is part of the record's key."""
    inputs: list[str] = []
    """Files and directories that count as read, whether or not Python opens them."""
    unquoted_names: list[str] = []
    """The parameters that are still unparsed command-line text, since their types were unknown."""
    secrets_hmac: str | None = None
    """HMAC of the values of `options.secrets`. It selects a stored record, but not its key."""
    is_trial: bool = False
    """Whether a search needs only its verdict, so that an `oom` gets no holders and no rerun."""
    is_silent: bool = False
    """Whether the workload's output is discarded, because an earlier run has shown it."""
    records_snapshot: bool = False

    @model_validator(mode="before")
    @classmethod
    def _collect_unquoted_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        params = fields["params"]
        names = [name for name in params if isinstance(params[name], UnquotedString)]
        return {"unquoted_names": names} | fields

    @property
    def bindable_params(self) -> dict[str, ParameterValue]:
        """The parameters as `Signature.bind` takes them."""
        unquoted = {name: UnquotedString(self.params[name]) for name in self.unquoted_names}
        return self.params | unquoted

    @property
    def argv(self) -> list[str]:
        """A script's arguments, with the parameters filled in."""
        return scripts.substitute_arguments(
            self.args or [], self.params, self.device, self.options.seed
        )

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.args is not None:
            _ = self.argv
        return self

    def get_seed(self, params: dict[str, ParameterValue]) -> int:
        """The RNG seed: `params["seed"]` if it is an integer, and otherwise `options.seed`."""
        seed_text = str(params.get("seed"))
        return int(seed_text) if seed_text.removeprefix("-").isdecimal() else self.options.seed

    @property
    def changes(self) -> ChangeSet:
        return parse_changes(self.options.apply[0]) if self.options.apply else {}

    @property
    def covers_whole_script(self) -> bool:
        """Whether it predicts a script's whole run, as far as the work budget allows."""
        is_gpu_script = self.gpu_spec is not None and self.args is not None
        return is_gpu_script and self.test == "peak" and not self.options.steps

    @property
    def is_timed(self) -> bool:
        return self.method == "measured" and self.test == "peak"


REUSABLE_REPLY = "reusable"


class Sweep(FrozenModel):
    """Scenarios that differ only in their parameters, and the maximum number of cores for them."""

    scenarios: list[Scenario]
    cores: int = 1
    is_reuse_query: bool = False
    """If set, an idle worker runs nothing. It prints `REUSABLE_REPLY` if it would give these
    scenarios the results of a new worker, and otherwise exits."""


class Outcome(FrozenModel):
    """A record, or the reason that there is none."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    record: Record | None = None
    error: str | None = None
    writes: IsolatedWrites | None = None
    """Set only with `error`. A record has its own."""
    snapshot: bytes | None = None
    """With `records_snapshot`, the pickle for PyTorch's memory viewer."""

    def update_record(self, fields: RecordFields) -> Self:
        assert self.record
        return self.model_copy(update={"record": self.record.model_copy(update=fields)})

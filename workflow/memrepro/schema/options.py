"""How and where scenarios run. The config, the commands and the functions share these."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveInt,
    StringConstraints,
)

from memrepro.schema.changes import DEFAULT_COUNT, NO_CHANGES, format_changes, parse_changes
from memrepro.schema.data import FrozenModel

MAX_RANKS = 16384
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=80, coerce_numbers_to_str=True)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_]\w*$")]


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _wrap_paths(value: object) -> object:
    """Accept one path as well as a list, and `Path` objects as well as strings."""
    paths = value if isinstance(value, list | tuple) else [value]
    return [
        str(Path(path).expanduser()) if path and isinstance(path, str | Path) else path
        for path in paths
    ]


def _check_min_size(size: int) -> int:
    if size < 10**6:
        raise ValueError("expected at least 1 MB, with a unit as in 4GiB")
    return size


def _normalize_change_sets(value: object) -> object:
    """A list is swept. Each of its items is one set of changes, as text or as a list of names."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    texts = (",".join(map(str, item)) if isinstance(item, list) else item for item in items)
    change_sets = (parse_changes(str(text)) for text in texts)
    return list(dict.fromkeys(map(format_changes, change_sets)))


CaseInsensitive = BeforeValidator(_normalize_case)


class Options(FrozenModel):
    """How one scenario is run."""

    steps: PositiveInt | None = None
    """Steps that the peak covers. Default: 3 to 128 by their work, and more if needed."""
    whole_script: bool = False
    """Let a script run to its end, instead of stopping it after the measured steps or, in a
    prediction for a GPU, when its work budget is spent."""
    skip_steps: bool = True
    """Let a prediction for a GPU skip the steps of a script that repeat earlier ones."""
    repeats: Annotated[int, Field(ge=0)] = 5
    """Maximum number of timed steps. Timing ends early once two samples have taken a second."""
    leak_steps: Annotated[int, Field(ge=50, le=1_000_000)] | None = None
    """Steps before a leak test's first check. Default: 300, or 1200 for cheap steps."""
    max_leak_steps: Annotated[int, Field(ge=50, le=1_000_000)] | None = None
    """Steps after which a leak test stops. Default: 1200 to 9600, by the work in a step."""
    threads: Annotated[int, Field(ge=1, le=4096)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    memory_limit: Annotated[ByteSize, AfterValidator(_check_min_size)] | None = None
    """Host memory limit of a scenario. Default: three quarters of the machine's memory."""
    timeout: Annotated[float, Field(gt=0, le=1e7)] = 3600
    """Time limit of a scenario, in seconds."""
    env: dict[VariableName, str | int] = {}
    """Environment variables for the scenario, such as allocator settings."""
    secrets: list[VariableName] = []
    """Environment variables that are forwarded to the scenario. Their values are never stored."""
    writable: Annotated[
        list[Annotated[str, Field(min_length=1)]], BeforeValidator(_wrap_paths)
    ] = []
    """Files and directories that a measurement may really write to. A prediction never does."""
    ranks: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = None
    """The number of processes that train together, each started as `torchrun` would."""
    gpu: Annotated[Name, CaseInsensitive] | None = None
    """The GPU to predict for, by its name in the catalog."""
    gpu_memory: Annotated[ByteSize, AfterValidator(_check_min_size)] | None = None
    """The memory available to torch on that GPU. Default: all of its free memory."""
    apply: Annotated[list[str], BeforeValidator(_normalize_change_sets)] = []
    """Sets of changes to make at run time, as in `checkpointing+bf16`. A scenario has one."""

    def select_changes(self, changes: str | None) -> Self:
        """A copy for the scenario that has `changes`, one item of `apply`."""
        counts, ranks = parse_changes(changes or NO_CHANGES), self.ranks
        if "shard" in counts:
            ranks = counts["shard"] or ranks or DEFAULT_COUNT
        return self.model_copy(update={"apply": [changes] if counts else [], "ranks": ranks})

    def extract_options(self) -> "Options":
        """A copy without the fields that a subclass adds."""
        return Options(**{name: getattr(self, name) for name in Options.model_fields})


class Settings(Options):
    """Where scenarios run."""

    device: Annotated[Literal["auto", "cpu", "cuda"], CaseInsensitive] = "auto"
    image: Annotated[Name, CaseInsensitive] = "cuda13"
    data_url: str | None = None
    """A mirror that holds `mnist/` and `fashion-mnist/`."""

"""The changes of `apply`: their names, their costs, and the source edits that make them."""

from collections.abc import Mapping
from typing import Literal, get_args

from memrepro.errors import format_unknown_name
from memrepro.schema.data import FrozenModel

ChangeName = Literal[
    "expandable_segments",
    "fused_optimizer",
    "bucket_views",
    "frozen_weights",
    "no_cudnn_benchmark",
    "chunked_loss",
    "checkpointing",
    "activation_offload",
    "eval_offload",
    "micro_batches",
    "bf16",
    "optimizer_8bit",
    "shard",
]
Cost = Literal["none", "recomputation", "transfers", "other numerics", "more GPUs"]
"""In increasing order."""
ChangeSet = Mapping[ChangeName, int | None]
"""The requested changes, each with its count if one was given."""

CHANGE_NAMES: tuple[ChangeName, ...] = get_args(ChangeName)
COSTS: tuple[Cost, ...] = get_args(Cost)
CHANGE_COSTS: dict[ChangeName, Cost] = {
    "expandable_segments": "none",
    "fused_optimizer": "none",
    "bucket_views": "none",
    "frozen_weights": "none",
    "no_cudnn_benchmark": "none",
    "chunked_loss": "recomputation",
    "checkpointing": "recomputation",
    "activation_offload": "transfers",
    "eval_offload": "transfers",
    "micro_batches": "other numerics",
    "bf16": "other numerics",
    "optimizer_8bit": "other numerics",
    "shard": "more GPUs",
}
COUNTED_CHANGES: tuple[ChangeName, ...] = ("micro_batches", "shard")
DEFAULT_COUNT = 2
MAX_COUNT = 16384
NO_CHANGES = "none"


class Edit(FrozenModel):
    """One modification of the user's source or command line."""

    action: Literal[
        "insert before",
        "insert after",
        "set arguments",
        "replace",
        "set parameter",
        "add flags",
        "set ranks",
    ]
    code: str
    line: str | None = None
    """`file:line` of the statement or call. For `insert after`, the statement's last line."""
    target: str | None = None
    """The source text of the callee whose arguments are set, or the text that is replaced."""


class ChangeReport(FrozenModel):
    """What became of one requested change."""

    status: Literal["applied", "not applicable", "not reached"]
    """`not reached` if the run failed before the change could take effect."""
    reason: str | None = None
    """Why the status is not `applied`."""
    count: int | None = None
    """The number of micro-batches or ranks."""
    edits: list[Edit] = []
    """What makes the same change without memrepro."""
    note: str | None = None
    """What else the change alters."""


def parse_changes(text: str) -> dict[ChangeName, int | None]:
    """Parse `a,b=4` or `a+b=4`, into the order of `CHANGE_NAMES`. Raise ValueError if invalid."""
    changes: dict[ChangeName, int | None] = {}
    for item in text.lower().replace("+", ",").split(","):
        name, equals, count = (part.strip() for part in item.partition("="))
        if name == NO_CHANGES and not equals:
            continue
        if name not in CHANGE_NAMES:
            raise ValueError(format_unknown_name("change", name, (*CHANGE_NAMES, NO_CHANGES)))
        if equals and name not in COUNTED_CHANGES:
            raise ValueError(f"{name} takes no count; {' and '.join(COUNTED_CHANGES)} do.")
        if equals and not (count.isdecimal() and 2 <= int(count) <= MAX_COUNT):
            raise ValueError(f"{name} takes a count from 2 to {MAX_COUNT}, not {count!r}.")
        value = int(count) if equals else None
        if changes.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, with different counts.")
    return {name: changes[name] for name in CHANGE_NAMES if name in changes}


def format_changes(changes: ChangeSet, separator: str = "+") -> str:
    """The inverse of `parse_changes`."""
    items = (
        f"{name}={changes[name]}" if changes[name] else name
        for name in CHANGE_NAMES
        if name in changes
    )
    return separator.join(items) or NO_CHANGES

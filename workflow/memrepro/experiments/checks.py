"""Parameter checks that the workloads share."""

from typing import get_args


def require_at_least(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")


def require_choice(literal: object, **values: str) -> None:
    """Refuse any value that the `Literal[...]` type does not list."""
    choices = get_args(literal)
    for name, value in values.items():
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

"""A step of nothing but tiny operations, which keeps almost no memory."""

from collections.abc import Callable

import torch


def setup(operations: int = 100_000) -> Callable[[], None]:
    weights = torch.ones(4, requires_grad=True)

    def step() -> None:
        for _ in range(operations):
            weights.exp()

    return step

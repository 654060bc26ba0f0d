"""The smallest scenario: a single allocation."""

from collections.abc import Callable

import torch


def setup(width: int) -> Callable[[], torch.Tensor]:
    return lambda: torch.ones(width, 1000)

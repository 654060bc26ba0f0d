"""A small scenario: one training step of a small network."""

from collections.abc import Callable

import torch


def setup(width: int, batch: int = 32, device: str = "cpu") -> Callable[[], None]:
    layers = torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(batch, 64, device=device)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step

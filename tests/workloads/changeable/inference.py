"""Inference without no_grad, and with no optimizer."""

import torch
from torch import nn


def setup(device: str = "cpu"):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    model = model.to(device)

    def run_step():
        model(torch.ones(4096, 256, device=device))

    return run_step

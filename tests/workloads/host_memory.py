"""Each case uses host memory next to a GPU in one way."""

from collections import deque

import numpy as np
import torch
from torch import nn

WIDTH = 1024
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def build_model(layer_count=4):
    return nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layer_count)])


def move_model(device):
    model = build_model().to(device)
    return lambda: model(torch.empty(WIDTH, device=device))


def convert_model(device):
    """Each float32 weight is freed as it is converted, before the buffer is allocated."""
    model = build_model().half()
    torch.empty(5 * WEIGHT_BYTES, dtype=torch.uint8)
    model.to(device)
    return lambda: None


def pin_weights(device):
    weights = [torch.empty(2**20 + 1, dtype=torch.uint8).pin_memory() for _ in range(3)]
    return lambda: [weight.to(device, non_blocking=True) for weight in weights]


def pin_after_freeing(device):
    np.empty(10**7, np.uint8)
    buffer = torch.empty(3 * 2**20, dtype=torch.uint8, pin_memory=True)
    return lambda: buffer.to(device)


def offload_activations(device):
    inputs = torch.empty(WIDTH, WIDTH, device=device, requires_grad=True)

    def run_step():
        with torch.autograd.graph.save_on_cpu():
            inputs.sin().sin().sin().sum().backward()

    return run_step


def compute_indices(device):
    """The virtual GPU computes these on the host."""
    indices = torch.arange(2**20, device=device)
    return lambda: (indices + 1).flip(0)


def exhaust_device(device):
    staged = np.empty(10**6, np.uint8)
    return lambda: torch.empty(2**20 * len(staged), device=device)


def train(device, after_step=lambda loss: None):
    layer, inputs = nn.Linear(8, 8, bias=False).to(device), torch.ones(8, device=device)
    optimizer = torch.optim.SGD(layer.parameters())

    def run_step():
        optimizer.zero_grad()
        (loss := layer(inputs * (torch.arange(8, device=device) > 2)).sum()).backward()
        optimizer.step()
        after_step(loss)

    return run_step


def leak_graph(device):
    total = torch.zeros((), device=device)
    weight = torch.zeros((), device=device, requires_grad=True)
    return lambda: total.add_(weight).add_(weight)


def leak_copies(device):
    outputs, activation = [], torch.randn(25_000, device=device)
    return lambda: outputs.append(activation.to("cpu", copy=True))


def leak_indices(device):
    indices = []
    return lambda: indices.append(torch.arange(1000, device=device))


def record_events(device):
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profiler.start()
    return train(device, lambda loss: profiler)


def fill_queue(device):
    recent = deque(maxlen=5000)
    return train(device, lambda loss: recent.append(loss.detach().cpu()))


def setup(case: str, device: str = "cuda"):
    return globals()[case](device)

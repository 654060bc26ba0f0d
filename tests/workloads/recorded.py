"""Workloads whose peaks others have recorded on real GPUs. docs/validation.md gives the sources."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

CONVOLUTIONS = [(32, 7, 2), (64, 5, 1), (128, 3, 2), (256, 1, 1), (256, 3, 2), (512, 1, 1)]


def setup(case: str, size: int, batch: int, device: str):
    return globals()[case](size, batch, device)


def prepare_classifier(size, batch, device):
    torch.backends.cudnn.allow_tf32 = False
    layers, channels = [], 3
    for width, kernel, stride in CONVOLUTIONS:
        layers += nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False), nn.ReLU(True)
        channels = width
    layers.insert(2, nn.MaxPool2d(3, 2, 1))
    layers += nn.AvgPool2d(size // 16, 1), nn.Flatten()
    layers += nn.Linear(512, 256), nn.ReLU(True), nn.Linear(256, 100)
    model = nn.Sequential(*layers).to(device).eval()
    images = torch.randn(batch, 3, size, size, device=device)
    return torch.inference_mode()(lambda: model(images))


def prepare_attention(size, batch, device):
    def create_random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    create_random(8, 8) @ create_random(
        8, 8
    )  # the source warms up with a matmul, which leaves cuBLAS's workspace
    shape = batch, size, 12, 64
    inputs, gradient = (
        [create_random(*shape).requires_grad_() for _ in "qkv"],
        create_random(*shape),
    )
    # It also holds keys and values packed together, and the buffer of Triton's timer.
    unused = create_random(2, *shape), create_random(2**27)

    def step(retained=unused):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            outputs = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs))
        outputs.transpose(1, 2).contiguous().backward(gradient)

    return step

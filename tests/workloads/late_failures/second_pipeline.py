"""Validation loads a second copy of the frozen pipeline, and does not reuse the first.

Source: https://github.com/huggingface/diffusers/issues/11225
GPU: a100-80gb
Expected: oom after step 500. A pipeline has 22 weights of 32,768 ** 2 * 2 bytes, or 47.2 GB.
"""

import torch
from torch import nn

WIDTH = 32_768
OPTIONS = {"device": "cuda", "dtype": torch.bfloat16}


def load_pipeline():
    layers = [nn.Linear(WIDTH, WIDTH, bias=False, **OPTIONS) for _ in range(22)]
    return nn.Sequential(*layers).requires_grad_(False)


@torch.no_grad()
def log_samples(control):
    sampler, latents = load_pipeline(), torch.randn(64, WIDTH, **OPTIONS)
    for _ in range(20):
        latents = sampler(latents + control(latents))
    return latents.cpu()


pipeline = load_pipeline()
control = nn.Sequential(nn.Linear(WIDTH, 256, **OPTIONS), nn.Linear(256, WIDTH, **OPTIONS))
optimizer = torch.optim.AdamW(control.parameters(), lr=1e-5)
for step in range(1, 15_001):
    noise = torch.randn(64, WIDTH, **OPTIONS)
    nn.functional.mse_loss(pipeline(noise + control(noise)), noise).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 500 == 0:
        log_samples(control)

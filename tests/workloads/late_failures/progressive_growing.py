"""The training batch shrinks as the resolution doubles, and the batch of preview images does not.

Source: https://github.com/nashory/pggan-pytorch/issues/16
GPU: t4
Expected: oom after step 7000, in the preview at 256 pixels. Its feature map is
512 * 64 * 256 ** 2 * 4 = 8.6 GB, and a convolution needs two. At 128 pixels each is 2.1 GB.
"""

import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(128, 64 * 4 * 4)
        self.refine = nn.Sequential(nn.Conv2d(64, 64, 1), nn.LeakyReLU(0.2), nn.Conv2d(64, 3, 1))

    def forward(self, latents, resolution):
        features = self.project(latents).view(-1, 64, 4, 4)
        return self.refine(nn.functional.interpolate(features, size=resolution))


generator = Generator().cuda()
optimizer = torch.optim.Adam(generator.parameters(), betas=(0.0, 0.99))
preview_latents = torch.randn(2048 // 4, 128, device="cuda")
for resolution in (4, 8, 16, 32, 64, 128, 256, 512):
    for _ in range(1000):
        latents = torch.randn(2048 // resolution, 128, device="cuda")
        optimizer.zero_grad()
        generator(latents, resolution).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        print(resolution, generator(preview_latents, resolution).shape)

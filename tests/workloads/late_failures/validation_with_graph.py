"""Validation without `no_grad` holds one batch's graph while it builds the next.

Source: https://github.com/sgrvinod/a-PyTorch-Tutorial-to-Image-Captioning/issues/57
GPU: rtx3060
Expected: oom after step 1180, the first epoch. An activation is 196,608 * 1024 * 4 = 805 MB, and a
graph saves 9. Training needs about 12 (9.7 GB); two graphs are 14.5 GB.
"""

import torch
from torch import nn

layers = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
decoder = nn.Sequential(*layers).cuda()
optimizer = torch.optim.Adam(decoder.parameters(), lr=4e-4)


def load_batches(count):
    for _ in range(count):
        yield torch.randn(96, 2048, 1024, device="cuda")


def train_epoch():
    decoder.train()
    for features in load_batches(1180):
        loss = decoder(features).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def validate():
    decoder.eval()
    total = 0.0
    for features in load_batches(52):
        scores = decoder(features)
        total += scores.mean().item()
    return total / 52


for epoch in range(20):
    train_epoch()
    print(epoch, validate())

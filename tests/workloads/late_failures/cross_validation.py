"""Each fold's result keeps its predictions on the GPU.

Source: https://github.com/deepset-ai/FARM/issues/544
GPU: t4
Expected: oom after step 6000, in the fourth fold's evaluation. A fold's predictions are
32 * 8192 * 4096 * 4 = 4.29 GB. Three leave 2.6 GB, and training needs less than 1 GB.
"""

import torch
from torch import nn


def train_fold():
    model = nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 4096)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
    scaler = torch.amp.GradScaler()
    for _ in range(1500):
        inputs, labels = torch.randn(64, 768).cuda(), torch.randint(4096, (64,)).cuda()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def evaluate_fold(model):
    model.eval()
    return {"predictions": [model(torch.randn(8192, 768, device="cuda")) for _ in range(32)]}


results = [evaluate_fold(train_fold()) for _ in range(5)]

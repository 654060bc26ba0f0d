"""An ordinary training script: train.py STEPS."""

import sys

import torch
from torch import nn

layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 1000))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[1])):
    ids = torch.randint(1000, (16, 32))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()

"""Trains a transformer encoder of 350 million parameters, in a way that a 24 GB GPU cannot hold."""

import torch
from torch import nn

layer = nn.TransformerEncoderLayer(d_model=1024, nhead=16, dim_feedforward=4096, batch_first=True)
model = nn.TransformerEncoder(layer, num_layers=28).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    features = torch.randn(16, 1024, 1024, device="cuda")
    optimizer.zero_grad()
    model(features).square().mean().backward()
    optimizer.step()

"""Two training steps of a compiled Transformer: compiled.py DEVICE."""

import sys

import torch
from torch import nn

device = sys.argv[1]
layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, norm_first=True)
encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000)).to(device)
optimizer, compiled_model = torch.optim.AdamW(model.parameters()), torch.compile(model)
for _ in range(2):
    ids = torch.randint(1000, (4, 64), device=device)
    optimizer.zero_grad()
    nn.functional.cross_entropy(compiled_model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()

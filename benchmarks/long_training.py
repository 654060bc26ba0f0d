"""Like steps of a six-layer Transformer, with one large evaluation near the end."""

import sys

import torch
from torch import nn

WORD_COUNT, WIDTH = 8000, 512
step_count = int(sys.argv[1])
model = nn.Sequential(
    nn.Embedding(WORD_COUNT, WIDTH),
    nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True), 6),
    nn.Linear(WIDTH, WORD_COUNT),
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(step_count):
    tokens = torch.randint(WORD_COUNT, (16, 128), device="cuda")
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == step_count - 20:
        with torch.no_grad():
            model(torch.randint(WORD_COUNT, (512, 256), device="cuda")).softmax(-1)

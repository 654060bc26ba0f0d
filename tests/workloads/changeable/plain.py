"""A language model in a plain loop. Its arguments are the device, the batch size and a variant."""

import sys

import torch
from torch import nn
from torch.nn import functional

device, batch_size, variant = sys.argv[1], int(sys.argv[2]), sys.argv[3]
width, length = (256, 128) if device == "cuda" else (16, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        normalization = nn.BatchNorm1d(length) if variant == "batch_norm" else nn.Identity()
        self.layers = nn.Sequential(
            nn.Linear(width, 4 * width), normalization, nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        return hidden + functional.dropout(
            self.layers(hidden), 0 if variant == "no_dropout" else 0.2
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8 * width, width)
        self.head = nn.Linear(width, 8 * width, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, token_ids):
        hidden = self.embedding(token_ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def build_flat_model():
    layers = [nn.Embedding(8 * width, width)]
    for _ in range(6):
        layers += [nn.Linear(width, width), nn.ReLU(inplace=True), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(width, 8 * width))


model = (build_flat_model() if variant == "flat" else Model()).to(device)
if variant == "ddp":
    torch.distributed.init_process_group()
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
rows = torch.arange(48 * (length + 1)).view(48, -1) * 7 % (8 * width)
for batch in rows.split(batch_size):
    token_ids, targets = batch[:, :-1].to(device), batch[:, 1:].clone()
    targets[:, 0] = -100
    optimizer.zero_grad()
    loss = functional.cross_entropy(model(token_ids).flatten(0, 1), targets.flatten().to(device))
    loss.backward()
    optimizer.step()

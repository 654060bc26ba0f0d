"""Long training scripts. The first argument selects what happens late in the run."""

import itertools
import sys

import torch
from torch import nn

case = sys.argv[1]
WIDTH = 1024


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(16)))
        self.call_count = 0

    def forward(self, features, mask):
        if case == "counter":
            self.call_count += 1
        if self.call_count == 40 or not mask.all():
            torch.empty(2**34, device="cuda")
        return self.layers(features)


def save_model():
    torch.save(model.state_dict(), "model.pt")


model = Model().cuda()
optimizer = torch.optim.Adam(model.parameters())
kept = []
for step in itertools.count(1):
    row_count = 64
    if case == "lengths":
        row_count = 4000 if step == 330 else 1 + step * 7919 % 2003
    torch.empty(2**23).cuda()  # its bytes count as work, so a short run is like a long one
    mask = torch.tensor([True, case != "mask" or step != 150], device="cuda")
    features = torch.empty(row_count, WIDTH, device="cuda")
    optimizer.zero_grad()
    model(features, mask).sum().backward()
    optimizer.step()
    if case == "endless":
        kept.append(features)
    elif step == (50 if case == "counter" else 350):
        break
    if case == "step_count" and optimizer.state[model.layers[0].bias]["step"] == 200:
        torch.empty(2**34, device="cuda")
save_model()

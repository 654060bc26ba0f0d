"""A training script whose shapes, schedule and late phases follow from the seed in its argument."""

import contextlib
import random
import sys

import torch
from torch import nn

WIDTH = 512
choices = random.Random(int(sys.argv[1]))
batch_count = choices.randint(420, 560)
rows = choices.choice([[4096], [4096], [1024, 6000], [3000, 700, 9000]])
accumulation = choices.choice([1, 1, 2, 4])
zeroes_first, clips, uses_autocast, keeps_outputs = (choices.random() < 0.4 for _ in range(4))
evaluation_interval = choices.choice([None, 60, 150])
late_events = {
    event: choices.randint(330, batch_count - 5)
    for event in choices.sample(
        ["long batch", "critic", "unfreeze", "wide", "keep", "average", "empty cache", "oom"], 3
    )
}
repeat_count = 1


def has_started(event):
    return index >= late_events.get(event, batch_count)


def build_layers(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(count)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = build_layers(2).requires_grad_(False), build_layers(8)

    def forward(self, features):
        hidden = self.stem(features)
        for _ in range(repeat_count):
            hidden = self.body(hidden)
        return {"output": hidden, "mean": hidden.mean(0)}


@torch.no_grad()
def evaluate():
    model.eval()
    outputs = [model(torch.randn(8192, WIDTH, device="cuda"))["mean"] for _ in range(4)]
    model.train()
    return torch.stack(outputs).sum().item()


model, critic = Model().cuda(), build_layers(3).cuda()
optimizer = choices.choice([torch.optim.AdamW, torch.optim.SGD])(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
recent_losses, kept = [], []
for index in range(batch_count):
    row_count = 40_000 if index == late_events.get("long batch") else rows[index % len(rows)]
    model.stem.requires_grad_(has_started("unfreeze"))
    repeat_count = 1 + has_started("wide")
    features = torch.randn(row_count, WIDTH).cuda() if row_count < 800 else None
    if features is None:
        features = torch.randn(row_count, WIDTH, device="cuda")
    with torch.autocast("cuda", torch.float16) if uses_autocast else contextlib.nullcontext():
        output = model(features)["output"]
        loss = nn.functional.mse_loss(output, features)
        if has_started("critic"):
            loss = loss + critic(output).mean()
    if zeroes_first and index % accumulation == 0:
        optimizer.zero_grad()
    loss.backward()
    if (index + 1) % accumulation == 0:
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if not zeroes_first:
            model.zero_grad()
    if keeps_outputs:
        recent_losses = [*recent_losses[-2:], loss.detach()]
    if has_started("keep"):
        kept.append(output.detach())
    if index == late_events.get("average"):
        average = [parameter.detach().clone() for parameter in model.parameters()]
    if has_started("empty cache") and index % 7 == 0:
        torch.cuda.empty_cache()
    if index == late_events.get("oom"):
        torch.empty(2**34, device="cuda")
    if evaluation_interval and (index + 1) % evaluation_interval == 0:
        evaluate()

"""Each training step returns its batch, and all outputs are kept for a hook at the epoch's end.

Source: https://github.com/Lightning-AI/pytorch-lightning/issues/15514
GPU: t4
Expected: oom after step 916, give or take 5. A batch is 512 * 8192 * 4 = 16 MiB, and 923 such
blocks fit. The weight, its gradient, its momentum and the workspaces take about 7.
"""

import torch
from torch import nn

model = nn.Linear(8192, 512).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def run_training_step(batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return {"loss": loss.detach(), "batch": batch}


for epoch in range(3):
    outputs = []
    for _ in range(5000):
        outputs.append(run_training_step(torch.randn(512, 8192, device="cuda")))
    print(epoch, torch.stack([output["loss"] for output in outputs]).mean().item())

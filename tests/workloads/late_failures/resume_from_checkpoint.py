"""A checkpoint that was loaded onto the GPU stays there after `load_state_dict`.

Source: https://github.com/karpathy/nanoGPT/pull/236
GPU: t4
Expected: oom after step 2000, on resuming. Every large tensor is 8192 * 8192 * 4 = 268 MB, and 57
fit. Training needs 55: 4 weights, the input, 48 activations and 2 gradients. The checkpoint adds 4.
"""

import torch
from torch import nn


class LoopedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8192, 8192, bias=False) for _ in range(4))

    def forward(self, hidden):
        for index in range(48):
            hidden = self.layers[index % 4](hidden).relu()
        return hidden.mean()


def run_job(last_iteration, resume_path=None):
    model, first_iteration = LoopedNetwork().cuda(), 0
    if resume_path:
        checkpoint = torch.load(resume_path, map_location="cuda")
        model.load_state_dict(checkpoint["model"])
        first_iteration = checkpoint["iteration"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(first_iteration, last_iteration):
        model(torch.randn(8192, 8192, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "iteration": last_iteration}, "last.pt")


run_job(2000)
run_job(5000, resume_path="last.pt")

"""Saving an adapter calls `state_dict`, in which each 8-bit layer copies its weight on the GPU.

Source: https://github.com/rhulha/lora/issues/1, and https://github.com/huggingface/peft/issues/335
GPU: rtx3060
Expected: oom after step 200, the last. The 26 weights of 16,384 ** 2 bytes are 6.98 GB, and
training adds one in float16 (537 MB). With their copies they are 14.0 GB.
"""

import torch
from torch import nn

WIDTH = 16_384


class QuantizedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("tiles", torch.zeros(WIDTH, WIDTH, dtype=torch.int8, device="cuda"))

    def forward(self, hidden):
        return hidden @ self.tiles.half()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"] = self.tiles.t().contiguous()


model = nn.ModuleDict(
    {
        "base": nn.Sequential(*[QuantizedLinear() for _ in range(26)]),
        "adapter": nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)).cuda(),
    }
)
optimizer = torch.optim.AdamW(model["adapter"].parameters())
for _ in range(200):
    for _ in range(4):
        features = model["base"](torch.randn(256, WIDTH, dtype=torch.half, device="cuda"))
        (model["adapter"](features.float()).square().mean() / 4).backward()
    optimizer.step()
    optimizer.zero_grad()

state = model.state_dict()
torch.save({name: state[name] for name in state if name.startswith("adapter")}, "adapter.pt")

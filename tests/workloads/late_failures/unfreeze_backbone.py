"""Fine-tuning fits while the backbone is frozen, and not afterwards.

Source: https://github.com/TannerGilbert/Tutorials/issues/15
GPU: t4
Expected: oom after step 3000, five epochs. An activation is 262,144 * 1024 * 4 = 1.07 GB. The
frozen backbone needs 4 at a time, and the unfrozen one saves 17 (18.3 GB).
"""

import torch
from torch import nn

blocks = [nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(16)]
backbone = nn.Sequential(*blocks).requires_grad_(False)
model = nn.Sequential(backbone, nn.Linear(1024, 32)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, epochs=12, steps_per_epoch=600)

for epoch in range(12):
    if epoch == 5:
        backbone.requires_grad_(True)
    for _ in range(600):
        pixels = torch.randn(262_144, 1024, device="cuda")
        labels = torch.zeros(262_144, dtype=torch.long, device="cuda")
        loss = nn.functional.cross_entropy(model(pixels), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"epoch {epoch}: {loss.item():.3f}")

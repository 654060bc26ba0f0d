"""One convolution under `cudnn.benchmark`."""

import torch

torch.backends.cudnn.benchmark = True
model = torch.nn.Conv2d(64, 64, 3).cuda()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.ones(32, 64, 64, 64, device="cuda")).sum().backward()
    optimizer.step()

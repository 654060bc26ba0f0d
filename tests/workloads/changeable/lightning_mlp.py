"""A Lightning loop over a multilayer perceptron."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            *(layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.GELU()))
        )

    def training_step(self, batch):
        return self.network(batch.expand(-1, 512, -1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = DataLoader(torch.ones(32, 1, 256), batch_size=16)
trainer = lightning.Trainer(max_epochs=1, barebones=True)
trainer.fit(Regressor(), loader)

"""Trainer collects 34.4 GB of logits in an evaluation: 64 batches of 8 x 512 x 32768 floats."""

import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Embedding):
    def forward(self, input_ids):
        return {"logits": super().forward(input_ids)}


arguments = TrainingArguments(tempfile.mkdtemp(), disable_tqdm=True)
dataset = [{"input_ids": torch.zeros(512, dtype=torch.long)}] * 512
predictions = Trainer(Model(2, 32768), arguments).predict(dataset).predictions
assert predictions.shape == (512, 512, 32768)

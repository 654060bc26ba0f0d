"""A small Llama. Its arguments are the device, and `trainer`, `train` or `eval` for the loop."""

import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

device, loop = sys.argv[1:]
width, length = (256, 128) if device == "cuda" else (16, 8)
config = LlamaConfig(
    hidden_size=width,
    intermediate_size=4 * width,
    num_hidden_layers=3,
    num_attention_heads=2,
    vocab_size=8 * width,
    attention_dropout=0.2,
)
model = LlamaForCausalLM(config).to(device).train(loop != "eval")
rows = torch.arange(32 * length).view(32, -1) * 7 % config.vocab_size
if loop == "trainer":
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=16,
        num_train_epochs=1,
        optim="adamw_torch",
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=dataset).train()
else:
    optimizer = torch.optim.AdamW(model.parameters())
    for token_ids in rows.to(device).split(16):
        optimizer.zero_grad()
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()

"""Greedy decoding with a 134M Llama: generate.py TOKEN_COUNT."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    hidden_size=768, intermediate_size=2064, num_hidden_layers=12, num_attention_heads=6
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval()
ids, token_count = torch.full((8, 32), 5, device="cuda"), int(sys.argv[1])
output_ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=token_count)
assert output_ids.shape == (8, 32 + token_count)

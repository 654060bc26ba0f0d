"""LoRA in fp16, as others have recorded it on a real T4. docs/validation.md gives the source."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

# Of SmolLM2: the width, the MLP's width, and the counts of layers, query heads and key heads.
SHAPES = {
    "135M": (576, 1536, 30, 9, 3),
    "360M": (960, 2560, 32, 15, 5),
}


def create_config(size):
    width, mlp_width, layer_count, head_count, key_head_count = SHAPES[size]
    return LlamaConfig(
        vocab_size=49152,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=key_head_count,
        tie_word_embeddings=True,
        use_cache=False,
    )


def create_model(size, device):
    options = {"dtype": torch.float16, "attn_implementation": "eager"}
    base = AutoModelForCausalLM.from_config(create_config(size), **options).to(device)
    return get_peft_model(base, LoraConfig(r=32, target_modules=r".*\.[qkvo]_proj"))


def setup(size: str, batch: int, length: int, device: str):
    model = create_model(size, device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids = torch.randint(1000, (batch, length), device=device)

    def run_step():
        optimizer.zero_grad()
        result = model(input_ids=ids, labels=ids)  # the source keeps the logits to the step's end
        result.loss.backward()
        optimizer.step()

    return run_step

"""The error in allocated bytes against real GPUs, beside torch-preflight and accelerate.

docs/validation.md gives the sources. The peers are imported on use, as they load torch into the
process that runs every other section.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rows import Row
from support import WORKLOADS, collect_records, format_sweep

from memrepro.common.units import MIB

GIB = 1024 * MIB
# The recorded versions of torch keep cuBLAS's workspaces, and their runs had no kernels of the hub.
OPTIONS = "--steps=2", "--env=TORCH_CUBLAS_WORKSPACE_CACHE=1", "--env=USE_HUB_KERNELS=NO"
EXPANDABLE_SEGMENTS = "--env=PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
TRAINING, LORA = WORKLOADS / "recorded_training.py", WORKLOADS / "recorded_lora.py"
RESNET_GIB = {8: 1.016, 64: 5.508, 256: 20.993}
LORA_BYTES = {
    ("135M", 2, 512): 1_077_196_288,
    ("360M", 1, 4096): 5_146_947_584,
}


def benchmark_peer_errors(_: Path) -> Iterator[Row]:
    yield from compare_resnets()
    yield compare_sharded_gpt()
    yield from compare_lora()
    yield compare_lstm()


def compare_resnets() -> Iterator[Row]:
    import recorded_training
    from torch_preflight.vram import resolve_profile

    profile = resolve_profile("resnet50")
    accelerate_bytes = estimate_with_accelerate(recorded_training.create_resnet50())
    sizes = predict_allocated_bytes(
        TRAINING, "--gpu=l40s", "case=resnet50", format_sweep("size", RESNET_GIB)
    )
    for (batch, real_gib), size in zip(RESNET_GIB.items(), sizes, strict=True):
        preflight_bytes = estimate_with_preflight(profile, batch_size=batch, image_size=224)
        description = f"ResNet-50, batch {batch}"
        yield format_errors(description, real_gib * GIB, size, preflight_bytes, accelerate_bytes)


def compare_sharded_gpt() -> Row:
    """accelerate's estimate has no sharding."""
    import recorded_training
    import torch
    from torch_preflight.vram import PrecisionMode, Sharding

    with torch.device("meta"):
        model = recorded_training.Gpt(2048)
    config = {"n_layer": 24, "n_embd": 2048, "n_head": 16, "vocab_size": 2**15}
    config |= {"model_type": "gpt2", "tie_word_embeddings": False}
    preflight_bytes = estimate_with_preflight(
        describe_transformer(model, config | {"architectures": ["GPT2LMHeadModel"]}),
        batch_size=4,
        seq_len=1024,
        precision=PrecisionMode.AMP,
        flash_attention=True,
        world_size=2,
        sharding=Sharding.ZERO3,
    )
    arguments = "--gpu=h100", "case=sharded_gpt", "size=4", "--ranks=2", EXPANDABLE_SEGMENTS
    [size] = predict_allocated_bytes(TRAINING, *arguments)
    return format_errors("a GPT under FSDP2", 15.62 * GIB, size, preflight_bytes, None)


def compare_lora() -> Iterator[Row]:
    """accelerate's estimate has no frozen parameters."""
    import recorded_lora
    import torch
    from torch_preflight.vram import PrecisionMode

    for (name, batch, length), real_bytes in LORA_BYTES.items():
        with torch.device("meta"):
            model = recorded_lora.create_model(name, "meta")
        config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
        preflight_bytes = estimate_with_preflight(
            describe_transformer(model, config),
            batch_size=batch,
            seq_len=length,
            precision=PrecisionMode.PURE_FP16,
            gradient_checkpointing=True,
        )
        arguments = "--gpu=t4", f"size={name}", f"batch={batch}", f"length={length}"
        [size] = predict_allocated_bytes(LORA, *arguments)
        description = f"LoRA on {name}, {batch} × {length} tokens"
        yield format_errors(description, real_bytes, size, preflight_bytes, None)


def compare_lstm() -> Row:
    """torch-preflight passes a model only token ids or images."""
    import torch

    [size] = predict_allocated_bytes(TRAINING, "--gpu=a100-80gb", "case=lstm", "size=128")
    accelerate_bytes = estimate_with_accelerate(torch.nn.LSTM(9, 128, 4))
    return format_errors("an LSTM, hidden size 128", 3.060 * GIB, size, None, accelerate_bytes)


def predict_allocated_bytes(workload: Path, *arguments: str) -> list[int]:
    records = collect_records("predict", workload, *arguments, *OPTIONS)
    return [record["cuda"]["allocated_peak_bytes"] for record in records]


def describe_transformer(model: Any, config: dict[str, Any]) -> Any:
    """Return torch-preflight's profile of `config`, with the parameter counts of `model`."""
    from torch_preflight.vram import Confidence, ModelProfile
    from torch_preflight.vram.providers import hub, meta

    parameter_count, trainable_count, _ = meta.measure_parameters(model)
    return ModelProfile(
        name=config["model_type"],
        param_count=parameter_count,
        trainable_params=trainable_count,
        source="hub",
        confidence=Confidence.HIGH,
        shape=hub.shape_from_config(config),
    )


def estimate_with_preflight(profile: Any, **settings: Any) -> int:
    """Its terms for the context and for fragmentation are not allocated bytes."""
    from torch_preflight.vram import RunConfig, estimate_config

    terms = estimate_config(profile, RunConfig(**settings)).breakdown
    assert terms.activations, f"torch-preflight estimated no activations for {profile.name}"
    return terms.total - terms.cuda_context - terms.fragmentation


def estimate_with_accelerate(model: Any) -> int:
    """Return what `accelerate estimate-memory` prints for training, had the hub this `model`."""
    from accelerate.commands.estimate import estimate_training_usage
    from accelerate.utils import calculate_maximum_sizes

    model_bytes, _ = calculate_maximum_sizes(model)
    return max(estimate_training_usage(model_bytes, "float32").values())


def format_errors(
    description: str,
    real_bytes: float,
    predicted_bytes: int,
    preflight_bytes: int | None,
    accelerate_bytes: int | None,
) -> Row:
    def format_error(size_bytes: int) -> str:
        return f"{size_bytes / real_bytes - 1:+z.2%}".replace("-", "−")

    peers = {"torch-preflight": preflight_bytes, "accelerate": accelerate_bytes}
    errors = [f"{peer} {format_error(size)}" for peer, size in peers.items() if size is not None]
    return Row(description, format_error(predicted_bytes), ", ".join(errors))

"""transformers on the virtual GPU. The images lack some libraries, so this Python runs it."""

import json
import site
import subprocess
import venv

import pytest
from gpu_runs import ON_GPU
from support import run_cli, write_file

LLAMA = """
import resource
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

original_attention = F.scaled_dot_product_attention

def check_attention(*args, attn_mask=None, is_causal=False, **kwargs):
    assert (attn_mask is None) == is_causal == (not PADDED)
    return original_attention(*args, attn_mask=attn_mask, is_causal=is_causal, **kwargs)

def setup(device, padded: bool):
    globals()["PADDED"], F.scaled_dot_product_attention = padded, check_attention
    config = LlamaConfig(use_cache=False, max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(config.vocab_size, (1, 1024), device=device)
    mask = torch.ones_like(ids)
    mask[:, :5] = not padded

    def step():
        optimizer.zero_grad()
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        optimizer.step()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2e6  # kB

    return step
"""
PRETRAINED = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

def setup(device, directory: str):
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2)).save_pretrained(directory)
    model = GPT2LMHeadModel.from_pretrained(directory, device_map=device).train()
    ids = torch.arange(32, device=device)[None]
    return lambda: model(input_ids=ids, labels=ids).loss.backward()
"""


def collect_predictions(file, *arguments):
    result = run_cli("predict", file, *arguments, "--gpu=a100-80gb", "--image=none", "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_7b_llama_builds_a_mask_only_for_padding_and_takes_no_host_memory(tmp_path):
    weights = 2 * (2 * 32000 * 4096 + 32 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 4096)
    for record in collect_predictions(
        write_file(tmp_path / "llama.py", LLAMA), "padded=false,true", "--steps=2"
    ):
        parts = record["attribution"]["parts"]
        assert (parts["parameters"], parts["optimizer"]) == (weights, 2 * weights)
        # The optimizer step holds weights, gradients, two moments and the root of the second.
        assert record["peak_bytes"] == pytest.approx(5 * weights, rel=0.001)
        assert record["caveats"] == []


def test_a_pretrained_model(tmp_path):
    file = write_file(tmp_path / "pretrained.py", PRETRAINED)
    [record] = collect_predictions(file, f"directory={tmp_path / 'model'}", "--steps=1")
    weights = 4 * ((50257 + 1024) * 64 + 12 * 64**2 + 15 * 64)
    assert record["attribution"]["parts"]["parameters"] == weights
    assert [caveat["kind"] for caveat in record["caveats"]] == ["other kernels"]


@pytest.mark.parametrize("effect", ["variable", "module"])
def test_what_a_workload_does_before_it_imports_transformers_takes_effect(tmp_path, effect):
    preamble = {
        "variable": 'import os; os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "77"\n'
        "from transformers.utils.hub import constants; SIZE = constants.HF_HUB_DOWNLOAD_TIMEOUT",
        "module": "import transformers.utils; from accelerate import SIZE",
    }[effect]
    if effect == "module":
        write_file(tmp_path / "accelerate.py", "SIZE = 77\n")
    body = "import torch\ndef setup(device): return lambda: torch.empty(SIZE, device=device)\n"
    [record] = collect_predictions(
        write_file(tmp_path / "w.py", f"{preamble}\n{body}"), "--steps=1"
    )
    assert record["peak_bytes"] == 4 * 77


def test_torch_is_no_part_of_the_workload_in_an_environment_layered_on_another(tmp_path):
    venv.create(tmp_path / "layer")
    [packages] = tmp_path.glob("layer/lib/*/site-packages")
    write_file(
        packages / "below.pth", f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
    )
    command = [tmp_path / "layer/bin/python", "-c", "from memrepro.cli.main import main; main()"]
    arguments = (
        "predict",
        ON_GPU,
        "case=compute_gradient",
        "--gpu=t4",
        "--image=none",
        "--steps=1",
        "--json",
    )
    record = json.loads(subprocess.check_output([*command, *arguments]))
    assert all(ON_GPU.name in line["where"] for line in record["attribution"]["lines"])


def test_flash_attention_2_needs_no_package(tmp_path):
    source = """
        import torch
        from transformers import AutoModel, LlamaConfig

        def setup(device, attention: str, padding: int):
            config = LlamaConfig(
                hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
            )
            model = AutoModel.from_config(config, attn_implementation=attention, dtype="bfloat16")
            model.to(device)
            mask = (torch.arange(8192, device=device) >= padding).long()[None]
            return lambda: model(mask, attention_mask=mask)[0].sum().backward()
    """
    workload = write_file(tmp_path / "flash.py", source)
    sweep = "attention=flash_attention_2,sdpa", "padding=0,100", "--steps=1"
    flash, padded_flash, sdpa, padded_sdpa = collect_predictions(workload, *sweep)
    assert flash["peak_bytes"] == pytest.approx(sdpa["peak_bytes"], rel=0.05)
    # With padding, SDPA keeps a bfloat16 mask, and FlashAttention drops the padded tokens.
    assert padded_flash["peak_bytes"] + 2 * 8192**2 < padded_sdpa["peak_bytes"]
    for record in (flash, padded_flash):
        assert [caveat["kind"] for caveat in record["caveats"]] == ["other kernels"]
        assert record["cuda"]["fit"] == "fits"

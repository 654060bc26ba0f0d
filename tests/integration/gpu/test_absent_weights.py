"""Pretrained models are predicted from a hub's headers or from a config, without their weights."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from gpu_runs import MIB, run_on_gpu
from safetensors.numpy import save
from support import collect_records, format_sweep, write_file

COMMIT, WIDTH = "c" * 40, 64
SMALL_VOCABULARY, LARGE_VOCABULARY = 2**14, 2**24
LAYER_SHAPES = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
PRETRAINED = """
import torch
from transformers import AutoModelForCausalLM

def setup(device, name: str):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    return lambda: optimizer
"""
HOST_TENSORS = """
import os, torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

def setup(device):
    stored = load_file(hf_hub_download("lab/settings", "model.safetensors"))
    assert stored["settings"].tolist() == [3, 1, 4]
    if stored["weight"][0, 0] == 0:
        raise ValueError("a placeholder's zeros must not decide a branch")

    layers = [torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(2)]
    assert sum({layer.weight.data_ptr(): 1 for layer in layers}.values()) == 2
    layers[0].load_state_dict(layers[1].state_dict())
    merged = torch.stack([layer.weight.detach().t().contiguous() for layer in layers])
    state = {"weight": merged.to(device), "ids": torch.arange(3, device=device)}
    save_file(state, "state.safetensors")
    torch.save(state, "state.pt")
    for path in ("state.safetensors", "state.pt"):
        assert os.stat(path).st_size > 2**31 and os.stat(path).st_blocks * 512 < 2**20
    assert load_file("state.safetensors", device)["ids"].tolist() == [0, 1, 2]
    assert torch.load("state.pt", mmap=True, map_location="cpu")["ids"].tolist() == [0, 1, 2]

    source = torch.ones(1024, 512)
    copy = torch.cat([source, source * 2]).t().contiguous()
    source.mul_(5)
    assert (copy[0, 0].item(), copy[0, -1].item()) == (1, 2)
    return lambda: state
"""


def create_config(vocabulary_size):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": vocabulary_size}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"model_type": "llama", "tie_word_embeddings": True, "dtype": "float16"}
    return json.dumps(sizes | counts | options)


def list_shapes(vocabulary_size):
    shapes = {f"layers.0.{name}": shape for name, shape in LAYER_SHAPES.items()}
    shapes |= {"embed_tokens": (vocabulary_size, WIDTH), "norm": (WIDTH,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def count_parameter_bytes(vocabulary_size):
    return 4 * sum(np.prod(shape) for shape in list_shapes(vocabulary_size).values())


def create_repositories():
    config = {"config.json": create_config(SMALL_VOCABULARY).encode()}
    arrays = {
        name: np.ones(shape, np.float16) for name, shape in list_shapes(SMALL_VOCABULARY).items()
    }
    files = {name: f"model-{'embed' in name}.safetensors" for name in arrays}
    shards = {
        file: save({name: arrays[name] for name in arrays if files[name] == file})
        for file in set(files.values())
    }
    index = json.dumps({"metadata": {}, "weight_map": files}).encode()
    settings = {"settings": np.array([3, 1, 4], np.uint8), "weight": np.ones((99, 9), np.float32)}
    return {
        "single": config | {"model.safetensors": save(arrays)},
        "sharded": config | shards | {"model.safetensors.index.json": index},
        "pickled": config | {"pytorch_model.bin": bytes(2 * MIB)},
        "settings": {"model.safetensors": save(settings)},
    }


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        match = re.match(r"(/api/models)?/lab/(\w+)/?(\w*)/?\w*/?([^?]*)", self.path)
        files = self.server.repositories[match[2]] if match else {}
        body = match and files.get(match[4])
        if match and match[3] == "tree":
            entries = [{"path": name, "size": len(files[name])} for name in files]
            body = json.dumps([entry | {"type": "file", "oid": "0"} for entry in entries]).encode()
        elif match and match[1]:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": match[2], "sha": COMMIT, "siblings": siblings}).encode()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body or b"").hexdigest()}
        if body is None:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        elif bounds := re.findall(r"\d+", self.headers.get("Range", "")):
            status, body = 206, body[int(bounds[0]) : int(bounds[1]) + 1]
        else:
            status = 200
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.sent_bytes += self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.repositories, server.sent_bytes = create_repositories(), 0
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HOME": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_from_pretrained_needs_no_weights(hub, tmp_path):
    write_file(tmp_path / "local/config.json", create_config(LARGE_VOCABULARY))
    expected = {
        "local": ("config", LARGE_VOCABULARY),
        "lab/single": ("headers", SMALL_VOCABULARY),
        "lab/sharded": ("headers", SMALL_VOCABULARY),
        "lab/pickled": ("config", SMALL_VOCABULARY),
    }
    file = write_file(tmp_path / "model.py", PRETRAINED)
    arguments = format_sweep("name", expected), "--steps=1", "--memory-limit=1GB", "--cores=1"
    records = run_on_gpu("t4", file, *arguments, cwd=tmp_path, env=hub.env)
    for record, (name, (source, size)) in zip(records, expected.items(), strict=True):
        assert record["attribution"]["parts"]["parameters"] == count_parameter_bytes(size)
        assert (record["absent_weights"], record["writes"]) == ({name: source}, None)
        assert f"No weights were loaded for {name}" in record["notices"][-1]
    assert hub.sent_bytes < MIB  # each model's weights take 2 MiB
    cached_names = {path.name for path in tmp_path.glob("cache/hub/*/snapshots/*/*")}
    assert cached_names == {"config.json", "model.safetensors.index.json"}
    assert [path.name for path in (tmp_path / "local").iterdir()] == ["config.json"]


def test_cpu_prediction_needs_no_weights(tmp_path):
    write_file(tmp_path / "local/config.json", create_config(SMALL_VOCABULARY))
    file = write_file(tmp_path / "model.py", PRETRAINED)
    [record] = collect_records("predict", file, "name=local", "--steps=1", cwd=tmp_path)
    assert record["end_bytes"] == pytest.approx(count_parameter_bytes(SMALL_VOCABULARY), abs=1024)


def test_unknown_weights_take_no_host_memory_or_disk_space(hub, tmp_path):
    file = write_file(tmp_path / "tensors.py", HOST_TENSORS)
    [record] = run_on_gpu(
        "t4", file, "--steps=1", "--memory-limit=500MB", cwd=tmp_path, env=hub.env
    )
    assert record["end_bytes"] == 2**31 + 3 * 8
    assert [caveat["line"] for caveat in record["caveats"]] == ["tensors.py:8"]

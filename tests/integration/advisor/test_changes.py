"""Each change of `apply`: it lowers the peak, its printed lines do the same, and results stay."""

import copy
import io
import os
import runpy
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from pasting import paste_edits
from support import WORKLOADS, write_file
from transformers.loss.loss_utils import LOSS_MAPPING

from memrepro.advisor.search import find_fit
from memrepro.formatting.change_text import format_edits
from memrepro.runner.client import open_sweep, run_scenario
from memrepro.schema.changes import CHANGE_COSTS, CHANGE_NAMES, parse_changes

SOURCES = WORKLOADS / "changeable"
# bitsandbytes is not a dependency. This has its interface and the size of its state.
MOCK_BITSANDBYTES = """
    import torch

    class AdamW8bit(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if not self.state[parameter]:
                    self.state[parameter]["moments"] = parameter.new_zeros(
                        2 * parameter.numel(), dtype=torch.uint8
                    )
"""
# The file, its last argument, and the changes.
CASES = [
    ("causal_lm", "train", "chunked_loss+checkpointing"),
    ("causal_lm", "eval", "checkpointing"),
    ("causal_lm", "trainer", "fused_optimizer+checkpointing+micro_batches+bf16"),
    ("lightning_mlp", None, "checkpointing+micro_batches=4+bf16"),
    ("inference", None, "frozen_weights"),
    ("convolution", None, "no_cudnn_benchmark"),
    ("plain", "blocks", "expandable_segments"),
    ("plain", "blocks", "fused_optimizer"),
    ("plain", "blocks", "chunked_loss"),
    ("plain", "blocks", "checkpointing"),
    ("plain", "blocks", "activation_offload"),
    ("plain", "blocks", "micro_batches=4"),
    ("plain", "blocks", "bf16"),
    ("plain", "blocks", "optimizer_8bit"),
    ("plain", "blocks", "shard=8"),
    ("plain", "batch_norm", "checkpointing"),
    ("plain", "flat", "checkpointing"),
    ("plain", "ddp", "bucket_views"),
    ("plain", "ddp", "shard"),
]
LOSSLESS_CASES = [
    case
    for case in CASES
    if case[1]
    and case[2] != "shard=8"
    and all(CHANGE_COSTS[name] != "other numerics" for name in parse_changes(case[2]))
]
# Embedding, head, and three blocks of two matrices with their biases.
PARAMETER_COUNT = 2 * 2048 * 256 + 3 * (2 * 256 * 1024 + 1024 + 256)


def format_case(case):
    return "-".join(filter(None, case))


class Predictor:
    """Runs all of this module's predictions in one worker, which imports the libraries once."""

    def __init__(self, directory, template, send_sweep):
        self._directory, self._template, self._send_sweep = directory, template, send_sweep
        self._records = {}

    def predict(self, name, variant, changes, pasted=None):
        source = pasted.source if pasted else (SOURCES / f"{name}.py").read_text()
        if (key := (source, variant, changes)) not in self._records:
            file = write_file(self._directory / f"{name}_{len(self._records)}.py", source)
            args = {"plain": ["cuda", "{batch}", variant], "causal_lm": ["cuda", variant]}
            params = {"batch": 16} if name == "plain" else {}
            ranks = (pasted and pasted.ranks) or (2 if variant == "ddp" else None)
            options = self._template.options.model_copy(update={"ranks": ranks})
            update = {
                "workload": str(file),
                "params": params | (pasted.params if pasted else {}),
                "args": None if name == "inference" else args.get(name, []),
                "options": options.select_changes(changes),
            }
            outcome = run_scenario(self._send_sweep, self._template.model_copy(update=update))
            assert outcome.record, outcome.error
            self._records[key] = outcome.record
        return self._records[key]

    def fit(self, source):
        file = write_file(self._directory / "fitted.py", source)
        options = self._template.options.model_copy(update={"steps": None})
        scenario = self._template.model_copy(update={"workload": str(file), "options": options})
        return find_fit(partial(run_scenario, self._send_sweep), scenario)

    def paste(self, name, variant, changes):
        output = "\n".join(format_edits(self.predict(name, variant, changes)))
        return paste_edits((SOURCES / f"{name}.py").read_text(), output)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("changes")
    file = write_file(directory / "empty.py", "")
    write_file(directory / "bitsandbytes/optim.py", MOCK_BITSANDBYTES)
    options = {"image": "none", "gpu": "a10", "steps": 2}  # the image has no Lightning
    with open_sweep("predict", file, {}, options, None, []) as ([template], send_sweep):
        yield Predictor(directory, template, send_sweep)


def test_the_cases_cover_every_change():
    names = {name for case in CASES for name in parse_changes(case[2])}
    assert names | {"eval_offload"} == set(CHANGE_NAMES)  # which the next test covers


def test_fit_moves_the_predictions_of_an_evaluation_to_the_host(predictor):
    batch_bytes = 8 * 512 * 32768 * 4
    source = (SOURCES / "evaluation.py").read_text()
    result = predictor.fit(source)
    unchanged, recommended = result.records
    # The last concatenation holds two copies, on the GPU or else on the host.
    assert unchanged.failure.required_bytes == pytest.approx(128 * batch_bytes, rel=0.01)
    assert recommended.host.peak_bytes == pytest.approx(128 * batch_bytes, rel=0.02)
    assert recommended.applied == ["eval_offload"]
    assert recommended.peak_bytes < 3.01 * batch_bytes
    pasted = predictor.fit(paste_edits(source, "\n".join(format_edits(recommended))).source)
    assert [record.peak_bytes for record in pasted.records] == [recommended.peak_bytes]


@pytest.mark.parametrize("case", CASES, ids=format_case)
def test_the_printed_lines_give_the_peak_of_apply(predictor, case):
    name, variant, changes = case
    applied = predictor.predict(*case)
    assert applied.applied == list(parse_changes(changes)), applied.changes
    script = predictor.paste(*case)
    assert "memrepro" not in script.source
    pasted = predictor.predict(name, variant, None, script)
    assert pasted.peak_bytes == applied.peak_bytes
    assert pasted.cuda.reserved_peak_bytes == applied.cuda.reserved_peak_bytes


@pytest.mark.parametrize(
    ("changes", "get_bytes", "min_saving_bytes"),
    [
        # One of three copies of the 2048 x 2048 logits, less the temporaries of two chunks.
        ("chunked_loss", lambda record: record.peak_bytes, 2048 * 2048 * 4 * 0.85),
        # Two of the three blocks' hidden layers, before and after GELU.
        ("checkpointing", lambda record: record.peak_bytes, 2 * 2 * 2048 * 1024 * 4),
        ("activation_offload", lambda record: record.peak_bytes, 2 * 2 * 2048 * 1024 * 4),
        ("micro_batches=4", lambda record: record.peak_bytes, 3 * 2 * 1536 * 1024 * 4),
        ("bf16", lambda record: record.peak_bytes, 3 * 2 * 2048 * 1024 * 2),
        # The square roots of the second moments, less a few scalars such as step counters.
        (
            "fused_optimizer",
            lambda record: record.phases["update"].peak_bytes,
            4 * PARAMETER_COUNT - 1024,
        ),
        (
            "optimizer_8bit",
            lambda record: record.attribution.parts["optimizer"],
            6 * PARAMETER_COUNT,
        ),
        ("shard=8", lambda record: record.attribution.parts["optimizer"], 7 * PARAMETER_COUNT),
    ],
)
def test_a_change_saves_what_it_targets(predictor, changes, get_bytes, min_saving_bytes):
    unchanged, changed = (predictor.predict("plain", "blocks", c) for c in (None, changes))
    assert get_bytes(unchanged) - get_bytes(changed) >= min_saving_bytes


def test_frameworks_get_their_own_arguments(predictor):
    trainer, lightning = predictor.paste(*CASES[2]).source, predictor.paste(*CASES[3]).source
    assert "per_device_train_batch_size=8" in trainer
    assert "gradient_accumulation_steps=2" in trainer
    assert "def " not in trainer
    assert "accumulate_grad_batches=4, precision='bf16-mixed'" in lightning
    assert "batch_size=4" in lightning


@contextmanager
def run_on_cpu(directory, source, args, monkeypatch):
    """Run `source` in float64, and yield its model."""
    with monkeypatch.context() as patch, mock.patch.dict(LOSS_MAPPING):
        patch.setattr(sys, "argv", ["", "cpu", *args])
        patch.setattr(os, "environ", dict(os.environ))
        patch.setattr(torch.nn.functional, "cross_entropy", torch.nn.functional.cross_entropy)
        store = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
        initialize = torch.distributed.init_process_group
        patch.setattr(torch.distributed, "init_process_group", lambda: initialize("gloo", **store))
        file = write_file(Path(directory, "train.py"), source.replace('mesh("cuda"', 'mesh("cpu"'))
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        try:
            yield runpy.run_path(str(file))["model"]
        finally:
            torch.set_default_dtype(torch.float32)
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


def train_on_cpu(*arguments):
    """Return the gradients, parameters and buffers of the model of `run_on_cpu`."""
    with run_on_cpu(*arguments) as model:
        tensors = [*(p.grad for p in model.parameters()), *model.parameters(), *model.buffers()]
        return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]


@pytest.mark.parametrize(
    "case",
    [
        ("plain", "flat", "checkpointing"),
        ("plain", "flat", "checkpointing+activation_offload+bf16"),
        ("causal_lm", "eval", "chunked_loss+checkpointing"),
    ],
    ids=format_case,
)
def test_a_saved_or_copied_model_is_the_unchanged_one(predictor, case, tmp_path, monkeypatch):
    name, variant, _ = case
    args = ["16", variant] if name == "plain" else [variant]
    # Pinning needs a GPU.
    source = predictor.paste(*case).source.replace("pin_memory=True", "")
    with run_on_cpu(tmp_path, source, args, monkeypatch) as model:
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        # The classes of the unchanged model, and no function, suffice to load it.
        with torch.serialization.safe_globals(list({type(module) for module in model.modules()})):
            loaded = torch.load(file, weights_only=name == "plain")
        assert any("forward" in vars(module) for module in model.modules())
        for duplicate in (loaded, copy.deepcopy(model)):
            assert not any("forward" in vars(module) for module in duplicate.modules())
            torch.testing.assert_close(duplicate.state_dict(), model.state_dict())


@pytest.mark.parametrize("case", LOSSLESS_CASES, ids=format_case)
def test_a_lossless_change_keeps_the_gradients_under_dropout(
    predictor, case, tmp_path, monkeypatch
):
    name, variant, _ = case
    sources = (SOURCES / f"{name}.py").read_text(), predictor.paste(*case).source
    args = ["16", variant] if name == "plain" else [variant]
    expected, actual = (train_on_cpu(tmp_path, source, args, monkeypatch) for source in sources)
    tolerance = 1e-9 if name == "plain" else 1e-5  # transformers computes its loss in float32
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_micro_batches_give_the_same_update_without_dropout(predictor, tmp_path, monkeypatch):
    script = predictor.paste("plain", "blocks", "micro_batches=4")
    expected = train_on_cpu(
        tmp_path, (SOURCES / "plain.py").read_text(), ["16", "no_dropout"], monkeypatch
    )
    actual = train_on_cpu(
        tmp_path, script.source, [script.params["batch"], "no_dropout"], monkeypatch
    )
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)

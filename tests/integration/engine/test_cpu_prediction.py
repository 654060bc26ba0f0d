import pytest
import torch
from operations import CASES as OPERATIONS
from support import (
    EXPERIMENTS,
    IS_EXHAUSTIVE,
    WORKLOADS,
    collect_records,
    find_line,
    format_sweep,
    write_file,
)

from memrepro.formatting.record_text import format_summary
from memrepro.schema.record import Record

SKIPPED_CASES = ["item", "mask", "numpy", "thread", "print", "save"]
DEPTH = EXPERIMENTS / "depth.py"
VARIANTS = format_sweep(
    "variant", ["backprop", "checkpointed", "base_ff", "lean_ff", "recurrent_ff"]
)
SMALL_SIZES = (
    "layers=3",
    "width=128",
    "batch=256",
    "train_images=768",
    "test_images=96",
    "eval_batch=32",
)


def measure_and_predict(workload, *arguments):
    measured = collect_records("measure", workload, *arguments, "--repeats=0")
    return zip(measured, collect_records("predict", workload, *arguments), strict=True)


@pytest.fixture(scope="module")
def depth_records():
    """Each variant's full epoch, followed by its first two batches."""
    arguments = VARIANTS, *SMALL_SIZES, "max_batches=null,2", "--steps=1", "--repeats=0"
    return collect_records("measure", DEPTH, *arguments)


def test_depth_is_predicted_with_its_phases_and_categories(depth_records):
    predictions = collect_records("predict", DEPTH, VARIANTS, *SMALL_SIZES, "--steps=1")
    for measured, predicted in zip(depth_records[::2], predictions, strict=True):
        assert (predicted["method"], predicted["caveats"]) == ("predicted", [])
        assert predicted["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.001)
        assert predicted["attribution"]["parts"] == pytest.approx(
            measured["attribution"]["parts"], abs=measured["peak_bytes"] / 1000
        )
        for name, phase in measured["phases"].items():
            expected = pytest.approx(phase["peak_bytes"], rel=0.001)
            assert predicted["phases"][name]["peak_bytes"] == expected


def test_a_step_limit_keeps_the_peak_of_a_full_epoch(depth_records):
    peaks = [record["peak_bytes"] for record in depth_records]
    assert peaks[::2] == peaks[1::2]


def test_other_models_are_close_or_have_a_caveat():
    models = format_sweep(
        "model", ["mlp", "embedding", "cnn", "transformer", "lstm", "gru", "normalised"]
    )
    caveats = {}
    for measured, predicted in measure_and_predict(WORKLOADS / "models.py", models, "--steps=2"):
        caveats[predicted["params"]["model"]] = predicted["caveats"]
        assert predicted["peak_bytes"] <= measured["peak_bytes"]
        assert predicted["caveats"] or predicted["peak_bytes"] >= 0.98 * measured["peak_bytes"]
    assert caveats["mlp"] == caveats["embedding"] == []
    assert "aten.convolution" in str(caveats["cnn"])
    assert caveats["lstm"]


def test_no_operation_is_silently_wrong():
    arguments = (
        format_sweep("variant", OPERATIONS),
        "layout=plain,transposed,strided" if IS_EXHAUSTIVE else "layout=plain,strided",
        "backward=true,false",
        "--steps=2",
    )
    caveats = {}
    for measured, predicted in measure_and_predict(WORKLOADS / "operations.py", *arguments):
        ratio = predicted["peak_bytes"] / measured["peak_bytes"]
        assert ratio <= 1.001, measured["params"]
        assert ratio >= 0.999 or predicted["caveats"], measured["params"]
        caveats[*measured["params"].values()] = predicted["caveats"]
    # A caveat on every operation would pass the assertions above.
    for name in ("product", "softmax", "entropy", "layer_norm", "activations", "embedding"):
        assert caveats[name, "plain", False] == []


def test_lean_ff_needs_a_third_of_base_ff_at_paper_scale():
    arguments = "variant=base_ff,lean_ff", "layers=47", "max_batches=2", "--steps=1"
    base, lean = collect_records("predict", DEPTH, *arguments, "--memory-limit=3GiB")
    assert base["peak_bytes"] > 47 * 4 * 4 * 2000**2  # weights, gradients and two moments
    assert lean["peak_bytes"] <= base["peak_bytes"] / 3


@pytest.fixture(scope="module")
def edge_cases(tmp_path_factory):
    return write_file(
        tmp_path_factory.mktemp("edge_cases") / "edge_cases.py",
        """
        import io, threading, numpy as np, torch
        def setup(case: str):
            x = torch.ones(1000, 1000)
            def step():
                if case == "item" and x.sum().item() > 0:  # is item
                    return
                if case == "mask":
                    return x[x > 0]  # is mask
                if case == "numpy":
                    return x.numpy()  # is numpy
                if case == "thread":
                    threading.Thread(target=x.clone).start()  # is thread
                if case == "print":
                    print(f"{x.sum():.3f}")  # is print
                if case == "save":
                    torch.save(x, io.BytesIO())  # is save
                if case == "load":
                    return torch.load(__file__ + ".pt") * 2
                if case == "deferred":
                    return torch.nn.Linear(1000, 1000, False, "meta").to_empty(device="cpu")
                if case == "loader":
                    rows = torch.utils.data.DataLoader(x, batch_size=500, shuffle=True)
                    return [batch.sum() for batch in rows]
                if case == "arrays":
                    return torch.from_numpy(np.ones(250_000)).clone()
                if case == "terabyte":
                    return torch.empty(10**12, dtype=torch.uint8)
                if case == "promotion":
                    return x * torch.ones(1000, 1000, dtype=torch.bool)
            return step
        """,
    )


@pytest.fixture(scope="module")
def predictions(edge_cases):
    torch.save(torch.ones(10**6), f"{edge_cases}.pt")
    cases = [*SKIPPED_CASES, "load", "loader", "deferred", "arrays", "terabyte", "promotion"]
    arguments = format_sweep("case", cases), "--steps=2"
    records = collect_records("predict", edge_cases, *arguments, status=(2,))
    return dict(zip(cases, records, strict=True))


def test_data_dependent_code_is_skipped_with_its_line(edge_cases, predictions):
    for case in SKIPPED_CASES:
        record = predictions[case]
        assert (record["status"], record["peak_bytes"]) == ("skipped", None)
        assert find_line(edge_cases, f"# is {case}") in record["reason"]


def test_checkpoints_and_data_loaders(predictions):
    loaded, batched, deferred = (predictions[case] for case in ("load", "loader", "deferred"))
    assert deferred["peak_bytes"] == 2 * 4_000_000
    assert loaded["peak_bytes"] == 3 * 4_000_000
    # The dataset, both batches, and the sum of the first.
    assert batched["peak_bytes"] == 4_000_000 + 2 * 2_000_000 + 4


def test_arrays_huge_tensors_and_hidden_copies(predictions):
    arrays, huge, promoted = (predictions[case] for case in ("arrays", "terabyte", "promotion"))
    assert arrays["peak_bytes"] == 4_000_000 + 2 * 2_000_000
    assert huge["peak_bytes"] == 4_000_000 + 10**12
    assert [caveat["text"].split()[-1] for caveat in promoted["caveats"]] == ["aten.mul"]
    assert "predicted peak at least" in format_summary(Record(**promoted))


def test_a_bound_is_claimed_only_where_it_is_true(tmp_path):
    workload = write_file(
        tmp_path / "paths.py",
        """
        import torch, scipy.special  # a library's own tables are not the workload's
        def is_fake(tensor):
            return isinstance(tensor, torch._subclasses.FakeTensor)  # the check
        def setup(case: str):
            x = torch.ones(500, 500)
            def step():
                positions = torch.arange(500)
                if case == "positions" and (is_fake(positions) or (positions.diff() != 1).any()):
                    return x.expand(8, -1, -1) * 2
                if case == "floats" and is_fake(x):
                    return x.expand(8, -1, -1) * 2
                if case == "released":
                    x.untyped_storage().resize_(0)
                    torch.empty(1000, 500)
                    x.untyped_storage().resize_(x.nbytes)
                if case in ("overwritten", "listed"):
                    positions.copy_(x.argmax(0))
                    return int(positions[0]) if case == "overwritten" else positions.tolist()
            return step
        """,
    )
    cases = ["positions", "released", "floats", "overwritten", "listed"]
    arguments = format_sweep("case", cases), "--steps=2"
    measured = dict(zip(cases, collect_records("measure", workload, *arguments), strict=True))
    predicted = dict(
        zip(cases, collect_records("predict", workload, *arguments, status=(2,)), strict=True)
    )
    for case in ("positions", "released"):
        assert predicted[case]["peak_bytes"] == pytest.approx(
            measured[case]["peak_bytes"], abs=1024
        )
        assert predicted[case]["peak_bytes"] <= measured[case]["peak_bytes"]
    assert predicted["floats"]["peak_bytes"] > 8 * measured["floats"]["peak_bytes"]
    [caveat] = predicted["floats"]["caveats"]
    assert (caveat["direction"], caveat["line"].endswith(find_line(workload, "# the check"))) == (
        "either",
        True,
    )
    # Integers keep their values only until unknown ones are written over them.
    assert predicted["overwritten"]["status"] == predicted["listed"]["status"] == "skipped"


def test_a_pretrained_model_is_predicted_with_its_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 5000, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    model.save_pretrained(tmp_path / "model")
    workload = write_file(
        tmp_path / "tunes.py",
        """
        import os, torch
        from transformers import AutoModelForCausalLM
        def setup():
            model = AutoModelForCausalLM.from_pretrained(os.path.dirname(__file__) + "/model")
            return lambda: model is None
        """,
    )
    [(measured, predicted)] = measure_and_predict(workload, "--steps=2")
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert predicted["attribution"]["parts"]["parameters"] == weight_bytes
    assert predicted["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.01)

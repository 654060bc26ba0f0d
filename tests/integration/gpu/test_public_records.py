"""Predictions against public records of real GPUs. docs/validation.md gives the sources."""

import pytest
from gpu_runs import KEEP_WORKSPACES, MIB, ON_GPU, run_on_gpu
from support import IMAGE, WORKLOADS, format_sweep, run_cli

EXPANDABLE_SEGMENTS = "--env=PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def predict_allocated_bytes(gpu, case, sizes, batch):
    arguments = (
        f"case={case}",
        format_sweep("size", sizes),
        f"batch={batch}",
        "--steps=2",
        KEEP_WORKSPACES,
    )
    records = run_on_gpu(gpu, WORKLOADS / "recorded.py", *arguments)
    return [record["cuda"]["allocated_peak_bytes"] for record in records]


def test_convolutions_on_a_t4():
    """Workspaces are over a quarter of each. The real run's torch gave cuBLASLt a MiB more."""
    expected = {128: 223_518_720, 224: 655_458_304, 512: 3_092_348_928}
    assert predict_allocated_bytes("t4", "prepare_classifier", expected, 128) == pytest.approx(
        [*expected.values()], abs=MIB
    )


def test_attention_on_an_a100():
    """The last has a workspace of over 4 GiB."""
    expected = {16: 706_348_544, 256: 7_147_226_624, 2048: 55_239_116_288}
    assert predict_allocated_bytes("a100-80gb", "prepare_attention", expected, 1024) == [
        *expected.values()
    ]


def test_cudnn_finds_every_call_of_the_driver_that_it_looks_for():
    """It would only print each one that is missing, and then choose among fewer kernels."""
    arguments = (
        "case=run_benchmarked_convolution,run_cudnn_attention",
        "--gpu=h100",
        "--steps=1",
        f"--image={IMAGE}",
    )
    result = run_cli("predict", ON_GPU, *arguments)
    assert (result.returncode, result.stderr) == (0, "")


def predict_training_bytes(gpu, cases, sizes, *arguments):
    sweeps = f"case={cases}", format_sweep("size", sizes)
    workload = WORKLOADS / "recorded_training.py"
    records = run_on_gpu(gpu, workload, *sweeps, "--steps=2", KEEP_WORKSPACES, *arguments)
    return [record["cuda"]["allocated_peak_bytes"] for record in records], records


def test_rnns_on_an_a100():
    """torch takes a persistent kernel for both passes at 128, and for the forward pass at 192."""
    real_gib = [3.184, 4.499, 4.239, 3.060, 4.314, 3.758]
    predicted, records = predict_training_bytes("a100-80gb", "gru,lstm", [128, 192, 256])
    assert [size / 2**30 for size in predicted] == pytest.approx(real_gib, rel=0.05)
    assert [size / 2**30 for size in predicted[2::3]] == pytest.approx(real_gib[2::3], rel=0.005)
    for size, gib, record in zip(predicted, real_gib, records, strict=True):
        assert gib * 2**30 < size + record["caveats"][0]["bound_bytes"]


@pytest.mark.parametrize(
    ("gpu", "case", "size", "arguments", "real_bytes"),
    [
        ("t4", "decoding", 128, ["--env=TORCH_CUBLASLT_UNIFIED_WORKSPACE=0"], 17_091_584),
        ("l40s", "resnet50", 64, [], 5.508 * 2**30),
        ("l40s", "resnet50", 128, ["--ranks=2"], 10.764 * 2**30),
        ("h100", "sharded_gpt", 4, ["--ranks=2", EXPANDABLE_SEGMENTS], 15.62 * 2**30),
    ],
)
def test_whole_models(gpu, case, size, arguments, real_bytes):
    predicted, [record] = predict_training_bytes(gpu, case, [size], *arguments)
    assert predicted == pytest.approx([real_bytes], rel=0.01)
    assert record["cuda"]["fit"] == "fits"


def test_lora_on_a_t4():
    arguments = "size=135M", "batch=2", "length=512", "--steps=2", "--env=USE_HUB_KERNELS=NO"
    [record] = run_on_gpu("t4", WORKLOADS / "recorded_lora.py", *arguments, KEEP_WORKSPACES)
    assert record["cuda"]["allocated_peak_bytes"] == pytest.approx(1_077_196_288, rel=0.01)

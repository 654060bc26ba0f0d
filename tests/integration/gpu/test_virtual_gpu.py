"""Predictions against real records, their caveats, and the reasons for skipping one."""

import json
import subprocess
import sys

import pytest
from gpu_runs import KEEP_WORKSPACES, MIB, ON_GPU, run_cases
from support import IMAGE, collect_records, find_line, run_cli, write_file

from memrepro.engine.backends.cuda.virtual_gpu.stub import calls
from memrepro.provision import cuda_stub

UNKNOWN_VALUE_LINES = {
    "select_by_floats": "x[x > 0]",
    "branch_on_tensor": "if create_random(10).mean() > 0",
    "branch_on_item": "if loss < 0.1",
    "count_by_item": "range(hits)",
    "compare_float": "loss = float(",
    "select_on_host": "scores[scores > 0]",
    "read_array": "create_random(10).cpu().numpy()",
    "select_by_random_labels": "labels[labels == 0]",
    "read_running_statistics": "running_mean.any()",
    "overwrite_with_unknown": "int(lengths.sum())",
}
SKIPPED_CASES = {
    "compress_sparse_weights": ("cusparseLtInit", "_cslt_compress("),
    "catch_unsupported_call": ("cudaIpcGetMemHandle", "_share_cuda_()"),
    "run_convolution_with_old_cudnn": ("cuDNN 9.8 or later", "F.conv1d("),
    "wait_for_convergence": ("a loop at", "while not x"),
    "wait_on_float": ("a loop at", "while float(error)"),
    "fail_after_assumption": ("AssertionError", "positive = bool("),
}
OMITTED_MEMORY_CASES = ["run_batch_norm", "leak_device_memory"]
CUDNN_GRAPH_CASES = ["run_convolution", "run_benchmarked_convolution", "run_cudnn_attention"]


@pytest.fixture(scope="module")
def records():
    names = [
        "run_wide_cross_entropy",
        "run_wide_linear",
        "save_and_load",
        "run_rnns",
        "move_model_from_cpu",
        *UNKNOWN_VALUE_LINES,
        *SKIPPED_CASES,
        *OMITTED_MEMORY_CASES,
        *CUDNN_GRAPH_CASES,
    ]
    return run_cases("h100", names, KEEP_WORKSPACES, status=(2,))


def get_peaks(record):
    return record["cuda"]["allocated_peak_bytes"], record["cuda"]["reserved_peak_bytes"]


def test_public_records_of_real_gpus(records):
    """docs/validation.md gives the sources."""
    assert get_peaks(records["run_wide_cross_entropy"]) == (1_048_585_216, 1_050_673_152)
    assert get_peaks(records["run_wide_linear"]) == pytest.approx(
        (4_436_169_216, 4_439_670_784), rel=0.001
    )


@pytest.mark.parametrize(("case", "source"), UNKNOWN_VALUE_LINES.items())
def test_a_use_of_an_unknown_value_has_a_caveat_with_its_line(records, case, source):
    [caveat] = records[case]["caveats"]
    assert (caveat["kind"], caveat["direction"]) == ("unknown value", "either")
    assert caveat["line"].endswith(find_line(ON_GPU, source))


@pytest.mark.parametrize("case", SKIPPED_CASES)
def test_what_cannot_be_predicted_is_skipped_with_its_cause_and_line(records, case):
    cause, source = SKIPPED_CASES[case]
    record = records[case]
    assert (record["status"], record["peak_bytes"]) == ("skipped", None)
    assert cause in record["reason"] and find_line(ON_GPU, source) in record["reason"]


@pytest.mark.parametrize("case", OMITTED_MEMORY_CASES)
def test_omitted_memory_has_a_too_low_caveat(records, case):
    assert records[case]["status"] == "ok"
    assert {caveat["direction"] for caveat in records[case]["caveats"]} == {"too low"}


@pytest.mark.parametrize("case", CUDNN_GRAPH_CASES)
def test_a_workspace_that_cudnn_planned_has_a_caveat(records, case):
    [caveat] = records[case]["caveats"]
    assert (caveat["kind"], caveat["direction"]) == ("estimated workspace", "either")
    assert ("cudnn.benchmark" in caveat["text"]) == (case == "run_benchmarked_convolution")


def test_a_convolution_has_its_workspace(records):
    """Tensor cores take channels last, so cuDNN copies the input, the weights and the output."""
    tensors = 2 * (2 * 32 * 128 * 56 * 56 + 128 * 128 * 9)
    assert records["run_convolution"]["peak_bytes"] == pytest.approx(2 * tensors, rel=0.01)


def test_saving_unknown_values_has_no_caveat_or_notice(records):
    assert (records["save_and_load"]["status"], records["save_and_load"]["caveats"]) == ("ok", [])
    assert not records["save_and_load"]["notices"]


def test_a_model_that_is_only_moved_is_never_initialized(records):
    assert records["move_model_from_cpu"]["peak_bytes"] == 2 * (3 * 10_000 + 1) * 20_000


def test_every_kind_of_rnn_has_flat_weights_and_bounded_caveats(records):
    assert records["run_rnns"]["cuda"]["fit"] == "fits"
    kinds = [caveat["kind"] for caveat in records["run_rnns"]["caveats"]]
    assert kinds == ["unknown workspace", "estimated workspace"]  # dropout's state, and the RNNs'


@pytest.fixture
def workload(tmp_path):
    return write_file(
        tmp_path / "workload.py",
        """
        import torch
        def setup(device, batch: int = 4, width: int = 2**20):
            return lambda: torch.empty(batch, width, dtype=torch.uint8, device=device)
        """,
    )


def run_predict(*arguments):
    return run_cli("predict", *arguments, "--image", IMAGE, "--steps=1")


def test_the_terminal_prints_the_verdict(workload):
    result = run_predict(workload, "batch=400,2000", "--gpu=T4", "--gpu-memory=1GB")
    assert result.stdout.count("[virtual t4,") == 2
    assert "predicted peak 419 MB" in result.stdout
    assert "fits in 1 GB, with 581 MB of headroom" in result.stdout
    assert "does not fit in 1 GB" in result.stdout


def test_the_largest_batch(workload):
    widths = f"width={MIB},{3 * MIB},{2000 * MIB}"
    result = run_predict(
        workload, widths, "--gpu=t4", "--gpu-memory=1000MiB", "--largest=batch", "--json"
    )
    results = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(r["params"]["batch"], r["status"]) for r in results] == [
        (990, "ok"),
        (330, "ok"),
        (1, "oom"),
    ]
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("predict --gpu=h1000", "no GPU named 'h1000'. Choose from t4, "),
        ("predict --gpu-memory=4GB", "Name it with --gpu"),
        ("leak --gpu=t4 --device=cpu", "not both"),
        ("measure --gpu=t4", "No such option"),
        ("predict --gpu=t4 --largest=batch batch=1,2", "one whole number"),
        ("predict --gpu=t4 --largest=bach", "'bach'"),
    ],
)
def test_bad_arguments(workload, arguments, expected):
    command, *rest = arguments.split()
    result = run_cli(command, workload, *rest)
    assert result.returncode == 2 and expected in result.stderr


def test_nothing_is_measured_over_the_cuda_stub(workload, tmp_path):
    """As it could be, with --env LD_PRELOAD on a machine that has a GPU."""
    preload = f"LD_PRELOAD={cuda_stub.ensure_stub() / calls.DRIVER_LIBRARY}"
    script = write_file(
        tmp_path / "run.py",
        f"""
        from memrepro.engine.backends.cuda.backend import CudaBackend
        from memrepro.schema.options import Options
        from memrepro.schema.scenario import Scenario

        fields = dict(test="peak", method="measured", device="cuda", options=Options())
        with CudaBackend(Scenario(workload="{workload}", params={{}}, **fields)).activate(print):
            print("activated")
        """,
    )
    result = subprocess.run(
        ["env", preload, sys.executable, script], capture_output=True, text=True
    )
    assert "nothing can be measured" in result.stderr and "activated" not in result.stdout


def test_a_tensor_at_the_address_of_an_emptied_one_does_not_get_its_values(tmp_path):
    source = """
        import torch
        def setup(device):
            def step():
                weights = torch.rand(8, device=device)
                score = weights.sum()
                emptied = torch.full((), 3, device=device)
                address = emptied.data_ptr()
                emptied.untyped_storage().resize_(0)
                start = score.long()
                assert start.data_ptr() == address
                weights.narrow(0, start, 1)
            return step
    """
    [record] = collect_records(
        "predict", write_file(tmp_path / "w.py", source), "--gpu=t4", "--steps=1"
    )
    assert [caveat["kind"] for caveat in record["caveats"]] == ["unknown value"]

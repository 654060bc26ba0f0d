"""NVIDIA's libraries on the virtual GPU, and the bounds on their workspaces."""

import pytest
from gpu_runs import MIB, run_on_gpu
from support import IMAGE, WORKLOADS, find_line, format_sweep, run_cli

from memrepro.common.units import format_bytes

WORKLOAD = WORKLOADS / "nvidia_libraries.py"
BOUNDED_CASES = {
    "run_linear_algebra": "cuSOLVER",
    "initialize_orthogonally": "cuSOLVER",
    "run_eigendecomposition": "cuSOLVER",
    "multiply_sparse_matrix": "cuSPARSE",
    "run_fft": "cuFFT",
    "run_ctc_loss": "CTC",
    "run_channels_last_batch_norm": "batch norm",
    "unroll_lstm": "RNN",
    "run_lstm_once": "RNN",
}
UNKNOWN_SHAPE_CASES = {"combine_sparse_matrices": "may fit", "coalesce_unknown_indices": "fits"}
EXACT_CASES = ["query_device", "profile_step"]


@pytest.fixture(scope="module")
def records():
    names = [*BOUNDED_CASES, *UNKNOWN_SHAPE_CASES, *EXACT_CASES, "query_serial_number"]
    results = run_on_gpu("a10", WORKLOAD, format_sweep("case", names), "--steps=1", status=(2,))
    return {record["params"]["case"]: record for record in results}


def get_bound_bytes(record):
    [caveat] = record["caveats"]
    return caveat["bound_bytes"]


@pytest.mark.parametrize("case", BOUNDED_CASES)
def test_a_workspace_states_its_bound_and_does_not_prevent_a_fit(records, case):
    [caveat] = records[case]["caveats"]
    assert BOUNDED_CASES[case] in caveat["text"]
    assert format_bytes(caveat["bound_bytes"]) in caveat["text"]
    assert records[case]["cuda"]["fit"] == "fits"


def test_bounds_follow_the_operands(records):
    assert get_bound_bytes(records["run_fft"]) == 8 * 16 * 1000 * 8
    matrix_bytes, activation_bytes = 4 * 2048**2, 4 * 32 * 64 * 128**2
    assert 6 <= get_bound_bytes(records["run_eigendecomposition"]) / matrix_bytes < 7
    assert 3 <= get_bound_bytes(records["run_channels_last_batch_norm"]) / activation_bytes < 3.1


def test_each_live_rnn_reserve_adds_to_the_bound(records):
    difference = get_bound_bytes(records["unroll_lstm"]) - get_bound_bytes(records["run_lstm_once"])
    assert difference == 9 * 50 * 20 * 512 * 4


def test_a_bound_above_the_headroom_prevents_a_fit():
    arguments = "case=run_eigendecomposition", "--gpu=a10", "--gpu-memory=100MB", "--steps=1"
    output = run_cli("predict", WORKLOAD, *arguments, "--image", IMAGE).stdout
    assert "may fit in 100 MB" in output and "leaves out cuSOLVER's workspace, at most 1" in output


@pytest.mark.parametrize("case", UNKNOWN_SHAPE_CASES)
def test_an_assumed_number_of_nonzeros_has_a_caveat(records, case):
    assert records[case]["caveats"][0]["kind"] == "unknown value"
    assert records[case]["cuda"]["fit"] == UNKNOWN_SHAPE_CASES[case]


@pytest.mark.parametrize("case", EXACT_CASES)
def test_monitoring_does_not_change_the_peak(records, case):
    assert (records[case]["peak_bytes"], records[case]["caveats"]) == (64 * MIB, [])


def test_an_unmodeled_nvml_query_names_itself_and_its_line(records):
    reason = records["query_serial_number"]["reason"]
    assert "nvmlDeviceGetSerial" in reason and find_line(WORKLOAD, "GetSerial(") in reason

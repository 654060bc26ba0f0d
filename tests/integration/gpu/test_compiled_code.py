"""torch.compile, Triton and CUDA graphs on the virtual GPU. docs/validation.md has the sources."""

import json
import re

import pytest
from gpu_runs import KEEP_WORKSPACES, MIB, run_on_gpu
from support import IMAGE, WORKLOADS, collect_records, find_line, format_sweep, run_cli

WORKLOAD = WORKLOADS / "compiled_on_gpu.py"
# Peak allocated and reserved bytes on a real RTX 4090.
REAL_WINDOWS = {
    "cold": (102_891_520, 123_731_968),
    "warm": (36_962_304, 48_234_496),
    "replay": (263_168, 27_262_976),
    "triton": (276_856_832, 291_504_128),
}
UNKNOWN_READS = {
    "read_kernel_output": "range(incremented[3])",
    "read_graph_output": "if total.item() > 0",
    "break_graph": "range(counter)",
}
CASES = [
    *("compile_attention", "replay_attention", "benchmark_fused_attention", "autotune_kernel"),
    *("page_optimizer_state", "tune_matrix_product", "copy_through_descriptors", *UNKNOWN_READS),
]


@pytest.fixture(scope="module")
def user_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiler_cache")


@pytest.fixture(scope="module")
def result(user_cache):
    caches = [f"--env={name}_CACHE_DIR={user_cache}" for name in ("TORCHINDUCTOR", "TRITON")]
    options = "--gpu=rtx4090", "--steps=1", "--json", f"--image={IMAGE}", KEEP_WORKSPACES, *caches
    result = run_cli("predict", WORKLOAD, format_sweep("case", CASES), *options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def records(result):
    return {r["params"]["case"]: r for r in map(json.loads, result.stdout.splitlines())}


@pytest.mark.parametrize("window", REAL_WINDOWS)
def test_peaks_are_those_of_a_real_gpu(result, window):
    """Unlike the recorded torch 2.6, 2.16 allocates no generator state for a graph: 1024 bytes."""
    peaks = re.search(rf"window {window} (\d+) (\d+)", result.stderr).groups()
    assert tuple(map(int, peaks)) == pytest.approx(REAL_WINDOWS[window], abs=1024)


def test_a_record_includes_the_first_call(records):
    record = records["compile_attention"]
    assert record["cuda"]["allocated_peak_bytes"] == REAL_WINDOWS["cold"][0]
    assert all(caveat["direction"] == "too high" for caveat in record["caveats"])


def test_the_users_compiler_cache_is_not_used(result, user_cache):
    """Writes would be dropped anyway, so the workload also prints where Inductor looked."""
    [directory] = re.findall(r"cache directory (\S+)", result.stderr)
    assert not directory.startswith(str(user_cache))
    assert not list(user_cache.iterdir())


def test_autotuning_clones_a_restored_argument_and_flushes_the_cache(records):
    record = records["autotune_kernel"]
    assert (record["peak_bytes"], record["caveats"]) == ((4 + 4 + 256) * MIB, [])


def test_choices_by_timing_are_bounded(records):
    """A trial allocates the buffer that flushes the L2 cache, of 72 MiB."""
    record = records["tune_matrix_product"]
    caveats = {caveat["direction"]: caveat for caveat in record["caveats"]}
    assert "pads a matrix product" in caveats["too high"]["text"]
    assert 72 * MIB <= caveats["either"]["bound_bytes"] < 256 * MIB
    assert record["cuda"]["fit"] == "fits"


def test_tma_descriptors_take_scratch_memory_from_capability_9(records):
    """Each of 1,024 programs creates two descriptors of 128 bytes."""
    [record] = run_on_gpu("h100", WORKLOAD, "case=copy_through_descriptors", "--steps=1")
    assert record["peak_bytes"] == 2 * MIB + 1024 * 2 * 128
    assert records["copy_through_descriptors"]["peak_bytes"] == 2 * MIB


def test_a_graph_keeps_its_private_pool(records):
    """Its two intermediates of 32 MiB are free, but the later 64 MiB cannot reuse them."""
    cuda = records["read_graph_output"]["cuda"]
    assert cuda["allocated_peak_bytes"] < 65 * MIB
    assert cuda["reserved_peak_bytes"] >= 128 * MIB


@pytest.mark.parametrize(("case", "source"), UNKNOWN_READS.items())
def test_only_what_was_written_becomes_unknown(records, case, source):
    [caveat] = records[case]["caveats"]
    assert caveat["line"].endswith(find_line(WORKLOAD, source))


def test_dynamo_finds_only_the_workloads_own_graph_breaks(result):
    """Two breaks give three graphs. The two that take `x` are compiled again for a dynamic size."""
    assert "graphs 5\n" in result.stderr


def test_paged_state_counts_in_the_peak_but_not_in_the_allocator(records):
    record = records["page_optimizer_state"]
    assert record["peak_bytes"] == 4 * MIB + 32 * MIB
    assert record["cuda"]["allocated_peak_bytes"] == 4 * MIB
    assert record["cuda"]["managed_bytes"] == 32 * MIB


def test_an_inlined_function_counts_as_having_run():
    [record] = collect_records("measure", WORKLOADS / "compiled_script.py", "--repeats=0")
    [text] = [caveat["text"] for caveat in record["caveats"] if caveat["kind"] == "incomplete"]
    assert "save_weights" in text and "square_values" not in text

"""The host memory of a GPU scenario: its peak, and its leaks."""

import pytest
from gpu_runs import GPUS, MIB, run_on_gpu
from support import WORKLOADS, find_line, format_sweep

WORKLOAD = WORKLOADS / "host_memory.py"
WEIGHT_BYTES = 4 * MIB
pytestmark = pytest.mark.parametrize("gpu", GPUS)


def run_host_cases(gpu, names, *arguments, **keywords):
    records = run_on_gpu(gpu, WORKLOAD, format_sweep("case", names), *arguments, **keywords)
    return dict(zip(names, records, strict=True))


def test_peak_and_pinned_bytes(gpu):
    expected = {
        "move_model": (4 * WEIGHT_BYTES, 0),
        "convert_model": (4 * WEIGHT_BYTES // 2 + 5 * WEIGHT_BYTES, 0),
        # Three blocks, each rounded up to 2 MiB, and the source of the last copy.
        "pin_weights": (6 * MIB + MIB + 1, 6 * MIB),
        "pin_after_freeing": (10**7, 4 * MIB),
        "offload_activations": (3 * WEIGHT_BYTES, 0),
        "compute_indices": (0, 0),
        "exhaust_device": (10**6, 0),
    }
    records = run_host_cases(gpu, list(expected), "--steps=2")
    assert records["exhaust_device"]["status"] == "oom"
    for name, (peak_bytes, pinned_bytes) in expected.items():
        # torch wraps each Python scalar in a CPU tensor.
        host = records[name]["host"]
        assert host["peak_bytes"] == pytest.approx(peak_bytes, abs=64), name
        assert host["pinned_bytes"] == pytest.approx(pinned_bytes, abs=64), name


def test_leaks_on_the_host(gpu):
    names = "train leak_graph leak_copies leak_indices fill_queue record_events".split()
    records = run_host_cases(gpu, names, "--max-leak-steps=300", leak=True, status=(1,))
    assert {name: (r["verdict"], r["leak"]["holder"]) for name, r in records.items()} == {
        "train": ("none", None),
        "leak_graph": ("leak", "total"),
        "leak_copies": ("leak", "outputs"),
        "leak_indices": ("leak", "indices"),
        "fill_queue": ("bounded", "recent"),
        "record_events": ("leak", "torch.profiler"),
    }
    leaks = {name: record["leak"] for name, record in records.items()}
    assert leaks["leak_graph"]["held_by"][0]["cause"] == "graph"
    assert leaks["leak_graph"]["holders"]["gpu"]["verdict"] == "none"
    assert leaks["leak_copies"]["holders"]["tensors"]["bytes_per_step"] == 4 * 25_000
    # The virtual GPU keeps a CPU copy of each, which a real run does not have.
    assert leaks["leak_indices"]["holders"]["gpu"]["bytes_per_step"] == 8 * 1000
    assert leaks["leak_indices"]["holders"]["tensors"]["verdict"] == "none"
    assert leaks["record_events"]["line"].endswith(find_line(WORKLOAD, "profiler.start()"))

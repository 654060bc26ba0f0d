"""These hold on the virtual GPU and on a real one. `./reproduce test -m gpu` runs the latter."""

import pytest
from gpu_runs import GPUS, KEEP_WORKSPACES, MIB, ON_GPU, run_cases, run_on_gpu
from support import EXPERIMENTS, WORKLOADS, find_line, format_sweep, write_file

OOM_CASES = [
    "allocate_too_much",
    "allocate_too_much_after_matmul",
    "raise_cublas_oom",
    "raise_cudnn_oom",
]
SELF_CHECKING_CASES = """check_masks check_sizes_from_values check_random_programs
check_checkpoints check_thread check_logging check_loss_scaling check_data_loader
check_lazy_initialization check_inference_fast_path run_other_kernels run_flash_attention""".split()


@pytest.fixture(scope="module", params=GPUS)
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def records(gpu):
    allocating = [
        "allocate_spike",
        "reset_statistics",
        "compute_gradient",
        "multiply_matrices",
        "allocate_growing_blocks",
    ]
    allocating += ["allocate_workspace_size"]
    # Either would change the workspaces, if the shell's variables reached the scenario.
    shell_variables = {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0", "CUBLAS_WORKSPACE_CONFIG": ":1:1"}
    return run_cases(gpu, [*allocating, *OOM_CASES, *SELF_CHECKING_CASES], env=shell_variables)


def test_requested_allocated_and_reserved(records, gpu):
    record = records["allocate_spike"]
    cuda = record["cuda"]
    assert record["peak_bytes"] == cuda["requested_peak_bytes"] == 50_001_002
    # Small blocks round to 512 bytes within a 2 MiB segment. A large one takes its whole segment
    # if under 1 MiB would be left.
    assert cuda["allocated_peak_bytes"] == 1024 + 48 * MIB
    assert cuda["reserved_peak_bytes"] == 50 * MIB
    assert record["attribution"]["lines"][0]["where"].endswith(find_line(ON_GPU, "50_000_001"))
    if gpu:
        assert (record["method"], record["time"], cuda["nvml"]) == ("predicted", None, None)
    else:
        assert cuda["nvml"]["device_used_bytes"] > cuda["reserved_peak_bytes"]


def test_a_workload_cannot_reset_the_recorded_peaks(records):
    record = records["reset_statistics"]
    peaks = [record["cuda"][f"{kind}_peak_bytes"] for kind in ("allocated", "reserved")]
    assert [record["peak_bytes"], *peaks] == [64 * MIB] * 3
    assert not record["notices"]


def test_the_backward_pass_has_its_line(records):
    lines = {
        line["where"].rpartition("/")[2]: line["bytes"]
        for line in records["compute_gradient"]["attribution"]["lines"]
    }
    assert lines[find_line(ON_GPU, "total.backward()")] == pytest.approx(4e6, abs=8)


def test_workspaces_have_their_own_category_and_line(records, gpu):
    cached = run_cases(
        gpu, ["multiply_matrices", "allocate_too_much_after_matmul"], KEEP_WORKSPACES
    )
    total_bytes = cached["multiply_matrices"]["attribution"]["parts"]["workspace"]
    # One for each thread. In some versions of torch, cuBLASLt has a MiB of its own.
    assert total_bytes in [
        2 * size + lt_size for size in (8_519_680, 32 * MIB) for lt_size in (0, MIB)
    ]
    assert (
        cached["allocate_too_much_after_matmul"]["failure"]["attribution"]["parts"]["workspace"]
        == total_bytes
    )

    version = records["multiply_matrices"]["environment"]["versions"]["torch"].split(".")[:2]
    default_bytes = total_bytes // 2 if list(map(int, version)) >= [2, 16] else total_bytes
    for record, workspace in (
        (cached["multiply_matrices"], total_bytes),
        (records["multiply_matrices"], default_bytes),
    ):
        attribution = record["attribution"]
        assert attribution["parts"]["workspace"] == workspace
        largest_line = attribution["lines"][0]
        assert (largest_line["where"], largest_line["bytes"]) == (
            "(cuBLAS's workspaces)",
            workspace,
        )
        assert record["peak_bytes"] - workspace < 10**5


def test_a_tensor_of_a_workspaces_size_is_no_workspace(records):
    assert records["allocate_workspace_size"]["attribution"]["parts"]["other"] == 32 * MIB


@pytest.mark.parametrize("case", OOM_CASES)
def test_running_out_of_gpu_memory_is_a_result(records, case):
    record = records[case]
    assert (record["status"], record["failure"]["device"]) == ("oom", "cuda")
    assert "GPU" in record["reason"] and "memory_limit" not in record["reason"]


def test_a_failure_has_the_requested_size_and_its_line(records):
    failure, cuda = records["allocate_too_much"]["failure"], records["allocate_too_much"]["cuda"]
    assert (failure["asked_bytes"], failure["alive_bytes"]) == (2**40, 3 * MIB)
    assert failure["line"].endswith(find_line(ON_GPU, "2**40"))
    assert (cuda["allocated_peak_bytes"], cuda["reserved_peak_bytes"]) == (3 * MIB, 20 * MIB)


@pytest.mark.parametrize("case", SELF_CHECKING_CASES)
def test_ordinary_code_takes_its_usual_path(records, case):
    assert (records[case]["status"], records[case]["caveats"]) == ("ok", [])


def test_expandable_segments(records, gpu):
    setting = "--env=PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    expanding = run_cases(gpu, ["allocate_growing_blocks", "allocate_too_much"], setting)
    assert records["allocate_growing_blocks"]["cuda"]["reserved_peak_bytes"] == (40 + 60 + 80) * MIB
    assert expanding["allocate_growing_blocks"]["cuda"]["reserved_peak_bytes"] == 80 * MIB
    assert expanding["allocate_too_much"]["status"] == "oom"


def test_categories_of_an_mlp(gpu):
    [record] = run_on_gpu(gpu, WORKLOADS / "models.py", "width=1024", "--steps=2")
    parts, size = record["attribution"]["parts"], 4 * (1024 * 1025 + 10 * 1025)
    assert (parts["parameters"], parts["gradients"], parts["optimizer"]) == (size, size, 2 * size)
    assert sum(parts.values()) == record["peak_bytes"] == record["cuda"]["requested_peak_bytes"]


def test_leaks_of_tensors_and_of_device_memory_but_not_the_workspaces(gpu):
    names = ["leak_tensors", "leak_device_memory", "multiply_matrices"]
    tensors, raw, healthy = run_cases(
        gpu, names, "--max-leak-steps=300", leak=True, status=(1,)
    ).values()
    assert (tensors["verdict"], raw["verdict"], healthy["verdict"]) == ("leak", "leak", "none")
    assert tensors["leak"]["holders"]["gpu"]["bytes_per_step"] == pytest.approx(65536, rel=0.01)
    assert raw["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.01)
    assert tensors["leak"]["held_in"] == "gpu"
    assert tensors["leak"]["line"].endswith(find_line(ON_GPU, "retained.append"))
    assert tensors["method"] == ("predicted" if gpu else "measured")


def test_every_depth_variant_runs(gpu):
    variants = format_sweep(
        "variant", ["backprop", "checkpointed", "base_ff", "lean_ff", "recurrent_ff"]
    )
    for record in run_on_gpu(gpu, EXPERIMENTS / "depth.py", variants, "max_batches=2", "--steps=1"):
        assert record["peak_bytes"] > 4 * 2000 * 2000 and not record["caveats"]
        assert bool(record["metrics"]) == (gpu is None)
        assert not any("outside" in line["where"] for line in record["attribution"]["lines"])


def test_through_the_workflow(project, gpu):
    write_file(
        project.root / "w/spike.py",
        """
        import torch
        def setup(device):
            return lambda: torch.empty(50_000_001, dtype=torch.uint8, device=device)
        """,
    )
    settings = {"gpu": gpu} if gpu else {"device": "cuda", "run": project.results.name}
    project.configure({"e": {"workload": "w/spike.py", "predict": True, "steps": 1}}, **settings)
    project.run(*(["predict"] if gpu else []))
    on_cuda = [r for r in project.read_records().values() if r["environment"]["device"] == "cuda"]
    assert {record["method"] for record in on_cuda} >= {"predicted" if gpu else "measured"}
    assert {record["cuda"]["reserved_peak_bytes"] for record in on_cuda} == {48 * MIB}

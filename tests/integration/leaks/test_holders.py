"""The holder of leaked memory and its description, through the CLI."""

import json

import kept_without_torch
import pytest
from support import IMAGE, WORKLOADS, collect_records, find_line, format_sweep, run_cli, write_file

from memrepro.formatting.record_text import format_detail_rows, format_summary
from memrepro.schema.record import Record

KEPT, REPORTED = WORKLOADS / "kept.py", WORKLOADS / "reported.py"
WITHOUT_TORCH = WORKLOADS / "kept_without_torch.py"
# Each variant's verdict, holder, cause, and the bytes of data that it retains per step.
EXPECTED_GROWTH = {
    "module_global": ("leak", "HISTORY", None, 8 * 64 * 2),
    "two_lists": ("leak", "meter.seen['scores'], meter.seen['truth']", None, 6000),
    "concatenated": ("leak", "table", None, 2 * 256 * 4),
    "data_frame": ("leak", "tables['log']", None, 500 * 8),
    "linked": ("leak", "state.node", None, 512 * 8),
    "tensor_view": ("leak", "rows", "view", 64 * 64 * 4),
    "array_view": ("leak", "corners", "view", 64 * 64 * 8),
    "summed_loss": ("leak", "total", "graph", 2 * 256 * 4 * 4),
    "cycled": ("leak", "batches", None, 512 * 4),
    "inside_a_library": ("leak", "logging.Logger.manager.loggerDict", None, 0),
    "shared_blocks": ("leak", "blocks", None, 40_960),
    "programs_never_waited_for": ("leak", "processes", None, 0),
    "worker_batches": ("leak", "targets", "shared", 4096),
    "cache_in_a_worker": ("leak", "data.cache", None, 4 * 4096 * 8),
    "copied_by_a_worker": ("leak", "batches._dataset.names", "copy_on_write", 0),
    "fragmented_heap": ("leak", "small_blocks", None, 0),
    "filling_deque": ("bounded", "frames", None, 20_000),
    "filling_queue": ("bounded", "pending.queue", None, 20_000),
    "trimmed_list": ("bounded", "frames", None, 20_000),
    "list_with_a_length_check": ("leak", "frames", None, 20_000),
    "leak_beside_a_deque": ("leak", "leaked", None, 20_300),
    "released_each_epoch": ("bounded", "results", None, 0),
    "runs_out_of_batches": ("leak", "outputs", None, 8000),
}
EXPECTED_FROM_REPORTS = {
    "running_mean": ("leak", "flow[1].running_mean"),
    "averaged_loss": ("leak", "self.smooth_loss"),
    "hooks_under_no_grad": ("leak", "model[*].activations"),
    "hooks_never_removed": ("leak", "model[1]._forward_hooks"),
    "hook_referencing_its_module": ("cycle", "Probe._forward_hooks[*].self"),
    "output_kept_on_ctx": ("cycle", "ReversibleBackward.y"),
    "cached_samples": ("leak", "Clips.__getitem__"),
    "stored_stack": ("leak", "handlers"),
    "abandoned_prefetch": ("leak", None),
    "unclosed_mkstemp": ("leak", None),
}


def run_variants(file, variants, *arguments):
    records = collect_records(
        "leak", file, format_sweep("variant", variants), *arguments, status=(1,)
    )
    return {record["params"]["variant"]: Record(**record) for record in records}


@pytest.fixture(scope="module")
def records():
    variants, limit = [*EXPECTED_GROWTH, "touched_pages"], "--max-leak-steps=150"
    numpy_variants = [name for name in variants if name in kept_without_torch.CASES]
    torch_variants = [name for name in variants if name not in numpy_variants]
    numpy_records = run_variants(WITHOUT_TORCH, numpy_variants, limit)
    return numpy_records | run_variants(KEPT, torch_variants, limit)


def format_record(record):
    return "\n".join(
        [
            format_summary(record),
            *(f"{label}: {text}" for label, text in format_detail_rows(record)),
        ]
    )


@pytest.mark.parametrize("variant", EXPECTED_GROWTH)
def test_verdict_holder_cause_and_rate(records, variant):
    verdict, holder, cause, data_bytes = EXPECTED_GROWTH[variant]
    record = records[variant]
    leak = record.leak
    assert (record.verdict, leak.holder, leak.held_by[0].cause) == (verdict, holder, cause)
    assert leak.held_by[0].in_child == variant.endswith("_a_worker")
    assert not record.notices
    if data_bytes:
        kinds = ["children"] if leak.held_by[0].in_child else ["tensors", "arrays", "shared"]
        rate = max(leak.holders[kind].bytes_per_step for kind in kinds)
        assert rate == pytest.approx(data_bytes, rel=0.1)


def test_contents_and_remedy_are_printed(records):
    view = format_record(records["tensor_view"])
    assert "still growing after 150 steps" in view
    assert "float32 tensors of shape (64,): 256 B views of 16,384 B storages" in view
    assert "remedy: A view retains" in view
    assert ".detach()" in format_record(records["summed_loss"])
    assert "batches (itertools.cycle of" in format_record(records["cycled"])
    assert 150 < records["module_global"].leak.held_by[0].count < 200


def test_growth_inside_a_library_reports_the_library_line(records):
    leak = records["inside_a_library"].leak
    assert leak.line.endswith(find_line(WITHOUT_TORCH, "# creates a logger"))
    assert leak.library_line.startswith("logging/__init__.py:")


@pytest.mark.parametrize("variant", ["filling_deque", "filling_queue", "trimmed_list"])
def test_a_bounded_container_reports_its_final_size(records, variant):
    assert records[variant].leak.level_bytes == pytest.approx(5000 * 20_000, rel=0.03)
    assert "levels off at about 101 MB" in format_record(records[variant])


def test_an_epoch_reports_its_period_and_height(records):
    epoch = records["released_each_epoch"].leak.epoch
    assert epoch.steps == 45
    assert epoch.height_bytes == pytest.approx(45 * 50_000, rel=0.03)
    assert "released every 45 steps" in format_record(records["released_each_epoch"])


def test_descriptors_and_processes(records):
    descriptors = records["worker_batches"].leak.counts["descriptors"]
    assert descriptors.per_step == pytest.approx(1, rel=0.05)
    assert descriptors.examples == "shared memory"
    assert "1 process per step" in format_record(records["programs_never_waited_for"])


def test_resident_memory_that_grows_faster_than_the_bytes_in_use(records):
    fragmented, touched = records["fragmented_heap"], records["touched_pages"]
    assert fragmented.leak.fragmented
    assert fragmented.leak.resident.bytes_per_step == pytest.approx(103_000, rel=0.1)
    assert (touched.verdict, touched.leak.fragmented) == ("none", False)
    assert touched.leak.resident.bytes_per_step == pytest.approx(16_384, rel=0.1)
    assert "resident memory: grows by 16.4 kB per step" in format_record(touched)


def test_pages_that_a_worker_copies(records):
    # Each of a batch's four names is on a separate page. The worker's warmup adds a little.
    assert 4 * 4096 * 0.9 < records["copied_by_a_worker"].bytes_per_step < 4 * 4096 * 1.4


def test_a_holder_in_a_short_script_is_named_by_its_variable(tmp_path):
    source = """
        import sys
        import torch

        def main(leaks):
            layer, outputs = torch.nn.Linear(8, 1000), []
            optimizer = torch.optim.SGD(layer.parameters())
            data = torch.utils.data.TensorDataset(torch.ones(120, 8), torch.ones(120))
            for x, _ in torch.utils.data.DataLoader(data, batch_size=2, num_workers=1):
                out = layer(x)
                out.sum().backward()
                optimizer.step()
                outputs += [out.detach()] * leaks

        main(int(sys.argv[1]))
    """
    arguments = "--image", IMAGE, "--device=cpu", "--json", "--", "{leaks}"
    result = run_cli("leak", write_file(tmp_path / "train.py", source), "leaks=0,1", *arguments)
    healthy, leaky = map(json.loads, result.stdout.splitlines())
    assert healthy["verdict"] not in ("leak", "cycle")
    assert (leaky["verdict"], leaky["leak"]["holder"]) == ("leak", "outputs")
    assert leaky["leak"]["holders"]["tensors"]["bytes_per_step"] == pytest.approx(8000, rel=0.01)


def test_a_workload_that_ends_early_is_reported(records):
    assert "(the workload ended)" in format_record(records["runs_out_of_batches"])


def test_a_leak_in_the_arrow_memory_pool():
    arguments = "variant=arrow_slices", "--max-leak-steps=75", "--image=none", "--device=cpu"
    record = json.loads(run_cli("leak", WITHOUT_TORCH, *arguments, "--json").stdout)
    leak = record["leak"]
    assert (leak["held_in"], leak["holder"]) == ("arrow", "slices")
    assert record["bytes_per_step"] == pytest.approx(4096 * 8, rel=0.1)
    assert leak["line"].endswith(find_line(WITHOUT_TORCH, "# creates an Arrow array"))


def test_leaks_from_public_reports():
    records = run_variants(REPORTED, EXPECTED_FROM_REPORTS, "--max-leak-steps=150")
    assert {
        name: (r.verdict, r.leak.holder) for name, r in records.items()
    } == EXPECTED_FROM_REPORTS
    threads = records["abandoned_prefetch"].leak.counts["threads"]
    assert (threads.per_step, threads.examples) == (1, "running fill_queue of reported.py")
    assert threads.line.endswith(find_line(REPORTED, "# starts the thread"))

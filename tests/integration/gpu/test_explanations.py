"""Where a peak or a failure is, and what causes it."""

import hashlib
import json

import pytest
from support import IMAGE, WORKLOADS, find_line, format_sweep, run_cli, write_file

from memrepro.formatting.record_text import format_detail_rows
from memrepro.schema.record import Record

MIB, GIB = 2**20, 2**30
CAUSES = WORKLOADS / "causes.py"
WEIGHTS_BYTES = 8 * 16 * MIB
# By case: the subcategory, its bytes by category, and a part of the remedy.
SUBCATEGORY_CASES = {
    "cache_weights": ("autocast_cache", {"other": WEIGHTS_BYTES // 2}, "cache_enabled=False"),
    "use_ddp": ("ddp_buckets", {"other": WEIGHTS_BYTES}, "gradient_as_bucket_view=True"),
    "step_adam": ("optimizer_temporaries", {"other": WEIGHTS_BYTES}, None),
    # The saved log-probabilities, their gradient, and the gradient of the logits.
    "classify": ("logits", {"activations": GIB, "other": 2 * GIB}, None),
    "fill_kv_cache": ("kv_cache", {"other": 4 * MIB}, None),
    "infer_with_graph": ("inputs", {"activations": GIB}, "torch.no_grad()"),
    "checkpoint_in_eval_mode": ("inputs", {"activations": GIB}, "model.train()"),
    # The last layer's output has been used already.
    "checkpoint_whole_model": ("recomputation", {"other": 7 * GIB}, "smaller segments"),
}
OTHER_CASES = ["use_fsdp", "fill_list", "retry_in_except", "split_segment"]
PHASES_SCRIPT = """
    import sys, torch
    from safetensors.torch import save_file
    evaluation_rows, save = int(sys.argv[1]), sys.argv[2]
    model = torch.nn.Embedding(1024, 256).cuda()  # 1 MiB, and 1 KiB for each row of its output
    weight, optimizer = model.weight, torch.optim.SGD(model.parameters())
    if save == "safetensors":
        model = torch.compile(model, backend="eager")
    for step in range(1, 7):
        model(torch.zeros(64, dtype=torch.long, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 3:
            index = torch.zeros(1, dtype=torch.long, device="cuda")
            with torch.no_grad():
                model.eval()(index.expand(evaluation_rows))  # evaluates
            model.train()
        if step == 5:
            state = {"copies": weight.detach().repeat(16, 1)}
            (torch.save if save == "torch" else save_file)(state, "checkpoint")
            del state
"""


def predict(file, *arguments):
    """A script's own arguments must be the last of `arguments`."""
    result = run_cli("predict", file.name, "--json", "--image", IMAGE, *arguments, cwd=file.parent)
    assert result.returncode in (0, 1), result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def format_rows(record):
    """The terminal's rows, as one text."""
    rows = format_detail_rows(Record.model_validate(record))
    return "\n".join(f"{label}: {text}" for label, text in rows)


def test_training_evaluation_and_saving_each_have_a_peak(tmp_path):
    file = write_file(tmp_path / "train.py", PHASES_SCRIPT)
    sweeps = format_sweep("rows", [2**16, 2**24]), "save=torch,safetensors"
    arguments = *sweeps, "--gpu=t4", "--whole-script", "--", "{rows}", "{save}"
    *records, failed, _ = predict(file, *arguments)
    line = find_line(file, "# evaluates")
    for record in records:
        peaks = {name: phase["peak_bytes"] / MIB for name, phase in record["phases"].items()}
        assert [peaks[name] for name in ("training", "evaluation", "saving")] == pytest.approx(
            [2, 1 + 64, 1 + 16], abs=0.6
        )
        assert (record["attribution"]["phase"], record["attribution"]["step"]) == ("evaluation", 4)
        assert f"peak reached: after step 3, {line}" in format_rows(record)
    assert (failed["failure"]["phase"], failed["failure"]["step"]) == ("evaluation", 4)
    assert f"failed: after step 3, evaluation, {line}" in format_rows(failed)


@pytest.fixture(scope="module")
def records():
    cases = [*SUBCATEGORY_CASES, *OTHER_CASES]
    arguments = format_sweep("case", cases), "--gpu=t4", "--ranks=2", "--whole-script"
    return dict(zip(cases, predict(CAUSES, *arguments, "--", "{case}"), strict=True))


@pytest.mark.parametrize("case", SUBCATEGORY_CASES)
def test_a_usual_cause_has_its_subcategory_and_remedy(records, case):
    subcategory, expected_sizes, remedy = SUBCATEGORY_CASES[case]
    sizes = records[case]["attribution"]["subcategories"][subcategory]
    assert sizes == pytest.approx(expected_sizes, abs=1024)
    remedies = format_rows(records[case]).partition("remedy: ")[2]
    assert remedy in remedies if remedy else not remedies


def test_fsdp_holds_the_gathered_weights_and_the_buffer_that_received_them(records):
    sizes = records["use_fsdp"]["attribution"]["subcategories"]["gathered_weights"]
    assert sum(sizes.values()) == 2 * WEIGHTS_BYTES


def test_only_avoidable_activations_are_reported(records):
    """At either peak, the input and seven layers' outputs are saved."""
    for case in SUBCATEGORY_CASES:
        attribution = records[case]["attribution"]
        assert attribution["unused_graph_bytes"] == 8 * GIB * (case == "infer_with_graph")
        assert attribution["uncheckpointed_bytes"] == 8 * GIB * (case == "checkpoint_in_eval_mode")


def test_a_failure_names_the_list_that_fills_the_gpu(records):
    failure, text = records["fill_list"]["failure"], format_rows(records["fill_list"])
    assert (failure["step"], failure["phase"], failure["caught"]) == (4, "forward", None)
    assert [(holder["path"], holder["bytes"]) for holder in failure["holders"]] == [
        ("outputs", 3 * 4 * GIB)
    ]
    # Six steps append to it, and the weight and its gradient have 16 MiB each.
    assert failure["required_bytes"] == pytest.approx(6 * 4 * GIB + 32 * MIB, abs=16 * MIB)
    assert "would need: at least 25.8 GB" in text  # the other rank is not predicted
    assert "held by: outputs in fill_list (list of 3): 12.9 GB" in text
    assert "cause: too little memory" in text and "expandable_segments" not in text


def test_a_retry_names_the_first_failure_and_its_traceback(records):
    failure, text = records["retry_in_except"]["failure"], format_rows(records["retry_in_except"])
    line = find_line(CAUSES, "# first attempt")
    assert failure["caught"] == {"asked_bytes": GIB, "line": line, "step": 1}
    holder = failure["holders"][0]
    # 14 GiB is what fits beside the weights.
    assert (holder["path"], holder["bytes"]) == ("OutOfMemoryError.__traceback__", 14 * GIB)
    assert f"earlier failure: {line}" in text and "Retry after the except clause" in text


def test_fragmentation_is_distinguished_from_too_little_memory(records):
    failure, text = records["split_segment"]["failure"], format_rows(records["split_segment"])
    # The weight's gradient may be in the large segment too.
    assert failure["fragmented_bytes"] == pytest.approx((10 - 1) * GIB, abs=20 * MIB)
    # The large batch and a small one are live together, which a T4 has room for.
    assert failure["required_bytes"] == pytest.approx(11 * GIB, abs=50 * MIB)
    assert "cause: fragmentation" in text and "expandable_segments:True" in text


def test_a_failure_depends_on_what_only_its_unlimited_rerun_read(tmp_path):
    write_file(tmp_path / "rows.txt", "3")
    (tmp_path / "latest").symlink_to("rows.txt")
    workload = write_file(
        tmp_path / "net.py",
        """
        import contextlib, os, torch
        def setup(device):
            assert os.path.exists("rows.txt")
            weights = torch.empty(20 * 2**30, dtype=torch.uint8, device=device)
            with contextlib.suppress(ImportError):
                import optional_plugin
            rows = int(open(os.readlink("latest")).read())
            return lambda: weights[:rows].clone()
        """,
    )
    [record] = predict(workload, "--gpu=t4", "--steps=1")
    assert record["status"] == "oom"
    assert record["inputs"]["rows.txt"] == hashlib.sha256(b"3").hexdigest()
    assert "latest" in record["symlinks"]
    assert "optional_plugin" in record["absent_modules"]["."].split()

"""Verdicts and rates, through the CLI."""

import pytest
from support import IS_EXHAUSTIVE, WORKLOADS, collect_records, find_line, format_sweep, write_file

LEAKY = WORKLOADS / "leaky.py"
KINDS = ("tensors", "arrays", "python", "native")
SHORT_RUN = "--max-leak-steps=300"


def test_256_bytes_per_step_are_detected_within_300_steps():
    records = collect_records(
        "leak", LEAKY, format_sweep("kind", KINDS), "size=256", SHORT_RUN, status=(1,)
    )
    assert [(r["verdict"], r["leak"]["steps"]) for r in records] == [("leak", 300)] * 4


def test_rate_kind_of_memory_and_line():
    kinds = (*KINDS, "mapped", "cycle")
    records = collect_records(
        "leak", LEAKY, format_sweep("kind", kinds), "size=16384", SHORT_RUN, status=(1,)
    )
    # malloc adds a header of 16 bytes. Each bytes object takes 128, and 8 in the list.
    exact_rates = {"tensors": 16384, "arrays": 16384, "python": 120 * 128, "native": 16400}
    for kind, record in zip(kinds, records, strict=True):
        leak, memory_kind = record["leak"], "tensors" if kind == "cycle" else kind
        assert record["verdict"] == ("cycle" if kind == "cycle" else "leak")
        assert record["bytes_per_step"] == pytest.approx(16384, rel=0.1)
        assert leak["held_in"] == memory_kind
        assert leak["line"].endswith(find_line(LEAKY, f"# leaks {kind}"))
        low, high = leak["holders"][memory_kind]["interval"]
        assert low <= exact_rates.get(kind, 16384) <= high < low + 500
        assert leak["holder"] == {"native": None, "cycle": "list[*]"}.get(kind, "leaked")
    low, high = records[3]["leak"]["interval"]
    assert low <= 16400 <= high


def test_a_jump_every_500_steps_is_detected_by_default():
    arguments = "kind=arrays", "size=1024", "every=500"
    [record] = collect_records("leak", LEAKY, *arguments, status=(1,))
    assert (record["verdict"], record["leak"]["holder"]) == ("leak", "leaked")
    assert record["bytes_per_step"] == pytest.approx(1024, rel=0.1)
    # The record, like the sample table, hardly grows with the steps.
    assert record["leak"]["steps_read"][-1] == record["leak"]["steps"] == 9600
    assert len(record["leak"]["after_gc"]["arrays"]) == 1050


def test_healthy_workloads_are_not_false_positives():
    expected = {
        "mlp": "none",
        "logs_its_loss": "none",
        "keeps_a_result_of_random_size": "none",
        "persistent_workers": "none",
        "allocates_once_late": "bounded",
    }
    records = collect_records("leak", WORKLOADS / "healthy.py", format_sweep("variant", expected))
    assert {record["params"]["variant"]: record["verdict"] for record in records} == expected
    healthy, late = records[0]["leak"], records[4]["leak"]
    assert (healthy["steps"], healthy["ended_by"]) == (1200, "answer")
    assert 128 <= healthy["detectable_bytes_per_step"] < 256
    assert healthy["detectable_gap_steps"] >= 500
    assert late["level_bytes"] == pytest.approx(4_000_000, rel=0.02)
    assert 190 < late["level_from_step"] <= 200


def test_caches_and_buffers_are_bounded():
    variants = "flushes_each_epoch memoized replay_list_with_a_capacity convolves_varying_lengths"
    sweep = format_sweep("variant", variants.split())
    limit = [] if IS_EXHAUSTIVE else ["--max-leak-steps=600"]
    records = collect_records("leak", WORKLOADS / "healthy.py", sweep, *limit)
    assert [record["verdict"] for record in records] == ["bounded"] * 4


def test_the_step_count_depends_on_work_and_not_on_time(tmp_path):
    source = """
        import time
        import numpy as np

        def setup(pause: float, scratch: int):
            cache = {}

            def step():
                time.sleep(pause)
                np.empty(scratch, np.uint8)
                cache[min(len(cache), 40)] = np.ones(1000)

            return step
    """
    arguments = "scratch=1,100000000", "pause=0,0.003"
    records = collect_records("leak", write_file(tmp_path / "w.py", source), *arguments)
    results = {(r["params"]["scratch"], r["verdict"], r["leak"]["steps"]) for r in records}
    assert results == {(1, "bounded", 1200), (10**8, "bounded", 300)}


def test_a_fast_leak_gets_a_verdict_before_memory_runs_out():
    arguments = "kind=arrays", "size=4000000", "--memory-limit=1GiB"
    [record] = collect_records("leak", LEAKY, *arguments, status=(1,))
    assert (record["status"], record["verdict"]) == ("ok", "leak")
    assert (record["leak"]["ended_by"], record["leak"]["holder"]) == ("room", "leaked")


def test_a_descriptor_leak_gets_a_verdict_before_descriptors_run_out(tmp_path):
    source = """
        import os
        import resource

        def setup():
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            return lambda: os.pipe()
    """
    [record] = collect_records("leak", write_file(tmp_path / "w.py", source), status=(1,))
    expected = {"verdict": "leak", "per_step": 2, "examples": "pipes", "line": "w.py:6"}
    descriptors = record["leak"]["counts"]["descriptors"]
    assert descriptors | {"line": descriptors["line"][-6:]} == expected


def test_slow_steps_get_a_verdict_within_the_timeout(tmp_path):
    source = """
        import itertools
        import time

        def setup(stall: bool):
            leaked, steps = [], itertools.count()

            def step():
                leaked.append(bytes(50_000))
                time.sleep(600 if stall and next(steps) == 40 else 0.04)

            return step
    """
    arguments = write_file(tmp_path / "w.py", source), "stall=false,true", "--timeout=6"
    for record in collect_records("leak", *arguments, status=(1,)):
        leak = record["leak"]
        assert (record["verdict"], leak["ended_by"], leak["holder"]) == ("leak", "time", "leaked")
        assert record["bytes_per_step"] == pytest.approx(50_000, rel=0.1)


def test_a_leak_test_has_the_same_peak_as_a_measurement(tmp_path):
    source = "import torch\ndef setup(): return lambda: torch.empty(100, dtype=torch.uint8)"
    [record] = collect_records("leak", write_file(tmp_path / "w.py", source), "--max-leak-steps=50")
    assert record["peak_bytes"] == 100

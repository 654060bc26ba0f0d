"""Tensors and arrays are counted regardless of what allocated their memory."""

import json
import random
import zipfile

import pytest
import storages
from known_peaks import FILL_VALUE_BYTES
from storages import KINDS, MAPPED_KINDS, SCAN_DETECTED_KINDS
from support import (
    IS_EXHAUSTIVE,
    WORKLOADS,
    collect_records,
    find_line,
    format_sweep,
    run_cli,
    write_file,
)

MIB = 2**20
SIZES = MIB // 4, MIB, 3 * MIB
CHILD_BYTES = 40 * MIB
PLAN_COUNT = 40 if IS_EXHAUSTIVE else 20


def get_caveat_kinds(record):
    return [caveat["kind"] for caveat in record["caveats"]]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("storage")
    for size in SIZES:
        storages.write_input_files(data_directory, size)
    return data_directory


def run_plans(plans, directory, *options):
    """Run on the host, because the images have neither safetensors nor Arrow."""
    (directory / "plans.json").write_text(json.dumps(plans))
    arguments = WORKLOADS / "mixtures.py", format_sweep("plan", range(len(plans))), *options
    result = run_cli("measure", *arguments, "--image=none", "--repeats=0", "--json", cwd=directory)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_each_kind_counts_once_and_only_while_it_is_live(data_directory):
    setup_plans = [[{"kind": kind, "size": MIB, "when": "setup"}] for kind in KINDS]
    transient_plans = [
        [{"kind": kind, "size": MIB, "when": "transient", "step": 1}]
        for kind in KINDS
        if kind not in SCAN_DETECTED_KINDS
    ]
    records = run_plans(setup_plans + transient_plans, data_directory, "--steps=3")
    for [item], record in zip(setup_plans + transient_plans, records, strict=True):
        assert record["peak_bytes"] == MIB, item
        assert record["end_bytes"] == (MIB if item["when"] == "setup" else 0), item
        assert record["caveats"] == [], item
        is_parameter = item["kind"] == "mapped_parameter"
        assert record["attribution"]["parts"]["parameters"] == (MIB if is_parameter else 0)


def generate_plan(seed):
    rng = random.Random(seed)
    plan = []
    for _ in range(rng.randint(2, 6)):
        when = rng.choice(["setup", "setup", "thread", "retained", "transient", "transient"])
        kind, size = rng.choice([*KINDS, *MAPPED_KINDS]), rng.choice(SIZES)
        if when == "transient" and kind in SCAN_DETECTED_KINDS:
            continue  # only the untracked-memory check detects these, and only when they are large
        step = rng.choice([1, 2, 7, 20, 60])
        plan.append({"kind": kind, "size": size, "when": when, "step": step})
    if rng.random() < 0.3:
        plan.append({"kind": None, "size": CHILD_BYTES, "when": rng.choice(["worker", "fork"])})
    return plan


def list_sizes(items, kinds):
    return [item["size"] for item in items if item["kind"] in kinds]


def read_pickle_size(checkpoint):
    """`torch.load` copies the checkpoint's pickle into a temporary buffer, even with `mmap`."""
    with zipfile.ZipFile(checkpoint) as archive:
        return archive.getinfo(f"{checkpoint.stem}/data.pkl").file_size


def test_no_mixture_gives_a_wrong_value_without_a_caveat(data_directory):
    plans = [generate_plan(seed) for seed in range(PLAN_COUNT)]
    exact_count = 0
    for plan, record in zip(plans, run_plans(plans, data_directory), strict=True):
        caveat_kinds = set(get_caveat_kinds(record))
        retained = [item for item in plan if item["when"] != "transient"]
        transient = [item for item in plan if item["when"] == "transient"]
        retained_bytes = sum(list_sizes(retained, KINDS))
        transient_sizes = list_sizes(transient, KINDS)
        for size in list_sizes(transient, ["mapped_checkpoint"]):
            transient_sizes.append(read_pickle_size(data_directory / f"{size}.pt"))
        expected_peak_bytes = retained_bytes + max(transient_sizes, default=0)
        assert record["peak_bytes"] <= expected_peak_bytes, plan
        is_exact = record["peak_bytes"] == expected_peak_bytes
        assert is_exact or "found late" in caveat_kinds, plan
        assert record["end_bytes"] == retained_bytes, plan
        steps = [item["step"] for item in plan if item["when"] in ("retained", "transient")]
        assert max(steps, default=1) > 1 or "incomplete" not in caveat_kinds, plan
        exact_count += is_exact and caveat_kinds <= {"child processes", "incomplete"}
        mapped_bytes = sum(list_sizes(retained, MAPPED_KINDS))
        assert (record["mapped"] or {"bytes": 0})["bytes"] >= mapped_bytes, plan
        child_bytes = sum(item["size"] for item in plan if item["kind"] is None)
        assert (record["children"] or {"peak_bytes": 0})["peak_bytes"] >= 0.9 * child_bytes, plan
        assert ("child processes" in caveat_kinds) == bool(child_bytes), plan
    assert exact_count >= 0.8 * PLAN_COUNT  # a caveat on every record would be useless


@pytest.fixture(scope="module")
def edge_case_records(tmp_path_factory):
    file = write_file(
        tmp_path_factory.mktemp("edge_cases") / "edge_cases.py",
        """
        import ctypes, tempfile, numpy as np, torch
        from torch.utils.data import DataLoader

        TABLE = torch.ones(250_000)  # on import
        np.ones(2**19)  # a spike on import

        def setup(variant: str):
            if variant in ("sliced", "written"):
                with tempfile.TemporaryFile() as file:
                    file.truncate(2**30)
                    rows = np.memmap(file, np.uint8, mode="c", shape=(1024, 2**20))
            if variant == "objects":
                retained = [bytes(1000) + b"x" for _ in range(50_000)]
            loader = DataLoader(TABLE.view(2, -1).expand(40, 2, -1), batch_size=8, num_workers=1)
            def step():
                if variant == "sliced":
                    return rows[:8].max()
                if variant == "written":
                    rows[:8] = 1
                if variant == "objects":
                    return len(retained)
                if variant == "library":
                    np.ctypeslib.as_array((ctypes.c_uint8 * 2**26)()).fill(1)
                if variant == "workers":
                    return next(iter(loader))
                if variant == "moved":
                    torch.empty(2**22, dtype=torch.uint8).share_memory_()
            return step
        """,
    )
    variants = "nothing sliced written objects library workers moved".split()
    records = collect_records(
        "measure", file, format_sweep("variant", variants), "--steps=2", "--repeats=0"
    )
    return dict(zip(variants, records, strict=True)) | {"file": file}


def test_an_allocation_at_import_is_attributed_to_its_line(edge_case_records):
    record = edge_case_records["nothing"]
    assert record["peak_bytes"] == 10**6 + 4 * MIB + FILL_VALUE_BYTES
    assert (record["setup_bytes"], record["caveats"]) == (10**6, [])
    line = record["attribution"]["lines"][0]["where"]
    assert line.endswith(find_line(edge_case_records["file"], "a spike on import"))
    [predicted] = collect_records(
        "predict", edge_case_records["file"], "variant=nothing", "--steps=2"
    )
    assert predicted["setup_bytes"] == 10**6


def test_mapped_data_is_excluded_from_the_peak_until_it_is_written(edge_case_records):
    sliced, written = edge_case_records["sliced"], edge_case_records["written"]
    assert (sliced["end_bytes"], sliced["mapped"]["bytes"]) == (10**6, 2**30)
    # The kernel maps some pages around each one that is read.
    assert 8 * MIB <= sliced["mapped"]["resident_bytes"] <= 32 * MIB
    assert written["end_bytes"] == 10**6 + 8 * MIB
    assert written["mapped"]["bytes"] == 2**30 - 8 * MIB


def test_untracked_memory_gets_a_caveat(edge_case_records):
    for variant in ("objects", "library"):
        assert get_caveat_kinds(edge_case_records[variant]) == ["uncounted memory"]


def test_shared_memory_counts(edge_case_records):
    assert edge_case_records["workers"]["peak_bytes"] == 10**6 + 8 * 10**6
    assert edge_case_records["workers"]["children"]["count"] == 1
    assert edge_case_records["moved"]["peak_bytes"] == 10**6 + 2 * 4 * MIB  # both copies

"""`cuda.fit`, `--budget` and `--largest`, through the command line."""

import pytest
from support import IMAGE, collect_records, format_sweep, run_cli, write_file

WORKLOAD = """
    import itertools, torch
    def setup(case: str, device: str = "cpu"):
        counter, retained = itertools.count(1), []
        weight = torch.ones(8, device=device, requires_grad=True)
        optimizer = torch.optim.Adam([weight])
        if case == "fraction":
            torch.cuda.set_per_process_memory_fraction(0.25)
        def step():
            number, gibibytes = next(counter), 1
            if case == "finite" and number > 3:
                raise StopIteration
            if case == "variable" and number % 5 == 0:
                gibibytes = 2
            if case == "late" and number == 12:
                gibibytes = 20
            if case == "leak":
                retained.append(torch.empty(1000, device=device))
            if case == "host":
                retained.append(b"x" * 2**60)
            torch.empty(gibibytes << 30, dtype=torch.uint8, device=device)
            weight.sum().backward()
            if case != "accumulation" or number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return step
"""
EXPECTED = {
    "steady": ("fits", "steady steps"),
    "accumulation": ("fits", "steady steps"),
    "finite": ("fits", "whole run"),
    "fraction": ("fits", "steady steps"),
    "variable": ("may fit", "partial"),
    "leak": ("may fit", "partial"),
    "late": ("does not fit", None),
    "host": (None, None),
}
SCRIPT = """
    import sys, torch
    weight = torch.ones(8, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for _ in range(int(sys.argv[1])):
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
        weight.sum().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def predictions(tmp_path_factory):
    file = write_file(tmp_path_factory.mktemp("verdicts") / "workload.py", WORKLOAD)
    cases = format_sweep("case", EXPECTED)
    return dict(zip(EXPECTED, collect_records("predict", file, cases, "--gpu=t4"), strict=True))


@pytest.mark.parametrize("case", EXPECTED)
def test_only_a_steady_or_finished_workload_fits(predictions, case):
    record = predictions[case]
    assert ((record["cuda"] or {}).get("fit"), record["coverage"]) == EXPECTED[case]
    caveats = [(caveat["kind"], caveat["direction"]) for caveat in record["caveats"]]
    assert (("incomplete", "too low") in caveats) == (record["coverage"] == "partial")


def test_a_host_oom_names_the_host(predictions):
    assert predictions["host"]["reason"].startswith("host memory ran out, not the GPU's")


def test_capacity_follows_the_memory_fraction(predictions):
    # The T4's context takes 140 MiB, and a fraction is of the total.
    total_bytes = predictions["steady"]["cuda"]["capacity_bytes"] + 140 * 2**20
    assert predictions["fraction"]["cuda"]["capacity_bytes"] == total_bytes // 4


def test_a_script_that_ends_in_an_error_may_fit_and_fails_a_budget(tmp_path):
    file = write_file(tmp_path / "train.py", SCRIPT)
    file.write_text(f"{file.read_text()}assert __import__('sys').argv[1] == '1', 'too late'\n")
    # An eighth of the T4's 15.6 GB.
    fraction = "--env=PYTORCH_CUDA_ALLOC_CONF=per_process_memory_fraction:0.125"
    options = "--gpu=t4", "--budget=2GB", "--image", IMAGE, fraction
    process = run_cli("predict", file, "updates=1,50", *options, "--", "{updates}")
    finished, stopped = process.stdout.split("updates=50")
    assert " fits in 1.95 GB" in finished and "within the budget" in finished
    assert "may fit in 1.95 GB" in stopped and "AssertionError('too late')" in stopped
    assert process.returncode == 1


def test_a_budget_passes_growing_memory_only_for_the_requested_steps(tmp_path):
    source = """
        import numpy
        def setup():
            retained = []
            return lambda: retained.append(numpy.empty(1000, "u1"))
    """
    arguments = "measure", write_file(tmp_path / "w.py", source), "--budget=1GB", "--image", IMAGE
    default, requested = run_cli(*arguments), run_cli(*arguments, "--steps=7")
    assert (default.returncode, requested.returncode) == (1, 0)
    assert "may exceed the budget of 1 GB" in default.stdout and "--steps N" in default.stdout
    assert "within the budget of 1 GB, by 1 GB, for 7 steps" in requested.stdout


@pytest.mark.parametrize(
    ("size", "status", "expected"),
    [
        (10**6, 0, "within the budget of 1 MB, by 0 B"),
        (10**6 + 1000, 1, "over the budget of 1 MB, by 1 kB"),
        (10**13, 1, "no peak"),
    ],
)
def test_a_budget_sets_the_exit_status(tmp_path, size, status, expected):
    source = "import numpy\ndef setup(size: int): return lambda: numpy.empty(size, 'u1')"
    arguments = f"size={size}", "--budget=1MB", "--steps=1", "--repeats=0", "--image", IMAGE
    result = run_cli("measure", write_file(tmp_path / "w.py", source), *arguments)
    assert (result.returncode, expected in result.stdout) == (status, True), result.stderr


@pytest.mark.parametrize(("budget", "status"), [("8G", 0), ("8000", 0), ("400B", 1), ("8", 2)])
def test_a_budget_needs_a_unit_only_if_it_is_tiny(tmp_path, budget, status):
    file = write_file(
        tmp_path / "w.py", "import numpy\ndef setup(): return lambda: numpy.empty(100)"
    )
    result = run_cli("measure", file, f"--budget={budget}", "--steps=1", "--image", IMAGE)
    assert result.returncode == status, result.stderr


def test_largest_on_the_cpu_is_bounded_by_memory_limit(tmp_path):
    file = write_file(
        tmp_path / "w.py",
        """
        import numpy as np
        def setup(blocks: int = 1):
            return lambda: np.empty(blocks * 30_000_000, dtype=np.uint8)
        """,
    )
    arguments = "--largest=blocks", "--memory-limit=200MB", "--steps=1", "--repeats=0"
    result = run_cli("measure", file, *arguments, "--image", IMAGE)
    assert "the largest blocks that fits is 6, for 1 step\n" in result.stdout, result.stderr

"""Code that runs without memrepro also runs under it, and failures are classified correctly."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import IMAGE, collect_records, find_line, format_sweep, run_cli, write_file

SHORT_RUN_FLAGS = "--steps=2", "--repeats=1"


def test_side_effects_happen_once_when_torch_was_not_preloaded(tmp_path):
    file = write_file(
        tmp_path / "once.py",
        """
        import importlib
        def log_event(name):
            with open(__file__ + ".log", "a") as log:
                print(name, file=log)
        log_event("import")
        def setup(index: int):
            log_event("setup")
            torch = importlib.import_module("tor" + "ch")
            weight = torch.nn.Parameter(torch.rand(1000))
            return lambda: log_event("step") or {"first": weight[0]}
        """,
    )
    # The first scenario imports torch itself, which takes far more than the limit.
    records = collect_records(
        "measure",
        file,
        "index=1,2",
        *SHORT_RUN_FLAGS,
        "--memory-limit=50MB",
        f"--writable={file}.log",
    )
    assert Path(f"{file}.log").read_text().split() == ["import", "setup", *["step"] * 3] * 2
    for record in records:
        assert record["peak_bytes"] == record["attribution"]["parts"]["parameters"] == 4000
        assert (record["metrics"], record["caveats"]) == (records[1]["metrics"], [])


TRANSFORMS = """
import torch
from torch import func
from memrepro import phase
def setup(case: str):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Sigmoid(), torch.nn.Linear(6, 1))
    x = torch.rand(6)
    def run_dual():
        with torch.autograd.forward_ad.dual_level():
            out = model(torch.autograd.forward_ad.make_dual(x, x))
            return torch.autograd.forward_ad.unpack_dual(out).tangent
    def forward_in_phase(row):
        with phase("inside"):
            return model(row)
    run = {
        "jvp": lambda: func.jvp(model, (x,), (x,))[1],
        "jacfwd": lambda: func.jacfwd(model)(x),
        "hessian": lambda: func.hessian(model)(x),
        "per_sample": lambda: func.vmap(func.grad(lambda row: model(row).sum()))(x.expand(3, 6)),
        "vmap": lambda: func.vmap(model)(x.expand(3, 6)),
        "functional": lambda: func.functionalize(lambda y: model(y.clone().add_(1)))(x),
        "linearize": lambda: func.linearize(model, x)[1](x),
        "dual": run_dual,
        "export": lambda: torch.export.export(model, (x,)).module()(x),
        "strict": lambda: torch.export.export(model, (x,), strict=True).module()(x),
        "compile": lambda: torch.compile(forward_in_phase, backend="aot_eager", fullgraph=True)(x),
        "fx": lambda: torch.fx.symbolic_trace(model)(x),
    }[case]
    def step():
        result = run().sum()
        if result.requires_grad:
            result.backward()
        return {"sum": result.detach()}
    return step
"""


def test_torch_transforms_match_an_uninstrumented_run(tmp_path):
    cases = """jvp jacfwd hessian per_sample vmap functional linearize dual export strict compile
        fx""".split()
    file = write_file(tmp_path / "transforms.py", TRANSFORMS)
    namespace = {}
    exec(TRANSFORMS, namespace)
    for case, record in zip(
        cases,
        collect_records("measure", file, format_sweep("case", cases), *SHORT_RUN_FLAGS),
        strict=True,
    ):
        reference_case = case if case not in ("export", "strict", "compile") else "fx"
        assert record["metrics"]["sum"] == pytest.approx(
            namespace["setup"](reference_case)()["sum"].item()
        ), case
        assert record["attribution"]["parts"]["parameters"] >= 4 * (42 + 7), case
        for untracked_case, context in ("per_sample", "torch.func"), ("compile", "compiled code"):
            assert case != untracked_case or context in record["notices"][0]


@pytest.fixture
def edge_case_workload(tmp_path):
    return write_file(
        tmp_path / "json.py",  # shadows a standard module
        """
        import ctypes, io, multiprocessing, os, sys, threading, numpy as np
        def square(number):
            return number * number
        class NullStream:
            def write(self, text):
                return len(text)
        def setup(case: str):
            weights = np.empty(3_000_000, np.uint8)  # the weights
            if case == "crash":
                multiprocessing.Process(target=threading.Event().wait).start()
            if case == "replaced":
                sys.stdout, sys.stderr = NullStream(), None
            if case == "closed":
                sys.stdout.close()
            def step():
                if case in ("spawn", "forkserver"):
                    with multiprocessing.get_context(case).Pool(1) as pool:
                        return {"nine": pool.apply(square, [3])}
                if case == "fork":
                    child = os.fork() or sys.exit(9)
                    return {"nine": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}
                if case == "crash":
                    ctypes.memset(8, 0, 1)  # the crash
                if case == "message":
                    raise RuntimeError("the replay buffer is out of memory slots")
                if case == "raised":
                    raise MemoryError("the cache has no such key")
                if case == "undecodable":
                    raise OSError(b"\\xff".decode(errors="surrogateescape"))
                if case == "caught":
                    try:
                        np.empty(2**40, np.uint8)
                    except MemoryError:
                        pass
                if case == "oversized":
                    np.concatenate([np.empty(10**6, np.uint8), np.empty(2**40, np.uint8)])  # 1 TiB
                return {"nine": np.int8(9), "name": np.str_("x"), "z": 1j, "size": len(weights)}
            return step
        """,
    )


def test_child_processes_replaced_streams_and_unusual_metrics(edge_case_workload):
    cases = ["spawn", "forkserver", "fork", "replaced", "closed", "caught"]
    for record in collect_records(
        "measure", edge_case_workload, format_sweep("case", cases), *SHORT_RUN_FLAGS
    ):
        assert record["metrics"]["nine"] == 9
        string_bytes = 4 if "size" in record["metrics"] else 0  # np.str_("x"), in UCS-4
        assert record["peak_bytes"] == 3_000_000 + string_bytes


def test_workload_errors_are_not_oom_and_a_crash_is_reported_immediately(edge_case_workload):
    cases = "case=message,raised,undecodable,crash"
    result = run_cli(
        "measure", edge_case_workload, cases, "--image", IMAGE, "--timeout=100", "--json"
    )
    assert (result.returncode, result.stdout) == (2, "")
    for expected in (
        "out of memory slots",
        "MemoryError: the cache",
        "OSError: \\udcff",
        "SIGSEGV",
    ):
        assert expected in result.stderr
    assert f"{find_line(edge_case_workload, '# the crash')} before" in result.stderr


def test_oom_reports_live_memory_and_the_allocating_line(edge_case_workload):
    [record] = collect_records("measure", edge_case_workload, "case=oversized", status=(0, 1))
    failure = record["failure"]
    assert (record["status"], failure["asked_bytes"]) == ("oom", 2**40)
    assert failure["line"].endswith(find_line(edge_case_workload, "# 1 TiB"))
    assert failure["alive_bytes"] == 3_000_000 + 1_000_000
    assert [(holder["path"], holder["bytes"]) for holder in failure["holders"]] == [
        ("weights", 3_000_000)
    ]
    assert failure["attribution"]["lines"][0]["where"].endswith(
        find_line(edge_case_workload, "# the weights")
    )


def test_only_the_workloads_memory_counts_against_its_limit(tmp_path):
    file = write_file(
        tmp_path / "limited.py",
        """
        import torch
        def setup(case: str):
            weight, retained = torch.ones(2, requires_grad=True), []
            def step():
                for _ in range(40_000 * (case == "busy")):
                    weight.sin().cos()
                if case == "tensor":
                    torch.empty(10**8)  # too large
                while case == "shared":  # the kernel's limit does not cover shared memory
                    retained.append(torch.ones(10**6).share_memory_())  # grows
            return step
        """,
    )
    arguments = "case=busy,tensor,shared", "--memory-limit=30MB", "--steps=1", "--repeats=0"
    busy, tensor, shared = collect_records("measure", file, *arguments, status=(0, 1))
    assert (busy["status"], busy["peak_bytes"], busy["caveats"]) == ("ok", 3 * 8, [])
    assert (tensor["failure"]["asked_bytes"], tensor["failure"]["alive_bytes"]) == (4 * 10**8, 8)
    assert shared["failure"]["line"].endswith(find_line(file, "# grows"))
    assert shared["failure"]["alive_bytes"] > 10**7


SYSTEM_PYTHON = Path(f"/usr/bin/python3.{sys.version_info.minor}")


@pytest.mark.skipif(not SYSTEM_PYTHON.exists(), reason="the system has no Python of this version")
def test_python_that_is_not_position_independent(tmp_path):
    """Debian's is not. memray then has to look up the real `malloc`, or it calls itself."""
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    packages.rmdir()
    packages.symlink_to(sysconfig.get_path("purelib"))
    file = write_file(
        tmp_path / "grows.py",
        """
        import numpy as np
        def setup():
            retained = []
            return lambda: retained.append(np.ones(100_000))
        """,
    )
    command = [tmp_path / "env/bin/python", "-c", "from memrepro.cli.main import main; main()"]
    result = subprocess.run([*command, "leak", file, "--json"], capture_output=True, text=True)
    assert result.stdout, result.stderr
    record = json.loads(result.stdout)
    assert record["verdict"] == "leak"
    assert record["leak"]["line"].endswith(find_line(file, "np.ones"))

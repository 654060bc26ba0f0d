"""torch.compile on the CPU."""

import json
import shutil
import subprocess
import sys

import pytest
from support import find_line, run_cli, write_file

WORKLOAD = """
import torch
def setup(repetition: int = 0):
    net = torch.nn.Sequential(torch.nn.Linear(60, 300), torch.nn.SiLU())
    compiled, x = torch.compile(net), torch.ones(500, 60)
    def step():
        net.zero_grad()
        compiled(x).sum().backward()  # the step
    return step
"""
PROFILER = """
import itertools, torch, compiled
torch.set_num_threads(1)
with torch.profiler.profile(profile_memory=True) as profile:
    step = compiled.setup()
    step(), step()
events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
print(max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))))
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_the_peak_equals_the_profilers_with_a_cold_and_a_warm_cache(tmp_path, monkeypatch):
    workload, cache = write_file(tmp_path / "compiled.py", WORKLOAD), tmp_path / "cache"
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        # Probing the vector instructions and precompiling headers take longer than the kernels.
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    }
    arguments = (
        "repetition=1,2",
        "--steps=2",
        "--image=none",
        f"--writable={cache}",
        *(f"--env={name}={value}" for name, value in variables.items()),
    )
    result = run_cli("measure", workload.name, *arguments, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert any(cache.rglob("*.so"))  # otherwise the second repetition had a cold cache too
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    expected_bytes = int(subprocess.check_output([sys.executable, "-c", PROFILER], cwd=tmp_path))
    cold, warm = map(json.loads, result.stdout.splitlines())
    for record in (cold, warm):
        assert (record["peak_bytes"], record["caveats"], record["children"]) == (
            expected_bytes,
            [],
            None,
        )
        assert record["phases"]["compile"]["calls"] >= 1
        assert record["attribution"]["lines"][0]["where"] == find_line(workload, "# the step")

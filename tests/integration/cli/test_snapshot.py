"""`--snapshot`, read back with torch's own tools."""

import json
import pickle
from itertools import accumulate

import pytest
from support import IMAGE, find_line, run_cli, write_file
from torch.cuda import _memory_viz

import memrepro

WORKLOAD = """
    import torch
    def setup(rows: int = 1000, device: str = "cpu"):
        weight = torch.ones(1000, device=device, requires_grad=True)
        def step():
            (weight.expand(rows, 1000).exp() * 2).sum().backward()  # the step
        return step
"""


def compute_peak_bytes(snapshot):
    [entries], signs = snapshot["device_traces"], {"alloc": 1, "free_completed": -1}
    return max(accumulate(signs.get(entry["action"], 0) * entry["size"] for entry in entries))


@pytest.mark.parametrize(
    "arguments",
    [["predict", "--gpu=t4"], ["measure", "--device=cpu", "--repeats=0"], ["predict"]],
    ids=" ".join,
)
def test_torch_renders_the_snapshot_and_its_peak_is_the_records(tmp_path, arguments):
    file, path = write_file(tmp_path / "workload.py", WORKLOAD), tmp_path / "history.pickle"
    flags = "--steps=2", "--json", "--image", IMAGE, "--snapshot", path.name
    result = run_cli(*arguments, file.name, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert path.read_bytes()[:2] == b"\x80\x04"  # protocol 4
    snapshot = pickle.loads(path.read_bytes())
    [entries] = snapshot["device_traces"]
    assert compute_peak_bytes(snapshot) == json.loads(result.stdout)["peak_bytes"] >= 2 * 4_000_000
    large_entries = [e for e in entries if (e["action"], e["size"]) == ("alloc", 4_000_000)]
    assert len(large_entries) >= 2 * 4  # two in each forward and in each backward pass
    for entry in large_entries:
        lines = [f"{frame['filename']}:{frame['line']}" for frame in entry["frames"]]
        assert any(line.endswith(find_line(file, "# the step")) for line in lines)
        assert entry["addr"] < 2**53  # so that JavaScript reads it exactly
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert f"{len(entries)} entries" in _memory_viz.trace(snapshot)
    assert "Active Memory Timeline" in _memory_viz.trace_plot(snapshot)


def test_the_python_functions_take_a_snapshot(tmp_path):
    file, path = write_file(tmp_path / "workload.py", WORKLOAD), tmp_path / "history.pickle"
    record = memrepro.predict(file, gpu="t4", steps=2, image=IMAGE, snapshot=str(path))
    assert compute_peak_bytes(pickle.loads(path.read_bytes())) == record.peak_bytes
    with pytest.raises(memrepro.UserError, match="fit takes no `snapshot`"):
        memrepro.fit(file, gpu="t4", snapshot=path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--snapshot=workload.py"], "must end in .pickle"),
        (["--snapshot=absent/history.pickle"], "existing directory"),
        (["rows=1,2", "--snapshot=history.pickle"], "this sweep has 2"),
    ],
)
def test_an_unusable_request_is_refused_before_the_run(tmp_path, arguments, message):
    file = write_file(tmp_path / "workload.py", WORKLOAD)
    result = run_cli("predict", file.name, *arguments, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr
    assert list(tmp_path.iterdir()) == [file]

"""Scripts without an optimizer."""

import json

import pytest
from support import IMAGE, find_line, run_cli, write_file

SCRIPT = """
    import itertools, sys, torch

    variant, device = sys.argv[1:]
    encoder = torch.nn.Linear(64, 64).to(device)
    decoder = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()).to(device)
    state = torch.ones(32, 64, device=device)

    class Runner:
        def run(self):
            optimizer = torch.optim.SGD(decoder.parameters())
            for _ in range(400):
                decoder(state).sum().backward()
                optimizer.step()

    if variant == "decode":
        for _ in itertools.count():
            state = decoder(state)
    elif variant == "wait":
        while not decoder(state).sum() > 5:
            pass
    elif variant == "evaluate_first":
        for _ in range(50):
            decoder(state)
        Runner().run()
    else:
        with torch.no_grad():
            for _ in range(300):
                decoder(encoder(state)) + decoder(state)
        torch.empty(10**7, dtype=torch.uint8, device=device)
"""


def run_script(tmp_path, command, *arguments):
    write_file(tmp_path / "infer.py", SCRIPT)
    options = "--json", "--image", IMAGE, "--", "{variant}", "{device}"
    result = run_cli(command, "infer.py", *arguments, *options, cwd=tmp_path)
    assert result.stdout, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_peak_covers_every_iteration_and_what_follows(tmp_path):
    batches, trained = run_script(
        tmp_path, "measure", "variant=batches,evaluate_first", "--device=cpu", "--repeats=0"
    )
    assert (batches["steps"], batches["coverage"], batches["caveats"]) == (300, "whole run", [])
    assert batches["setup_bytes"] == 4 * (2 * (64 * 64 + 64) + 32 * 64)
    assert batches["peak_bytes"] == batches["setup_bytes"] + 10**7
    # The evaluation is part of the setup, since training follows it.
    assert trained["steps"] == trained["phases"]["backward"]["calls"]


def test_decoding_with_a_graph_has_a_rate_and_a_holder(tmp_path):
    [record] = run_script(tmp_path, "leak", "variant=decode", "--gpu=t4", "--max-leak-steps=100")
    leak = record["leak"]
    assert (record["verdict"], leak["holder"]) == ("leak", "state")
    assert leak["held_by"][0]["cause"] == "graph"
    # Tanh saves its output, which the next Linear saves too.
    assert leak["holders"]["gpu"]["bytes_per_step"] == pytest.approx(32 * 64 * 4)
    assert leak["line"] == find_line(tmp_path / "infer.py", "state = decoder")


def test_a_loop_that_waits_on_a_value_is_still_detected(tmp_path):
    [record] = run_script(tmp_path, "predict", "variant=wait", "--gpu=t4", "--timeout=60")
    assert record["status"] == "skipped"
    assert "waits on a value" in record["reason"]

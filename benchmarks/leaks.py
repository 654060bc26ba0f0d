"""False alarms, the steadiness of verdicts, and the smallest leak found against RSS."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from healthy import CASES as HEALTHY
from healthy import OPTIONAL_DEPENDENCY_CASES
from rows import Row
from support import WORKLOADS, collect_records, format_sweep, run_cli, write_file

KINDS = ("tensors", "arrays", "python", "native")
RATES = [2**power for power in range(7, 19)]
STEPS, SEED_COUNT = 300, 2
# These are still filling a bounded cache at step 300, so in equal steps no instrument can tell.
SLOW_TO_FILL = ("slow_ring_buffer", "flushes_rarely", "compiles_patterns")
IN_THE_IMAGE = [name for name in HEALTHY if name not in OPTIONAL_DEPENDENCY_CASES]
# One of each answer, and each way in which a run can go on.
REPEATED = (
    "mlp persistent_workers flushes_rarely slow_ring_buffer cycle conv_cache undetached".split()
)
PAUSED = """
    import sys
    import time

    sys.path.insert(0, {cases!r})

    def setup(variant: str, pause: float):
        import healthy
        from memrepro.experiments import lstm_leak

        in_healthy = variant in healthy.CASES
        step = healthy.setup(variant) if in_healthy else lstm_leak.setup(variant, 8, 50, 64)
        return lambda: (step(), time.sleep(pause))
"""


def _run_leak_tests(file: str, *arguments: str) -> list[dict]:
    return collect_records("leak", WORKLOADS / file, *arguments, status=(0, 1))


def benchmark_false_alarms(_: Path) -> Iterator[Row]:
    records = []
    for seed in range(SEED_COUNT):
        records += _run_leak_tests(
            "healthy.py", format_sweep("variant", IN_THE_IMAGE), f"--seed={seed}"
        )
        beyond = format_sweep("variant", OPTIONAL_DEPENDENCY_CASES)
        arguments = beyond, f"--seed={seed}", "--image=none", "--device=cpu", "--json"
        stdout = run_cli("leak", WORKLOADS / "healthy.py", *arguments).stdout
        records += map(json.loads, stdout.splitlines())
    assert len(records) == SEED_COUNT * len(HEALTHY)
    verdict_counts = Counter(record["verdict"] for record in records)
    unexpected_names = {
        r["params"]["variant"] for r in records if r["verdict"] not in ("none", "bounded")
    }
    text = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.most_common())
    text += f" ({', '.join(sorted(unexpected_names))})" if unexpected_names else ""
    alarms = verdict_counts["leak"] + verdict_counts["cycle"]
    description = f"{len(HEALTHY)} healthy workloads, {SEED_COUNT} seeds"
    yield Row(description, text, target="no false alarm", met=not alarms)


def benchmark_repeatability(directory: Path) -> Iterator[Row]:
    """Three runs: as it is, beside busy processes, and with a pause in each step."""
    file = write_file(directory / "paused.py", PAUSED.format(cases=str(WORKLOADS)))
    names = format_sweep("variant", REPEATED)
    answers = set()
    for busy, pause in (0, 0), (os.cpu_count(), 0), (0, 0.002):
        load = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            records = collect_records("leak", file, names, f"pause={pause}", status=(0, 1))
        finally:
            for process in load:
                process.kill()
                process.wait()
        answers |= {(r["params"]["variant"], r["verdict"], r["leak"]["steps"]) for r in records}
    unstable_names = [name for name, n in Counter(name for name, *_ in answers).items() if n > 1]
    yield Row(
        f"{len(REPEATED)} leak tests: idle, under load and with a pause",
        f"{', '.join(sorted(unstable_names))} differed" if unstable_names else "the same",
        target="the same verdicts and steps",
        met=not unstable_names,
    )


def _fit_rss_slope(record: dict) -> float:
    settled = record["leak"]["after_gc"]["resident"][STEPS // 5 :]
    return float(np.polyfit(range(len(settled)), settled, 1)[0])


def benchmark_smallest_leak(_: Path) -> Iterator[Row]:
    """Both judge the same runs. RSS gets the lowest threshold with no false alarm on them."""
    equal = f"--max-leak-steps={STEPS}"
    names = format_sweep("variant", [name for name in IN_THE_IMAGE if name not in SLOW_TO_FILL])
    healthy = [
        r
        for seed in range(SEED_COUNT)
        for r in _run_leak_tests("healthy.py", names, equal, f"--seed={seed}")
    ]
    alarms = sum(record["verdict"] in ("leak", "cycle") for record in healthy)
    # A cache that fills late raises RSS for real, and would set the threshold unfairly high.
    level = [r for r in healthy if r["verdict"] == "none" and not r["leak"]["resident"]]
    threshold = max(map(_fit_rss_slope, level))
    planted = _run_leak_tests(
        "leaky.py", format_sweep("size", RATES), format_sweep("kind", KINDS), equal
    )

    def find_smallest_detected(missed: list[dict]) -> int:
        return 2 * max((record["params"]["size"] for record in missed), default=RATES[0] // 2)

    smallest_bytes = find_smallest_detected(
        [record for record in planted if record["verdict"] != "leak"]
    )
    rss = find_smallest_detected(
        [record for record in planted if _fit_rss_slope(record) <= threshold]
    )
    yield Row(
        f"the smallest leak of all four kinds found in {STEPS} steps",
        f"{smallest_bytes} B a step, with {alarms} false alarms",
        f"resident memory {rss} B",
        f"{rss / smallest_bytes:.0f}× smaller",
        "50×",
        rss / smallest_bytes >= 50 and not alarms,
    )

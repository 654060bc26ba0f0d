"""memrepro and its peers, on the same workloads in one run: ./reproduce benchmark [section...]

Run it on an otherwise idle machine. It prints Markdown; docs/benchmarks.md explains the method.
"""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/workloads")]

import exactness  # noqa: E402
import gpu  # noqa: E402
import leaks  # noqa: E402
import peer_errors  # noqa: E402
import scaling  # noqa: E402
import speed  # noqa: E402
import workflow_runs  # noqa: E402

SECTIONS = {
    "predictions": gpu.benchmark_sweeps,
    "largest": gpu.benchmark_largest,
    "fit": gpu.benchmark_fit,
    "compile": gpu.benchmark_compilation,
    "generate": gpu.benchmark_generation,
    "whole": gpu.benchmark_whole_run,
    "calls": speed.benchmark_api_calls,
    "sweep": speed.benchmark_sweep,
    "overhead": speed.benchmark_overhead,
    "script": speed.benchmark_script,
    "default": workflow_runs.benchmark_default_run,
    "input": workflow_runs.benchmark_large_input,
    "scaling": scaling.benchmark_scaling,
    "exactness": exactness.benchmark_known_peaks,
    "errors": peer_errors.benchmark_peer_errors,
    "leaks": leaks.benchmark_smallest_leak,
    "healthy": leaks.benchmark_false_alarms,
    "steady": leaks.benchmark_repeatability,
}


def main(section_names: list[str]) -> None:
    if unknown := set(section_names) - set(SECTIONS):
        sys.exit(f"No section {unknown.pop()}. There are: {', '.join(SECTIONS)}.")
    print("| section | what | memrepro | beside it | ratio | target | met |")
    print("| --- | --- | --: | --- | --- | --- | --- |")
    for name in section_names or SECTIONS:
        with tempfile.TemporaryDirectory() as scratch:
            for index, (*cells, met) in enumerate(SECTIONS[name](Path(scratch))):
                verdict = "" if met is None else "yes" if met else "**no**"
                print(
                    "|", " | ".join([f"`{name}`" * (not index), *cells, verdict]), "|", flush=True
                )


if __name__ == "__main__":
    main(sys.argv[1:])

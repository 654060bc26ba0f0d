"""Builds synthetic runs, so that the expected content of a report follows from arithmetic."""

import hashlib
import statistics

from memrepro.schema.caveat import Caveat
from memrepro.schema.config import Citation, Claim, Experiment
from memrepro.schema.leak import LeakResult
from memrepro.schema.peak import Timing
from memrepro.schema.record import Environment, Limits, Record
from memrepro.schema.run import MANIFEST_NAME, Manifest, ManifestEntry, Run

MB = 10**6


def make_environment(**changes):
    defaults = {"image": "cuda13", "image_id": "ab" * 32, "device": "cpu", "cpu": "Test CPU"}
    defaults |= {
        "contained": True,
        "threads": 1,
        "seed": 0,
        "versions": {"python": "3.11.9", "torch": "2.14.1"},
    }
    return Environment(**defaults | changes)


def make_scratch_caveats(operation):
    return [Caveat(kind="unseen scratch", direction="too low", text=f"scratch of {operation}")]


def make_caveats(direction, kind="a guess"):
    return [Caveat(kind=kind, direction=direction, text=f"{kind} was made", line="net.py:7")]


def make_gpu_fields(peak, name="a100-40gb", capacity=40_000 * MB, **fields):
    """The fields of a scenario on a GPU whose allocator adds 1 MB, and reserves 20 MB more."""
    does_fit = peak + 21 * MB <= capacity
    requested = peak if does_fit else capacity - 21 * MB
    cuda = {"requested_peak_bytes": requested, "allocated_peak_bytes": requested + MB}
    cuda |= {"reserved_peak_bytes": requested + 21 * MB, "capacity_bytes": capacity}
    fields |= {"environment": make_environment(device="cuda", gpu=name), "cuda": cuda}
    if does_fit:
        return {"peak": peak} | fields
    failure = {"device": "cuda", "asked_bytes": 80 * MB, "line": "net.py:9"}
    return {"status": "oom", "reason": "the GPU is full", "failure": failure} | fields


def make_timing(*samples):
    spread = statistics.stdev(samples) if samples[1:] else None
    return Timing(
        median_seconds=statistics.median(samples), samples_seconds=samples, spread_seconds=spread
    )


def make_leak_fields(
    verdict, rate, steps=100, margin=10, holder="native", held_by=None, warmup_bytes=0
):
    """The fields of a leak test in which `rate` bytes are retained or become garbage per step."""
    after_gc = [0 if verdict == "cycle" else rate * step for step in range(1, steps + 1)]
    after_gc[1:] = [size + warmup_bytes for size in after_gc[1:]]
    before_gc = [size + (rate if verdict == "cycle" else 0) for size in after_gc]
    leak = LeakResult(
        steps=steps,
        first_seen_step=None,
        interval=(rate - margin, rate + margin),
        detectable_bytes_per_step=100,
        host_bytes_per_step=rate,
        held_in=holder if rate else None,
        holder=held_by,
        line=None,
        holders={},
        steps_read=list(range(1, steps + 1)),
        before_gc={holder: before_gc, "resident": [50 * MB] * steps},
        after_gc={holder: after_gc, "resident": [step * MB for step in range(steps)]},
    )
    return {"test": "leak", "verdict": verdict, "bytes_per_step": rate, "leak": leak}


def make_result(params, peak=None, experiment="net", method="measured", scale="small", **fields):
    """Return (entry, record). `error=` makes it fail; `defaults=` are the workload's defaults."""
    name = ",".join(f"{key}={value}" for key, value in params.items()) or "default"
    name = name.replace("/", "-") + ("" if method == "measured" else f".{method}-{scale}")
    entry = ManifestEntry(
        experiment=experiment, name=name, method=method, scale=scale, params=params
    )
    if method == "predicted" and "environment" in fields:
        entry = entry.model_copy(update={"gpu": fields["environment"].gpu})
    if "error" in fields:
        return entry.model_copy(update=fields), None
    defaults = {
        "status": "ok",
        "test": "peak",
        "workload": "net.py",
        "steps": 2,
        "peak_bytes": peak,
    }
    defaults |= {"params": fields.pop("defaults", {}) | params, "environment": make_environment()}
    defaults["coverage"] = "steady steps"
    limits = Limits(memory_bytes=2**30, timeout_seconds=60)
    record = Record(method=method, limits=limits, **defaults | fields)
    sha256 = hashlib.sha256(record.model_dump_json().encode()).hexdigest()
    return entry.model_copy(update={"sha256": sha256}), record


def make_line(variant, start, per_layer, layers=(2, 4, 6), **fields):
    return [
        make_result({"variant": variant, "layers": n}, start + per_layer * n, **fields)
        for n in layers
    ]


def make_claim(
    expected, tolerance=0.1, relation="about", scale=None, device=None, conditions=None, **quantity
):
    return Claim(
        text="It takes that much",
        source="a paper",
        conditions=conditions,
        quantity={"experiment": "net"} | quantity,
        expected=expected,
        tolerance=tolerance,
        relation=relation,
        scale=scale,
        device=device,
    )


def make_run(results, experiments=None, claims=None, **settings):
    """`experiments` has the options of each experiment by name; `settings` go to the manifest."""
    tests = {entry.experiment: "peak" for entry, _ in results}
    tests |= {entry.experiment: record.test for entry, record in results if record and record.leak}
    options = {
        entry.experiment: {"paper": {"width": 2000}}
        for entry, _ in results
        if entry.scale == "paper"
    }
    options |= {
        name: options.get(name, {}) | overrides for name, overrides in (experiments or {}).items()
    }
    defaults = {"name": "small-cpu", "scale": "small", "device": "cpu", "image": "cuda13"}
    manifest = Manifest(
        experiments={
            name: Experiment(**{"workload": "net.py", "test": test} | options.get(name, {}))
            for name, test in tests.items()
        },
        claims=claims or {},
        citation=Citation(),
        scenarios=[entry for entry, _ in results],
        **defaults | settings,
    )
    return Run(manifest, list(results))


def write_run(run, directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MANIFEST_NAME).write_text(run.manifest.model_dump_json())
    for entry, record in run.results:
        if record:
            (directory / entry.path).parent.mkdir(parents=True, exist_ok=True)
            (directory / entry.path).write_text(record.model_dump_json())
    return directory

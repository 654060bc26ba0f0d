"""A run with each kind of record, figure and failure, and unsafe text in user-defined fields."""

from run_factory import (
    MB,
    make_caveats,
    make_claim,
    make_environment,
    make_gpu_fields,
    make_leak_fields,
    make_line,
    make_result,
    make_run,
    make_scratch_caveats,
    make_timing,
)

UNSAFE_TEXT = r"=<script>alert(1)</script> _a_ 5% $\x$ a|b {#&~^} [*] é中"
TRACEBACK = 'Traceback:\n  File "/home/ada lovelace/net.py", line 3\nOSError: no /home/ada/x.idx'
SOURCE = "Table 1 (example.org/paper)."
HOST_FAILURE = {
    **{"device": "cpu", "asked_bytes": 70 * MB, "alive_bytes": 990 * MB, "line": "net.py:8"},
    "attribution": {"parts": {"other": 990 * MB}, "lines": [], "stage": "backward", "step": 7},
    "holders": [
        {
            "path": "losses",
            "type": "list",
            "count": 6,
            "contents": "tensors",
            "bytes": 900 * MB,
            "cause": "graph",
        }
    ],
}
PAPER = {"method": "predicted", "scale": "paper"}


def make_mixed_run(peak=3 * MB + 1):
    all_fields = {
        "time": make_timing(1, 2, 3),
        "attribution": {
            "parts": {"parameters": MB, "other": peak - MB},
            "lines": [],
            "subcategories": {"logits": {"other": 700_000}},
            **{"phase": "train", "stage": "forward", "step": 2, "line": "/home/ada/net.py:4"},
            "modules": {UNSAFE_TEXT: {"parameters": MB}, "": {"other": peak - MB}},
        },
        "ranks": [{"rank": 0, "peak_bytes": peak}, {"rank": 1, "peak_bytes": 1234 * 1000}],
        "models": [
            {"name": "some/model", "revision": "c0ffee" * 6, "files": {}, "is_latest": True}
        ],
        "inputs": {"data.bin": "d" * 64, "gone.txt": "absent"},
        "phases": {UNSAFE_TEXT: {"peak_bytes": MB, "calls": 1}},
        "metrics": {UNSAFE_TEXT: -0.5},
        "timeline": [(0, 0), (5, peak)],
        "rss": {"start_bytes": MB, "high_water_bytes": 9 * MB, "timeline": [(0, MB), (1, 9 * MB)]},
        "notices": [UNSAFE_TEXT],
        "wall_seconds": 90,
        "date": "2027-01-04",
        "commit": "0123456789abcdef",
        "key": "f" * 64,
    }
    excluded_memory = {
        "mapped": {"bytes": 900 * MB, "resident_bytes": MB},
        "children": {"count": 2, "peak_bytes": 300 * MB},
        "environment": make_environment(contained=False),
    }
    results = [
        make_result({"variant": UNSAFE_TEXT, "layers": 2}, peak, **all_fields),
        make_result(
            {"variant": UNSAFE_TEXT, "layers": 4},
            status="oom",
            reason="over the limit",
            failure=HOST_FAILURE,
        ),
        make_result({"variant": UNSAFE_TEXT, "layers": 6}, error=TRACEBACK),
        *make_line("base_ff", MB, 2 * MB),
        *make_line("base_ff", MB, 2 * MB, method="predicted"),
        *(
            make_result(
                {"variant": "base_ff", "layers": n},
                **PAPER,
                **make_gpu_fields(50 * MB * n, capacity=2900 * MB),
            )
            for n in range(1, 60)
        ),
        make_result(
            {"variant": "_x", "layers": 1},
            **PAPER,
            **make_gpu_fields(MB, caveats=make_scratch_caveats("op")),
            attribution={
                "parts": {"parameters": MB},
                "lines": [],
                "modules": {f"blocks.{n}": {"parameters": MB // 20} for n in range(20)},
            },
        ),
        make_result(
            {"variant": "_x"}, MB, "leaks", **make_leak_fields("leak", 5000, held_by="metric.preds")
        ),
        make_result(
            {"variant": "healthy"}, MB, "leaks", **make_leak_fields("none", 20, warmup_bytes=9620)
        ),
        make_result({"variant": "planted"}, MB, "leaks", **make_leak_fields("leak", 70_000)),
        make_result({"variant": "late"}, None, "leaks", status="timeout"),
        make_result(
            {"variant": "loader"},
            64 * MB,
            "bars",
            caveats=make_caveats("too high"),
            **excluded_memory,
        ),
        make_result({"variant": "masked"}, 8 * MB, "bars", caveats=make_caveats("either")),
        *(
            make_result(
                {"batch": n},
                experiment="gpu",
                method=method,
                **make_gpu_fields(n * size, name, 900 * MB),
            )
            for method, name, size in [
                ("measured", "NVIDIA T4", 100 * MB),
                ("predicted", "t4", 99 * MB),
            ]
            for n in (1, 4, 16)
        ),
    ]
    slope = make_claim(2 * MB, where={"variant": "base_ff"}, reduce="slope", conditions=UNSAFE_TEXT)
    claims = {
        "a_1": slope.model_copy(update={"text": UNSAFE_TEXT, "source": UNSAFE_TEXT}),
        "gpu": make_claim(MB, scale="paper", device="cuda").model_copy(update={"source": SOURCE}),
        "large": make_claim(2000 * MB, scale="paper", where={"variant": "base_ff", "layers": 57}),
        "bound": make_claim(
            70 * MB, relation="at most", experiment="bars", where={"variant": "loader"}
        ),
    }
    net = {
        "title": UNSAFE_TEXT,
        "question": UNSAFE_TEXT,
        "note": UNSAFE_TEXT,
        "baseline": "base_ff",
    }
    net["variants"] = {UNSAFE_TEXT: UNSAFE_TEXT, "base_ff": "One layer after another."}
    experiments = {"net": net, "leaks": {"controls": {"planted": "leak"}}}
    return make_run(results, experiments, claims, device="cuda")

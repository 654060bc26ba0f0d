"""Each experiment's answer follows from its records."""

from typing import get_args

import pytest
from run_factory import (
    MB,
    make_caveats,
    make_claim,
    make_gpu_fields,
    make_leak_fields,
    make_line,
    make_result,
    make_run,
)

from memrepro.report.content.peak_tables import CATEGORY_DEFINITIONS
from memrepro.report.markup import find_url
from memrepro.report.sections import build_content
from memrepro.schema.leak import HandleGrowth, MemoryGrowth
from memrepro.schema.peak import Category


def build_section(results, **options):
    return build_content(make_run(results, {"net": options})).sections[0]


def read_rows(table):
    return [
        dict(zip(table.header, (cell.text_with_note for cell in row), strict=True))
        for row in table.rows
    ]


def test_lines_are_ranked_at_the_largest_x_and_their_crossings_named():
    results = (
        make_line("ff", 100 * MB, 10 * MB)
        + make_line("bp", 0, 35 * MB)
        + make_line("big", 0, 90 * MB)
    )
    section = build_section(
        results, baseline="bp", variants={"ff": "Forward.", "absent": "Not run."}
    )
    assert section.answer == (
        "Measured on a CPU: with layers=6, ff needs the least (160 MB) and big the most (540 MB), "
        "against 210 MB for bp. ff is below bp from layers ≈ 4."
    )
    assert section.glossaries == {"Variants": {"ff": "Forward."}}
    assert read_rows(section.tables[0])[0] == {
        "variant": "ff",
        "peak at layers=2": "120 MB",
        "peak at layers=6": "160 MB",
        "growth per unit of layers": "10 MB",
        "against bp": "below from layers ≈ 4",
    }


def test_variants_are_compared_only_where_all_else_is_equal():
    peaks = {("a", "x"): 1, ("b", "x"): 2, ("a", "y"): 9, ("b", "y"): 8}
    results = [
        make_result({"variant": v, "reader": r}, peak * MB) for (v, r), peak in peaks.items()
    ]
    assert build_section(results).answer == (
        "Measured on a CPU: with reader=x, a needs 1 MB, and b 2 MB; "
        "with reader=y, b needs 8 MB, and a 9 MB."
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"peak": MB}, "Measured on a CPU: the peak is 1 MB."),
        (
            {"peak": MB, "caveats": make_caveats("too low")},
            "is ≥ 1 MB. A value after ≥ may be too low.",
        ),
        (
            {"peak": MB, "phases": {"update": {"peak_bytes": MB, "calls": 1}}},
            "1 MB (in update)",
        ),
        *(
            ({"peak": MB, "attribution": {"parts": {}, "lines": []} | fields}, expected)
            for fields, expected in [
                ({"phase": "train", "stage": "forward"}, "1 MB (in train, forward pass)"),
                ({"phase": "update", "stage": "update", "step": 2}, "(in optimizer step, step 2)"),
                ({"step": 3}, "1 MB (after step 2)"),
            ]
        ),
        ({"error": "boom"}, "No scenario has a result (measured): 1 failed."),
        # The peak up to the failure is not the scenario's peak.
        ({"peak": MB, "status": "oom"}, "No scenario has a result"),
    ],
)
def test_the_answer_for_one_scenario(fields, expected):
    assert expected in build_section([make_result({}, **fields)]).answer


def test_a_gpu_prediction_at_full_size_gives_the_answer_and_says_what_fits():
    paper = {"method": "predicted", "scale": "paper"}
    results = [make_result({"n": n}, MB) for n in (1, 2)]
    results += [
        make_result({"n": n}, **paper, **make_gpu_fields(n * MB, capacity=30 * MB)) for n in (5, 10)
    ]
    results += [
        make_result({"n": 15}, **paper, **make_gpu_fields(MB) | {"status": "oom", "cuda": None})
    ]
    section = build_section(results)
    assert section.answer.startswith("Predicted for the a100-40gb GPU at full (paper) scale")
    # The last scenario ran out of host memory, so it has no verdict for the GPU.
    assert [row["fits the GPU"] for row in read_rows(section.tables[0])] == ["yes", "no", ""]
    [gpu] = next(block.tables for block in section.details if "GPU" in block.title)
    assert list(read_rows(gpu)[0].values())[:6] == ["n=5", "5 MB", "6 MB", "26 MB", "yes", "4 MB"]


def test_with_several_gpus_the_answer_says_what_fits_on_each():
    results = []
    for gpu, capacity in {"t4": 25 * MB, "h100": 99 * MB}.items():
        for n in (1, 9):
            entry, record = make_result(
                {"n": n},
                method="predicted",
                scale="paper",
                **make_gpu_fields(n * MB, gpu, capacity),
            )
            results.append((entry.model_copy(update={"name": f"{n}-{gpu}"}), record))
    claims = {"big": make_claim(9 * MB, where={"n": 9}).model_copy(update={"gpu": "h100"})}
    content = build_content(make_run(results, claims=claims))
    [section] = content.sections
    assert section.answer == "Predicted: the t4 fits n=1; the h100 fits all of them."
    assert [list(row.values()) for row in read_rows(section.tables[0])] == [
        ["n=1", "22 MB (3 MB of headroom)", "22 MB (77 MB of headroom)"],
        ["n=9", "out of GPU memory", "30 MB (69 MB of headroom)"],
    ]
    assert content.claim_results[0].verdict == "reproduced"


def test_variants_that_have_equal_peaks_are_named_together():
    results = [
        make_result({"variant": v}, n * MB) for v, n in {"a": 9, "b": 9, "c": 1, "d": 2}.items()
    ]
    answer = build_section(results, baseline="a").answer
    assert answer.endswith("c needs the least (1 MB) and a and b the most (9 MB).")


def test_a_peak_that_may_be_too_low_gives_may_fit():
    [table] = build_section(
        [make_result({}, **make_gpu_fields(MB, caveats=make_caveats("too low")))]
    ).tables
    assert read_rows(table)[0]["fits the GPU"] == "may fit"


def test_no_scale_is_named_if_the_experiment_has_one_size():
    results = [
        make_result({}, MB),
        make_result({}, method="predicted", scale="paper", **make_gpu_fields(MB)),
    ]
    assert build_section(results, paper={}).answer.startswith("Predicted for the a100-40gb GPU: ")


def test_a_gpu_measurement_is_compared_with_its_prediction():
    results = [
        make_result({}, **make_gpu_fields(99 * MB)),
        make_result({}, method="predicted", **make_gpu_fields(89 * MB)),
    ]
    [table] = next(
        block.tables for block in build_section(results).details if "against" in block.title
    )
    assert list(read_rows(table)[1].values())[1:] == ["allocated", "100 MB", "90 MB", "-10.00%"]


def test_the_modules_of_the_largest_scenario_are_listed_largest_first():
    def make_module_result(n):
        modules = {"a": {"parameters": n}, "b.0": {"parameters": n, "activations": 2 * n}}
        return make_result(
            {"n": n}, 4 * n, attribution={"parts": {}, "lines": [], "modules": modules}
        )

    details = build_section([make_module_result(9), make_module_result(5)]).details
    [table] = next(block.tables for block in details if "module" in block.title)
    assert read_rows(table) == [
        {"module": "b", "parameters": "9 B", "activations": "18 B"},
        {"module": "a", "parameters": "9 B", "activations": ""},
    ]


def test_controls_have_their_own_table_and_a_missed_one_is_named():
    verdicts = {"healthy": ("none", 20), "planted": ("leak", 5000), "hidden": ("none", 0)}
    results = [
        make_result({"variant": name}, MB, **make_leak_fields(*outcome))
        for name, outcome in verdicts.items()
    ]
    section = build_section(results, controls={"planted": "leak", "hidden": "cycle"})
    assert section.answer == (
        "Measured on a CPU: there is no leak in healthy (20 B/step, detection limit 100 B/step). "
        "The test detected 1 of 2 positive controls. It missed hidden."
    )
    _, controls = section.tables
    assert [(row[1].text_with_note, row[1].badge) for row in controls.rows] == [
        ("leak (as expected)", "neutral"),
        ("none (expected cycle)", "bad"),
    ]
    assert read_rows(controls)[0]["total growth"] == "495 kB"
    assert read_rows(controls)[0]["growth"] == "5 kB/step (still growing after 100 steps)"


@pytest.mark.parametrize(
    ("verdict", "fields", "expected"),
    [
        ("bounded", {"level_bytes": MB, "level_from_step": 40}, "constant at 1 MB from step 40"),
        (
            "leak",
            {"counts": {"threads": HandleGrowth(verdict="leak", per_step=1)}},
            "and 1 thread per step",
        ),
        ("inconclusive", {"steps": 2}, "a rate needs 4 steps, got 2"),
        ("leak", {"ended_by": "time"}, "stopped by the timeout"),
    ],
)
def test_a_leak_verdict_comes_with_its_evidence(verdict, fields, expected):
    leak_fields = make_leak_fields(verdict, 0)
    leak_fields["leak"] = leak_fields["leak"].model_copy(update=fields)
    section = build_section([make_result({}, MB, **leak_fields)])
    assert expected in section.answer
    assert expected in read_rows(section.tables[0])[0]["growth"]


def test_garbage_that_a_cycles_rate_omits_is_named_beside_the_total():
    fields = make_leak_fields("cycle", 1000, holder="tensors")
    leak, growth = (
        fields["leak"],
        {"bytes_per_step": 0, "interval": (0, 0), "detectable_bytes_per_step": 1},
    )
    fields["leak"] = leak.model_copy(
        update={
            "before_gc": leak.before_gc | {"python": [500] * 100},
            "after_gc": leak.after_gc | {"python": [0] * 100},
            "holders": {"python": MemoryGrowth(verdict="none", **growth)},
        }
    )
    [row] = read_rows(build_section([make_result({}, MB, **fields)]).tables[0])
    assert "49.5 kB of it in other memory (Python objects)" in row["total growth"]


def test_every_category_is_defined():
    assert set(CATEGORY_DEFINITIONS) == set(get_args(Category))


@pytest.mark.parametrize(
    ("source", "url"),
    [
        ("see https://example.org/a_(b), p. 3", "https://example.org/a_(b)"),
        ("Table 2, doi:10.1000/xyz.", "https://doi.org/10.1000/xyz"),
        ("arXiv:2212.13345v1", "https://arxiv.org/abs/2212.13345v1"),
        ("r/MachineLearning, Table 1.2/3", None),
        ("javascript:alert(1)//example.org/a", None),
    ],
)
def test_a_claims_source_links_only_to_the_web(source, url):
    assert find_url(source) == url


def test_host_memory_and_applied_changes_are_shown_where_a_record_has_them():
    changes = {
        "micro_batches": {"status": "applied", "count": 4},
        "bf16": {"status": "not applicable"},
    }
    fields = {"applied": ["micro_batches"], "changes": changes}
    fields["host"] = {"peak_bytes": 5 * MB, "pinned_bytes": 2 * MB}
    fields["caveats"] = make_caveats("too low", "unknown workspace")  # it concerns only the GPU
    section = build_section(
        [
            make_result({"n": 1}, **make_gpu_fields(MB, **fields)),
            make_result({"n": 2}, **make_gpu_fields(MB)),
        ]
    )
    applied = [row["applied"] for row in read_rows(section.tables[0])]
    assert applied == ["micro_batches=4 (bf16 not applicable)", ""]
    [table] = next(block.tables for block in section.details if "not in the peak" in block.title)
    assert [list(row.values()) for row in read_rows(table)] == [["n=1", "5 MB", "2 MB"]]

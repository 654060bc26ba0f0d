"""At paper scale, each variant of `depth` needs what the code that it follows needs."""

import pytest
from gpu_runs import KEEP_WORKSPACES
from support import EXPERIMENTS, IS_EXHAUSTIVE, collect_records, format_sweep

DEPTHS = range(2, 48, 5)
TESTED_DEPTHS = DEPTHS if IS_EXHAUSTIVE else (2, 7, 47)
# torch.cuda.max_memory_allocated of the original scripts in MB, from docs/experiments/depth.md.
ORIGINAL_MB = {
    "backprop": [374, 1024, 1748, 2472, 3197, 3921, 4645, 5369, 6094, 6818],
    "backprop_torch19": [437, 1362, 2286, 3210, 4135, 5059, 5983, 6907, 7832, 8756],
    "base_ff": [2191, 2526, 2856, 3180, 3504, 3828, 4152, 4476, 4800, 5124],
    "recurrent_ff": [1416, 3056, 4696, 6336, 7976, 9616, 11257, 12897, 14537, 16177],
}


def predict_depth(*arguments):
    options = "max_batches=2", "--steps=1", "--gpu=a100-40gb", KEEP_WORKSPACES
    return collect_records("predict", EXPERIMENTS / "depth.py", *arguments, *options)


def get_allocated_mb(record):
    return record["cuda"]["allocated_peak_bytes"] / 1e6


def test_each_variant_is_within_5_percent_of_its_original():
    records = predict_depth(
        format_sweep("variant", ORIGINAL_MB), format_sweep("layers", TESTED_DEPTHS)
    )
    actual = {(r["params"]["variant"], r["params"]["layers"]): get_allocated_mb(r) for r in records}
    expected = {
        (variant, layers): size
        for variant, sizes in ORIGINAL_MB.items()
        for layers, size in zip(DEPTHS, sizes, strict=True)
        if layers in TESTED_DEPTHS
    }
    assert actual == pytest.approx(expected, rel=0.05)


def test_evaluation_sets_the_peak_at_the_blogs_batch_and_not_at_the_released_codes():
    released, blog = predict_depth("variant=base_ff", "eval_batch=1000,10000")
    assert released["phases"]["evaluate"]["peak_bytes"] < released["peak_bytes"] / 2
    assert blog["phases"]["evaluate"]["peak_bytes"] == blog["peak_bytes"] > released["peak_bytes"]
    assert get_allocated_mb(blog) == pytest.approx(2829, rel=0.05)

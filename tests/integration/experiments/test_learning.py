"""At settings suited to learning, the networks of `depth` learn. Chance is 10%."""

from pathlib import Path

import pytest
from support import IS_EXHAUSTIVE

from memrepro.experiments import depth

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

COMMON = {"layers": 2, "width": 256, "batch": 200, "train_images": 20_000, "test_images": 2000}
LEARNING = {
    "backprop": {"epochs": 2},
    "base_ff": {"epochs": 5, "label_scale": 10.0},
    "recurrent_ff": {"epochs": 1, "width": 128, "learning_rate": 0.001, "label_scale": 5.0},
}
# From three layers on, a layer has a neighbor on each side.
RECURRENT_DEPTHS = (2, 3, 4) if IS_EXHAUSTIVE else (3,)


def measure_accuracy(variant, data, **changes):
    return depth.setup(variant, data=data, **COMMON | LEARNING[variant] | changes)()["accuracy"]


@pytest.mark.parametrize("variant", LEARNING)
def test_the_network_learns_the_synthetic_images(variant):
    assert measure_accuracy(variant, "synthetic") > 0.7


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(
    ("variant", "layers"),
    [("backprop", 2), ("base_ff", 2), *(("recurrent_ff", count) for count in RECURRENT_DEPTHS)],
)
def test_the_network_learns_fashion_mnist(variant, layers):
    assert measure_accuracy(variant, str(FASHION_MNIST), layers=layers) > 0.7

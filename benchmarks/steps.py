"""Steps of 100 ms or more, from a few large operations to many tiny ones."""

from collections.abc import Callable

import autograd
import autograd.numpy as anp
import models
import numpy as np

SIZES = {"mlp": (2048, 512), "transformer": (256, 96), "cnn": (512, 384), "gru": (32, 8)}


def setup(variant: str) -> Callable[[], object]:
    if variant == "autograd":
        gradient = autograd.grad(lambda w: anp.sum(anp.tanh(anp.tanh(w @ w) @ w)))
        return lambda: gradient(np.ones((1280, 1280), np.float32))
    step = models.setup(variant, *SIZES[variant])
    if variant == "gru":
        return lambda: [step()["loss"].item() for _ in range(100)]
    return step

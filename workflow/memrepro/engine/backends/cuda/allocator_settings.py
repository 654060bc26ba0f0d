"""Applies the allocator options that a workload assigns to `os.environ`.

In a process of its own, torch reads them when CUDA is first used. Here CUDA is initialized before
the workload starts.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from memrepro.engine.compat import cuda_internals
from memrepro.engine.compat.patches import intercept_calls

SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch uses the first that is set."""


def watch_allocator_variables() -> None:
    def set_variable(putenv: Callable[..., None], name: Any, value: Any) -> None:
        putenv(name, value)
        name = os.fsdecode(name)
        if name in SETTINGS_VARIABLES and not torch.cuda.max_memory_reserved():
            variables = os.environ | {name: os.fsdecode(value)}
            variable = next(filter(variables.__contains__, SETTINGS_VARIABLES))
            cuda_internals.set_allocator_settings(variables[variable])

    intercept_calls(os, "putenv", set_variable)

"""Reports the functions that Dynamo traces, inlined ones too. It does not import torch."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from memrepro.engine.compat.patches import intercept_calls

MODULE = "torch._dynamo.symbolic_convert"


def report_code(callback: Callable[[CodeType], object], module: Any) -> None:
    """Patch `module`, which is `MODULE`, to pass each traced code object to `callback`."""

    def initialize(original: Any, translator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(translator, *args, **kwargs)
        callback(translator.f_code)

    intercept_calls(module.InstructionTranslatorBase, "__init__", initialize)

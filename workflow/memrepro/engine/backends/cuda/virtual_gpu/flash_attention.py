"""Serves transformers' `flash_attention_2` without the package flash-attn.

torch contains a build of the same kernels, with the same outputs and saved tensors. Only a model
that requests this implementation gets it, so code that probes for the package is unaffected.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import intercept_calls
from memrepro.engine.instrumentation import import_hooks

from .caveats import CaveatCollector

_DESCRIPTION = "torch's build of FlashAttention 2, as flash-attn is not installed"


def _run_varlen_attention(
    caveats: CaveatCollector,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> torch.Tensor:
    """transformers drops the optional arguments that this signature lacks. None affects memory."""
    # The builds may differ in padded copies of the inputs, and in the float query gradient.
    input_bytes = query.nbytes + key.nbytes + value.nbytes
    caveats.record_approximate_kernel(_DESCRIPTION, input_bytes + 4 * query.numel())
    max_lengths = int(max_seqlen_q or query.shape[1]), int(max_seqlen_k or key.shape[1])
    return torch_internals.run_flash_attention(
        query, key, value, cu_seqlens_q, cu_seqlens_k, *max_lengths, dropout_p, causal
    )


def _patch_transformers(caveats: CaveatCollector, module: Any) -> None:
    requirements = getattr(module, "FLASH_ATTENTION_COMPATIBILITY_MATRIX", None)
    if requirements is None or importlib.util.find_spec("flash_attn"):
        return
    requirements[2]["general_availability_check"] = lambda *_, **__: True

    def load_functions(
        load: Callable[..., Any], name: str | None, *args: Any, **kwargs: Any
    ) -> Any:
        if name != "flash_attention_2":
            return load(name, *args, **kwargs)
        attend = partial(_run_varlen_attention, caveats)
        # The third function is for paged caches, and transformers treats it as optional.
        return attend, attend, None, module._pad_input, module._unpad_input

    intercept_calls(module, "_lazy_imports", load_functions)


def provide_flash_attention(caveats: CaveatCollector) -> None:
    import_hooks.patch_on_import(
        "transformers.modeling_flash_attention_utils", partial(_patch_transformers, caveats)
    )

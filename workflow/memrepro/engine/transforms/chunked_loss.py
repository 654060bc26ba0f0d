"""Computes the cross-entropy in chunks of rows, so only the logits and their gradient are whole."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.models import Model, find_pretrained_models

_FUNCTION = """\
    import torch
    from torch.nn import functional

    class ChunkedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, targets, ignore_index):
            ctx.save_for_backward(logits, targets)
            ctx.ignore_index = ignore_index
            ctx.dtype = torch.promote_types(logits.dtype, torch.float32)
            total = 0
            for x, y in zip(logits.chunk(16), targets.chunk(16)):
                x = x.log_softmax(1, dtype=ctx.dtype)
                total += functional.nll_loss(x, y, ignore_index=ignore_index, reduction="sum")
            return total

        @staticmethod
        def backward(ctx, scale):
            logits, targets = ctx.saved_tensors
            gradient = torch.empty_like(logits)
            for x, y, out in zip(logits.chunk(16), targets[:, None].chunk(16), gradient.chunk(16)):
                x, is_used = x.softmax(1, dtype=ctx.dtype), y != ctx.ignore_index
                x.scatter_add_(1, y * is_used, -is_used.to(x.dtype))
                out.copy_(x.mul_(scale * is_used))
            return gradient, None, None
"""
# transformers converts all logits to float32 before it calls `cross_entropy`. Assigning to
# `model.loss_function` would make the model unpicklable.
_CAUSAL_LM_DEFINITION = f"""\
def chunk_causal_loss(model):
    from transformers.loss.loss_utils import LOSS_MAPPING
{_FUNCTION}
    def compute_loss(logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100,
                     shift_labels=None, **_):
        if shift_labels is None:
            shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.reshape(-1).to(logits.device)
        if num_items_in_batch is None:
            num_items_in_batch = (targets != ignore_index).sum()
        total = ChunkedLoss.apply(logits.reshape(-1, vocab_size), targets, ignore_index)
        return total / num_items_in_batch

    LOSS_MAPPING[model.loss_type or "ForCausalLM"] = compute_loss
"""
_GENERIC_DEFINITION = f"""\
def chunk_cross_entropy():
{_FUNCTION}
    def cross_entropy(input, target, weight=None, size_average=None, ignore_index=-100,
                      reduce=None, reduction="mean", label_smoothing=0.0):
        is_plain = weight is size_average is reduce is None and not label_smoothing
        if not is_plain or reduction == "none" or (input.ndim, target.ndim) != (2, 1):
            return original(input, target, weight, size_average, ignore_index, reduce, reduction,
                            label_smoothing)
        total = ChunkedLoss.apply(input, target, ignore_index)
        return total if reduction == "sum" else total / (target != ignore_index).sum()

    original, functional.cross_entropy = functional.cross_entropy, cross_entropy
"""


class ChunkedLoss(Transform):
    default_reason = (
        "the workload calls no functional.cross_entropy on a matrix of logits and class indices, "
        "without class weights or label smoothing"
    )

    def visit_model(self, model: Model) -> None:
        losses = sys.modules.get("transformers.loss.loss_utils")
        causal_models = [
            reference
            for reference in find_pretrained_models(model.reference)
            if losses
            and reference.value.get_output_embeddings() is not None
            and reference.value.loss_function is losses.ForCausalLMLoss
            and "_loss_function" not in vars(reference.value)
            and not reference.value.config.is_encoder_decoder
        ]
        for reference in causal_models:
            self.insert_call(model.location, _CAUSAL_LM_DEFINITION, reference)
            self._confirm_on_chunking(reference.value.loss_function)
        if not self.edits:
            self.insert_call(model.location, _GENERIC_DEFINITION)
            self._confirm_on_chunking(torch.nn.functional.cross_entropy)

    def _confirm_on_chunking(self, loss_function: Callable[..., Any]) -> None:
        function_class = inspect.getclosurevars(loss_function).nonlocals["ChunkedLoss"]
        self.confirm_on_call(function_class.forward, lambda: True)

"""Saves only each block's input, and recomputes its activations in the backward pass."""

import math
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import ConstructorCall
from memrepro.engine.transforms.forward_override import SET_FORWARD
from memrepro.engine.transforms.models import (
    Location,
    Model,
    Reference,
    find_pretrained_models,
    find_stacks,
    is_block,
)

_BLOCKS_DEFINITION = """\
def checkpoint_blocks(*stacks):
    from functools import partial
    from torch.utils.checkpoint import checkpoint
{helpers}
{set_forward}
    for stack in stacks:
        for block in stack:
            set_forward(block, partial(checkpoint, block.forward, use_reentrant=False{options}))
"""
_SEGMENTS_DEFINITION = """\
def checkpoint_segments(stack, starts):
    from functools import partial
    from torch import nn
    from torch.utils.checkpoint import checkpoint
{helpers}
{set_forward}
    def run_segments(blocks, input):
        for block in blocks:
            input = checkpoint(block, input, use_reentrant=False{options})
        return input

    layers, stops = list(stack), [*starts[1:], len(stack)]
    blocks = [nn.Sequential(*layers[start:stop]) for start, stop in zip(starts, stops)]
    set_forward(stack, partial(run_segments, blocks))
"""
# Without this, the recomputation would update batch norm's running statistics a second time.
_BUFFER_HELPERS = """\
    from contextlib import contextmanager, nullcontext

    @contextmanager
    def restore_buffers(block):
        values = [buffer.clone() for buffer in block.buffers()]
        try:
            yield
        finally:
            for buffer, value in zip(block.buffers(), values):
                buffer.data.copy_(value)

    def create_contexts(block):
        return nullcontext(), restore_buffers(block)
"""
_BUFFER_OPTIONS = ",\n" + " " * 16 + "context_fn=partial(create_contexts, block)"
_ARGUMENT_NAMES = ("activation_checkpointing", "gradient_checkpointing")  # the newer one first
_ALREADY_ENABLED = "checkpointing is already enabled"
_MIN_SEGMENTED_LAYERS = 4


class Checkpointing(Transform):
    default_reason = "no variable holds a model whose repeated blocks run with gradients"
    _has_trainer_argument = False

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        names = [name for name in _ARGUMENT_NAMES if name in call.keywords]
        if any(call.keywords[name] for name in names):
            self.reason = _ALREADY_ENABLED
        elif not self.edits and self.set_arguments(call, **{names[0]: True}):
            self._has_trainer_argument = True

    def visit_trainer(self, trainer: Any) -> None:
        if not self._has_trainer_argument:
            return
        is_enabled = _is_natively_enabled(trainer.model)
        if getattr(trainer.model, "supports_gradient_checkpointing", False) and not is_enabled:
            self._confirm_native_checkpointing(trainer.model)
            return
        for name in _ARGUMENT_NAMES:
            if hasattr(trainer.args, name):
                setattr(trainer.args, name, False)
        self.edits = [edit for edit in self.edits if edit.action.startswith("insert")]
        self._has_trainer_argument = False

    def visit_model(self, model: Model) -> None:
        root = model.reference
        pretrained_models = find_pretrained_models(root)
        is_native = len(pretrained_models) == 1 and (
            pretrained_models[0].value.supports_gradient_checkpointing
        )
        if is_native and self._has_trainer_argument:
            return
        # transformers checkpoints nothing in eval mode, in which `from_pretrained` leaves a model.
        is_training = is_native and (
            pretrained_models[0].value.training or self.framework.has_trainer
        )
        if is_training and _is_natively_enabled(root.value):
            self.reason = _ALREADY_ENABLED
        elif is_training:
            [pretrained] = pretrained_models
            method = next(n for n in _ARGUMENT_NAMES if hasattr(pretrained.value, f"{n}_enable"))
            self.insert_lines(model.location, f"$model.{method}_enable()", model=pretrained)
            self._confirm_native_checkpointing(pretrained.value)
        else:
            self._wrap_stacks(model.location, find_stacks(root), pretrained_models)

    def _confirm_native_checkpointing(self, model: nn.Module) -> None:
        def is_checkpointing() -> bool:
            return torch.is_grad_enabled() and model.training and _is_natively_enabled(model)

        self.confirm_on_call(checkpoint)
        for stack in find_stacks(Reference("", model)):  # the compiler does not trace `checkpoint`
            self.confirm_on_call(type(stack.value[0]).forward, is_checkpointing)

    def _wrap_stacks(
        self, location: Location, stacks: list[Reference], pretrained_models: list[Reference]
    ) -> None:
        stacks = [stack for stack in stacks if not _has_spectral_norm(stack.value)]
        block_stacks = [stack for stack in stacks if _consists_of_blocks(stack.value)]
        if block_stacks:
            for pretrained in pretrained_models:
                # A recomputation would append to the KV cache a second time.
                if getattr(pretrained.value.config, "use_cache", False):
                    self.insert_lines(location, "$model.config.use_cache = False", model=pretrained)
            definition = _format_definition(_BLOCKS_DEFINITION, block_stacks)
            self.insert_call(location, definition, *block_stacks)
            for stack in block_stacks:
                self.confirm_on_call(type(next(filter(is_block, stack.value))).forward)
        for stack in stacks:
            if stack not in block_stacks and (starts := _choose_segment_starts(stack.value)):
                definition = _format_definition(_SEGMENTS_DEFINITION, [stack])
                self.insert_call(location, definition, stack, Reference(repr(starts), starts))
                self.confirm_on_call(stack.value.forward.func)


def _is_natively_enabled(model: nn.Module) -> bool:
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())


def _has_spectral_norm(stack: nn.Module) -> bool:
    """Its power iteration advances in every call, so a recomputation would use other weights."""
    return any(name.endswith("_u") for name, _ in stack.named_buffers())


def _is_in_place(module: nn.Module) -> bool:
    """Whether `module` overwrites its input, which a recomputation would need."""
    if isinstance(module, nn.Sequential) and len(module):
        return _is_in_place(module[0])
    return getattr(module, "inplace", False) is True


def _consists_of_blocks(stack: Any) -> bool:
    """Checkpointing a single layer saves nothing, as its input is most of what it saves."""
    return 2 * sum(map(is_block, stack)) > len(stack) and not any(map(_is_in_place, stack))


def _choose_segment_starts(stack: Any) -> list[int]:
    """Split n layers into about √n segments, which minimizes the inputs plus one segment."""
    if type(stack).forward is not nn.Sequential.forward or len(stack) < _MIN_SEGMENTED_LAYERS:
        return []
    starts, segment_length = [0], round(math.sqrt(len(stack)))
    for index, layer in enumerate(stack):
        has_weights = next(layer.parameters(), None) is not None
        if index - starts[-1] >= segment_length and has_weights and not _is_in_place(layer):
            starts.append(index)
    return [] if _is_in_place(stack) or len(starts) < 2 else starts


def _format_definition(template: str, stacks: list[Reference]) -> str:
    modules = (module for stack in stacks for module in stack.value.modules())
    has_statistics = any(getattr(module, "track_running_stats", False) for module in modules)
    helpers, options = (_BUFFER_HELPERS, _BUFFER_OPTIONS) if has_statistics else ("", "")
    return template.format(helpers=helpers, set_forward=SET_FORWARD, options=options)

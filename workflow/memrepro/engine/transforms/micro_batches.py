"""Divides the batch, and accumulates the gradients of as many passes before each optimizer step."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from memrepro.contract import Skip
from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall
from memrepro.engine.transforms.models import Location, Reference, find_assignment_target
from memrepro.schema import parameters
from memrepro.schema.changes import DEFAULT_COUNT, Edit

# The totals are separate from `.grad`, so the loop's zero_grad, clipping and GradScaler still work.
_DEFINITION = """\
def accumulate_gradients(optimizer, count):
    from itertools import cycle
    from types import MethodType

    step, totals, indices = optimizer.step, {}, cycle(range(1, count + 1))

    def accumulate(self):
        is_last = next(indices) == count
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    totals[parameter] = totals.pop(parameter, 0) + parameter.grad / count
                parameter.grad = totals.pop(parameter, None) if is_last else None
        if is_last:
            step()

    optimizer.step = MethodType(accumulate, optimizer)
"""
_BATCH_PARAMETER = re.compile(r"(per_device_)?(train_)?(batch(_?size)?|bsz?)", re.IGNORECASE)
_LIGHTNING_MODULES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_BATCH, _TRAINER_STEPS = "per_device_train_batch_size", "gradient_accumulation_steps"


class MicroBatches(Transform):
    default_reason = (
        "it needs a parameter `batch` or `batch_size`, transformers' Trainer, or Lightning with "
        "a DataLoader(batch_size=...) that the count divides"
    )
    _is_batch_divided = _is_accumulating = False
    _trainer_values: dict[str, int] | None = None
    _step_count: int | None = None
    """The steps of the optimizer that `_DEFINITION` wraps."""

    def _divide_batch(self, batch_size: int) -> int | None:
        """Raise `count` to a divisor of `batch_size`, and return the size of a micro-batch."""
        min_count = self.count or DEFAULT_COUNT
        divisors = (n for n in range(min_count, batch_size + 1) if batch_size % n == 0)
        if not (count := next(divisors, None)):
            self.reason = f"a batch of {batch_size} cannot be split into {min_count}"
            return None
        self.count, self._is_batch_divided = count, True
        return batch_size // count

    def start(self) -> Mapping[str, int]:
        params = self.scenario.params
        if self.scenario.args is None and (
            signature := parameters.parse_signature(Path(self.scenario.workload))
        ):
            params = signature.get_literal_defaults() | params
        name = next(filter(_BATCH_PARAMETER.fullmatch, params), None)
        text = str(params[name]) if name else ""
        if name and text.isdecimal() and (size := self._divide_batch(int(text))):
            self.add_edit(Edit(action="set parameter", code=f"{name}={size}"))
            return {name: size}
        return {}

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        if self._is_accumulating:
            return
        values, was_divided = {}, self._is_batch_divided
        if not was_divided and (size := self._divide_batch(call.keywords[_TRAINER_BATCH])):
            values[_TRAINER_BATCH] = size
        if self._is_batch_divided and self.count:
            values[_TRAINER_STEPS] = call.keywords[_TRAINER_STEPS] * self.count
            self._is_accumulating = self.set_arguments(call, **values)
            self._is_batch_divided = was_divided or self._is_accumulating
            self._trainer_values = values

    def visit_trainer(self, trainer: Any) -> None:
        values = self._trainer_values
        if values and all(getattr(trainer.args, name) == values[name] for name in values):
            self.confirm()

    def visit_data_loader_call(self, call: ConstructorCall) -> None:
        has_parameter = any(edit.action == "set parameter" for edit in self.edits)
        uses_lightning = any(name in sys.modules for name in _LIGHTNING_MODULES)
        if has_parameter or not uses_lightning or self.framework.has_trainer or not call.site:
            return
        # Other loaders, and the Trainer, may already use this count.
        batch_size, count = call.keywords.get("batch_size"), self.count or DEFAULT_COUNT
        if batch_size and batch_size % count == 0:
            self.count, self._is_batch_divided = count, True
            self.set_arguments(call, batch_size=batch_size // count)
            if self._is_accumulating:
                self.confirm()

    def visit_lightning_call(self, call: ConstructorCall) -> None:
        self.count = self.count or DEFAULT_COUNT
        steps = call.keywords.get("accumulate_grad_batches", 1) * self.count
        self._is_accumulating = self.set_arguments(call, accumulate_grad_batches=steps)
        if self._is_accumulating and self._is_batch_divided:
            self.confirm()

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        has_framework = self.framework.has_trainer or self.framework.has_lightning
        if not self._is_batch_divided or has_framework or isinstance(optimizer, torch.optim.LBFGS):
            return
        for site in sites:
            if (target := find_assignment_target(site)) and site.statement:
                location = Location(site.format_end(site.statement), is_after=True)
                count = Reference(str(self.count), self.count)
                self.insert_call(location, _DEFINITION, Reference(target, optimizer), count)
                optimizer.register_step_post_hook(self._count_step)
                self._is_accumulating, self._step_count = True, self._step_count or 0
                self.note = (
                    f"a loop or a schedule that counts iterations needs {self.count} times as many"
                )
                self.confirm()
                return

    def _count_step(self, *_: object) -> None:
        self._step_count = (self._step_count or 0) + 1

    def finish(self, has_failed: bool, has_script_ended: bool) -> None:
        if has_failed or not self.edits:
            return
        if not self._is_batch_divided:
            raise Skip(f"micro_batches does not apply: {self.default_reason}")
        if not self.is_confirmed:
            raise Skip("micro_batches does not apply: no optimizer accumulates the gradients")
        # The optimizer's state is live in a forward pass only after its first step.
        if self._step_count is not None and self._step_count < 1 + has_script_ended:
            raise Skip(f"micro_batches={self.count} does not apply: the run has too few iterations")

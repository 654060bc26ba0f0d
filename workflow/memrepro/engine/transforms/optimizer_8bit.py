"""Replaces Adam or AdamW by that of bitsandbytes, whose two moments take one byte each."""

import importlib.util

import torch
from torch.optim import Optimizer

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall
from memrepro.engine.transforms.models import Location
from memrepro.schema.changes import Edit

_SUPPORTED_KEYWORDS = {"params", "lr", "betas", "eps", "weight_decay"}


class Optimizer8bit(Transform):
    default_reason = "the workload creates neither torch.optim.Adam nor AdamW"

    def _check_installed(self) -> bool:
        if not importlib.util.find_spec("bitsandbytes"):
            self.reason = "bitsandbytes is not installed"
            return False
        return True

    def visit_optimizer_call(self, call: ConstructorCall) -> None:
        site = call.site
        if call.cls not in (torch.optim.Adam, torch.optim.AdamW) or not self._check_installed():
            return
        class_name = f"{call.cls.__name__}8bit"
        if not site or not site.call:
            self.reason = f"a library, not the workload, calls {call.cls.__name__}"
        elif unsupported := sorted(call.keywords.keys() - _SUPPORTED_KEYWORDS):
            self.reason = f"{class_name} does not take the argument {unsupported[0]}"
        else:
            location = Location(site.format_start(site.statement))
            namespace = self.insert_lines(location, f"from bitsandbytes.optim import {class_name}")
            callee = site.call.func
            line, target = site.format_start(callee), site.get_text(callee)
            self.add_edit(Edit(action="replace", line=line, target=target, code=class_name))
            call.result = namespace[class_name](*call.args, **call.keywords)

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        is_adamw = call.keywords["optim"] in ("adamw_torch", "adamw_torch_fused")
        if is_adamw and self._check_installed():
            self.set_arguments(call, optim="adamw_bnb_8bit")

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        if self.edits and type(optimizer).__module__.startswith("bitsandbytes"):
            self.confirm()

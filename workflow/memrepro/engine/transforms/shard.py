"""Shards parameters, gradients and optimizer state across ranks, with FSDP."""

from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from memrepro.contract import Skip
from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall
from memrepro.engine.transforms.models import (
    Location,
    Reference,
    find_assignment_target,
    find_first_statement,
    find_models,
    find_stacks,
    has_forward,
)
from memrepro.schema.changes import Edit

_DEFINITION = """\
def shard_model(model, optimizer, *stacks):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not distributed.is_initialized():
        distributed.init_process_group()
    mesh = init_device_mesh("DEVICE", (distributed.get_world_size(),))
    names = {parameter: name for name, parameter in model.named_parameters()}
    for stack in stacks:
        for block in stack:
            if list(block.parameters()):
                fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for group in optimizer.param_groups:
        group["params"] = [
            model.get_parameter(names[p]) if p in names else p for p in group["params"]
        ]
"""
# Under torchrun each rank must select its GPU before the workload moves anything to "cuda".
_DEVICE_SELECTION = """\
import os, torch
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
"""
_DATA_NOTE = "each rank keeps the whole batch size, and needs its own part of the data"


class Shard(Transform):
    default_reason = "no statement assigns an optimizer where a variable holds its model"
    _has_replaced_ddp = False

    def start(self) -> Mapping[str, int]:
        self.count = self.scenario.options.ranks
        return {}

    def _add_ranks_edit(self) -> None:
        self.add_edit(Edit(action="set ranks", code=f"torchrun --nproc-per-node {self.count}"))

    def _set_strategy(self, call: ConstructorCall, is_sharded: bool, **values: object) -> None:
        from torch.distributed import fsdp  # slow, and only this change needs it

        if is_sharded:
            self.reason = "the workload is already sharded"
        elif self.set_arguments(call, **values):
            self._add_ranks_edit()
            self.note = "each rank keeps the whole batch size"
            for function in (fsdp.fully_shard, fsdp.FullyShardedDataParallel.__init__):
                self.confirm_on_call(function, lambda: True)

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        is_sharded = call.keywords["fsdp"] or call.keywords["deepspeed"]
        self._set_strategy(call, is_sharded, fsdp=True)

    def visit_lightning_call(self, call: ConstructorCall) -> None:
        strategy = call.keywords.get("strategy", "auto")
        name = strategy if isinstance(strategy, str) else type(strategy).__name__.lower()
        self._set_strategy(call, not name.startswith(("auto", "ddp")), strategy="fsdp")

    def visit_ddp_call(self, call: ConstructorCall) -> None:
        if (site := call.site) and site.call and site.call.args:
            target, code = site.get_text(site.call), site.get_text(site.call.args[0])
            line = site.format_start(site.call)
            self.add_edit(Edit(action="replace", line=line, target=target, code=code))
            call.result, self._has_replaced_ddp = call.args[0], True

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        from torch.distributed import fsdp

        if self.framework.has_trainer or self.framework.has_lightning:
            return
        parameters = {p for group in optimizer.param_groups for p in group["params"]}
        for site in sites:
            if not (target := find_assignment_target(site)) or not site.statement:
                continue
            for root, *_ in find_models([site], is_forward_pass=False):
                if isinstance(root.value, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
                    self.reason = "the workload is already sharded"
                elif has_forward(root.value) and parameters <= set(root.value.parameters()):
                    location = Location(site.format_end(site.statement), is_after=True)
                    self._shard_model(location, root, Reference(target, optimizer))
                    return

    def _shard_model(self, location: Location, model: Reference, optimizer: Reference) -> None:
        if not torch.distributed.is_initialized():
            self.note = _DATA_NOTE
            if self.scenario.device == "cuda":
                self.insert_lines(find_first_statement(self.scenario.workload), _DEVICE_SELECTION)
        definition = _DEFINITION.replace("DEVICE", self.scenario.device)
        self.insert_call(location, definition, model, optimizer, *find_stacks(model))
        self._add_ranks_edit()
        self.confirm()

    def finish(self, has_failed: bool, has_script_ended: bool) -> None:
        if self._has_replaced_ddp and not (self.is_confirmed or has_failed):
            raise Skip(f"shard does not apply: {self.reason or self.default_reason}")

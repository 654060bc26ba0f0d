"""Updates the parameters in one kernel, without the temporaries of the `foreach` implementation."""

import inspect

from torch.optim import Optimizer

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall


class FusedOptimizer(Transform):
    default_reason = "the workload creates no optimizer of torch.optim"

    def visit_optimizer_call(self, call: ConstructorCall) -> None:
        if "fused" not in inspect.signature(call.cls.__init__).parameters:  # type: ignore[misc]
            self.reason = f"{call.cls.__name__} has no fused implementation"
        elif call.keywords.get("fused"):
            self.reason = "the optimizer is already fused"
        elif call.keywords.get("foreach"):
            self.set_arguments(call, fused=True, foreach=None)
        else:
            self.set_arguments(call, fused=True)

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        if call.keywords["optim"] == "adamw_torch":
            self.set_arguments(call, optim="adamw_torch_fused")

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        if self.edits and optimizer.defaults.get("fused"):
            self.confirm()
        elif not self.reason:
            self.reason = f"{type(optimizer).__name__} has no fused implementation"

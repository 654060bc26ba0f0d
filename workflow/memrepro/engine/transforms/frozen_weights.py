"""For inference: frozen weights need no autograd graph, and autocast caches no copy of them."""

from torch.optim import Optimizer

from memrepro.contract import Skip
from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import CallSite
from memrepro.engine.transforms.models import Model


class FrozenWeights(Transform):
    default_reason = "the workload has no model whose weights require gradients"
    _has_late_optimizer = False

    def visit_model(self, model: Model) -> None:
        if self.framework.has_optimizer:
            self.reason = "the workload has an optimizer"
        elif any(parameter.requires_grad for parameter in model.reference.value.parameters()):
            self.insert_lines(model.location, "$model.requires_grad_(False)", model=model.reference)
            self.confirm()

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        self._has_late_optimizer = self.is_confirmed

    def finish(self, has_failed: bool, has_script_ended: bool) -> None:
        if self._has_late_optimizer:
            self.is_confirmed = False
            raise Skip("frozen_weights does not apply: the workload later creates an optimizer")

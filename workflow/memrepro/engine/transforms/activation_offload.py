"""Keeps the tensors that the backward pass needs in pinned host memory."""

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.forward_override import SET_FORWARD
from memrepro.engine.transforms.models import Model, find_entry_modules

_DEFINITION = f"""\
def offload_activations(*modules):
    from functools import partial
    from torch.autograd.graph import save_on_cpu

{SET_FORWARD}
    def run_offloaded(forward, /, *args, **kwargs):
        with save_on_cpu(pin_memory=True):
            return forward(*args, **kwargs)

    for module in modules:
        set_forward(module, partial(run_offloaded, module.forward))
"""


class ActivationOffload(Transform):
    default_reason = "no variable holds a model whose `forward` runs with gradients"

    def visit_model(self, model: Model) -> None:
        if self.scenario.device != "cuda":
            self.reason = "on a CPU the activations are already in host memory"
        elif modules := find_entry_modules(model.reference):
            self.insert_call(model.location, _DEFINITION, *modules)
            self.confirm_on_call(modules[0].value.forward.func)

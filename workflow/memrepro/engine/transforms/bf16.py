"""Runs the forward pass under autocast, so most activations are bfloat16. Weights stay float32."""

import torch

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import ConstructorCall
from memrepro.engine.transforms.forward_override import SET_FORWARD
from memrepro.engine.transforms.models import Model, find_entry_modules

_DEFINITION = f"""\
def enable_bf16(*modules):
    from functools import partial
    import torch

{SET_FORWARD}
    def run_in_bf16(forward, /, *args, **kwargs):
        if torch.is_autocast_enabled("DEVICE"):
            return forward(*args, **kwargs)
        with torch.autocast("DEVICE", torch.bfloat16):
            output = forward(*args, **kwargs)
        is_bf16 = torch.is_tensor(output) and output.dtype == torch.bfloat16
        return output.float() if is_bf16 else output

    for module in modules:
        set_forward(module, partial(run_in_bf16, module.forward))
"""
_ALREADY_MIXED = "the workload already uses mixed precision"


class Bf16(Transform):
    default_reason = "no variable holds a model whose `forward` runs outside autocast"
    _is_set_by_framework = False

    def _check_supported(self) -> bool:
        if self.scenario.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
            self.reason = f"the {torch.cuda.get_device_name()} has no bfloat16 arithmetic"
            return False
        return True

    def _is_autocast_enabled(self) -> bool:
        return torch.is_autocast_enabled(self.scenario.device)

    def _set_precision(self, call: ConstructorCall, is_mixed: bool, **values: object) -> None:
        self._is_set_by_framework = True
        if is_mixed:
            self.reason = _ALREADY_MIXED
        elif not self.edits and self._check_supported() and self.set_arguments(call, **values):
            self.confirm_on_call(torch.nn.Module.__call__, self._is_autocast_enabled)

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        self._set_precision(call, call.keywords["bf16"] or call.keywords["fp16"], bf16=True)

    def visit_lightning_call(self, call: ConstructorCall) -> None:
        is_mixed = "16" in str(call.keywords.get("precision"))
        self._set_precision(call, is_mixed, precision="bf16-mixed")

    def visit_model(self, model: Model) -> None:
        if self._is_set_by_framework or not self._check_supported():
            return
        parameters = model.reference.value.parameters()
        if max(parameters, key=torch.Tensor.numel).dtype != torch.float32:
            self.reason = "the model's weights are not float32"
        elif modules := find_entry_modules(model.reference):
            definition = _DEFINITION.replace("DEVICE", self.scenario.device)
            self.insert_call(model.location, definition, *modules)
            self.confirm_on_call(
                modules[0].value.forward.func, lambda: not self._is_autocast_enabled()
            )

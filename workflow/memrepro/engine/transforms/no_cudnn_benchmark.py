"""Disables `cudnn.benchmark`, whose trials take workspaces as large as the free memory."""

import torch
from torch import nn

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.models import Model

# In a function, `import torch` would make that name local, and break its earlier uses.
_LINES = "from torch.backends import cudnn as cudnn_flags\ncudnn_flags.benchmark = False"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class NoCudnnBenchmark(Transform):
    default_reason = (
        "it needs convolutions on a GPU, and `cudnn.benchmark` set before the optimizer"
    )

    def visit_model(self, model: Model) -> None:
        if self.scenario.device == "cuda" and torch.backends.cudnn.benchmark:
            self.insert_lines(model.location, _LINES)
            self.note = "cuDNN picks kernels by heuristics, so convolutions may be slower"
            for cls in _CONVOLUTIONS:
                self.confirm_on_call(cls.forward, lambda: not torch.backends.cudnn.benchmark)

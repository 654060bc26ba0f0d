"""Lets the CUDA allocator grow a segment in place, which avoids most fragmentation."""

import os
from collections.abc import Mapping

import torch

from memrepro.engine.backends.cuda.allocator_settings import SETTINGS_VARIABLES
from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.models import find_first_statement

_SETTING = "expandable_segments:True"


class ExpandableSegments(Transform):
    default_reason = "the workload allocates no GPU memory, or sets the allocator's options itself"

    def start(self) -> Mapping[str, int]:
        variable = next(filter(os.environ.get, SETTINGS_VARIABLES), SETTINGS_VARIABLES[0])
        settings = os.environ.get(variable, "")
        if self.scenario.device != "cuda":
            self.reason = "it is an option of the CUDA allocator"
        elif _SETTING in settings.replace(" ", ""):
            self.reason = f"{variable} already sets it"
        else:
            value = ",".join(filter(None, [settings, _SETTING]))
            source = f'import os\nos.environ["{variable}"] = "{value}"'
            self.insert_lines(find_first_statement(self.scenario.workload), source)
        return {}

    def finish(self, has_failed: bool, has_script_ended: bool) -> None:
        if self.edits and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()):
            self.confirm()

"""What scenarios need from outside the image: a supported GPU, torch and datasets."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from memrepro.errors import UserError
from memrepro.host.machine import GpuRequirements
from memrepro.provision import datasets
from memrepro.provision.recipe import load_recipe
from memrepro.schema.scenario import Scenario


def get_gpu_requirements(project: Path, name: str) -> GpuRequirements | None:
    if name == "none":
        return None
    recipe = load_recipe(project, name)
    return recipe.min_driver, recipe.min_capability


def check_torch(image: str, scenarios: Iterable[Scenario]) -> None:
    """Raise `UserError` if a scenario needs torch whatever its workload imports, and lacks it."""
    needs_torch = any(
        scenario.method == "predicted" or scenario.device == "cuda" or scenario.options.ranks
        for scenario in scenarios
    )
    if image == "none" and needs_torch and not importlib.util.find_spec("torch"):
        raise UserError(
            f"a prediction, a GPU or `ranks` needs torch, which {sys.executable} lacks. "
            "Install it: pip install torch"
        )


def find_required_datasets(scenarios: Iterable[Scenario]) -> dict[str, Path]:
    """Map each known dataset that a `data` parameter names to its directory."""
    names = {scenario.params.get("data") for scenario in scenarios}
    return {name: datasets.get_directory(name) for name in datasets.NAMES if name in names}

"""The GPUs that can be predicted for. gpu_catalog.toml holds their properties and their sources."""

import re
import tomllib
from functools import cache
from pathlib import Path

from memrepro.errors import UserError
from memrepro.schema.gpu_spec import GpuSpec, MultiprocessorLimits


@cache
def load_gpus() -> dict[str, GpuSpec]:
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    gpus = {}
    for name, entry in data["gpus"].items():
        major, minor = entry.pop("capability")
        del entry["source"]  # required, but no prediction depends on it
        limits = MultiprocessorLimits(**data["limits"][f"{major}.{minor}"])
        gpus[name] = GpuSpec(name, capability=(major, minor), limits=limits, **entry)
    return gpus


def get_gpu(name: str) -> GpuSpec:
    if name not in load_gpus():
        raise UserError(f"there is no GPU named {name!r}. Choose from {', '.join(load_gpus())}.")
    return load_gpus()[name]


def parse_gpu_names(text: str) -> list[str]:
    """The distinct names in the comma-separated `text`. `all` is the catalog, smallest first."""
    all_names = sorted(load_gpus(), key=lambda name: get_gpu(name).free_bytes)
    items = (item.strip().lower() for item in text.split(","))
    names = (name for item in items for name in (all_names if item == "all" else [item]))
    return [get_gpu(name).name for name in dict.fromkeys(names)]


def find_gpu_name(nvml_name: str) -> str | None:
    """Return the name of the catalog's entry with the same chip and memory as `nvml_name`."""
    if match := re.fullmatch(r"NVIDIA A100[- ](?:PCIE-)?(40|80)GB(?: PCIe)?", nvml_name):
        return f"a100-{match[1]}gb"
    return next((gpu.name for gpu in load_gpus().values() if gpu.title == nvml_name), None)

"""Loads a workload's file and seeds the random generators, for every driver."""

import importlib.machinery
import importlib.util
import random
import sys
from pathlib import Path
from types import ModuleType

import numpy.random

from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.instrumentation.source_roots import add_source_roots
from memrepro.errors import UserError
from memrepro.schema.launch import find_entry_point
from memrepro.schema.scenario import Scenario


def create_main_module(scenario: Scenario, name: str) -> ModuleType:
    """Create an empty module called `name` for the workload, and install it as `__main__`.

    A spawned worker finds the workload's functions and classes as it finds a script's: it runs the
    main module's file again, under the name `__mp_main__`. As with `python -m`, this imports the
    packages that contain the workload.
    """
    path, module = Path(scenario.workload).absolute(), ModuleType(name)
    import_root, module_name = find_entry_point(path, scenario.launch)
    sys.path.insert(0, str(import_root))
    add_source_roots()
    sys.modules.update(dict.fromkeys(("__main__", "__mp_main__"), module))
    if scenario.launch.module:
        module.__spec__ = _find_main_spec(scenario.launch.module)
        path = Path(str(module.__spec__.origin))
    elif module_name:
        sys.path.append(str(path.parent))  # a script can import its siblings by name
        module.__spec__ = importlib.util.spec_from_file_location(module_name, path)
    if module.__spec__:
        module.__package__ = module.__spec__.parent
        if module.__package__:
            importlib.import_module(module.__package__)
    module.__file__ = str(path)
    module.__loader__ = importlib.machinery.SourceFileLoader(name, str(path))  # type: ignore[assignment]
    return module


def _find_main_spec(name: str) -> importlib.machinery.ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of the package's own imports failed
            raise
        spec = None
    if spec and spec.submodule_search_locations is not None:
        return _find_main_spec(f"{name}.__main__")
    if spec is None or not str(spec.origin).endswith(".py"):
        raise UserError(f"-m: no Python module {name} is in the working directory or installed.")
    return spec


def execute_module(module: ModuleType) -> None:
    path = Path(str(module.__file__))
    exec(import_hooks.compile_source(str(path), path.read_bytes()), vars(module))


def seed_generators(seed: int) -> None:
    def seed_torch() -> None:
        torch = sys.modules["torch"]
        # torch.manual_seed also seeds every other device type, which takes milliseconds.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)

    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    import_hooks.call_when_imported("torch", seed_torch)

"""Drives a workload whose `setup` builds its state and returns the step."""

import gc
import math
import numbers
import sys
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from memrepro.engine.backends.base import Backend, SendFields
from memrepro.engine.drivers import loading
from memrepro.engine.drivers.driver import resume_passes
from memrepro.errors import UserError
from memrepro.schema import parameters
from memrepro.schema.scenario import Scenario


class SetupFunctionDriver:
    def __init__(self, scenario: Scenario, backend: Backend, send_fields: SendFields) -> None:
        self._scenario, self._backend, self._send_fields = scenario, backend, send_fields
        self.step: Any = None
        self.workload_seconds = 0.0
        self.metrics: dict[str, float | None] = {}
        self.synchronize: Callable[[], None] = backend.synchronize
        self.has_script_ended = self.is_inferring = False

    def load_workload(self) -> None:
        scenario, path = self._scenario, Path(self._scenario.workload).absolute()
        gc.freeze()  # no object is the workload's yet, so collections and scans can skip all
        loading.seed_generators(scenario.get_seed(scenario.params))
        module = sys.modules["workload"] = loading.create_main_module(scenario, "__mp_main__")
        loading.execute_module(module)
        setup = getattr(module, "setup", None)
        if not callable(setup):
            raise UserError(
                f"{path.name} defines no setup(), which builds state and returns the step."
            )
        self._setup_function, signature = setup, parameters.inspect_signature(setup)
        self._arguments = signature.bind(scenario.bindable_params)
        if "seed" in signature.types:
            self._arguments.setdefault("seed", scenario.options.seed)
        params = parameters.serialize_params(self._arguments)
        self._send_fields({"params": params})
        if "device" in signature.types:
            self._arguments["device"] = scenario.device
        # The setup starts from the same state, whichever libraries the worker has preloaded.
        loading.seed_generators(scenario.get_seed(params))
        gc.collect()

    def _call_timed(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        start = time.perf_counter()
        result = function(**arguments)
        self.synchronize()
        self.workload_seconds += time.perf_counter() - start
        return result

    def _run_setup(self) -> None:
        self.step = self._call_timed(self._setup_function, self._arguments)
        if not callable(self.step):
            type_name = type(self.step).__name__
            raise UserError(f"setup() must return the step, a function; it returned {type_name}.")

    def _run_step(self) -> None:
        result = self._call_timed(self.step, {})
        self.metrics = extract_metrics(result) if self._backend.computes_values else {}

    def run_passes(self, passes: Generator[None]) -> None:
        action, is_active = self._run_setup, resume_passes(passes)
        while is_active:
            try:
                action()
            except BaseException as error:
                is_active = resume_passes(passes, error)
            else:
                is_active = resume_passes(passes)
            action = self._run_step


def extract_metrics(result: object) -> dict[str, float | None]:
    """Return the real scalars in `result`, if it is a dict. Those that are not finite are None."""
    metrics: dict[str, float | None] = {}
    for name, value in result.items() if isinstance(result, dict) else ():
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, numbers.Real):
            metrics[str(name)] = None
            with suppress(OverflowError):
                metrics[str(name)] = float(number) if math.isfinite(number) else None
    return metrics

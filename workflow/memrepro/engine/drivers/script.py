"""Drives an unmodified script, which runs its own loop. `StepDetector` finds its steps."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NoReturn

from memrepro.engine.backends.base import Backend
from memrepro.engine.drivers import loading
from memrepro.engine.drivers.accelerate_launch import set_accelerate_environment
from memrepro.engine.drivers.driver import ScriptEnded, resume_passes
from memrepro.engine.drivers.training_lookahead import may_train_later
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.network import refusals
from memrepro.errors import UserError
from memrepro.schema.scenario import Scenario


class ScriptDriver:
    """Stops the script with `exit_process`, which does not unwind the stack.

    After an exception, its handlers could overwrite a good checkpoint, or catch it and continue.
    """

    def __init__(
        self,
        scenario: Scenario,
        backend: Backend,
        exit_process: Callable[[BaseException | None], NoReturn],
    ) -> None:
        self._scenario, self._exit_process = scenario, exit_process
        self.step: object = None
        self.workload_seconds = 0.0
        self.metrics: dict[str, float | None] = {}
        self.synchronize: Callable[[], None] = backend.synchronize
        self.has_script_ended = self.is_inferring = False
        self._is_in_inference_step: Callable[[], bool] = lambda: False
        self._last_inference_count = -sys.maxsize
        self._pid, self._resume_count, self._are_passes_active = os.getpid(), 0, True

    def load_workload(self) -> None:
        if (options := self._scenario.launch.accelerate_options) is not None:
            set_accelerate_environment(options, self._scenario.options.ranks)
        loading.seed_generators(self._scenario.get_seed(self._scenario.params))

    def run_passes(self, passes: Generator[None]) -> None:
        path = Path(self._scenario.workload)
        sys.argv = [str(path), *self._scenario.argv]
        if self._scenario.launch.passes_local_rank:
            sys.argv.insert(1, f"--local-rank={os.environ['LOCAL_RANK']}")
        self._passes = passes
        self._are_passes_active = resume_passes(passes)
        import_hooks.call_when_imported("torch", self._install_step_detector)
        self._step_start_time = time.perf_counter()
        try:
            try:
                module = loading.create_main_module(self._scenario, "__main__")
                if self._scenario.launch.module:
                    sys.argv[0] = str(module.__file__)
                loading.execute_module(module)
            except SystemExit as exit_:
                if os.getpid() != self._pid:
                    raise
                if exit_.code not in (None, 0):
                    raise UserError(f"{path.name} exited with {exit_.code!r}.") from None
            finally:
                self.has_script_ended = True
        except BaseException as error:
            is_fork = os.getpid() != self._pid
            if not is_fork and self._resume_count < 2 and _is_refusal_after_last_step(error):
                self._end_step()  # the only one, which gives the result
            if is_fork or not self._are_passes_active or resume_passes(passes, error):
                raise
        else:
            self._finish_passes()

    def _install_step_detector(self) -> None:
        from memrepro.engine.drivers.step_detection import StepDetector

        inference = StepDetector(self._end_setup, self._end_step).inference
        self._is_in_inference_step = lambda: inference.is_in_step

    def _end_setup(self) -> None:
        if not self._resume_count:
            self._advance_passes()

    def _end_step(self) -> None:
        self._end_setup()
        self._advance_passes()

    def interrupt_step(self) -> None:
        """Resume the passes inside a step, so that they can end the script."""
        self._advance_passes()

    def _advance_passes(self) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not (self._are_passes_active and is_main_thread and os.getpid() == self._pid):
            return
        if is_inference := self._is_in_inference_step():
            self._last_inference_count = self._resume_count
        # If training follows after all, its peak needs two optimizer steps.
        self.is_inferring = self._resume_count < self._last_inference_count + 2
        options = self._scenario.options
        try:
            # No step count ends this run, so the virtual GPU must detect an endless decoding loop,
            # whose count `synchronize` would reset.
            if not (is_inference and self._scenario.test == "peak" and not options.steps):
                self.synchronize()
            self.workload_seconds += time.perf_counter() - self._step_start_time
            self._resume_count += 1
            self._are_passes_active = resume_passes(self._passes)
        except BaseException as error:
            try:
                resume_passes(self._passes, error)  # they may handle it, unless they raised it
            except BaseException as unhandled_error:
                self._exit_process(unhandled_error)
            self._exit_process(None)
        if not self._are_passes_active and not self._scenario.options.whole_script:
            self._exit_process(None)
        self._step_start_time = time.perf_counter()

    def _finish_passes(self) -> None:
        # No later call ends the last inference step. A leak test must not sample the teardown.
        has_open_step = self._is_in_inference_step() and self._scenario.test == "peak"
        if has_open_step or self._resume_count < 2:  # a script with no steps is one step
            self._end_step()
        if os.getpid() == self._pid:
            self.synchronize()
            while self._are_passes_active:
                self._are_passes_active = resume_passes(self._passes, ScriptEnded())


def _is_refusal_after_last_step(error: BaseException) -> bool:
    """Whether `error` follows from a refused call, and has kept the script from no training."""
    if not refusals.explain_error(error):
        return False
    positions = []
    is_exit = isinstance(error, UserError) and isinstance(error.__context__, SystemExit)
    traceback = (error.__context__ if is_exit and error.__context__ else error).__traceback__
    while traceback:
        positions.append((traceback.tb_frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    return not may_train_later(positions)

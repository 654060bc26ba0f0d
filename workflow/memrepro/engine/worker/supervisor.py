"""Forks a new process for each scenario, and builds its outcome."""

import gc
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

import psutil

from memrepro.engine.backends.base import Backend
from memrepro.engine.backends.cpu import cpu_tracer
from memrepro.engine.backends.factory import create_backend
from memrepro.engine.filesystem.dependencies import merge_dependencies
from memrepro.engine.instrumentation.resource_limits import SharedCounters
from memrepro.engine.instrumentation.user_code import resolve_configured_caches
from memrepro.engine.worker import child_processes, failures, preload, ranks
from memrepro.engine.worker.environment import describe_environment
from memrepro.engine.worker.loaded_state import LoadedState
from memrepro.engine.worker.messages import Channels
from memrepro.engine.worker.monitor import MustRunAlone, PoolSlot, ProcessMonitor
from memrepro.engine.worker.required_memory import add_required_bytes
from memrepro.engine.worker.sandbox import FileSession, is_tracer_running, start_tracer
from memrepro.engine.worker.scenario_process import ScenarioProcess
from memrepro.host import procfs
from memrepro.host.machine import get_limits
from memrepro.schema import parameters
from memrepro.schema.record import Record
from memrepro.schema.scenario import Outcome, Scenario


class Supervisor:
    """Initializes neither CUDA nor a thread pool, so that it can fork safely."""

    def __init__(self, owner_pid: int | None) -> None:
        self._owner = psutil.Process(owner_pid) if owner_pid else None
        self._preloaded_names: set[str] = set()
        self._has_huge_pages = False
        self._next_plan: object = None
        self._reset_history()
        start_tracer()  # first, so that it starts up during the imports
        child_processes.set_default_start_method()
        # These cache their results, which every fork inherits.
        parameters.preload_validators()
        tempfile.gettempdir()
        resolve_configured_caches()
        cpu_tracer.verify_allocator_hooks("numpy")
        self._loaded_state = LoadedState()

    def _reset_history(self) -> None:
        self.max_scenario_bytes = 0
        self.must_run_serially = False
        """A scenario could have affected others, as by a download, or been affected by them."""
        self._last_imported_libraries: tuple[str, ...] = ()
        self._last_model_library_modules: tuple[str, ...] = ()
        self._is_first_scenario = True

    def prepare_reuse(self, scenario: Scenario) -> bool:
        """Forget earlier scenarios. Return whether `scenario` would run as in a new worker."""
        self._reset_history()
        preload.clear_source_caches()
        backend = create_backend(scenario)
        expected_names = {name for names in self._plan_imports(scenario, backend) for name in names}
        unexpected_names = self._preloaded_names - expected_names
        return (
            all(name.startswith("memrepro.") for name in unexpected_names)
            and is_tracer_running()
            and self._loaded_state.is_current()
        )

    def run_scenario(self, scenario: Scenario, slot: PoolSlot | None = None) -> Outcome:
        """Run `scenario` alone, or in `slot`. In a slot, this may raise `MustRunAlone`."""
        first = self._run_once(scenario, slot, run_plan=None)
        if self._next_plan is None:
            return first
        # The first run has shown the script's output.
        silent_scenario = scenario.model_copy(update={"is_silent": True})
        second = self._run_once(silent_scenario, slot, self._next_plan)
        if not (first.record and second.record):
            return second
        # The second run may end before it has read all that decided its plan.
        return second.update_record(merge_dependencies(second.record, first.record))

    def _run_once(self, scenario: Scenario, slot: PoolSlot | None, run_plan: object) -> Outcome:
        backend = create_backend(scenario)
        backend.run_plan, self._next_plan = run_plan, None
        self._preload_libraries(scenario, backend)
        with FileSession(scenario, backend, is_parallel=bool(slot)) as files:
            run_process = partial(self._run_process, scenario, backend, files, slot)
            outcome = ranks.run_ranks(scenario.options.ranks, backend, run_process)
            if files.has_shared_side_effects and slot:
                raise MustRunAlone
            if files.has_shared_side_effects or not backend.supports_parallel_scenarios:
                self.must_run_serially = True
            return files.add_file_accesses(outcome)

    def run_with_diagnosis(self, scenario: Scenario, slot: PoolSlot | None = None) -> Outcome:
        """Like `run_scenario`, but a predicted `oom` is repeated to find how much it needs."""
        run_scenario = partial(self.run_scenario, slot=slot)
        return add_required_bytes(scenario, run_scenario(scenario), run_scenario)

    def use_huge_pages(self) -> None:
        if not self._has_huge_pages:
            procfs.use_huge_pages()
            self._has_huge_pages = True

    def _plan_imports(self, scenario: Scenario, backend: Backend) -> tuple[list[str], list[str]]:
        """Return the modules to preload, and those to preload next inside `guard_preload`."""
        entry_point = Path(scenario.workload).absolute(), scenario.launch.module
        names = [*backend.prepare_worker(), *preload.predict_imports(*entry_point)]
        names += self._last_imported_libraries
        guarded_names = ["transformers.modeling_utils"] if self._is_first_scenario else []
        # Each trial of `fit` would otherwise spend much of its time on the same imports.
        if scenario.changes and scenario.is_silent:
            guarded_names += self._last_model_library_modules
        is_safe = backend.preloads_transformers and preload.can_preload_transformers(*entry_point)
        return names, guarded_names if is_safe else []

    def _preload_libraries(self, scenario: Scenario, backend: Backend) -> None:
        names, guarded_names = self._plan_imports(scenario, backend)
        self._preload_modules(*names)
        if guarded_names:
            with backend.guard_preload():
                self._preload_modules(*guarded_names)
        self._is_first_scenario = False
        if scenario.changes:
            self._preload_modules("torch", "memrepro.engine.transforms.session")
        if scenario.test == "leak":
            self._preload_modules("memrepro.engine.passes.leak")
        self._loaded_state.record_new_modules()

    def _preload_modules(self, *names: str) -> None:
        for name in names:
            if name not in sys.modules:
                self._preloaded_names.add(name)
                preload.preload_module(name)
                self._has_huge_pages = False

    def _run_process(
        self,
        scenario: Scenario,
        backend: Backend,
        files: FileSession,
        slot: PoolSlot | None,
        rank_progress: ranks.SharedProgress | None,
    ) -> Outcome:
        limits = get_limits(scenario.options)
        describe_environment(scenario)  # raises for an unusable GPU, before anything runs
        parent_end, child_end = Pipe()
        with parent_end, tempfile.TemporaryFile() as crash_log:
            channels = Channels(parent_end, SharedCounters.create_shared(), crash_log)
            sys.stdout.flush()
            # A collection in the child would otherwise write to, and so copy, every inherited page.
            gc.freeze()
            start_time = time.monotonic()
            if not (pid := os.fork()):
                try:
                    channels = channels._replace(pipe=child_end)
                    ScenarioProcess(scenario, backend, limits, channels).run(files, rank_progress)
                finally:
                    os._exit(0)
            child_end.close()
            try:
                monitor = ProcessMonitor(pid, channels, backend, limits, slot)
                end = monitor.wait_for_end(self._owner)
                wall_seconds = time.monotonic() - start_time - monitor.lock_wait_seconds
            finally:
                for kill in (os.killpg, os.kill):
                    with suppress(ProcessLookupError):
                        kill(pid, signal.SIGKILL)
                exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self.max_scenario_bytes = max(self.max_scenario_bytes, monitor.max_memory_bytes)
            self.must_run_serially |= monitor.must_run_alone
            if end is None:
                stack_dump = os.pread(crash_log.fileno(), 2**16, 0).decode(errors="replace")
                return Outcome(error=failures.format_crash(exit_code, stack_dump))
        self._last_imported_libraries = end.imported_libraries
        self._last_model_library_modules = end.model_library_modules
        self._next_plan = end.next_plan
        if end.has_script_ended:
            files.log_script_end()
        if end.error is not None:
            return Outcome(error=end.error)
        monitor.fields.setdefault("params", scenario.params)
        record = Record(
            **monitor.fields,
            method=scenario.method,
            test=scenario.test,
            workload=scenario.workload,
            args=None if scenario.args is None else scenario.argv,
            environment=describe_environment(scenario, end.package_versions),
            limits=limits,
            wall_seconds=wall_seconds,
        )
        return Outcome(record=record, snapshot=end.snapshot)

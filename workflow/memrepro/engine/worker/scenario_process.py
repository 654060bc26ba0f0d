"""Runs one scenario in a fork of the worker, and sends the results to its monitor."""

import faulthandler
import io
import os
import signal
import sys
import threading
from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from memrepro.contract import Skip
from memrepro.engine.attribution.object_scan import ObjectScanner
from memrepro.engine.backends.base import Backend, SendFields
from memrepro.engine.drivers.driver import Driver
from memrepro.engine.drivers.script import ScriptDriver
from memrepro.engine.drivers.setup_function import SetupFunctionDriver
from memrepro.engine.instrumentation import import_hooks, out_of_memory, resource_limits
from memrepro.engine.network import refusals
from memrepro.engine.passes.peak import PeakPass
from memrepro.engine.passes.timing import measure_time
from memrepro.engine.weights.pretrained import AbsentWeights
from memrepro.engine.worker import child_processes, environment, failures, messages, preload, ranks
from memrepro.engine.worker.sandbox import FileSession, isolate_path
from memrepro.errors import UserError
from memrepro.host import procfs
from memrepro.schema.record import Limits, RecordFields
from memrepro.schema.scenario import Scenario
from memrepro.trace.snapshot import SnapshotRecorder


class ScenarioProcess:
    def __init__(
        self, scenario: Scenario, backend: Backend, limits: Limits, channels: messages.Channels
    ) -> None:
        os.setpgid(0, 0)
        procfs.set_parent_death_signal()
        faulthandler.enable(channels.crash_log, all_threads=False)
        signal.signal(messages.MEMORY_LIMIT_SIGNAL, _raise_memory_limit_exceeded)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        self._scenario, self._backend, self._limits = scenario, backend, limits
        self._pid, self._pipe, self._counters = os.getpid(), channels.pipe, channels.counters
        if scenario.is_silent:
            for descriptor in (sys.stdout.fileno(), sys.stderr.fileno()):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        self._backend_context = ExitStack()
        backend.snapshot_recorder = SnapshotRecorder() if scenario.records_snapshot else None
        self._original_streams, self._scanner = (sys.stdout, sys.stderr), ObjectScanner()
        self._package_versions: dict[str, str] | None = None
        self._driver = self._create_driver(scenario, self._send_fields)

    def _create_driver(self, scenario: Scenario, send_fields: SendFields) -> Driver:
        if scenario.args is None:
            return SetupFunctionDriver(scenario, self._backend, send_fields)
        return ScriptDriver(scenario, self._backend, self._exit_process)

    def _apply_changes(self) -> None:
        """A change may override a parameter, so this replaces the driver."""
        from memrepro.engine.transforms.session import TransformSession

        session = TransformSession(self._scenario, self._send_fields)
        self._driver = self._create_driver(session.start(), session.send_driver_fields)
        has_script_ended = partial(getattr, self._driver, "has_script_ended")
        self._backend_context.enter_context(session.report_changes(has_script_ended))

    def run(self, files: FileSession, rank_progress: ranks.SharedProgress | None) -> NoReturn:
        try:
            files.start_in_child()
            # CUDA maps far more than it uses, so on a GPU only the monitor enforces the limit.
            refuse_allocations = self._backend.uses_host_memory
            resource_limits.apply_limits(self._limits, self._counters, refuse_allocations)
            import_hooks.install_import_hooks()
            if not self._backend.computes_values:
                AbsentWeights(isolate_path, self._send_fields)
            child_processes.install_child_hooks(self._counters)
            self._backend_context.enter_context(self._backend.activate(self._send_fields))
            if self._scenario.changes:
                self._apply_changes()
            passes = self._run_passes()
            if rank_progress is not None:
                passes = ranks.synchronize_ranks(passes, rank_progress)
            self._driver.run_passes(passes)
        except BaseException as error:
            self._exit_process(error)
        self._exit_process(None)

    def _send_fields(self, fields: RecordFields) -> None:
        if os.getpid() == self._pid:
            self._pipe.send(messages.FieldsUpdate(fields))

    def _run_passes(self) -> Generator[None]:
        scenario, driver, counters = self._scenario, self._driver, self._counters
        if scenario.test == "leak":
            from memrepro.engine.passes.leak import LeakTest

            leak_test = LeakTest(scenario, self._backend, driver, self._limits)
        peak_pass = PeakPass(scenario, self._backend, driver)
        with self._backend.track_host_memory(self._send_fields):
            peak_fields = yield from peak_pass.run()
        if counters.processes_started:
            with resource_limits.exclude_overhead():
                child_processes.sample_children(os.getpid(), counters)
        counters.has_peak = True
        self._send_fields(peak_fields)
        repeats = scenario.options.repeats
        if scenario.test == "leak":
            self._send_fields((yield from leak_test.run(peak_fields["steps"])))
        elif scenario.is_timed and repeats and not peak_pass.is_exhausted:
            has_threads_or_children = threading.active_count() > 1 or counters.processes_started > 0
            self._pipe.send(messages.TimingRequest(has_threads_or_children))
            self._pipe.recv_bytes()
            self._send_fields((yield from measure_time(driver, repeats, peak_fields["phases"])))

    def _exit_process(self, error: BaseException | None) -> NoReturn:
        """Report `error` or success, and exit. A script's driver calls this from any depth."""
        try:
            resource_limits.remove_memory_limit()
            if os.getpid() != self._pid:
                self._exit_fork(error or SystemExit())
            error_text = self._send_final_fields(error)
            self._flush_files()
            whole_run = self._backend.whole_run
            end = messages.ScenarioEnd(
                error=error_text and _escape_surrogates(error_text),
                snapshot=self._dump_snapshot(),
                has_script_ended=self._driver.has_script_ended,
                imported_libraries=preload.get_imported_libraries(),
                model_library_modules=preload.list_model_library_modules(),
                package_versions=self._package_versions,
                next_plan=whole_run.get_next_plan() if whole_run else None,
            )
            self._pipe.send(end)
        finally:
            os._exit(0)

    def _send_final_fields(self, workload_error: BaseException | None) -> str | None:
        """Return the error message, if `workload_error` cannot be expressed as a status."""
        try:
            with self._backend_context:  # the backend reports and suppresses a device OOM error
                if workload_error:
                    if not self._scenario.is_trial:
                        failures.attach_holders(workload_error, self._backend, self._driver.step)
                    raise workload_error
                self._send_fields({"workload_seconds": self._driver.workload_seconds})
                self._package_versions = environment.collect_package_versions()
        except Skip as reason:
            self._send_fields({"status": "skipped", "reason": _escape_surrogates(str(reason))})
        except UserError as error:
            return refusals.explain_error(error) or str(error)
        except BaseException as error:
            if not out_of_memory.is_host_oom(error):
                return refusals.explain_error(error) or failures.format_user_traceback(error)
            self._send_fields(failures.build_host_oom_fields(error, self._limits, self._backend))
        return None

    def _dump_snapshot(self) -> bytes | None:
        if not (recorder := self._backend.snapshot_recorder):
            return None
        with resource_limits.exclude_overhead():
            return recorder.dump_pickle()

    def _flush_files(self) -> None:
        """Flush the files that the workload left open, which `os._exit` would not."""
        files = self._scanner.find_instances(
            (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        )
        for stream in (sys.stdout, sys.stderr, *self._original_streams, *files):
            with suppress(Exception):  # it may be closed, or be any object with `write`
                stream.flush()  # type: ignore[union-attr]

    def _exit_fork(self, error: BaseException) -> NoReturn:
        """Exit as Python would, in a fork of the workload that has returned from user code."""
        code = (
            error.code if isinstance(error, SystemExit) else failures.format_user_traceback(error)
        )
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        self._flush_files()
        os._exit(code if isinstance(code, int) else int(code is not None))


def _raise_memory_limit_exceeded(*_: object) -> NoReturn:
    raise out_of_memory.MemoryLimitExceeded


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

"""Traces one scenario's reads and isolates its writes, from the worker's side."""

import os
import posix
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, cached_property, partial, wraps
from json import dumps
from pathlib import Path
from types import FrameType
from typing import Any, Self

from memrepro.common.files import PACKAGE_DIRECTORY
from memrepro.engine.backends.base import Backend
from memrepro.engine.compat.patches import replace_attribute
from memrepro.engine.filesystem import landlock, tracer, write_policy
from memrepro.engine.filesystem.dependencies import find_dependencies
from memrepro.engine.filesystem.file_log import Entry, FileLog, Scope, read_entries
from memrepro.engine.filesystem.file_scope import create_user_scope
from memrepro.engine.filesystem.interception import HINT
from memrepro.engine.filesystem.layer import remove_tree
from memrepro.engine.filesystem.missing_data import explain_missing_data
from memrepro.engine.filesystem.outputs import collect_outputs
from memrepro.engine.network import guard, refusals
from memrepro.engine.weights import pretrained
from memrepro.errors import UserError
from memrepro.schema.record import Record
from memrepro.schema.scenario import Outcome, Scenario

_TRACER_SCRIPT = f"""\
import sys
sys.path.insert(0, sys.argv[1])
from {tracer.__name__} import main
main(*sys.argv[2:])"""
_UNTRACED_EVENT = "untraced"
_UNTRACED_NOTICE = (
    "This system does not let memrepro trace files, so it saw only those that Python opened. "
    "List any others under `inputs`, or a change to them will go unnoticed."
)
_REFUSED_WRITE_HINT = (
    "This system forbids ptrace, so memrepro cannot redirect writes, and refuses those outside "
    "TMPDIR. A measurement may write to the paths in `writable`."
)


@cache
def _get_tracer() -> tuple[socket.socket, "subprocess.Popen[bytes]", Scope]:
    """One for each worker. It ends when the worker's end of the channel closes."""
    user_scope = create_user_scope()
    parent_end, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with child_end:
        arguments = [
            str(PACKAGE_DIRECTORY.parent),
            str(child_end.fileno()),
            dumps(user_scope.directories),
        ]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _TRACER_SCRIPT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[child_end.fileno()],
        )
    return parent_end, process, user_scope


def start_tracer() -> None:
    """For a worker, and anew for each fork of it that supervises scenarios of its own."""
    write_policy.redirect_compiler_caches()
    _get_tracer.cache_clear()
    _get_tracer()


def is_tracer_running() -> bool:
    return _get_tracer()[1].poll() is None


class FileSession:
    """Entered in the worker before it forks. Leaving it kills the scenario's last processes."""

    def __init__(self, scenario: Scenario, backend: Backend, is_parallel: bool) -> None:
        """With `is_parallel`, the scenario is killed before others could observe an effect."""
        self._scenario = scenario
        self._channel, self._tracer_process, self._scope = _get_tracer()
        self._layer_root = f"{write_policy.get_layer_parent()}/memrepro-{os.urandom(4).hex()}"
        is_prediction = not backend.computes_values
        policy = write_policy.create_policy(scenario, is_prediction)
        self._request = tracer.TraceRequest(self._layer_root, policy, is_parallel, is_prediction)
        self._log_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        declared_inputs = FileLog(self._log_file.fileno(), Scope([("/", True)]))
        for top in map(Path, scenario.inputs):
            for path in (top, *sorted(top.rglob("*"))):
                if ".git" not in path.relative_to(top).parts:
                    declared_inputs.log_use("read", str(path.absolute()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._channel.send(b"end")
        with self._log_file:
            if self._has_event(_UNTRACED_EVENT):
                remove_tree(self._layer_root)

    def start_in_child(self) -> None:
        """Call in the scenario's process, before any of the workload's code runs."""
        sys.dont_write_bytecode = True
        with self._channel:
            is_traced = tracer.attach(
                self._channel, self._tracer_process.pid, self._request, self._log_file.fileno()
            )
        if self._request.is_prediction:
            writer = FileLog(self._log_file.fileno(), self._scope)
            refusal_log = refusals.RefusalLog(writer, self._log_file)
            guard.install_guard(refusal_log, partial(_send_tracer_hint, "connect"), is_traced)
        elif is_traced:
            self._log_file.close()
        if is_traced:
            _report_imports_to_tracer(self._scope)
            return
        # This log is in the scenario's process, where its growth would look like a leak.
        log = FileLog(self._log_file.fileno(), self._scope, max_seen_count=32)
        log.log_side_effect(_UNTRACED_EVENT)
        if self._request.is_parallel:
            os._exit(0)
        self._restrict_writes(log)
        _install_audit_log(log, self._scope, self._layer_root)

    def _restrict_writes(self, log: FileLog) -> None:
        """Without the tracer, only temporary files can be isolated, by moving TMPDIR."""
        policy = self._request.policy
        for prefix in policy.writable:
            if not Path(prefix).exists():
                raise UserError(f"without ptrace, the writable path {Path(prefix)} must exist.")
        Path(self._layer_root).mkdir(0o700, exist_ok=True)
        log.log_isolated_write(temporary_directory := tempfile.gettempdir())
        os.environ["TMPDIR"] = tempfile.tempdir = self._layer_root + temporary_directory
        for directory in (tempfile.tempdir, *policy.download_caches):
            with suppress(OSError):
                Path(directory).mkdir(parents=True, exist_ok=True)
        allowed = [self._layer_root, "/dev", "/proc", "/dev/stdout", "/dev/stderr"]
        allowed += [str(Path(prefix)) for prefixes in policy for prefix in prefixes]
        is_prediction = self._request.is_prediction
        if "/" not in policy.writable and not landlock.restrict_writes(allowed, is_prediction):
            raise UserError(
                "this system allows neither ptrace nor Landlock, so the workload could change your "
                "files. Allow ptrace, or measure with `--writable /` to let it write anywhere."
            )

    def log_script_end(self) -> None:
        """Record that the script was not stopped. Any rank's supervisor may call this."""
        FileLog(self._log_file.fileno(), self._scope).log_script_end()

    @cached_property
    def _entries(self) -> list[Entry]:
        return list(read_entries(self._log_file))

    def _has_event(self, name: str) -> bool:
        return any(entry[:2] == ("event", name) for entry in self._entries)

    @property
    def has_shared_side_effects(self) -> bool:
        """Whether the finished scenario may have done something that another could observe."""
        return any(use == "event" for use, _, _ in self._entries)

    def add_file_accesses(self, outcome: Outcome) -> Outcome:
        """Add the finished scenario's inputs and writes to `outcome`."""
        scenario, record = self._scenario, outcome.record
        is_untraced = self._has_event(_UNTRACED_EVENT)
        # With `whole_script`, even a script that crashed or timed out may have trained for hours.
        has_trained = scenario.options.whole_script or ("end", "", None) in self._entries
        keeps_files = not self._request.is_prediction and scenario.args is not None and has_trained
        isolated_paths = [path for use, path, _ in self._entries if use == "isolated"]
        dependencies = find_dependencies(self._entries, self._layer_root) if record else {}
        writes = collect_outputs(
            self._layer_root, isolated_paths, Path(scenario.workload).stem if keeps_files else None
        )
        network_notices = refusals.format_notices(self._entries)
        if is_untraced and self._request.is_prediction:
            network_notices.append(refusals.UNTRACED_NOTICE)
        if record is None:
            lines = [str(outcome.error)]
            lines += [_REFUSED_WRITE_HINT] * (is_untraced and "Permission" in lines[0])
            lines += explain_missing_data(lines[0], self._entries)
            lines += network_notices * (not refusals.is_explanation(lines[0]))
            return Outcome(error="\n".join(lines), writes=writes)
        fields = dict(record) | dependencies
        notices = record.notices + pretrained.format_notices(record.absent_weights)
        fields |= {
            "date": datetime.now(UTC).date().isoformat(),
            "caveats": record.caveats
            + dependencies["caveats"]
            + pretrained.list_caveats(record.absent_weights),
            "notices": notices + network_notices + [_UNTRACED_NOTICE] * is_untraced,
            "writes": writes,
        }
        return Outcome(record=Record(**fields), snapshot=outcome.snapshot)


class _ImportLogger:
    """An import depends on a name's absence from the user's directories, not on all their names."""

    def __init__(self, user_scope: Scope, log_import: Callable[[str], object]) -> None:
        self._scope, self._log_import = user_scope, log_import

    def find_spec(self, name: str, directories: Sequence[str] | None = None, *_: object) -> None:
        for directory in directories or sys.path:
            path = f"{os.path.abspath(directory)}/{name.rpartition('.')[2]}"
            if self._scope.contains_path(path):
                self._log_import(path)


def _is_importlib_frame(frame: FrameType | None) -> bool:
    return bool(frame and "importlib" in frame.f_code.co_filename)


def _send_tracer_hint(text: str) -> bool:
    return os.access(HINT + text, os.F_OK)


def isolate_path(path: Path) -> bool:
    """Keep writes to `path` in the layer, even in a download cache. False without a tracer."""
    return _send_tracer_hint(f"isolate:{path}")


def _report_imports_to_tracer(user_scope: Scope) -> None:
    """An audit hook would be simpler, but it would slow each `id()` and each ctypes call."""
    original_listdir = os.listdir

    @wraps(original_listdir)
    def listdir(*args: Any, **kwargs: Any) -> Any:
        if _is_importlib_frame(sys._getframe().f_back):
            _send_tracer_hint("listing")
        return original_listdir(*args, **kwargs)

    for module in (os, posix):
        replace_attribute(module, "listdir", listdir)
    sys.meta_path.insert(
        0, _ImportLogger(user_scope, lambda path: _send_tracer_hint(f"import:{path}"))
    )


def _install_audit_log(log: FileLog, user_scope: Scope, layer_root: str) -> None:
    """Log the files that Python opens, where there is no tracer."""

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        is_import_listing = event == "os.listdir" and _is_importlib_frame(sys._getframe().f_back)
        if path.startswith(layer_root) or is_import_listing:
            return
        if event == "open" and log.is_user_bytecode(path):
            raise FileNotFoundError(path)
        flags = arguments[2] if event == "open" else os.O_RDONLY
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            log.log_use("read", path)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            log.log_use("write", path)

    sys.meta_path.insert(0, _ImportLogger(user_scope, lambda path: log.log_use("import", path)))
    sys.addaudithook(handle_audit_event)

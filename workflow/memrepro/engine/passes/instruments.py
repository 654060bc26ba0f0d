"""A tracer, the hooks that add markers to it, and the `MemoryTracker` that replays its events."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from memrepro.contract import phase_listeners
from memrepro.engine.attribution.external_buffers import ExternalBufferTracker
from memrepro.engine.attribution.object_scan import ObjectScanner, get_memory_types
from memrepro.engine.backends.base import Backend
from memrepro.engine.compat import native
from memrepro.engine.instrumentation import import_hooks, out_of_memory, resource_limits
from memrepro.schema.peak import Attribution
from memrepro.trace.blocks import Block
from memrepro.trace.events import ImportEvent, PhaseEvent
from memrepro.trace.memory_tracker import MemoryTracker
from memrepro.trace.snapshot import SnapshotRecorder

if TYPE_CHECKING:
    from memrepro.engine.attribution.categories import TensorCategorizer


class Instruments:
    def __init__(self, backend: Backend) -> None:
        self.tracer, self.memory_tracker = backend.create_tracer(), MemoryTracker()
        self._uses_fake_tensors = backend.uses_fake_tensors
        self.external_buffers: ExternalBufferTracker | None = None
        if backend.uses_host_memory:
            self.external_buffers = ExternalBufferTracker(self.tracer, backend.uses_fake_tensors)
        self._host_recorder = backend.snapshot_recorder if backend.uses_host_memory else None
        if self._host_recorder:
            self.memory_tracker.block_listener = partial(self._record_block, self._host_recorder)
        self.categorizer: TensorCategorizer | None = None
        self._scanner = ObjectScanner()
        self._hooks: ExitStack | None = None  # None unless attached

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            with resource_limits.exclude_overhead():
                hooks.enter_context(self.tracer)
                self._hooks = hooks
                hooks.callback(setattr, self, "_hooks", None)
                phase_listeners.append(self._record_phase)
                hooks.callback(phase_listeners.clear)
                import_hooks.library_import_contexts.append(self._record_import)
                hooks.callback(import_hooks.library_import_contexts.remove, self._record_import)
                if self.external_buffers:
                    self.external_buffers.install_array_hooks()
                    hooks.callback(self.external_buffers.deactivate)
                import_hooks.call_when_imported("torch", self._install_torch_hooks)
            yield

    def _record_block(self, recorder: SnapshotRecorder, block: Block, is_added: bool) -> None:
        if is_added:
            recorder.add_host_block(block, block.size, block.resolve_stack(self.tracer))
        else:
            recorder.remove_host_block(block)

    def _record_phase(self, name: str, is_start: bool) -> None:
        self.tracer.add_marker(PhaseEvent(str(name), is_start))

    @contextmanager
    def _record_import(self) -> Iterator[None]:
        self.tracer.add_marker(ImportEvent(is_start=True))
        try:
            yield
        finally:
            self.tracer.add_marker(ImportEvent(is_start=False))

    def _install_torch_hooks(self) -> None:
        if self._hooks is None or self.categorizer or "torch" not in sys.modules:
            return
        # Autograd's hooks are thread-local.
        if threading.current_thread() is threading.main_thread():
            from memrepro.engine.attribution.categories import TensorCategorizer

            self.categorizer = TensorCategorizer(
                self.tracer, self.external_buffers, self._uses_fake_tensors
            )
            self._hooks.enter_context(self.categorizer.install_hooks())
            import_hooks.call_when_imported("torch._dynamo", self._install_compile_hooks)

    def _install_compile_hooks(self) -> None:
        if self._hooks is not None and self.categorizer:
            from memrepro.engine.instrumentation.compile_hooks import install_compile_hooks

            modules = self.categorizer.modules
            self._hooks.enter_context(install_compile_hooks(modules.remove_call_hooks))
            self._hooks.enter_context(modules.observe_compiled_calls())

    def compute_attribution(self, tracker: MemoryTracker) -> Attribution:
        return tracker.compute_attribution(self.tracer, self._resolve_module_names)

    def _resolve_module_names(self, module_ids: set[int]) -> dict[int, str]:
        return self.categorizer.modules.resolve_names(module_ids) if self.categorizer else {}

    def attach_failure_fields(self, error: BaseException) -> None:
        """Attach to `error` what the trace shows about the moment at which it was raised."""
        self.scan_objects()  # no hook has seen the state of an optimizer step that failed
        self.replay_new_events()
        tracker, has_optimizer = self.memory_tracker, bool(self.optimizer_step_counts)
        with resource_limits.exclude_overhead():
            attribution = tracker.compute_failure_attribution(
                self.tracer, self._resolve_module_names, has_optimizer
            )
            out_of_memory.attach_attribution(error, attribution)
            if caught_failure := tracker.find_caught_failure(self.tracer):
                out_of_memory.attach_caught_failure(error, *caught_failure)

    @property
    def optimizer_step_counts(self) -> list[int]:
        """One count for each live optimizer. A wrapper and the optimizer in it count as one."""
        counts: Counter[int] = Counter()
        if self.categorizer:
            for optimizer, count in list(self.categorizer.optimizer_step_counts.items()):
                key = id(optimizer.param_groups)
                counts[key] = max(counts[key], count)
        return list(counts.values())

    def scan_objects(self, after_setup: bool = False) -> None:
        """Scan all Python objects for tensors and buffers that no hook has reported."""
        self._install_torch_hooks()
        with resource_limits.exclude_overhead():
            native.call_unprofiled(self._scan_objects, after_setup)

    def _scan_objects(self, after_setup: bool) -> None:
        objects = self._scanner.find_instances(get_memory_types())
        buffers = self.external_buffers
        with buffers.scan_objects(objects) if buffers else nullcontext():
            if self.categorizer:
                self.categorizer.categorize_objects(objects, after_setup)

    def replay_new_events(self) -> None:
        with resource_limits.exclude_overhead():
            native.call_unprofiled(self.memory_tracker.replay_events, self.tracer.read_events())
            if self._host_recorder:
                self._host_recorder.end_batch(segments=None)

"""Replays the events of any backend's tracer into peaks, phases and attribution."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from memrepro.schema.peak import Attribution, Category, Stage, Subcategory
from memrepro.trace import events
from memrepro.trace.blocks import Block, ExternalBlock, SavedTensor
from memrepro.trace.events import NO_MODULE, AllocationTracer, Event
from memrepro.trace.live_blocks import CATEGORIES, LiveSnapshot, sum_by_line
from memrepro.trace.stages import Span, StageTracker
from memrepro.trace.timeline import MAX_RECENT_TOTALS, Timeline

# A block that is assigned several categories keeps the one that comes first here.
_PRECEDENCE = sorted(CATEGORIES, key=lambda category: category != "workspace")
ModuleNameResolver = Callable[[set[int]], dict[int, str]]


class _Position(NamedTuple):
    phase: str | None
    """The innermost of the workload's own phases."""
    span: Span


class _Failure(NamedTuple):
    block: Block
    position: _Position
    allocation_count: int


class StepTotals(NamedTuple):
    """The cumulative totals at the end of the setup, or of a step."""

    live_bytes: int
    peak_bytes: int
    allocation_count: int
    allocated_bytes: int


@dataclass(slots=True)
class MemoryTracker:
    """The totals of the replayed events. They exclude blocks from before tracing started."""

    peak_bytes: int = 0
    setup_bytes: int = 0
    live_bytes: int = 0
    timeline: Timeline = field(default_factory=Timeline)
    step_totals: list[StepTotals] = field(default_factory=list)
    """After the setup, and at each `StepCompleted`, which may complete several steps."""
    phase_peaks: dict[str, int] = field(default_factory=dict)
    phase_calls: Counter[str] = field(default_factory=Counter)
    scratch_upper_bounds: dict[str, float] = field(default_factory=dict)
    """For each operation with unseen scratch memory, the highest possible total."""
    late_upper_bound_bytes: int = 0
    """The highest possible total, had each buffer that a scan found existed since the last scan."""
    block_listener: Callable[[Block, bool], None] | None = None
    """Called with each block, and whether it is added or removed."""
    _first_failure: _Failure | None = None
    _last_failure: _Failure | None = None
    _failure_snapshot: LiveSnapshot = field(default_factory=lambda: LiveSnapshot([]))
    _event_count: int = 0
    _allocation_count: int = 0
    _allocated_bytes: int = 0
    _peak_index: int = 0
    _scan_index: int = 0
    _scan_baseline: tuple[int, int] | None = None  # the highest total before a scan, its new bytes
    _blocks: dict[int, Block] = field(default_factory=dict)
    _saved_tensors: dict[int, SavedTensor] = field(default_factory=dict)
    _external_blocks: list[ExternalBlock] = field(default_factory=list)  # disjoint, by address
    _buffer_references: dict[int, list[ExternalBlock]] = field(default_factory=dict)
    _address_cache: tuple[int, list[int]] = (0, [])  # an allocation count, and sorted addresses
    _open_phases: list[tuple[str, int]] = field(default_factory=list)  # with their start indices
    _module_id: int = NO_MODULE
    _last_layer_id: int = NO_MODULE
    _layer_ids: set[int] = field(default_factory=set)  # of the modules that own parameters
    _is_clearing_autocast_cache: bool = False
    _stages: StageTracker = field(init=False)
    # The highest total at the end of a forward pass, and the tensors that were saved there.
    _forward_end: tuple[int, LiveSnapshot] = (0, LiveSnapshot([]))
    _peak_position: _Position = field(init=False)
    _peak_block: Block | None = None
    # Copying all live blocks at each new peak instead would take quadratic time.
    _freed_since_peak: list[Block | SavedTensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stages = StageTracker(self.timeline)
        self._peak_position = self._get_position()

    @property
    def completed_step_count(self) -> int:
        return self._stages.completed_step_count

    @property
    def stage_peaks(self) -> dict[str, int]:
        return self._stages.compute_totals()[0]

    @property
    def stage_calls(self) -> Counter[str]:
        return self._stages.compute_totals()[1]

    def replay_events(self, new_events: Iterable[Event]) -> None:
        """Continue from the end of the previous call."""
        blocks, add_block, remove_block = self._blocks, self._add_block, self._remove_block
        recent_totals, stages = self.timeline.recent, self._stages
        for event in new_events:
            if type(event) is not tuple:
                _MARKER_HANDLERS[type(event)](self, *event)
                continue
            address, size, site = event  # type: ignore[misc]
            if address in blocks:
                remove_block(blocks.pop(address))
            if size:
                self._allocation_count += 1
                index, span, layer_id = self._event_count + 1, stages.span, self._last_layer_id
                add_block(address, Block(index, size, site, span, self._module_id, layer_id))
                if len(recent_totals) > MAX_RECENT_TOTALS:
                    phase_indices = (index for _, index in self._open_phases)
                    self.timeline.compact([span.start_index, self._scan_index, *phase_indices])

    def _add_block(self, address: int, block: Block) -> None:
        self._blocks[address] = block
        if self.block_listener:
            self.block_listener(block, True)
        self._event_count += 1
        self._allocated_bytes += block.size
        total = self.live_bytes = self.live_bytes + block.size
        self.timeline.recent.append(total)
        if total > self.peak_bytes:
            self.peak_bytes, self._peak_index = total, block.created_at
            self._freed_since_peak.clear()
            self._peak_position, self._peak_block = self._get_position(), block

    def _remove_block(self, block: Block) -> None:
        self._event_count += 1
        if self.block_listener:
            self.block_listener(block, False)
        self.live_bytes -= block.size
        self.timeline.recent.append(self.live_bytes)
        if block.created_at <= self._peak_index:
            self._freed_since_peak.append(block)
        if self._is_clearing_autocast_cache:
            block.subcategory = "autocast_cache"

    def _save_tensor(self, save_id: int, address: int, offset: int, size: int) -> None:
        (stages := self._stages).record_saved_tensor()
        if block := self._blocks.get(address):
            index, extent = self._event_count + 1, (offset, size)
            self._saved_tensors[save_id] = SavedTensor(
                index, block, extent, self._module_id, save_id, stages.span, stages.backward_count
            )

    def _release_tensor(self, save_id: int) -> None:
        saved = self._saved_tensors.get(save_id)
        if saved and saved.created_at <= self._peak_index:
            saved.is_released_unused = self._is_unused(saved)
            self._freed_since_peak.append(saved)
        self._saved_tensors.pop(save_id, None)

    def _is_unused(self, saved: SavedTensor) -> bool:
        """Whether no backward pass has started while `saved` existed, nor was prevented."""
        if saved.save_id not in self._saved_tensors:
            return saved.is_released_unused
        is_exempt = saved.is_interrupted or saved.span.stage == "backward"
        return saved.backward_count == self._stages.backward_count and not is_exempt

    def _set_categories(self, categories: list[tuple[int, Category]], ids: Sequence[int]) -> None:
        for (address, category), module_id in zip_longest(categories, ids):
            if category == "parameters" and module_id:
                self._layer_ids.add(module_id)
            if block := self._blocks.get(address):
                if _PRECEDENCE.index(category) < _PRECEDENCE.index(block.category):
                    block.category = category
                is_workspace = category == "workspace"
                block.module_id = NO_MODULE if is_workspace else module_id or block.module_id

    def _set_subcategory(self, subcategory: Subcategory, addresses: list[int]) -> None:
        for block in filter(None, map(self._blocks.get, addresses)):
            # What a module computed is not an input, although another module receives it.
            if subcategory != "inputs" or block.module_id == NO_MODULE:
                block.subcategory = block.subcategory or subcategory

    def _set_clearing_autocast_cache(self, is_start: bool) -> None:
        self._is_clearing_autocast_cache = is_start

    def _record_ignored_checkpointing(self) -> None:
        self._stages.span.ignores_checkpointing = True

    def _set_module(self, module_id: int, is_start: bool) -> None:
        self._module_id = module_id
        if is_start:
            self._stages.record_module_start()
            if module_id in self._layer_ids:
                self._last_layer_id = module_id

    def _record_model_call(self, *fields: Any) -> None:
        self._stages.record_model_call(events.ModelCalled(*fields))

    def _record_saving(self) -> None:
        self._stages.record_saving()

    def _update_stage(self, stage: Stage, is_start: bool) -> None:
        is_forward_end = stage == "backward" and is_start and not self._stages.backward_depth
        if is_forward_end and self.live_bytes > self._forward_end[0]:
            saved_tensors = list(self._saved_tensors.values())
            blocks = dict.fromkeys(saved.block for saved in saved_tensors)
            self._forward_end = self.live_bytes, LiveSnapshot([*blocks, *saved_tensors])
        self._stages.update_stage(stage, is_start)

    def _update_phases(self, name: str, is_start: bool) -> None:
        if is_start:
            self._open_phases.append((name, self._event_count))
            self.phase_calls[name] += 1
        elif depths := [i for i, phase in enumerate(self._open_phases) if phase[0] == name]:
            peak_bytes = self.timeline.get_max_since(self._open_phases.pop(depths[-1])[1])
            self.phase_peaks[name] = max(self.phase_peaks.get(name, 0), peak_bytes)

    def _record_scratch(self, operation: str, size: float) -> None:
        bounds = self.scratch_upper_bounds
        bounds[operation] = max(bounds.get(operation, 0), self.live_bytes + size)

    def _acquire_buffer(
        self, reference_id: int, address: int, size: int, line: str, is_found_by_scan: bool
    ) -> None:
        """Reference the external blocks that cover the range, and create those that are missing."""
        if is_found_by_scan and self._is_inside_allocator_block(address):
            return
        blocks, end, bytes_before = self._external_blocks, address + size, self.live_bytes
        if is_found_by_scan and not self._scan_baseline:
            self._scan_baseline = self.timeline.get_max_since(self._scan_index), 0
        index = bisect_right(blocks, address, key=lambda block: block.address + block.size)
        referenced_blocks = self._buffer_references[reference_id] = []
        while address < end:
            gap_bytes = (min(end, blocks[index].address) if index < len(blocks) else end) - address
            if gap_bytes > 0:
                fields = self._event_count + 1, gap_bytes, line, self._stages.span, self._module_id
                block = ExternalBlock(*fields, address=address)
                blocks.insert(index, block)
                self._add_block(address, block)
            block = blocks[index]
            block.reference_count += 1
            referenced_blocks.append(block)
            address, index = block.address + block.size, index + 1
        if is_found_by_scan and self._scan_baseline:
            max_bytes, found_bytes = self._scan_baseline
            self._scan_baseline = max_bytes, found_bytes + self.live_bytes - bytes_before

    def _is_inside_allocator_block(self, address: int) -> bool:
        if self._address_cache[0] != self._allocation_count:
            starts = sorted(start for start, block in self._blocks.items() if type(block) is Block)
            self._address_cache = self._allocation_count, starts
        starts = self._address_cache[1]
        index = bisect_right(starts, address)
        block = self._blocks.get(starts[index - 1]) if index else None
        return type(block) is Block and address < starts[index - 1] + block.size

    def _release_buffer(self, reference_id: int) -> None:
        blocks = self._external_blocks
        for block in self._buffer_references.pop(reference_id, ()):
            block.reference_count -= 1
            if not block.reference_count:
                del blocks[bisect_left(blocks, block.address, key=lambda block: block.address)]
                if self._blocks.get(block.address) is block:
                    self._remove_block(self._blocks.pop(block.address))

    def _complete_scan(self) -> None:
        if self._scan_baseline and self._scan_baseline[1]:
            self.late_upper_bound_bytes = max(self.late_upper_bound_bytes, sum(self._scan_baseline))
        self._scan_baseline, self._scan_index = None, self._event_count

    def _record_failure(self, size: int, site: Any) -> None:
        span, position = self._stages.span, self._get_position()
        block = Block(self._event_count + 1, size, site, span, self._module_id, self._last_layer_id)
        self._last_failure = _Failure(block, position, self._allocation_count)
        self._first_failure = self._first_failure or self._last_failure
        self._failure_snapshot = LiveSnapshot(self.take_snapshot().entries, block)
        for saved in self._saved_tensors.values():
            saved.is_interrupted = True

    def _complete_setup(self) -> None:
        self.setup_bytes = self.live_bytes
        self._stages.complete_setup(is_module_running=self._module_id != NO_MODULE)
        self._append_step_totals()

    def _complete_step(self, step_count: int) -> None:
        self._stages.complete_steps(step_count)
        self._append_step_totals()

    def _append_step_totals(self) -> None:
        totals = self.live_bytes, self.peak_bytes, self._allocation_count, self._allocated_bytes
        self.step_totals.append(StepTotals(*totals))

    def take_snapshot(self) -> LiveSnapshot:
        return LiveSnapshot([*self._blocks.values(), *self._saved_tensors.values()])

    def _get_fatal_failure(self) -> _Failure | None:
        """Return the last failed allocation, unless a later one succeeded."""
        failure = self._last_failure
        return failure if failure and failure.allocation_count == self._allocation_count else None

    def compute_failure_attribution(
        self,
        tracer: AllocationTracer,
        resolve_names: ModuleNameResolver | None = None,
        has_optimizer: bool = True,
    ) -> Attribution:
        """Describe the state at the fatal failure, or else the current state."""
        snapshot, position = self.take_snapshot(), self._get_position()
        if failure := self._get_fatal_failure():
            snapshot, position = self._failure_snapshot, failure.position

        def is_unused(saved: SavedTensor) -> bool:
            """Its backward pass may have been ahead, so only these cases are certain enough."""
            return saved.backward_count == self._stages.backward_count and (
                0 < saved.span.step < position.span.step
                or self._stages.get_phase(saved.span) == "evaluation"
                or (saved.span.call is not None and not has_optimizer)
            )

        names = resolve_names(snapshot.get_module_ids()) if resolve_names else {}
        is_training = position.span.has_training_call or (has_optimizer and bool(names))
        fields = self._describe_position(position, is_training)
        return snapshot.compute_attribution(tracer, names, is_unused).model_copy(update=fields)

    def find_caught_failure(self, tracer: AllocationTracer) -> tuple[int, str, int] | None:
        """Return the size, line and step of the first failed allocation, unless it was fatal."""
        if not (first := self._first_failure):
            return None
        line, fatal = first.block.resolve_line(tracer), self._get_fatal_failure()
        is_same_call = (  # cuDNN tries several workspaces for one call
            fatal
            and fatal.allocation_count == first.allocation_count
            and fatal.block.resolve_stack(tracer) == first.block.resolve_stack(tracer)
        )
        return None if is_same_call else (first.block.size, line, first.position.span.step)

    def _get_position(self) -> _Position:
        return _Position(self._open_phases[-1][0] if self._open_phases else None, self._stages.span)

    def _describe_position(self, position: _Position, is_training: bool = False) -> dict[str, Any]:
        """Return the fields `phase`, `stage` and `step` of an `Attribution`."""
        span, phase = position.span, self._stages.get_phase(position.span)
        # Code that never runs a backward pass has no forward pass either.
        has_stage = span.stage == "set-up" or is_training or self._stages.backward_count
        return {
            "phase": position.phase or (phase if has_stage or phase != span.stage else None),
            "stage": span.stage if has_stage else None,
            "step": span.step or None,
        }

    def sum_live_bytes_by_line(self, tracer: AllocationTracer) -> Counter[str]:
        return sum_by_line(self._blocks.values(), tracer)

    def compute_attribution(
        self, tracer: AllocationTracer, resolve_names: ModuleNameResolver | None = None
    ) -> Attribution:
        """Return the attribution of the peak."""
        still_live = [e for e in self.take_snapshot().entries if e.created_at <= self._peak_index]
        snapshot, forward_end = (
            LiveSnapshot(self._freed_since_peak + still_live),
            self._forward_end[1],
        )
        # Resolved together, so that a module has the same name in both snapshots.
        module_ids = snapshot.get_module_ids() | forward_end.get_module_ids()
        names = resolve_names(module_ids) if resolve_names else {}
        at_peak = snapshot.compute_attribution(tracer, names, self._is_unused)
        saved_bytes = forward_end.sum_activations_by_module(names)
        fields = self._describe_position(self._peak_position) | {"saved": saved_bytes}
        if block := self._peak_block:
            origin = block.resolve_origin(tracer)
            fields |= {
                "line": origin.line or block.resolve_line(tracer),
                "function": origin.function,
            }
        return at_peak.model_copy(update=fields)


_MARKER_HANDLERS: dict[type, Callable[..., None]] = {
    events.TensorSaved: MemoryTracker._save_tensor,
    events.TensorReleased: MemoryTracker._release_tensor,
    events.CategoryEvent: MemoryTracker._set_categories,
    events.SubcategoryEvent: MemoryTracker._set_subcategory,
    events.AutocastCacheEvent: MemoryTracker._set_clearing_autocast_cache,
    events.CheckpointingIgnored: MemoryTracker._record_ignored_checkpointing,
    events.ModuleEvent: MemoryTracker._set_module,
    events.ModelCalled: MemoryTracker._record_model_call,
    events.SavingStarted: MemoryTracker._record_saving,
    events.StageEvent: MemoryTracker._update_stage,
    events.PhaseEvent: MemoryTracker._update_phases,
    events.ScratchEvent: MemoryTracker._record_scratch,
    events.BufferAcquired: MemoryTracker._acquire_buffer,
    events.BufferReleased: MemoryTracker._release_buffer,
    events.ScanCompleted: MemoryTracker._complete_scan,
    events.ImportEvent: lambda *_: None,
    events.AllocationFailed: MemoryTracker._record_failure,
    events.SetupCompleted: MemoryTracker._complete_setup,
    events.StepCompleted: MemoryTracker._complete_step,
}

"""Divides a trace into spans, each in one step and one stage, and finds the peak of each stage."""

import math
from collections import Counter
from dataclasses import dataclass

from memrepro.schema.peak import Stage
from memrepro.trace.events import ModelCalled
from memrepro.trace.timeline import Timeline

_TRAINING_STAGES = ("forward", "backward", "update")


@dataclass(slots=True)
class Span:
    stage: Stage
    step: int
    start_index: int
    call: ModelCalled | None = None
    """A call without gradients or in eval mode. Only the whole trace shows if it is evaluation."""
    is_saving: bool = False
    has_training_call: bool = False
    has_saved_tensors: bool = False
    ignores_checkpointing: bool = False
    optimizer_start_index: float = math.inf
    is_continuation: bool = False
    """Whether it continues the previous span's evaluation, with another module."""

    @property
    def is_unclassified(self) -> bool:
        """Whether it holds only code between model calls, which belongs to whatever follows."""
        is_classified = self.call or self.has_training_call or self.has_saved_tensors
        return self.stage == "forward" and not (is_classified or self.is_saving)


class StageTracker:
    """Its size depends on the number of models, and not on the number of steps."""

    def __init__(self, timeline: Timeline) -> None:
        self.span = Span("set-up", step=0, start_index=0)
        self.completed_step_count = self.backward_count = 0
        self.backward_depth = 0
        self._is_in_optimizer_step = False
        self._timeline = timeline
        self._peaks: dict[str | ModelCalled, int] = {}
        self._span_counts: Counter[str | ModelCalled] = Counter()
        self._training_mode_ids: set[int] = set()
        self._setup_call: ModelCalled | None = None
        self._step_calls: set[ModelCalled] = set()
        self._backward_count_at_step_start = 0
        # A training step is a traced step with a backward pass.
        self._training_step_count = 0
        self._first_training_steps: dict[ModelCalled, int] = {}
        self._training_step_counts: Counter[ModelCalled] = Counter()

    def _start_span(self, stage: Stage) -> None:
        span, index = self.span, self._timeline.last_index
        if span.stage != "set-up" and (index > span.start_index or not span.is_unclassified):
            key = _get_key(span)
            peak_bytes = self._timeline.get_max_since(span.start_index)
            self._peaks[key] = max(self._peaks.get(key, 0), peak_bytes)
            self._span_counts[key] += not span.is_continuation
        self.span = Span(stage, self.completed_step_count + 1, index)

    def _switch_stage(self, stage: Stage) -> None:
        if self.span.stage not in ("set-up", stage):
            self._start_span(stage)

    def update_stage(self, stage: Stage, is_start: bool) -> None:
        """After a backward pass the stage is `update`, until a module runs or autograd saves."""
        if stage == "backward":
            if is_start and self.span.call and self.span.call.has_gradients:
                self.span.call = None  # it trains in eval mode
            self.backward_count += is_start
            self.backward_depth += 1 if is_start else -1
            self._switch_stage("backward" if self.backward_depth else "update")
        else:
            self._is_in_optimizer_step = is_start
            if not self.backward_depth:
                self._switch_stage("update" if is_start else "forward")
        if self._is_in_optimizer_step and self.span.stage == "update":  # also after its closure
            self.span.optimizer_start_index = self._timeline.last_index

    def record_module_start(self) -> None:
        if self.span.stage == "update":
            self._start_span("forward")

    def record_saved_tensor(self) -> None:
        span = self.span
        if span.stage == "update" or span.is_saving or (span.call and not span.call.has_gradients):
            self._start_span("forward")
        self.span.has_saved_tensors = True

    def record_model_call(self, call: ModelCalled) -> None:
        if call.is_training_mode:
            self._training_mode_ids.add(call.module_id)
        span, is_training = self.span, call.is_training_mode and call.has_gradients
        if span.stage == "set-up":
            self._setup_call = call
        elif span.stage != "forward" or span.has_training_call:
            return
        elif is_training:
            if span.call or span.is_saving:
                self._start_span("forward")
            self.span.has_training_call = True
        elif call != span.call:
            if not span.is_unclassified:
                self._start_span("forward")
            self.span.call, self.span.is_continuation = call, span.call is not None
            self._step_calls.add(call)

    def record_saving(self) -> None:
        """Like an evaluation, it lasts until a model runs again, so that its copies are freed."""
        if self.span.stage in ("forward", "update"):
            if self.span.is_unclassified:  # what was freed first, as by `zero_grad`, is left out
                self.span.start_index = self._timeline.skip_decline(self.span.start_index)
            else:
                self._start_span("forward")
            self.span.is_saving = True

    def complete_setup(self, is_module_running: bool) -> None:
        """A script's setup ends inside its first model call, after that call's marker."""
        setup_span = self.span
        self._start_span("forward")
        if is_module_running and self._setup_call:
            self.record_model_call(self._setup_call)
            self.span.ignores_checkpointing = setup_span.ignores_checkpointing

    def complete_steps(self, step_count: int) -> None:
        if self.backward_count > self._backward_count_at_step_start:
            for call in self._step_calls:
                self._first_training_steps.setdefault(call, self._training_step_count)
                self._training_step_counts[call] += 1
            self._training_step_count += 1
        self._step_calls.clear()
        self._backward_count_at_step_start = self.backward_count
        self.completed_step_count += step_count
        if self.span.stage != "set-up":
            self._start_span("forward")

    def _is_evaluation(self, call: ModelCalled) -> bool:
        """A model that runs without gradients in every step, like a teacher, is not evaluated."""
        if not call.is_training_mode and call.module_id in self._training_mode_ids:
            return True
        if call.has_gradients or not self._training_step_count:
            return False
        first_step, count = self._first_training_steps.get(call), self._training_step_counts[call]
        if first_step is None or (first_step and count == 1):
            return True
        return first_step + count < self._training_step_count

    def _get_name(self, key: str | ModelCalled) -> str:
        if isinstance(key, str):
            return key
        return "evaluation" if self._is_evaluation(key) else "forward"

    def get_phase(self, span: Span) -> str:
        """Return `evaluation`, `saving`, or else the stage of `span`."""
        return self._get_name(_get_key(span))

    def compute_totals(self) -> tuple[dict[str, int], Counter[str]]:
        """Return the peak and the call count of each stage, and of evaluation and saving.

        If there is either of those two, `training` summarizes the stages.
        """
        entries = [(key, size, self._span_counts[key]) for key, size in self._peaks.items()]
        if (span := self.span).call or span.is_saving:  # at the end, where no step closes it
            peak_bytes = self._timeline.get_max_since(span.start_index)
            entries.append((_get_key(span), peak_bytes, not span.is_continuation))
        peaks: dict[str, int] = {}
        calls: Counter[str] = Counter()
        for key, peak_bytes, count in entries:
            name = self._get_name(key)
            peaks[name] = max(peaks.get(name, 0), peak_bytes)
            # A teacher's call is part of a forward pass that has its own span.
            calls[name] += 0 if name == "forward" and key != name else count
        stages = {name: peaks.pop(name) for name in _TRAINING_STAGES if name in peaks}
        if stages and peaks:
            stages["training"], calls["training"] = max(stages.values()), self.completed_step_count
        return stages | peaks, calls


def _get_key(span: Span) -> str | ModelCalled:
    return "saving" if span.is_saving else span.call or span.stage

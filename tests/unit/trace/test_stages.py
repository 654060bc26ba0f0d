from types import SimpleNamespace

import pytest

from memrepro.trace import events
from memrepro.trace.events import ModelCalled, SavingStarted, StageEvent, StepCompleted
from memrepro.trace.memory_tracker import MemoryTracker

TRACER = SimpleNamespace(resolve_line=str, resolve_origin=lambda site: events.Origin())
MODEL, OTHER_MODEL = 1, 2


def allocate_temporary(size):
    return [(1, size, "line"), (1, 0, None)]


def call_model(module_id, size, is_training_mode=True, has_gradients=True):
    return [ModelCalled(module_id, is_training_mode, has_gradients), *allocate_temporary(size)]


def run_step(size=10, step_count=1, **mode):
    stages = [
        event
        for stage in ("backward", "update")
        for event in (StageEvent(stage, True), *allocate_temporary(5), StageEvent(stage, False))
    ]
    return [*call_model(MODEL, size, **mode), *stages, StepCompleted(step_count)]


def replay(*event_lists):
    tracker = MemoryTracker()
    for event_list in ([events.SetupCompleted()], *event_lists):
        tracker.replay_events(event_list)
    return tracker


STEP = run_step()
EVALUATION = call_model(MODEL, 99, is_training_mode=False, has_gradients=False)
OTHER_CALL = call_model(OTHER_MODEL, 99, is_training_mode=False, has_gradients=False)
SAVING = [(1, 99, "line"), SavingStarted(), (1, 0, None)]
CASES = {
    "evaluation between steps": ([STEP, STEP, EVALUATION, STEP], "evaluation", 3),
    "evaluation after the last step": ([STEP, EVALUATION], "evaluation", 2),
    "evaluation before the first step": ([EVALUATION, STEP], "evaluation", 1),
    "evaluation after every step": ([EVALUATION, STEP] * 3, "evaluation", 1),
    "evaluation with gradients": ([STEP, call_model(MODEL, 99, False), STEP], "evaluation", 2),
    "evaluation in training mode": ([STEP, call_model(MODEL, 99, True, False)], "evaluation", 2),
    "evaluation of another model": ([STEP, OTHER_CALL, STEP, STEP], "evaluation", 2),
    "state copied for saving": ([STEP, SAVING, STEP], "saving", 2),
    "teacher": ([OTHER_CALL, STEP] * 3, "forward", 1),
    "teacher from step 2": ([STEP, OTHER_CALL, STEP, OTHER_CALL, STEP], "forward", 2),
    "training in eval mode": ([STEP, run_step(99, is_training_mode=False)], "forward", 2),
    "skipped steps": ([STEP, run_step(step_count=400), run_step(99)], "forward", 402),
}


@pytest.mark.parametrize(("event_lists", "phase", "step"), CASES.values(), ids=CASES)
def test_the_peak_has_its_phase_and_step(event_lists, phase, step):
    tracker = replay(*event_lists)
    attribution = tracker.compute_attribution(TRACER)
    assert (attribution.phase, attribution.step) == (phase, step)
    expected_peaks = {"forward": 10, "backward": 5, "update": 5} | {phase: 99}
    if phase != "forward":
        expected_peaks["training"] = 10
    assert tracker.stage_peaks == expected_peaks


def test_saving_excludes_the_gradients_that_were_freed_before_it():
    allocate_gradients, free_gradients, allocate_loss = (7, 1000, "line"), (7, 0, None), (8, 4, "")
    tracker = replay([allocate_gradients], STEP, [allocate_loss, free_gradients], SAVING, STEP)
    assert tracker.stage_peaks["saving"] == 4 + 99


def test_a_failure_keeps_its_step_although_later_markers_follow():
    failure = [
        *call_model(MODEL, 10),
        events.AllocationFailed(1, "line"),
        StageEvent("update", True),
    ]
    attribution = replay(run_step(step_count=7), failure).compute_failure_attribution(TRACER)
    assert (attribution.phase, attribution.step) == ("forward", 8)


@pytest.mark.parametrize(("caller_line", "expected"), [(7, None), (9, (100, "train.py:2", 1))])
def test_an_earlier_failure_is_reported_unless_it_is_in_the_same_call(caller_line, expected):
    """A site is the line that called the function in which the allocation failed."""
    tracer = SimpleNamespace(
        resolve_line=lambda site: "train.py:2",
        resolve_stack=lambda site: [("train.py", 2, "forward"), ("train.py", site, "main")],
    )
    tracker = replay([events.AllocationFailed(100, 7), events.AllocationFailed(50, caller_line)])
    assert tracker.find_caught_failure(tracer) == expected

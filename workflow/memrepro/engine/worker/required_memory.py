"""Finds how much memory a predicted `oom` would need, by repeating it on the largest device."""

from collections.abc import Callable

from memrepro.engine.filesystem.dependencies import merge_dependencies
from memrepro.schema.caveat import combine_directions
from memrepro.schema.gpu_spec import MAX_DEVICE_BYTES
from memrepro.schema.peak import AllocationFailure, is_in_trainer_evaluation
from memrepro.schema.record import Record, RecordFields
from memrepro.schema.scenario import Outcome, Scenario

_MIN_DECODING_STEPS = 16


def add_required_bytes(
    scenario: Scenario, outcome: Outcome, run_scenario: Callable[[Scenario], Outcome]
) -> Outcome:
    """Return `outcome` unchanged unless it is a peak test that exhausted the virtual GPU."""
    record = outcome.record
    if not (scenario.gpu_spec and scenario.test == "peak" and not scenario.is_trial):
        return outcome
    if not (record and record.failure and record.failure.device == "cuda"):
        return outcome
    max_steps = None if scenario.options.steps else _choose_max_steps(record.failure)
    steps = max_steps or scenario.options.steps
    options = scenario.options.model_copy(update={"gpu_memory": MAX_DEVICE_BYTES, "steps": steps})
    update = {"options": options, "is_trial": True, "is_silent": True, "records_snapshot": False}
    unlimited = run_scenario(scenario.model_copy(update=update)).record
    failure_fields = _build_failure_fields(record.failure, unlimited)
    if max_steps and unlimited and unlimited.coverage != "whole run":
        failure_fields["required_direction"] = failure_fields["required_direction"] or "too low"
    fields: RecordFields = {"failure": record.failure.model_copy(update=failure_fields)}
    if unlimited:  # it may have read files that the failed run did not reach
        fields |= merge_dependencies(record, unlimited)
    if unlimited and unlimited.status == "ok":  # it reached what the failed run did not
        reports = unlimited.changes.items()
        inapplicable = {name: r for name, r in reports if r.status == "not applicable"}
        fields["changes"] = record.changes | inapplicable
    return outcome.update_record(fields)


def _choose_max_steps(failure: AllocationFailure) -> int | None:
    """A decoding loop that fills the GPU has no steps to skip, so its rerun ends early."""
    is_inference = failure.attribution is not None and failure.attribution.stage is None
    step = failure.step or 0
    is_decoding = is_inference and not is_in_trainer_evaluation(failure)
    return step + step // 4 if is_decoding and step >= _MIN_DECODING_STEPS else None


def _build_failure_fields(failure: AllocationFailure, unlimited: Record | None) -> RecordFields:
    if unlimited and unlimited.status == "ok" and unlimited.cuda:
        direction = combine_directions(c for c in unlimited.caveats if c.bound_bytes != 0)
        return {
            "required_bytes": unlimited.cuda.allocated_peak_bytes,
            "required_reserved_bytes": unlimited.cuda.reserved_peak_bytes,
            "required_direction": direction,
        }
    failures = filter(None, [failure, unlimited.failure if unlimited else None])
    min_bytes = max(
        (f.alive_bytes or 0) + (f.asked_bytes or 0) for f in failures if f.device == "cuda"
    )
    if unlimited and unlimited.cuda:  # also if host memory ran out
        min_bytes = max(min_bytes, unlimited.cuda.allocated_peak_bytes)
    return {"required_bytes": min_bytes or None, "required_direction": "too low"}

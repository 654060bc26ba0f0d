"""Formats the verdicts on whether a peak fits: in a GPU, in a budget, and in a search."""

from memrepro.common.units import format_bytes
from memrepro.formatting.bounds import OPPOSITE_BOUND_PREFIXES
from memrepro.schema.caveat import combine_directions, sum_bounds
from memrepro.schema.gpu import FitVerdict
from memrepro.schema.record import MARGIN_FRACTION, Record, is_close_call, is_host_oom

# The caveats that an explicit number of steps resolves.
_STEP_CAVEAT_KINDS = ("incomplete", "still rising", "cut short")


def _list_step_count_qualifiers(record: Record) -> list[str]:
    """`["for N steps"]` if a verdict on `record` is limited to those steps, and otherwise `[]`."""
    if record.status != "ok" or record.coverage not in ("requested steps", None):
        return []
    return ["for 1 step" if record.steps == 1 else f"for {record.steps:,} steps"]


def list_fit_conditions(record: Record) -> list[str]:
    """The qualifiers that must be printed with the GPU's verdict."""
    conditions = _list_step_count_qualifiers(record)
    if any(caveat.kind == "one rank" for caveat in record.caveats):
        conditions.append("on ranks like rank 0")
    return conditions + (["a close call"] if is_close_call(record) else [])


def format_search_result(record: Record, name: str, verdict: FitVerdict | None) -> str:
    """The result of `--largest name`, from its final trial's `record` and `verdict`."""
    value = record.params[name]
    if verdict is None:
        cause = "host memory ran out, so the GPU's limit is unknown"
        text = f"the search stopped at {name}={value}"
        return f"{text}: {cause}" if is_host_oom(record) else text
    if verdict == "does not fit":
        margin = f" with {MARGIN_FRACTION:.0%} of headroom" if is_close_call(record) else ""
        return f"no {name} fits{margin}, not even 1"
    direction = combine_directions(caveat for caveat in record.caveats if caveat.bound_bytes != 0)
    clauses = [f"the largest {name} that {verdict} is {OPPOSITE_BOUND_PREFIXES[direction]}{value}"]
    clauses += _list_step_count_qualifiers(record)
    if record.cuda:
        clauses.append(f"keeping {MARGIN_FRACTION:.0%} of the capacity free")
    return ", ".join(clauses)


def format_budget_result(record: Record, budget_bytes: int, verdict: FitVerdict | None) -> str:
    """The result of `--budget`. `verdict` is None if `record` has no peak."""
    budget = f"the budget of {format_bytes(budget_bytes)}"
    if verdict is None:
        return f"there is no peak to compare with {budget}"
    if verdict == "may fit":
        return f"may exceed {budget}: {_explain_undecided(record)}"
    prefix = "predicted to be " if record.method == "predicted" else ""
    headroom_bytes = budget_bytes - (record.peak_bytes or 0)
    if verdict == "does not fit":
        text = f"{prefix}over {budget}, by {format_bytes(-headroom_bytes)}"
        may_be_too_high = combine_directions(record.caveats) in ("either", "too high")
        return f"{text}, but the peak may be too high" if may_be_too_high else text
    omitted_bytes = sum_bounds(record.caveats) or 0
    clauses = [f"{prefix}within {budget}, by {format_bytes(headroom_bytes - omitted_bytes)}"]
    if omitted_bytes:
        clauses.append(f"counting {format_bytes(omitted_bytes)} that the peak omits")
    return ", ".join(clauses + _list_step_count_qualifiers(record))


def _explain_undecided(record: Record) -> str:
    """Each reason why the peak may be higher, with what would decide it."""
    kinds = dict.fromkeys(caveat.kind for caveat in record.caveats if sum_bounds([caveat]) is None)
    reasons = []
    if record.coverage == "partial" or "incomplete" in kinds:
        can_run_to_end = record.args is not None and record.test == "peak"
        flags = "--whole-script or --steps N" if can_run_to_end else "--steps N"
        reasons.append(f"steps after step {record.steps:,} are not in the peak. Pass {flags}.")
    if other_kinds := [kind for kind in kinds if kind not in _STEP_CAVEAT_KINDS]:
        remedy = "Measure it" if record.method == "predicted" else "Remove the cause"
        reasons.append(f"no bound is known for: {', '.join(other_kinds)}. {remedy}.")
    if reasons:
        return " Also, ".join(reasons)
    bound_bytes = (record.peak_bytes or 0) + (sum_bounds(record.caveats) or 0)
    omitted_kinds = dict.fromkeys(caveat.kind for caveat in record.caveats if caveat.bound_bytes)
    return (
        f"with what the peak omits ({', '.join(omitted_kinds)}), it may reach "
        f"{format_bytes(bound_bytes)}. A budget of {bound_bytes} bytes would pass."
    )

"""Formats the verdicts on claims as text and as a table."""

import re
from collections import Counter, defaultdict

from memrepro.analysis.claims import ClaimResult, Estimate
from memrepro.config.claim_fields import get_field_unit
from memrepro.formatting.bounds import BOUND_SIGNS, CAVEAT_VERB_PHRASES, format_excluded_memory
from memrepro.report.content.cells import FORMATTERS, format_field
from memrepro.report.markup import (
    Cell,
    Derivation,
    Row,
    Table,
    add_note,
    build_table,
    find_url,
    format_count,
    format_list,
    join_nonempty,
)
from memrepro.schema.config import Claim, Quantity

_BADGES = {"reproduced": "good", "not reproduced": "bad", "not tested": "neutral"}
_REDUCTION_PHRASES = {
    "only": "{operand}",
    "min": "The minimum of {operand}",
    "max": "The maximum of {operand}",
    "mean": "The mean of {operand}",
    "range": "The maximum minus the minimum of {operand}",
    "slope": "The least-squares slope of {operand} against {x}",
}
_MIXED_VERDICT = "reproduced under one condition and not under another"


def format_quantity(quantity: Quantity, value: float) -> str:
    """Format `value` in the unit that the fields of `quantity` imply."""
    if quantity.saving:
        return f"{round(100 * value, 1):g}%"
    return FORMATTERS["number" if _is_factor(quantity) else get_field_unit(quantity.field)](value)


def _is_factor(quantity: Quantity) -> bool:
    """Whether `quantity` is a ratio whose denominator has a unit, unlike a count."""
    denominator_field = quantity.against_field or quantity.field
    return quantity.is_ratio and get_field_unit(denominator_field) != "number"


def build_published_cell(claim: Claim) -> Cell:
    text = f"{claim.relation} {format_quantity(claim.quantity, claim.expected)}"
    tolerance = f"{claim.tolerance * 100:g}%"
    if claim.quantity.saving:  # a percentage of a percentage would be misread
        tolerance = f"{abs(claim.expected) * claim.tolerance * 100:.3g} points"
    sign = {"about": "±", "at least": "−", "at most": "+"}[claim.relation]
    return Cell(text, claim.expected, note=f"{sign}{tolerance}" if claim.tolerance else "")


def build_estimate_cell(result: ClaimResult) -> Cell:
    quantity, estimate, sweep = result.claim.quantity, result.estimate, result.sweep
    if estimate is None or sweep is None:
        return Cell()
    text = BOUND_SIGNS[estimate.direction] + format_quantity(quantity, estimate.value)
    # Elsewhere "the peak" means requested bytes, so any other GPU metric is named.
    match = re.fullmatch(r"cuda\.(allocated|reserved)_peak_bytes", quantity.field)
    note = f"{match[1]} memory, {sweep.description}" if match else sweep.description
    derivation = _describe_quantity(quantity, sweep.x_param, estimate.value)
    return Cell(text, estimate.value, result.sources, note=note, derivation=derivation)


def _describe_quantity(quantity: Quantity, x_param: str | None, value: float) -> Derivation | None:
    """None if `value` is a field of one record."""
    if quantity.reduce == "only" and not quantity.is_ratio:
        return None
    operand = quantity.field
    if quantity.is_ratio:
        against = ", ".join(f"{name}={item}" for name, item in (quantity.against or {}).items())
        denominator = join_nonempty(" with ", [quantity.against_field or quantity.field, against])
        operand = f"({'1 − ' if quantity.saving else ''}{operand} / {denominator})"
    subject = _REDUCTION_PHRASES[quantity.reduce].format(operand=operand, x=x_param)
    return Derivation(f"{subject} is {round(value, 4):,.15g}.")


def format_reason(result: ClaimResult) -> str:
    """Compare the estimate with the published value, and state what the estimate omits."""
    claim, estimate, sweep = result.claim, result.estimate, result.sweep
    if estimate is None or sweep is None:
        return result.untested_reason
    quantity = claim.quantity
    factor = " times as much" if _is_factor(quantity) and not quantity.saving else ""
    verb = "saves" if quantity.saving else "is"
    text = f"It {verb} {build_estimate_cell(result).text}{factor} here"
    if ratio := result.ratio:
        numerator = _format_estimate(ratio.numerator, quantity.field)
        denominator = _format_estimate(ratio.denominator, quantity.against_field or quantity.field)
        scenario = f" with {ratio.scenario_label}" if ratio.scenario_label else ""
        text += f" ({numerator} against {denominator}{scenario})"
    if result.verdict == "not reproduced":
        text += f", not {build_published_cell(claim).text.removeprefix('about ')}"
    elif claim.relation == "about" and claim.expected > 0 and not quantity.saving:
        percent = round(100 * (estimate.value / claim.expected - 1))
        text += f", {abs(percent)}% {'more' if percent > 0 else 'less'} than" if percent else ", as"
        text += " published"
    sentences = [f"{text}.", result.untested_reason]
    paths = {path for path, _ in result.sources}
    records = [record for entry, record in sweep.results if record and entry.path in paths]
    if estimate.direction:
        kinds = format_list(
            sorted({caveat.kind for record in records for caveat in record.caveats})
        )
        sentences.append(f"This value {CAVEAT_VERB_PHRASES[estimate.direction]} ({kinds}).")
    if get_field_unit(quantity.field) == "bytes" and (excluded := format_excluded_memory(records)):
        sentences.append(f"Not in the peak: up to {excluded}.")
    return " ".join(filter(None, sentences))


def _format_estimate(estimate: Estimate, field: str) -> str:
    return BOUND_SIGNS[estimate.direction] + format_field(field, estimate.value)


def build_claim_row(result: ClaimResult) -> Row:
    claim, verdict = result.claim, result.verdict
    return {
        "claim": Cell(claim.text, note=claim.source, note_url=find_url(claim.source)),
        "verdict": Cell(verdict, badge=_BADGES[verdict], note=claim.conditions or ""),
        "published": build_published_cell(claim),
        "this run": build_estimate_cell(result),
        "reason": Cell(format_reason(result)),
    }


def build_claim_table(results: list[ClaimResult]) -> Table:
    return build_table("Published claims", [build_claim_row(result) for result in results])


def list_verdict_lines(results: list[ClaimResult]) -> list[str]:
    """For the terminal: `summarize_verdicts`, then each claim with its conditions."""
    lines = [add_note(f"  {r.verdict}: {r.name}", r.claim.conditions) for r in results]
    return [summarize_verdicts(results), *lines] if results else []


def summarize_verdicts(results: list[ClaimResult]) -> str:
    """Count the claims by verdict, and state whether the verdicts were measured or predicted."""
    if not results:
        return "The config lists no claims."
    # A claim that is tested under several conditions counts once.
    verdicts_by_claim: dict[object, set[str]] = defaultdict(set)
    for result in results:
        key = (result.claim.text, result.claim.source) if result.claim.conditions else result.name
        verdicts_by_claim[key] |= {result.verdict} - {"not tested"}
    counts = Counter(
        _MIXED_VERDICT if len(verdicts) > 1 else next(iter(verdicts), "not tested")
        for verdicts in verdicts_by_claim.values()
    )
    order = ("reproduced", _MIXED_VERDICT, "not reproduced", "not tested")
    clauses = [f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict]]
    text = f"Of {format_count(len(verdicts_by_claim), 'claim')}: {'; '.join(clauses)}."
    sweeps = [result.sweep for result in results if result.sweep and result.verdict != "not tested"]
    bases = [f"{count} {basis}" for basis, count in Counter(s.basis for s in sweeps).items()]
    if len(bases) > 1:
        return f"{text} Of the verdicts, {format_list(bases)}."
    if sweeps and sweeps[0].method == "predicted":
        return f"{text} None was measured: every verdict uses values {sweeps[0].basis}."
    return f"{text} Every verdict uses values {sweeps[0].basis}." if sweeps else text

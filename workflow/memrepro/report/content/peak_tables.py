"""Builds the overview and detail tables of a peak experiment.

A user-defined column heading gets a trailing space, so that it cannot collide with a fixed one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from memrepro.analysis.fits import LinearFit, fit_lines
from memrepro.analysis.results import ParamKey, ScenarioResult, format_param_key
from memrepro.analysis.sweeps import Sweep, match_predictions
from memrepro.common.units import format_bytes, format_number
from memrepro.formatting.bounds import BOUND_SIGNS, format_excluded_memory, get_field_direction
from memrepro.formatting.cause_text import format_subcategories
from memrepro.formatting.gpu_text import get_host_direction
from memrepro.report.content import summaries
from memrepro.report.content.cells import (
    build_difference_cell,
    build_failure_cell,
    build_number_cell,
    build_peak_cell,
)
from memrepro.report.markup import (
    Cell,
    Derivation,
    Row,
    Table,
    build_table,
    format_sentence,
    join_nonempty,
)
from memrepro.schema.changes import format_changes
from memrepro.schema.peak import Category
from memrepro.schema.record import Record

MAX_SCENARIO_ROWS = 12
CATEGORY_DEFINITIONS: dict[Category, str] = {
    "parameters": "The model's weights.",
    "gradients": "The gradients of those weights.",
    "optimizer": "The optimizer's state, such as Adam's moments.",
    "activations": "The tensors that autograd saved for the backward pass.",
    "workspace": "The GPU memory that torch passed to cuBLAS.",
    "other": "Whatever is in no other category: inputs, temporary results, the scratch memory of "
    "an operation, and all NumPy arrays.",
}
CellBuilder = Callable[[ScenarioResult, Record], Row]


def build_sweep_table(sweep: Sweep, rows: list[Row]) -> Table:
    return build_table(format_sentence(sweep.description), rows)


def _build_scenario_label_cells(sweep: Sweep, result: ScenarioResult) -> Row:
    return {"scenario": Cell(sweep.format_label(result))}


def _build_line_label_cells(sweep: Sweep, key: ParamKey) -> Row:
    heading = "variant" if set(sweep.swept_params) - {sweep.x_param} == {"variant"} else "scenario"
    return {heading: Cell(format_param_key(key) or sweep.name)}


def build_overview_table(sweep: Sweep) -> Table:
    """One row per line, or one row per scenario if there are no lines to compare."""
    is_one_short_line = len(sweep.lines) == 1 and len(sweep.results) <= MAX_SCENARIO_ROWS
    if sweep.x_param is None or is_one_short_line:
        return build_scenario_table(sweep)
    xs = [sweep.get_x(result) for result in sweep.results]
    fit_cells = {fit.line_key: _build_linear_fit_cells(fit) for fit in fit_lines(sweep)}
    rows = []
    for key, line in sweep.lines.items():
        row = _build_line_label_cells(sweep, key)
        cell_by_x = {sweep.get_x(result): _build_peak_cell_with_moment(result) for result in line}
        for x in (min(xs), max(xs)):
            row[f"peak at {sweep.x_param}={x}"] = cell_by_x.get(x, Cell())
        rows.append(row | fit_cells.get(key, {}) | _build_peak_qualifier_cells(sweep, line))
    return build_sweep_table(sweep, rows)


def _build_peak_cell_with_moment(result: ScenarioResult) -> Cell:
    return replace(build_peak_cell(result), note=summaries.format_peak_moment(result))


def build_scenario_table(sweep: Sweep) -> Table:
    rows = []
    for result in sweep.results:
        row = _build_scenario_label_cells(sweep, result) | {"peak": build_peak_cell(result)}
        row["reached"] = Cell(summaries.format_peak_moment(result))
        row |= build_gpu_peak_cells(result)
        row.pop("requested", None)  # equal to the peak
        if result.record and (time := result.record.time):
            row["step time"] = build_number_cell(result, "time.median_seconds", time.median_seconds)
        rows.append(row | _build_peak_qualifier_cells(sweep, [result]))
    return build_sweep_table(sweep, rows)


def _build_peak_qualifier_cells(sweep: Sweep, results: list[ScenarioResult]) -> Row:
    records = [record for _, record in results if record]
    fit = Cell(summaries.format_fit_count(results), note=summaries.format_fit_conditions(results))
    return {
        "applied": _build_changes_cell(results),
        "largest of": Cell(summaries.format_rank_counts(records)),
        "fits the GPU": fit if sweep.is_on_gpu else Cell(),
        "not in the peak": Cell(format_excluded_memory(records)),
    }


def _build_linear_fit_cells(fit: LinearFit) -> Row:
    sources = [(path, "peak_bytes") for path in fit.record_paths]
    x_param, baseline = fit.sweep.x_param, fit.sweep.experiment.baseline
    text = (
        f"The least-squares slope of these peaks against {x_param} is {fit.bytes_per_x:,.0f} bytes."
    )
    slope = Cell(summaries.format_slope(fit), fit.bytes_per_x, sources, derivation=Derivation(text))
    row = {f"growth per unit of {x_param}": slope}
    if fit.crossover:
        sources = [(path, "peak_bytes") for path in fit.crossover.record_paths]
        text = f"Each peak is compared with that of {baseline}, and interpolated along {x_param}."
        crossover = summaries.format_crossover(fit)
        row[f"against {baseline}"] = Cell(crossover, sources=sources, derivation=Derivation(text))
    return row


def build_growth_table(sweep: Sweep) -> Table:
    rows = [
        _build_line_label_cells(sweep, fit.line_key) | _build_linear_fit_cells(fit)
        for fit in fit_lines(sweep)
    ]
    return build_sweep_table(sweep, rows)


def build_table_per_sweep(sweeps: list[Sweep], build_cells: CellBuilder) -> list[Table]:
    """One table per sweep, with a row for each scenario for which `build_cells` returns text."""
    tables = []
    for sweep in sweeps:
        rows = []
        for result in sweep.results:
            cells = build_cells(result, result.record) if result.record else {}
            if any(cell.text for cell in cells.values()):
                rows.append(_build_scenario_label_cells(sweep, result) | cells)
        tables.append(build_sweep_table(sweep, rows))
    return tables


def build_peak_table(sweep: Sweep) -> Table:
    rows = []
    for result in sweep.results:
        row = _build_scenario_label_cells(sweep, result) | {"peak": build_peak_cell(result)}
        if (record := result.record) and record.status == "ok":
            row["reached"] = Cell(
                summaries.format_peak_moment(result),
                note=summaries.format_public_location(record.attribution),
            )
            row["after setup"] = build_number_cell(result, "setup_bytes", record.setup_bytes)
            row["at the end"] = build_number_cell(result, "end_bytes", record.end_bytes)
            row["steps covered"] = build_number_cell(result, "steps", record.steps)
        rows.append(row)
    return build_sweep_table(sweep, rows)


def build_category_cells(result: ScenarioResult, record: Record) -> Row:
    sizes = record.attribution.parts if record.attribution else {}
    row = {
        name: build_number_cell(result, f"attribution.parts.{name}", sizes.get(name) or None)
        for name in get_args(Category)
    }
    if record.attribution and (text := format_subcategories(record.attribution)):
        sign = BOUND_SIGNS[get_field_direction("attribution.", result.caveat_direction)]
        row["including"] = Cell(
            sign + text, sources=[(result.entry.path, "attribution.subcategories")]
        )
    return row


def build_rank_table(sweep: Sweep) -> Table:
    rows = []
    for result in sweep.results:
        for index, rank in enumerate(result.record.ranks if result.record else []):
            sizes = rank.attribution.parts.items() if rank.attribution else ()
            columns = [("peak", "peak_bytes", rank.peak_bytes)]
            columns += [(name, f"attribution.parts.{name}", size) for name, size in sizes if size]
            if cuda := rank.cuda:
                columns.append(("reserved", "cuda.reserved_peak_bytes", cuda.reserved_peak_bytes))
            row = {"scenario": Cell(f"{sweep.format_label(result)}, rank {rank.rank}")}
            for heading, field, size in columns:
                sources = [(result.entry.path, f"ranks.{index}.{field}")]
                row[heading] = replace(build_number_cell(result, field, size), sources=sources)
            rows.append(row)
    return build_sweep_table(sweep, rows)


def build_phase_cells(result: ScenarioResult, record: Record) -> Row:
    return {
        f"{name} ": build_number_cell(result, f"phases.{name}.peak_bytes", phase.peak_bytes)
        for name, phase in record.phases.items()
    }


def build_time_cells(result: ScenarioResult, record: Record) -> Row:
    columns: list[tuple[str, str, float | None]] = []
    if time := record.time:
        columns.append(("step time", "time.median_seconds", time.median_seconds))
        columns.append(("standard deviation", "time.spread_seconds", time.spread_seconds))
    for name, phase in record.phases.items():
        columns.append((f"in {name}", f"phases.{name}.seconds", phase.seconds))
    return {heading: build_number_cell(result, field, value) for heading, field, value in columns}


def build_excluded_memory_cells(result: ScenarioResult, record: Record) -> Row:
    columns = []
    if mapped := record.mapped:
        columns.append(("mapped data", "mapped.bytes", mapped.bytes))
        columns.append(("of which resident", "mapped.resident_bytes", mapped.resident_bytes))
    if children := record.children:
        columns.append(("child processes", "children.count", children.count))
        columns.append(("their peak", "children.peak_bytes", children.peak_bytes))
    row = {heading: build_number_cell(result, field, value) for heading, field, value in columns}
    return _build_host_cells(result, record) | row


def _build_host_cells(result: ScenarioResult, record: Record) -> Row:
    """A GPU scenario's host memory, to which only some of its caveats apply."""
    sign = BOUND_SIGNS[get_host_direction(record)]
    note = "" if record.status == "ok" else "up to the failure"
    fields = {"tensors and arrays on the host": "peak_bytes", "pinned": "pinned_bytes"}
    return {
        heading: Cell(
            sign + format_bytes(size), size, [(result.entry.path, f"host.{field}")], note=note
        )
        for heading, field in fields.items()
        if record.host and (size := getattr(record.host, field))
    }


def _build_changes_cell(results: list[ScenarioResult]) -> Cell:
    """The changes of the option `apply` that took effect, and those that did not."""
    records = {entry.path: record for entry, record in results if record and record.changes}
    reports = [item for record in records.values() for item in record.changes.items()]
    applied = dict.fromkeys(
        format_changes({name: report.count})
        for name, report in reports
        if report.status == "applied"
    )
    omitted = dict.fromkeys(
        f"{name} {report.status}" for name, report in reports if report.status != "applied"
    )
    text = ", ".join(applied) or "none"
    sources = [(path, "changes") for path in records]
    return Cell(text, sources=sources, note=", ".join(omitted)) if records else Cell()


def build_rss_cells(result: ScenarioResult, record: Record) -> Row:
    if not record.rss or record.status != "ok":
        return {}
    cell = build_difference_cell(
        result,
        ("rss.high_water_bytes", record.rss.high_water_bytes),
        ("rss.start_bytes", record.rss.start_bytes),
    )
    return {"peak": build_peak_cell(result), "peak growth of resident memory": cell}


def build_metric_cells(result: ScenarioResult, record: Record) -> Row:
    return {
        f"{name} ": Cell(format_number(value), value, [(result.entry.path, f"metrics.{name}")])
        for name, value in record.metrics.items()
        if value is not None
    }


def build_gpu_peak_cells(result: ScenarioResult) -> Row:
    cuda = result.record.cuda if result.record and result.status == "ok" else None
    if cuda is None:
        return {}
    fields = {name: f"{name}_peak_bytes" for name in ("requested", "allocated", "reserved")}
    return {
        name: build_number_cell(result, f"cuda.{field}", getattr(cuda, field))
        for name, field in fields.items()
    }


def build_gpu_fit_cells(result: ScenarioResult, record: Record) -> Row:
    if record.environment.device != "cuda" or not (verdict := summaries.format_fit_count([result])):
        return {}
    cuda, path = record.cuda, result.entry.path
    row = build_gpu_peak_cells(result)
    row["fits"] = Cell(
        verdict,
        sources=[(path, "cuda.fit" if cuda and cuda.fit else "status")],
        badge={"yes": "good", "no": "bad"}.get(verdict, "neutral"),
        note=summaries.format_fit_conditions([result]),
    )
    if verdict != "no" and cuda and cuda.capacity_bytes:
        cell = build_difference_cell(
            result,
            ("cuda.capacity_bytes", cuda.capacity_bytes),
            ("cuda.reserved_peak_bytes", cuda.reserved_peak_bytes),
        )
        # A caveat's sign would be inverted here: too few reserved bytes mean too much headroom.
        row["headroom"] = replace(cell, text=("≈ " if record.caveats else "") + cell.text)
    if record.failure and (size := record.failure.asked_bytes):
        row["failed allocation"] = Cell(format_bytes(size), size, [(path, "failure.asked_bytes")])
    return row


def build_gpu_comparison_table(sweeps: list[Sweep]) -> Table:
    """One row per scenario and one column per GPU."""
    rows: dict[str, Row] = {}
    for sweep in sweeps:
        for result in sweep.results:
            cells = build_gpu_fit_cells(result, result.record) if result.record else {}
            cell = cells.get("reserved") or build_failure_cell(result)
            if "headroom" in cells:
                fit, headroom = cells["fits"], f"{cells['headroom'].text} of headroom"
                notes = ["" if fit.text == "yes" else fit.text, headroom, fit.note]
                cell = replace(cell, note=join_nonempty(", ", notes))
            row = rows.setdefault(
                sweep.format_label(result), _build_scenario_label_cells(sweep, result)
            )
            row[f"{sweep.gpu} "] = cell
    return build_table("Predicted: the memory that torch reserves on each GPU.", [*rows.values()])


def build_prediction_error_table(measured: Sweep, predicted: Sweep) -> Table:
    """One row per scenario, or on a GPU one each for requested, allocated and reserved bytes."""
    predictions = match_predictions(measured, predicted)
    rows = []
    for result in measured.results:
        if (prediction := predictions.get(result.entry.path)) is None:
            continue
        actual, estimates = build_gpu_peak_cells(result), build_gpu_peak_cells(prediction)
        if not (actual and estimates):
            actual, estimates = {"": build_peak_cell(result)}, {"": build_peak_cell(prediction)}
        for metric, cell in actual.items():
            row = _build_scenario_label_cells(measured, result)
            row |= {"metric": Cell(metric), "measured": cell, "predicted": estimates[metric]}
            if cell.number and (estimate := estimates[metric].number) is not None:
                error = estimate / cell.number - 1
                row["error"] = Cell(
                    f"{error:+.2%}" if error else "none",
                    error,
                    [*estimates[metric].sources, *cell.sources],
                    derivation=Derivation("The prediction divided by the measurement, minus 1."),
                )
            rows.append(row)
    return build_table(format_sentence(f"{measured.description}, and {predicted.basis}"), rows)

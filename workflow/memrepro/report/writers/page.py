"""Renders report.html, a self-contained page with embedded figures and records."""

import base64
import struct
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from memrepro.analysis.causes import flatten_environment
from memrepro.analysis.compare import Comparison
from memrepro.analysis.results import list_results
from memrepro.analysis.table import SERIES_FIELDS
from memrepro.report import markup
from memrepro.report.content import claim_tables, summaries
from memrepro.report.content import comparison as comparison_text
from memrepro.report.markup import Cell, Table, redact_directories
from memrepro.report.sections import ReportContent
from memrepro.report.writers.templating import create_environment
from memrepro.schema.record import Record
from memrepro.schema.run import ManifestEntry, Run

# Figures are rendered at 200 DPI. This factor displays their 8-point text at 12 CSS pixels.
_CSS_PIXELS_PER_DOT = 0.55
_PROPERTY_NOTES = {"virtual GPU": "Simulated for the predictions. No real GPU ran them."}
# The record dialog lists the results first, then these settings and hashes.
_TRAILING_FIELDS = (
    *("params", "args", "workload", "environment", "limits", "date", "commit", "format"),
    *("models", "inputs", "key"),
)


def render_page(
    content: ReportContent,
    figure_directory: Path,
    reference: Run | None,
    comparison: Comparison | None,
) -> str:
    run, labels = content.run, comparison_text.RUN_LABELS
    records = {entry.path: _serialize_record(entry, record) for entry, record in run.results}
    findings, differences = [], []
    match_summary = comparison_text.NO_COMMON_SCENARIOS
    if reference and comparison:
        findings = comparison_text.summarize_comparison(comparison)
        match_summary = comparison_text.summarize_match(comparison)
        differences = comparison_text.build_comparison_tables(comparison, labels)
        linked_paths = {change.old_entry.path for change in comparison.changes}
        records |= {
            f"{labels[0]}/{entry.path}": _serialize_record(entry, record) | {"isReference": True}
            for entry, record in reference.results
            if entry.path in linked_paths
        }
    environment = create_environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["format_count"] = markup.format_count
    environment.filters["asdict"] = asdict
    environment.globals["embed_image"] = lambda name: _embed_image(figure_directory / f"{name}.png")
    sweeps = [sweep for section in content.sections for sweep in section.sweeps]
    return environment.get_template("report.html").render(
        content=content,
        manifest=run.manifest,
        provenance=summaries.format_provenance(run),
        scenario_counts=summaries.format_result_counts(sweeps),
        is_scaled=any(sweep.is_scaled for sweep in sweeps),
        failure_counts=summaries.format_failure_counts(list_results(run)),
        claim_summary=claim_tables.summarize_verdicts(content.claim_results),
        claim_table=claim_tables.build_claim_table(content.claim_results),
        environment_table=_build_environment_table(run),
        has_reference=reference is not None,
        reference_notice=comparison_text.REFERENCE_NOTICE,
        match_summary=match_summary,
        findings=findings,
        differences=differences,
        records=records,
    )


def _embed_image(path: Path) -> dict[str, object]:
    png = path.read_bytes()
    size = struct.unpack_from(">II", png, 16)  # from the IHDR chunk
    width, height = (round(dots * _CSS_PIXELS_PER_DOT) for dots in size)
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"width": width, "height": height, "source": source}


def _build_environment_table(run: Run) -> Table:
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for _, record in run.results:
        for name, value in flatten_environment(record).items() if record else ():
            values[name][redact_directories(value)] = None
    rows = [
        {
            "property": Cell(name),
            "value": Cell("; ".join(texts), note=_PROPERTY_NOTES.get(name, "")),
        }
        for name, texts in values.items()
    ]
    return markup.build_table("As seen from inside the scenarios' processes.", rows)


def _serialize_record(entry: ManifestEntry, record: Record | None) -> dict[str, object]:
    if record is None:
        return {"fields": _redact_paths({"status": "failed", "reason": entry.error})}
    exclude = SERIES_FIELDS | dict.fromkeys(["symlinks", "rewritten", "absent_modules"], True)
    # A large model's per-module data would be larger than the rest of the page.
    per_module = {"attribution": {"modules"}}
    exclude |= per_module | {"failure": per_module, "ranks": {"__all__": per_module}}
    fields = record.model_dump(mode="json", exclude=exclude, exclude_none=True)
    trailing = {name: fields.pop(name) for name in _TRAILING_FIELDS if name in fields}
    return {"fields": _redact_paths(fields | trailing), "sha256": entry.sha256}


def _redact_paths(value: Any) -> Any:
    """Apply `redact_directories` to every string and key in the JSON `value`."""
    if isinstance(value, dict):
        return {redact_directories(name): _redact_paths(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(_redact_paths, value))
    return redact_directories(value) if isinstance(value, str) else value

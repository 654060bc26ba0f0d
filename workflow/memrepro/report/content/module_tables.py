"""Builds the tables of a peak by module."""

from dataclasses import replace
from typing import NamedTuple, get_args

from memrepro.analysis.modules import (
    ROOT_MODULE,
    ModuleGroups,
    ModuleNames,
    group_modules,
    sum_groups,
)
from memrepro.analysis.results import ScenarioResult
from memrepro.analysis.sweeps import Sweep
from memrepro.report.content.cells import build_number_cell
from memrepro.report.markup import Cell, Derivation, Table, build_table, format_count
from memrepro.schema.peak import OUTSIDE_MODULES, Category

MAX_GROUPS, MAX_BREAKDOWNS, MAX_OPERANDS = 12, 6, 8


class ModuleBreakdown(NamedTuple):
    title: str
    result: ScenarioResult
    groups: ModuleGroups
    members: ModuleNames


def select_module_breakdowns(sweeps: list[Sweep]) -> list[ModuleBreakdown]:
    """The breakdowns of the sweep that has the most."""
    return max(map(_list_module_breakdowns, sweeps), key=len)


def _list_module_breakdowns(sweep: Sweep) -> list[ModuleBreakdown]:
    """For each of the first lines, the breakdown at the largest x that has per-module data."""
    breakdowns = []
    for line in list(sweep.lines.values())[:MAX_BREAKDOWNS]:
        for result in reversed(line):
            attribution = result.record.attribution if result.record else None
            if result.peak_bytes and attribution and attribution.modules.keys() - {OUTSIDE_MODULES}:
                title = f"{sweep.format_label(result)} ({sweep.description})"
                members = group_modules(attribution.modules, MAX_GROUPS)
                groups = sum_groups(attribution.modules, members)
                breakdowns.append(ModuleBreakdown(title, result, groups, members))
                break
    return breakdowns


def build_module_tables(sweeps: list[Sweep]) -> list[Table]:
    """The tables of one sweep for each scale."""
    return [
        _build_module_table(breakdown)
        for scale in dict.fromkeys(sweep.scale for sweep in sweeps)
        for breakdown in select_module_breakdowns([s for s in sweeps if s.scale == scale])
    ]


def _build_module_table(breakdown: ModuleBreakdown) -> Table:
    rows = [
        {"module": Cell(group)}
        | {name: _build_group_cell(breakdown, group, name) for name in get_args(Category)}
        for group in breakdown.groups
    ]
    return build_table(f"{breakdown.title}.", rows)


def _build_group_cell(breakdown: ModuleBreakdown, group: str, category: Category) -> Cell:
    result, total = breakdown.result, breakdown.groups[group][category]
    if not (total and result.record and result.record.attribution):
        return Cell()
    modules = result.record.attribution.modules
    sizes = {name or ROOT_MODULE: modules[name].get(category) for name in breakdown.members[group]}
    operands = sorted(((name, size) for name, size in sizes.items() if size), key=lambda x: -x[1])
    scope = format_count(len(operands), "module")
    if len(operands) > MAX_OPERANDS:
        operands, remainder = operands[: MAX_OPERANDS - 1], operands[MAX_OPERANDS - 1 :]
        operands.append((f"{len(remainder)} more", sum(size for _, size in remainder)))
    text = f"The sum of {category} over {scope} in attribution.modules is {total:,} bytes."
    return replace(
        build_number_cell(result, "attribution.modules", total),
        sources=[(result.entry.path, "")],
        derivation=Derivation(text, operands),
    )

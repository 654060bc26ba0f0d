"""Aggregates a model's per-module bytes into a few groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from memrepro.schema.peak import Category

ROOT_MODULE = "(root module)"
BytesByModule = Mapping[str, Mapping[Category, int]]
ModuleGroups = dict[str, Counter[Category]]
ModuleNames = dict[str, list[str]]
"""The qualified names of the modules in each group."""


def group_modules(modules: BytesByModule, max_groups: int) -> ModuleNames:
    """The finest grouping of `modules` by name prefix with at most `max_groups`, largest first.

    `*` in a group's name matches any index, as in `layers.*.mlp`.
    """
    totals = {name: total for name, sizes in modules.items() if (total := sum(sizes.values()))}
    max_depth = max((name.count(".") + 1 for name in totals), default=1)
    groupings = [
        _group_at_depth(totals, depth, merge_indices)
        for depth in range(1, max_depth + 1)
        for merge_indices in (False, True)
    ]
    candidates = [groups for groups in groupings if len(groups) <= max_groups]
    finest = max(candidates, key=len, default=groupings[0])
    ranked = sorted(finest.items(), key=lambda item: -sum(totals[name] for name in item[1]))
    if len(ranked) <= max_groups:
        return dict(ranked)
    kept, remainder = ranked[: max_groups - 1], ranked[max_groups - 1 :]
    return dict(kept) | {f"{len(remainder)} more": [n for _, names in remainder for n in names]}


def sum_groups(modules: BytesByModule, groups: ModuleNames) -> ModuleGroups:
    return {
        group: sum((Counter(modules[name]) for name in names), Counter())
        for group, names in groups.items()
    }


def _group_at_depth(names: Iterable[str], depth: int, merge_indices: bool) -> ModuleNames:
    groups: ModuleNames = defaultdict(list)
    for name in names:
        path = ["*" if merge_indices and part.isdigit() else part for part in name.split(".")]
        groups[".".join(path[:depth]) or ROOT_MODULE].append(name)
    return groups

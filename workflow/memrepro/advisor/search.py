"""Finds the least costly set of changes with which a workload fits a GPU."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from memrepro.advisor.diagnosis import is_fragmented, select_changes
from memrepro.advisor.trials import TrialRunner, has_headroom
from memrepro.config import gpu_catalog
from memrepro.errors import UserError
from memrepro.runner import client
from memrepro.runner.largest import decide_trial
from memrepro.schema.changes import (
    CHANGE_COSTS,
    CHANGE_NAMES,
    COSTS,
    COUNTED_CHANGES,
    DEFAULT_COUNT,
    ChangeName,
    ChangeSet,
    Cost,
)
from memrepro.schema.config import Grid
from memrepro.schema.fit import FitResult, Trial, get_required_bytes
from memrepro.schema.record import Record, subtract_margin
from memrepro.schema.scenario import Outcome, Scenario

MAX_COUNT = 64
MAX_OTHER_GPU_TRIALS = 3
_EXCLUDED_CHANGES: dict[ChangeName, tuple[ChangeName, ...]] = {
    "optimizer_8bit": ("fused_optimizer",),
    "shard": ("optimizer_8bit", "bucket_views"),
}


class _Candidate(NamedTuple):
    name: ChangeName
    cost: Cost
    min_count: int | None = None
    max_count: int = MAX_COUNT


def fit_workload(
    workload: str, grid: Grid, options: Mapping[str, Any], args: list[str] | None
) -> Iterator[tuple[Scenario, FitResult]]:
    """Search for each scenario of `grid`. The arguments are those of `run_sweep`."""
    if len(gpu_catalog.parse_gpu_names(str(options["gpu"])) if options.get("gpu") else []) != 1:
        raise UserError("fit needs exactly one GPU, as in --gpu t4.")
    if options.get("apply"):
        raise UserError("fit chooses the changes itself. To try your own, use predict --apply.")
    with client.open_sweep("predict", workload, grid, options, None, args) as (scenarios, send):
        for scenario in scenarios:
            yield scenario, find_fit(partial(client.run_scenario, send), scenario)


def find_fit(run_scenario: Callable[[Scenario], Outcome], scenario: Scenario) -> FitResult:
    runner = TrialRunner(run_scenario, scenario)
    baseline = runner.run_trial({})
    if baseline.record is None:
        raise UserError(f"{scenario.workload}:\n{baseline.error}")
    if decide_trial(baseline.record) != "does not fit":
        record = baseline.record if has_headroom(baseline) else None
        return FitResult(trials=runner.trials, recommended=record)
    search = _Search(runner, baseline.record)
    solution = search.find_solution()
    nearest = None if solution else search.find_nearest()
    needs_more_gpus = not solution or "more GPUs" in solution.costs
    other_gpu = search.find_other_gpu() if needs_more_gpus else None
    return FitResult(
        trials=runner.trials,
        recommended=solution.record if solution else None,
        nearest=nearest.record if nearest else None,
        other_gpu=other_gpu.record if other_gpu else None,
    )


class _Search:
    def __init__(self, runner: TrialRunner, baseline: Record) -> None:
        assert baseline.cuda and baseline.cuda.capacity_bytes
        self._runner, self._usable_bytes = runner, subtract_margin(baseline.cuda.capacity_bytes)

    def find_solution(self) -> Trial | None:
        """Only a set that would be recommended runs whole. If that fails, the search restarts."""
        while (trial := self._screen_changes()) and trial.is_screening:
            if has_headroom(trial := self._runner.run_whole_trial(trial.requested)):
                break
        return trial

    def _screen_changes(self) -> Trial | None:
        """Try the changes in order of cost: each alone, and then with all that came before."""
        if has_headroom(trial := self._run_with_allocator_setting({})):
            return trial
        remaining, pool = list(self._iter_candidates()), list[_Candidate]()
        for cost in COSTS:
            # A change can move the peak, after which others become relevant.
            while candidates := self._select_candidates(remaining, cost):
                remaining = [candidate for candidate in remaining if candidate not in candidates]
                usable = []
                for candidate in candidates:
                    if has_headroom(trial := self._run_candidates([candidate])):
                        return trial
                    if _is_usable(trial):
                        usable.append(candidate)
                pool += usable
                if usable and has_headroom(trial := self._run_candidates(pool)):
                    return self._remove_needless_changes(trial)
        return None

    def _iter_candidates(self) -> Iterator[_Candidate]:
        ranks = self._runner.scenario.options.ranks or 1
        for name in CHANGE_NAMES:
            if name == "shard":
                if ranks > 1:
                    yield _Candidate(name, "transfers", ranks, ranks)
                yield _Candidate(name, "more GPUs", 2 * ranks, max(MAX_COUNT, 8 * ranks))
            elif name != "expandable_segments":  # any trial gets it if it fails by fragmentation
                count = DEFAULT_COUNT if name in COUNTED_CHANGES else None
                yield _Candidate(name, CHANGE_COSTS[name], count)

    def _select_candidates(self, candidates: list[_Candidate], max_cost: Cost) -> list[_Candidate]:
        records = (trial.record for trial in self._runner.trials if trial.record)
        names = {name for record in records for name in select_changes(record)}
        return [
            candidate
            for candidate in candidates
            if candidate.name in names and COSTS.index(candidate.cost) <= COSTS.index(max_cost)
        ]

    def _run_candidates(self, candidates: list[_Candidate]) -> Trial:
        """Raise each count in turn, until the trial fits or no larger count could."""
        by_name = {candidate.name: candidate for candidate in candidates}
        for name, excluded_names in _EXCLUDED_CHANGES.items():
            for excluded_name in excluded_names if name in by_name else ():
                by_name.pop(excluded_name, None)
        changes = {name: candidate.min_count for name, candidate in by_name.items()}
        trial = self._run_with_allocator_setting(changes)
        for name in filter(changes.get, COUNTED_CHANGES):
            previous_bytes = None
            while not has_headroom(trial) and _is_usable(trial) and trial.record:
                if name not in trial.record.applied:  # it failed earlier, as it would at any count
                    break
                count = trial.record.changes[name].count or changes[name] or DEFAULT_COUNT
                required_bytes = get_required_bytes(trial.record)
                count *= 2
                is_exhausted = self._is_count_exhausted(previous_bytes, required_bytes)
                if is_exhausted or count > by_name[name].max_count:
                    break
                larger = self._run_with_allocator_setting(changes | {name: count})
                if not _is_usable(larger):
                    break
                changes[name], trial, previous_bytes = count, larger, required_bytes
        return trial

    def _is_count_exhausted(self, previous_bytes: int | None, required_bytes: int | None) -> bool:
        """Whether no count can fit, given the peaks before and after the last doubling.

        The peak is about a + b / count, so all later doublings save as much as the last one did.
        """
        if previous_bytes is None or required_bytes is None:
            return False
        return 2 * required_bytes - previous_bytes >= self._usable_bytes

    def _run_with_allocator_setting(self, changes: ChangeSet) -> Trial:
        """Run `changes`, and again with expandable segments if only fragmentation is in the way."""
        trial = self._runner.run_trial(changes)
        if trial.record and _is_usable(trial) and is_fragmented(trial.record):
            retry = self._runner.run_trial({"expandable_segments": None, **changes})
            return retry if has_headroom(retry) else trial
        return trial

    def _remove_needless_changes(self, solution: Trial) -> Trial:
        """Try without each change, the most costly first."""
        for name in sorted(solution.requested, key=CHANGE_NAMES.index, reverse=True):
            removed_names = (name, "expandable_segments")
            changes = {k: v for k, v in solution.requested.items() if k not in removed_names}
            if has_headroom(trial := self._run_with_allocator_setting(changes)):
                solution = trial
        return solution

    def find_nearest(self) -> Trial:
        """The trial on one GPU that needs the least memory; of equals, the earliest."""
        return min(
            (trial for trial in self._runner.trials if "more GPUs" not in trial.costs),
            key=lambda trial: _get_trial_bytes(trial) or float("inf"),
        )

    def find_other_gpu(self) -> Trial | None:
        """The smallest GPU on which the unchanged workload fits, or else its nearest variant."""
        gpus = sorted(gpu_catalog.load_gpus().values(), key=lambda gpu: gpu.free_bytes)
        for start in (self._runner.trials[0], self.find_nearest()):
            min_bytes = max(_get_trial_bytes(start) or 0, self._usable_bytes)
            # Among GPUs of about the same size, one failure stands for all.
            failed_bytes, trial_count = 0, 0
            for gpu in gpus:
                usable_bytes = subtract_margin(gpu.free_bytes)
                if usable_bytes > max(min_bytes, 1.02 * failed_bytes):
                    trial = self._runner.run_whole_trial(start.requested, gpu.name)
                    if has_headroom(trial):
                        return trial
                    failed_bytes, trial_count = usable_bytes, trial_count + 1
                    if trial_count == MAX_OTHER_GPU_TRIALS:
                        break
        return None


def _get_trial_bytes(trial: Trial) -> int | None:
    return get_required_bytes(trial.record) if trial.record and _is_usable(trial) else None


def _is_usable(trial: Trial) -> bool:
    """Whether it has a verdict, and none of its changes is known not to apply."""
    record = trial.record
    return bool(
        record
        and decide_trial(record)
        and all(report.status != "not applicable" for report in record.changes.values())
    )

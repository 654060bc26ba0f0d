"""Runs and remembers the trials of one search."""

from collections.abc import Callable

from memrepro.config import gpu_catalog
from memrepro.runner.largest import is_accepted
from memrepro.schema.changes import CHANGE_COSTS, COSTS, ChangeSet, Cost, format_changes
from memrepro.schema.fit import Trial
from memrepro.schema.scenario import Outcome, Scenario

MIN_SCREENING_STEPS = 2  # the optimizer's state is live in a forward pass from the second step on
# Later failures are reached sooner by a whole run, which skips repeated steps.
MAX_SCREENING_STEPS = 10


class TrialRunner:
    def __init__(self, run_scenario: Callable[[Scenario], Outcome], scenario: Scenario) -> None:
        self._run_scenario, self.scenario = run_scenario, scenario
        self._results: dict[tuple[str, str | None], Trial] = {}
        self._screening_steps: int | None = None
        self.trials: list[Trial] = []

    def run_trial(self, changes: ChangeSet, gpu: str | None = None) -> Trial:
        """Predict with `changes`, on the scenario's GPU or on `gpu`.

        The trial stops after the last step that has failed so far, if that is an early one.
        """
        if (key := (format_changes(changes), gpu)) not in self._results:
            self._results[key] = self._predict(changes, gpu, self._screening_steps)
        return self._results[key]

    def run_whole_trial(self, changes: ChangeSet, gpu: str | None = None) -> Trial:
        """Like `run_trial`, but if the first steps have headroom, predict the whole run."""
        trial = self.run_trial(changes, gpu)
        if trial.is_screening and has_headroom(trial):
            trial = self._predict(changes, gpu, None)
            self._results[format_changes(changes), gpu] = trial
        return trial

    def _update_screening_steps(self, trial: Trial) -> None:
        is_unlimited_script = self.scenario.args is not None and not self.scenario.options.steps
        record = None if has_headroom(trial) else trial.record
        # A close call has no failure, so the step of its peak is used.
        if is_unlimited_script and record and (event := record.failure or record.attribution):
            steps = max(event.step or 0, MIN_SCREENING_STEPS)
            self._screening_steps = steps if steps <= MAX_SCREENING_STEPS else None
            # A trial that stopped before this failure no longer shows that its changes suffice.
            self._results = {
                key: other
                for key, other in self._results.items()
                if not (other.is_screening and other.record and has_headroom(other))
                or other.record.steps >= steps
            }

    def _predict(self, changes: ChangeSet, gpu: str | None, steps: int | None) -> Trial:
        options = self.scenario.options.select_changes(format_changes(changes))
        spec = self.scenario.gpu_spec
        if steps:
            options = options.model_copy(update={"steps": steps, "whole_script": False})
        if gpu:
            options = options.model_copy(update={"gpu": gpu, "gpu_memory": None})
            spec = gpu_catalog.get_gpu(gpu)
        update = {"options": options, "gpu_spec": spec, "is_silent": True}
        outcome = self._run_scenario(self.scenario.model_copy(update=update))
        record = outcome.record
        trial = Trial(
            requested=dict(changes),
            costs=self._list_costs(changes),
            gpu=str(options.gpu),
            is_screening=bool(steps and record and record.coverage != "whole run"),
            record=record,
            error=outcome.error,
        )
        self.trials.append(trial)
        if not steps:
            self._update_screening_steps(trial)
        return trial

    def _list_costs(self, changes: ChangeSet) -> list[Cost]:
        """Sharding across the ranks that the workload already has needs no more GPUs."""
        ranks = self.scenario.options.ranks
        costs = {
            "transfers" if (name, count) == ("shard", ranks) else CHANGE_COSTS[name]
            for name, count in changes.items()
        }
        return [cost for cost in COSTS[1:] if cost in costs] or ["none"]


def has_headroom(trial: Trial) -> bool:
    return trial.record is not None and is_accepted(trial.record)

"""Decides for each iteration whether it runs, with the allocator frozen for those that do not.

The first run of a long script skips whatever resembles an earlier iteration, and writes a plan. The
second knows from the plan what comes next. It skips only stretches that return the allocator to the
state in which they found it, so its result is exact. If that exceeds the budget, it skips as the
first did, except for the iterations that the plan requires.
"""

from collections.abc import Callable

import torch

from memrepro.engine.backends.cuda.allocator import CudaAllocator

from . import budget
from .call_cache import CallFamily, ModuleCall
from .frozen_allocator import FrozenAllocator
from .iterations import Iteration
from .plan import MIN_PATH_RUNS, RunPlan

# Skipping ends when kept tensors have grown by this fraction of the headroom.
_GROWTH_FRACTION = 1 / 4
_MIN_CALM_ITERATIONS, _MIN_CALM_STEPS = 2, 2


class Scheduler:
    """Call its methods with torch's function modes disabled."""

    def __init__(
        self,
        allocator: CudaAllocator,
        plan: RunPlan | None,
        has_budget: bool,
        list_parameters: Callable[[], list[torch.Tensor]],
    ) -> None:
        self.frozen, self.work, self.iteration = FrozenAllocator(), budget.Work(), Iteration()
        self.before_thaw: Callable[[], None] = lambda: None
        self.plan, self.is_second_run = plan, plan is not None
        self.step_count = self.approximate_count = 0
        """The steps so far, and the skipped iterations that may have changed the allocator."""
        self.has_diverged = self.is_plan_complete = self.is_disabled = False
        self._allocator, self._has_budget = allocator, has_budget
        self._list_parameters = list_parameters
        self._index = -1
        self._last_executed_index = self._forced_run_count = self._cycle_end = 0
        self._skipped_flags = bytearray()
        self._state: int | None = None
        """Before the current iteration or stretch, while the result is exact."""
        self._transitions: dict[tuple[int, int], int] = {}
        self._signatures_by_kind: dict[int, int] = {}
        self._live_count = self._call_count = self._allocation_count = 0
        self._work_at_start = self._work_at_observation = 0
        self._frozen_tracked_bytes = self._frozen_allocated_bytes = self._max_growth_bytes = 0
        self._max_hidden_bytes: dict[CallFamily, int] = {}
        self._last_hidden_growth = 0, 0  # an index and a step count

    def start_observation(self, call_index: int) -> None:
        self.plan = self.plan or RunPlan(call_index)
        self._work_at_observation = self.work.executed

    def count_allocations(self) -> None:
        """Add the allocations since the last call to the work."""
        count, _ = self.read_allocation_totals()
        self.work.total += budget.ALLOCATION_WORK * max(0, count - self._allocation_count)
        self._allocation_count = count

    def read_allocation_totals(self) -> tuple[int, int]:
        """Return the number of allocations so far, and their requested bytes."""
        statistics = self._allocator.read_statistics()
        count, size = (statistics[name]["all"] for name in ("allocation", "requested_bytes"))
        return count["allocated"], size["allocated"]

    def estimate_allocated_bytes(self) -> int:
        if self.frozen.is_frozen:
            return self._frozen_allocated_bytes + self._get_growth_bytes()
        return self._allocator.read_statistics()["allocated_bytes"]["all"]["current"]

    def _get_growth_bytes(self) -> int:
        return self.frozen.estimate_tracked_block_bytes() - self._frozen_tracked_bytes

    def force_runs(self) -> None:
        """A skipped iteration has met something new, so the next ones run."""
        self._forced_run_count, self.iteration.is_repeatable = MIN_PATH_RUNS + 1, False

    def start_iteration(self, call: ModuleCall | None) -> None:
        """End the current iteration, and start one with `call`."""
        previous = self.iteration
        if self._index >= 0:
            self._end_iteration(is_last=False)
        self._index += 1
        self._work_at_start = self.work.total
        self.work.total += budget.ITERATION_WORK
        is_skipped = self._decide_skipping(call, previous)
        self._live_count = self.frozen.count_live_tensors()
        is_first_skipped = is_skipped and not self.frozen.is_frozen
        self.iteration = Iteration(is_skipped, is_first_skipped=is_first_skipped)
        if is_first_skipped:
            self._freeze()
        elif not is_skipped:
            self.thaw()
            self._live_count = self.frozen.count_live_tensors()
            self._last_executed_index = self._index

    def _end_iteration(self, is_last: bool) -> None:
        iteration, plan = self.iteration, self.plan
        assert plan
        has_freed = False
        if iteration.is_skipped:
            self.work.skipped += self.work.total - self._work_at_start
            call_count, self._call_count = self._call_count, self._allocator.count_calls()
            has_freed = call_count != self._call_count
            if iteration.is_first_skipped:  # the tensors that it left are no growth
                self._frozen_tracked_bytes = self.frozen.estimate_tracked_block_bytes()
        if is_last or (has_freed and not iteration.is_first_skipped):
            iteration.path.append(self._index)  # which makes it unique
        live_count = self.frozen.count_live_tensors()
        path = hash(tuple(iteration.path))
        signature = hash((path, *iteration.details, live_count - self._live_count))
        iteration.site.signature = signature
        if self.is_second_run:
            self._verify_iteration(signature, has_freed)
            return
        kind_id = plan.add_iteration(signature, path, (*iteration.sizes, iteration.created_bytes))
        plan.max_live_count = max(plan.max_live_count, live_count)
        self._skipped_flags.append(iteration.is_skipped)
        if iteration.is_skipped:
            (plan.unsafe_kind_ids if has_freed else plan.skipped_kind_ids).add(kind_id)

    def _verify_iteration(self, signature: int, has_freed: bool) -> None:
        assert self.plan
        if self._index >= len(self.plan.kind_ids):
            self.has_diverged |= self.iteration.is_skipped
            return
        kind_id = self.plan.kind_ids[self._index]
        if not self.iteration.is_skipped:
            self._signatures_by_kind[kind_id] = signature
        elif self._index < self._cycle_end:
            is_like = (
                signature == self._signatures_by_kind[kind_id] and self.iteration.is_repeatable
            )
            if has_freed or not is_like:
                self._end_exact_skipping(has_diverged=not is_like)
        elif not self.iteration.is_repeatable:
            self.has_diverged = True

    def _end_exact_skipping(self, has_diverged: bool) -> None:
        self.has_diverged |= has_diverged
        self.approximate_count += 1
        self._cycle_end, self._state = 0, None

    def _decide_skipping(self, call: ModuleCall | None, previous: Iteration) -> bool:
        plan, index = self.plan, self._index
        assert plan
        if index < self._cycle_end:
            if call and call.is_exact:
                return True
            self._end_exact_skipping(has_diverged=True)
        if self.is_disabled:
            return False
        if self.is_second_run and self._is_exact_affordable():
            self._find_cycle(previous)
            if call is None or not call.is_exact:
                self._cycle_end = 0
            if not self.approximate_count or not self._has_budget:
                return index < self._cycle_end
        elif self._cycle_end == index > 0:
            self._verify_cycle()
        self._cycle_end = 0
        if self.is_second_run and plan.truncation and index > max(plan.required_indices):
            self.is_plan_complete = True
        is_skipped = call is not None and self._can_skip_approximately(call)
        self._forced_run_count = max(0, self._forced_run_count - 1)
        self.approximate_count += is_skipped
        return is_skipped

    def _is_exact_affordable(self) -> bool:
        assert self.plan
        if not self._has_budget:
            return True
        is_affordable = self.plan.is_exact_affordable and self.work.executed < budget.MAX_EXACT_WORK
        return (
            is_affordable and not self.approximate_count and self._index < len(self.plan.kind_ids)
        )

    def _verify_cycle(self) -> None:
        self.thaw()
        if self.frozen.compute_state() != self._state:
            self._end_exact_skipping(has_diverged=False)

    def _find_cycle(self, previous: Iteration) -> None:
        plan, index = self.plan, self._index
        assert plan
        if previous.is_skipped:
            self._verify_cycle()
            return
        previous_state, self._state = self._state, self.frozen.compute_state()
        if previous_state is not None and previous.is_repeatable and index <= len(plan.kind_ids):
            kind_id = plan.kind_ids[index - 1]
            if kind_id in plan.skipped_kind_ids and kind_id not in plan.unsafe_kind_ids:
                self._transitions[previous_state, kind_id] = self._state
        self._cycle_end, known_end = plan.find_cycle_end(index, self._state, self._transitions)
        # The last iteration of a truncated plan is unique only because it was cut off.
        self.is_plan_complete = plan.truncation is not None and known_end >= len(plan.kind_ids) - 1

    def _can_skip_approximately(self, call: ModuleCall) -> bool:
        assert self.plan
        if self.frozen.is_frozen:
            if self._get_growth_bytes() > self._max_growth_bytes:
                return False
        elif self._is_hidden_memory_growing(call.family):
            return False
        if self.is_second_run and self.plan.is_required(self._index):
            return False
        if self._forced_run_count or self.work.executed < budget.SKIPPING_WORK:
            return False
        return call.output_layouts is not None and (call.is_exact or call.is_dominated)

    def _is_hidden_memory_growing(self, family: CallFamily) -> bool:
        """Hidden memory is what a model or a graph keeps, which a skipped iteration would not."""
        requested_bytes = self._allocator.read_statistics()["requested_bytes"]["all"]["current"]
        hidden_bytes = requested_bytes - self.frozen.tracked_bytes
        if hidden_bytes > self._max_hidden_bytes.setdefault(family, hidden_bytes):
            self._max_hidden_bytes[family] = hidden_bytes
            self._last_hidden_growth = self._index, self.step_count
        index, step_count = self._last_hidden_growth
        is_recent_step = torch.is_grad_enabled() and self.step_count < step_count + _MIN_CALM_STEPS
        return is_recent_step or self._index < index + _MIN_CALM_ITERATIONS

    def _freeze(self) -> None:
        self.count_allocations()
        self._work_at_start = self.work.total
        peaks = self._allocator.read_peaks()
        headroom_bytes = (peaks.capacity_bytes or 0) - peaks.allocated_peak_bytes
        self._max_growth_bytes = int(_GROWTH_FRACTION * headroom_bytes)
        self._frozen_allocated_bytes = self.estimate_allocated_bytes()
        self._frozen_tracked_bytes = self.frozen.estimate_tracked_block_bytes()
        self._call_count = self._allocator.count_calls()
        self.frozen.freeze(self._list_parameters())

    def thaw(self) -> None:
        if self.frozen.is_frozen:
            self.before_thaw()
            self.frozen.thaw()

    def end_run(self, is_truncated: bool) -> bool:
        """Complete the plan of a first run. Return whether a second would improve the result."""
        if self.plan is None or self._index < 0:
            return False
        self._end_iteration(is_last=not is_truncated)
        if self.is_second_run or not self.approximate_count:
            return False
        plan, flags = self.plan, self._skipped_flags
        plan.require_largest_iterations()
        plan.required_indices.add(self._last_executed_index)
        work_per_iteration = (self.work.executed - self._work_at_observation) / flags.count(0)
        exact_work = work_per_iteration * plan.count_distinct_iterations()
        plan.is_exact_affordable = exact_work < budget.MAX_EXACT_WORK or not self._has_budget
        if is_truncated:
            plan.required_indices.discard(len(flags) - 1)
            plan.required_indices.add(min(self._last_executed_index, len(flags) - 1))
        has_skipped_required = any(flags[index] for index in plan.required_indices)
        return has_skipped_required or (plan.is_exact_affordable and not is_truncated)

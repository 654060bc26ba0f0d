"""Remembers the calls of outermost modules, and decides which later ones need not run."""

import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from memrepro.engine.compat.torch_internals import get_tensor_storage_id
from memrepro.engine.instrumentation.function_coverage import monitor_function_starts

from ..values.shadow_tensors import ShadowTensors
from .module_state import ModuleState
from .plan import MIN_PATH_RUNS, Sizes, is_dominated
from .structures import ResultType, Structure, TensorLayout, describe_result, split_structure
from .value_guards import ValueGuards

# An approximate run repeats a call only if it is this much larger. Its plan has the very largest.
GROWTH_FACTOR = 1.02
_MAX_VARIANTS, _MIN_INFERENCE_SAMPLES, _MAX_RETRIES = 4, 3, 4
Layouts = tuple[TensorLayout, ...]


class _Variant(NamedTuple):
    guards: ValueGuards
    guard_results: Hashable
    layouts: Layouts
    allocations: tuple[int, int]
    """Their number and their bytes."""
    is_confirmed: bool


@dataclass(eq=False)
class CallFamily:
    """The calls of one module, in one state, whose arguments differ only in shapes and values."""

    ordinal: int
    pure_call_count: int = 0
    is_irregular: bool = False
    """Whether like calls gave different results, so that none may be skipped."""
    has_guards: bool = False
    result_type: ResultType | None = None
    variants: dict[Hashable, list[_Variant]] = field(default_factory=dict)
    """By the layouts of the inputs."""
    largest_sizes: list[Sizes] = field(default_factory=list)
    samples: dict[Sizes, Layouts] = field(default_factory=dict)
    shape_sources: list[list[list[int]]] = field(default_factory=list)
    """For each dimension of each output, the input dimensions that have always equalled it."""

    @property
    def is_skippable(self) -> bool:
        return self.pure_call_count >= MIN_PATH_RUNS and not self.is_irregular

    def add_sample(self, dimensions: Sizes, layouts: Layouts) -> None:
        if not self.samples:
            all_indices = list(range(len(dimensions)))
            self.shape_sources = [[all_indices] * len(layout.shape) for layout in layouts]
        if dimensions not in self.samples:
            self.samples[dimensions] = layouts
            self.shape_sources = [
                [
                    [index for index in indices if dimensions[index] == size]
                    for indices, size in zip(sources, layout.shape, strict=False)
                ]
                for sources, layout in zip(self.shape_sources, layouts, strict=True)
            ]

    def infer_layouts(self, dimensions: Sizes) -> Layouts | None:
        """Return the output shapes for new input `dimensions`, if each is constant or a copy."""
        if len(self.samples) < _MIN_INFERENCE_SAMPLES:
            return None
        layouts = []
        for output_index, sources in enumerate(self.shape_sources):
            shape: list[int] = []
            for axis, indices in enumerate(sources):
                sizes = {dimensions[index] for index in indices} or {
                    sample[output_index].shape[axis] for sample in self.samples.values()
                }
                if len(sizes) > 1:
                    return None
                shape += sizes
            layouts.append(TensorLayout(tuple(shape)))
        return tuple(layouts)


@dataclass(slots=True)
class ModuleCall:
    state: ModuleState
    state_hash: int
    arguments: Structure
    family: CallFamily
    input_layouts: Hashable
    dimensions: Sizes
    sizes: Sizes = ()
    """The dimensions, and for a call that reads values, the counts in its known inputs."""
    guard_results: Hashable = None
    output_layouts: Layouts | None = None
    """Set if the call can be skipped."""
    is_exact: bool = False
    """Whether it repeats an earlier call in all that affects memory."""

    @property
    def is_dominated(self) -> bool:
        largest_sizes = self.family.largest_sizes
        return any(is_dominated(self.sizes, other, GROWTH_FACTOR) for other in largest_sizes)


class Recording(NamedTuple):
    guards: ValueGuards
    inputs: "list[weakref.ref[torch.Tensor]]"
    generator_states: object


def _get_torch_settings() -> Hashable:
    cuda = torch.backends.cuda
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(torch.backends.cudnn.benchmark, torch.backends.cudnn.enabled),
    )


def _get_generator_states() -> object:
    numpy = sys.modules.get("numpy.random")
    numpy_state = numpy.get_state()[1:3] if numpy else None
    torch_state = torch.get_rng_state().numpy().tobytes()
    return (
        random.getstate(),
        torch_state,
        numpy_state and (numpy_state[0].tobytes(), numpy_state[1]),
    )


class CallCache:
    """Call its methods with torch's function modes disabled."""

    def __init__(self, shadows: ShadowTensors, has_value: Callable[[torch.Tensor], bool]) -> None:
        self._shadows, self._has_value = shadows, has_value
        self._states: WeakKeyDictionary[Module, ModuleState] = WeakIdKeyDictionary()  # type: ignore[assignment]
        self._impure_counts: Counter[ModuleState] = Counter()  # of consecutive calls
        self._families: dict[Hashable, CallFamily] = {}

    def is_model(self, module: Module) -> bool:
        """A loss or a transform is none, so it runs like the rest of the script."""
        if module in self._states:
            return True
        member = next(chain(Module.parameters(module), Module.buffers(module)), None)
        return member is not None and member.is_cuda

    def drop_snapshots(self) -> None:
        """Call when the allocator thaws, or a torch call has changed a tensor's attributes."""
        for state in self._states.values():
            state.drop_snapshot()

    def describe_call(
        self, module: Module, arguments: object, position: int, is_frozen: bool
    ) -> ModuleCall | None:
        """`position` counts the iteration's earlier calls. None if it can never be skipped."""
        if (structure := split_structure(arguments, is_result=False)) is None:
            return None
        if (state := self._states.get(module)) is None:
            state = self._states[module] = ModuleState(module, self._shadows.is_known)
        state_hash, tensors, is_known = (
            state.compute_hash(is_frozen),
            structure.tensors,
            self._shadows.is_known,
        )
        types = tuple((t.dtype, t.dim(), t.is_cuda, t.requires_grad, is_known(t)) for t in tensors)
        key = state, state_hash, structure.pickled, types, position, _get_torch_settings()
        if (family := self._families.get(key)) is None:
            family = self._families[key] = CallFamily(len(self._families))
        layouts = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
        dimensions = tuple(size for shape, _ in layouts for size in shape)
        call = ModuleCall(state, state_hash, structure, family, layouts, dimensions)
        call.sizes = self._measure_sizes(call)
        if family.is_skippable and not state.has_generator:
            self._find_outputs(call)
        return call

    def _read_values(self, call: ModuleCall) -> list[torch.Tensor]:
        return list(map(self._shadows.get_value, call.arguments.tensors))

    def _measure_sizes(self, call: ModuleCall) -> Sizes:
        if not call.family.has_guards:
            return call.dimensions
        known = filter(self._shadows.is_known, call.arguments.tensors)
        counts = (int((self._shadows.get_value(tensor) > 0).count_nonzero()) for tensor in known)
        return *call.dimensions, *counts

    def _find_outputs(self, call: ModuleCall) -> None:
        variants = call.family.variants.get(call.input_layouts, [])
        for variant in variants:
            results = variant.guards.evaluate(partial(self._read_values, call))
            if results == variant.guard_results:
                call.guard_results, call.output_layouts, call.is_exact = (
                    results,
                    variant.layouts,
                    True,
                )
                return
            if results is not None and _get_truths(results) == _get_truths(variant.guard_results):
                call.guard_results, call.output_layouts = results, variant.layouts
        if not variants:
            call.output_layouts = call.family.infer_layouts(call.dimensions)

    def monitor_code(self, call: ModuleCall) -> Any:
        """Return a context in which the state of `call` learns which code runs."""
        if call.family.pure_call_count or self._impure_counts[call.state] > _MAX_RETRIES:
            return nullcontext()
        return monitor_function_starts(call.state.add_code)

    def start_call(self, call: ModuleCall) -> Recording:
        """Release the inputs of `call`, which the module may free, as it does a KV cache's."""
        inputs = call.arguments.tensors
        guards, references = ValueGuards(inputs, self._shadows), list(map(weakref.ref, inputs))
        inputs.clear()
        return Recording(guards, references, _get_generator_states())

    def finish_call(
        self,
        call: ModuleCall,
        recording: Recording,
        arguments: object,
        result: Structure | None,
        allocations: tuple[int, int],
    ) -> None:
        """Record a call that ran, and set `call.is_exact` to whether a like call can be skipped."""
        guards, inputs, generator_states = recording
        guards.finish_recording()
        call.is_exact, family = False, call.family
        final_arguments = split_structure(arguments, is_result=False)
        if (
            result is None
            or final_arguments is None
            or guards.modifies_input
            or final_arguments.pickled != call.arguments.pickled
            or any(
                old() is not new for old, new in zip(inputs, final_arguments.tensors, strict=True)
            )
            or generator_states != _get_generator_states()
        ):
            family.is_irregular = True
            return
        call.arguments = final_arguments
        if not self._are_new_and_unknown(result.tensors, call):
            family.is_irregular = True
            return
        if call.state.compute_hash() != call.state_hash:
            self._impure_counts[call.state] += 1
            return
        self._impure_counts[call.state] = 0
        result_type, layouts = describe_result(result)
        call.guard_results = guards.evaluate(partial(self._read_values, call))
        if call.guard_results is None or (family.result_type or result_type) != result_type:
            family.is_irregular = True
            return
        family.result_type = result_type
        family.pure_call_count += 1
        family.has_guards |= bool(call.guard_results)
        self._add_variant(call, _Variant(guards, call.guard_results, layouts, allocations, False))
        family.add_sample(call.dimensions, layouts)
        call.sizes = sizes = self._measure_sizes(call)
        if not any(is_dominated(sizes, other) for other in family.largest_sizes):
            larger = [other for other in family.largest_sizes if not is_dominated(other, sizes)]
            family.largest_sizes = [*larger, sizes]
        call.is_exact = family.is_skippable and not call.state.has_generator

    def _add_variant(self, call: ModuleCall, variant: _Variant) -> None:
        variants = call.family.variants.setdefault(call.input_layouts, [])
        for previous in variants:
            if previous.guard_results == variant.guard_results:
                variants.remove(previous)
                is_equal = previous.allocations == variant.allocations
                # Only a first call may differ, by a workspace or a cache.
                call.family.is_irregular |= previous.is_confirmed and not is_equal
                variant = variant._replace(is_confirmed=True)
                break
        variants[:] = variant, *variants[: _MAX_VARIANTS - 1]

    def _are_new_and_unknown(self, outputs: list[torch.Tensor], call: ModuleCall) -> bool:
        if any(not tensor.is_cuda or self._has_value(tensor) for tensor in outputs):
            return False
        old_tensors = call.arguments.tensors
        if not call.family.pure_call_count:
            old_tensors = old_tensors + call.state.list_tensors()
        old_ids = set(map(get_tensor_storage_id, old_tensors))
        return old_ids.isdisjoint(map(get_tensor_storage_id, outputs))


def _get_truths(results: Any) -> list[object]:
    return [result if type(result) is bool else None for result in results]

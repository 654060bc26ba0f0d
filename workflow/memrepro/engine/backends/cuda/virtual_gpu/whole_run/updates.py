"""Intercepts a script's backward passes and optimizer steps, to record or skip them."""

import functools
import weakref
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.torch_internals import disable_torch_function

from ..values.arguments import list_tensors
from . import structures
from .call_context import CallContext, Function
from .scheduler import Scheduler


class UpdateInterceptor:
    def __init__(self, context: CallContext, scheduler: Scheduler) -> None:
        self._context, self._scheduler, self._frozen = context, scheduler, scheduler.frozen
        self._trained_parameters: dict[Hashable, list[weakref.ref[torch.Tensor]]] = {}
        self._optimizer_ordinals: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._executed_steps: set[Hashable] = set()
        self._skipped_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optimizer_count, self._norm_dtype = 0, torch.float32

    def list_patch_targets(self) -> list[tuple[object, str, Function]]:
        """Return the arguments of `wrap_attribute` for each function to intercept."""
        wrap = self._context.create_wrapper
        wrap_step = wrap(self._step_optimizer)
        return [
            (torch.autograd, "backward", wrap(self._run_backward)),
            (torch.autograd, "grad", wrap(self._compute_gradients)),
            (torch.nn.utils, "clip_grad_norm_", wrap(self._clip_gradients)),
            (Module, "zero_grad", wrap(self._zero_gradients)),
            (Optimizer, "zero_grad", wrap(self._zero_gradients)),
            (Optimizer, "profile_hook_step", lambda add: staticmethod(lambda f: wrap_step(add(f)))),
            (torch._C, "_cuda_emptyCache", wrap(self._empty_cache)),
            (torch._C, "_accelerator_emptyCache", wrap(self._empty_cache)),
        ]

    def list_parameters(self) -> list[torch.Tensor]:
        """Return those that a backward pass has given a gradient."""
        references = chain.from_iterable(self._trained_parameters.values())
        return [parameter for reference in references if (parameter := reference()) is not None]

    def _run_backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        iteration = self._scheduler.iteration
        with disable_torch_function():
            leaves = self._context.graphs.consume_graph(list_tensors(tensors))
            if self._context.is_observing:
                iteration.path.append("backward")
            key = *iteration.model_calls, iteration.path.count("backward")
            if iteration.is_skipped:
                if key not in self._trained_parameters:
                    self._scheduler.force_runs()
                references = self._trained_parameters.get(key)
                parameters = [p for r in references or () if (p := r()) is not None]
                self._frozen.assign_gradients(parameters if references else self.list_parameters())
                for leaf in leaves:
                    if leaf.grad is None and leaf.is_cuda:
                        leaf.grad = torch.empty_like(leaf)
                return None
            leaves = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
        self._context.run_inside(original, tensors, *args, **kwargs)
        if (
            self._context.is_observing
            and iteration.is_repeatable
            and key not in self._trained_parameters
        ):
            with disable_torch_function():
                # A reentrant checkpoint hides its parameters from the graph.
                models = [model for ref in iteration.models if (model := ref()) is not None]
                members = chain(leaves, *map(Module.parameters, models))
                trained = dict.fromkeys(p for p in members if p.grad is not None)
                self._trained_parameters[key] = list(map(weakref.ref, trained))
        return None

    def _compute_gradients(
        self, original: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._context.is_observing:
            return self._context.run_inside(original, outputs, inputs, *args, **kwargs)
        iteration = self._scheduler.iteration
        iteration.path.append("grad")
        if iteration.is_skipped:
            with disable_torch_function():
                targets = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
                has_graph = bool(kwargs.get("create_graph"))
                types = [
                    structures.TensorType(t.dtype, has_graph, i) for i, t in enumerate(targets)
                ]
                layouts = [structures.TensorLayout(tuple(target.shape)) for target in targets]
                gradients = tuple(structures.create_tensors(types, layouts, list_tensors(outputs)))
        else:
            gradients = self._context.run_inside(original, outputs, inputs, *args, **kwargs)
        with disable_torch_function():
            self._context.track_outputs(list_tensors(gradients), set())
        return gradients

    def _clip_gradients(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._context.is_observing:
            return original(*args, **kwargs)
        iteration = self._scheduler.iteration
        iteration.path.append("clip")
        norm = None if iteration.is_skipped else self._context.run_inside(original, *args, **kwargs)
        with disable_torch_function():
            if norm is None:
                norm = torch.empty((), dtype=self._norm_dtype, device="cuda")
            self._norm_dtype = norm.dtype
            self._context.track_outputs([norm] * norm.is_cuda, set())
        return norm

    def _zero_gradients(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self._context.is_observing:
            self._scheduler.iteration.path.append(("zero_grad", *args[1:], *kwargs.values()))
        if not self._scheduler.iteration.is_skipped:
            return self._context.run_inside(original, *args, **kwargs)
        with disable_torch_function():
            if len(args) > 1 or kwargs.get("set_to_none") is False or isinstance(args[0], Module):
                return original(*args, **kwargs)
            for group in args[0].param_groups:  # `original` takes many times as long
                for parameter in group["params"]:
                    parameter.grad = None
        return None

    def _empty_cache(self, original: Function) -> None:
        if self._context.is_observing:
            self._scheduler.iteration.path.append("empty_cache")
        if not self._frozen.is_frozen:
            original()

    def _step_optimizer(self, original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._context.is_observing or not torch_internals.is_plain_optimizer_step(
            optimizer, original
        ):
            return original(optimizer, *args, **kwargs)
        closure = kwargs.get("closure", args[0] if args else None)
        if self._scheduler.iteration.is_skipped:
            with torch.enable_grad():
                loss = closure() if closure else None
            if self._record_optimizer_step(optimizer) not in self._executed_steps:
                self._scheduler.force_runs()
            self._skipped_steps[optimizer] = self._skipped_steps.get(optimizer, 0) + 1
            return loss
        self.advance_step_counters()
        if closure:
            args, kwargs = (), {"closure": functools.partial(self._context.run_outside, closure)}
        loss = self._context.run_inside(original, optimizer, *args, **kwargs)
        self._executed_steps.add(self._record_optimizer_step(optimizer))
        return loss

    def advance_step_counters(self) -> None:
        """Add the skipped steps to the counts in each optimizer's state."""
        with disable_torch_function():
            while self._skipped_steps:
                optimizer, step_count = self._skipped_steps.popitem()
                for state in optimizer.state.values():
                    if isinstance(counter := state.get("step"), torch.Tensor) and counter.is_cpu:
                        counter += step_count

    def _record_optimizer_step(self, optimizer: Optimizer) -> Hashable:
        if optimizer not in self._optimizer_ordinals:
            self._optimizer_ordinals[optimizer] = self._optimizer_count = self._optimizer_count + 1
        with disable_torch_function():
            groups = optimizer.param_groups
            counts = [sum(p.grad is not None for p in group["params"]) for group in groups]
        key = "step", self._optimizer_ordinals[optimizer], *counts
        self._scheduler.iteration.path.append(key)
        return key

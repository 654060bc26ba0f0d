"""Intercepts the workload's constructors, passes them to the requested changes, and reports."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from memrepro.engine.backends.base import SendFields
from memrepro.engine.compat.patches import intercept_calls, replace_attribute
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.transforms.activation_offload import ActivationOffload
from memrepro.engine.transforms.base import Framework, Transform
from memrepro.engine.transforms.bf16 import Bf16
from memrepro.engine.transforms.bucket_views import BucketViews
from memrepro.engine.transforms.call_monitor import CallMonitor
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall, list_call_sites
from memrepro.engine.transforms.checkpointing import Checkpointing
from memrepro.engine.transforms.chunked_loss import ChunkedLoss
from memrepro.engine.transforms.eval_offload import EvalOffload
from memrepro.engine.transforms.expandable_segments import ExpandableSegments
from memrepro.engine.transforms.frozen_weights import FrozenWeights
from memrepro.engine.transforms.fused_optimizer import FusedOptimizer
from memrepro.engine.transforms.micro_batches import MicroBatches
from memrepro.engine.transforms.models import find_models
from memrepro.engine.transforms.no_cudnn_benchmark import NoCudnnBenchmark
from memrepro.engine.transforms.optimizer_8bit import Optimizer8bit
from memrepro.engine.transforms.shard import Shard
from memrepro.schema.changes import ChangeName
from memrepro.schema.record import RecordFields
from memrepro.schema.scenario import Scenario

_TRANSFORM_CLASSES: dict[ChangeName, type[Transform]] = {
    "expandable_segments": ExpandableSegments,
    "fused_optimizer": FusedOptimizer,
    "bucket_views": BucketViews,
    "frozen_weights": FrozenWeights,
    "no_cudnn_benchmark": NoCudnnBenchmark,
    "chunked_loss": ChunkedLoss,
    "checkpointing": Checkpointing,
    "activation_offload": ActivationOffload,
    "eval_offload": EvalOffload,
    "micro_batches": MicroBatches,
    "bf16": Bf16,
    "optimizer_8bit": Optimizer8bit,
    "shard": Shard,
}
_LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
Function = Callable[..., Any]


class TransformSession:
    """Its patches last until the process exits."""

    def __init__(self, scenario: Scenario, send_fields: SendFields) -> None:
        self._scenario, self._send_fields = scenario, send_fields
        self._framework, self._visited_models = Framework(), WeakSet[nn.Module]()
        self._parameter_overrides: dict[str, int] = {}
        call_monitor = CallMonitor()
        self._transforms = {
            name: _TRANSFORM_CLASSES[name](
                scenario, count, self._framework, call_monitor, self._send_reports
            )
            for name, count in scenario.changes.items()
        }

    def start(self) -> Scenario:
        """Install the hooks, and return the scenario that the driver must run."""
        for optimizer_class in {*Optimizer.__subclasses__(), torch.optim.AdamW}:
            if optimizer_class.__module__.startswith("torch.optim."):
                self._intercept_constructor(optimizer_class, "visit_optimizer_call")
        self._intercept_constructor(nn.parallel.DistributedDataParallel, "visit_ddp_call")
        intercept_calls(torch.utils.data.DataLoader, "__init__", self._init_data_loader)
        intercept_calls(Optimizer, "__init__", self._init_optimizer)
        self._first_call_patch = intercept_calls(nn.Module, "__call__", self._call_module)
        import_hooks.patch_on_import("transformers.training_args", self._patch_training_arguments)
        import_hooks.patch_on_import("transformers.trainer", self._patch_trainer)
        for name in _LIGHTNING_TRAINERS:
            import_hooks.patch_on_import(name, self._patch_lightning)
        for transform in self._transforms.values():
            self._parameter_overrides |= transform.start()
        self._send_reports()
        params = self._scenario.params | self._parameter_overrides
        unquoted_names = [*set(self._scenario.unquoted_names) - set(self._parameter_overrides)]
        update = {"params": params, "unquoted_names": unquoted_names}
        return self._scenario.model_copy(update=update)

    def send_driver_fields(self, fields: RecordFields) -> None:
        """The record has the whole batch size, and not that of a micro-batch."""
        for name, size in self._parameter_overrides.items() if "params" in fields else ():
            count = self._transforms["micro_batches"].count or 1
            fields = fields | {"params": fields["params"] | {name: size * count}}
        self._send_fields(fields)

    @contextmanager
    def report_changes(self, has_script_ended: Callable[[], bool]) -> Iterator[None]:
        """Send the final reports when the workload ends or fails."""
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            try:
                for transform in self._transforms.values():
                    transform.finish(has_failed, has_script_ended())
            finally:
                self._send_reports(has_failed)

    def _send_reports(self, has_failed: bool = True) -> None:
        reports = {name: t.build_report(has_failed) for name, t in self._transforms.items()}
        applied = [name for name, report in reports.items() if report.status == "applied"]
        self._send_fields({"applied": applied, "changes": reports})

    def _visit(self, method_name: str, *arguments: Any) -> None:
        for transform in self._transforms.values():
            getattr(transform, method_name)(*arguments)

    def _visit_models(self, sites: list[CallSite], is_forward_pass: bool) -> None:
        for model in find_models(sites, is_forward_pass):
            module = model.reference.value
            if not any(submodule in self._visited_models for submodule in module.modules()):
                self._visited_models.add(module)
                self._visit("visit_model", model)

    def _intercept_constructor(self, cls: type, method_name: str) -> None:
        """Visit each call of `cls` once, before it has an instance. A change may substitute one."""
        keyword_updates: dict[int, dict[str, Any]] = {}

        @wraps(cls.__init__)  # type: ignore[misc]  # for `inspect.signature(cls)`
        def create_instance(subclass: type, *args: Any, **keywords: Any) -> object:
            instance: object = object.__new__(subclass)
            if subclass is cls and (args or keywords):  # copy and pickle pass no arguments
                call = ConstructorCall(cls, args, keywords)
                # A substitute makes the other changes to this call pointless.
                for transform in reversed(self._transforms.values()):
                    getattr(transform, method_name)(call)
                    if call.result is not None:
                        return call.result
                keyword_updates[id(instance)] = call.keywords
            return instance

        def init_instance(init: Function, instance: object, *args: Any, **keywords: Any) -> None:
            init(instance, *args, **keyword_updates.pop(id(instance), keywords))

        replace_attribute(cls, "__new__", create_instance)
        intercept_calls(cls, "__init__", init_instance)

    def _init_optimizer(self, init: Function, optimizer: Any, *args: Any, **keywords: Any) -> None:
        self._first_call_patch.undo()
        self._framework.has_optimizer = True
        sites = list_call_sites()
        self._visit_models(sites, is_forward_pass=False)
        init(optimizer, *args, **keywords)
        self._visit("visit_optimizer", optimizer, sites)

    def _call_module(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Covers a workload that calls a model before it has any optimizer."""
        if not torch.compiler.is_compiling() and next(module.parameters(), None) is not None:
            self._first_call_patch.undo()
            self._visit_models(list_call_sites(include_expressions=True), is_forward_pass=True)
        return call(module, *args, **kwargs)

    def _init_data_loader(self, init: Function, loader: Any, *args: Any, **keywords: Any) -> None:
        self._visit("visit_data_loader_call", ConstructorCall(type(loader), args, keywords))
        init(loader, *args, **keywords)

    def _patch_training_arguments(self, module: Any) -> None:
        def init_arguments(post_init: Function, arguments: Any) -> None:
            # A subclass has its own `__init__`, which has already assigned the fields.
            values = {
                f.name: getattr(arguments, f.name, None) for f in dataclasses.fields(arguments)
            }
            call = ConstructorCall(type(arguments), (), dict(values))
            self._framework.has_trainer = True
            self._visit("visit_training_arguments", call)
            for name, value in call.keywords.items():
                if value is not values[name]:
                    setattr(arguments, name, value)
            post_init(arguments)

        intercept_calls(module.TrainingArguments, "__post_init__", init_arguments)

    def _patch_trainer(self, module: Any) -> None:
        def visit_call(name: str, method: Function, trainer: Any, /, *args: Any, **kw: Any) -> Any:
            self._visit(name, trainer)
            return method(trainer, *args, **kw)

        intercept_calls(module.Trainer, "train", partial(visit_call, "visit_trainer"))
        intercept_calls(module.Trainer, "evaluation_loop", partial(visit_call, "visit_evaluation"))

    def _patch_lightning(self, module: Any) -> None:
        def init_trainer(init: Function, trainer: Any, *args: Any, **keywords: Any) -> None:
            self._framework.has_lightning = True
            self._visit("visit_lightning_call", ConstructorCall(type(trainer), args, keywords))
            init(trainer, *args, **keywords)

        intercept_calls(module.Trainer, "__init__", init_trainer)

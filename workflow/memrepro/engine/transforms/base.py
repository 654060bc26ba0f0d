"""The base class of the changes. Each of its editing methods both makes an edit and records it."""

import ast
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from memrepro.engine.transforms.call_monitor import CallMonitor
from memrepro.engine.transforms.call_sites import CallSite, ConstructorCall, iter_frames
from memrepro.engine.transforms.models import Location, Model, Reference
from memrepro.schema.changes import ChangeReport, Edit
from memrepro.schema.scenario import Scenario


@dataclass
class Framework:
    """What the workload has constructed so far."""

    has_optimizer: bool = False
    has_trainer: bool = False
    """Whether it has created `TrainingArguments` of transformers."""
    has_lightning: bool = False


@dataclass(eq=False)
class Transform:
    """A subclass overrides the `visit_` methods of the constructors and objects that it changes."""

    scenario: Scenario
    count: int | None
    framework: Framework
    call_monitor: CallMonitor
    on_confirm: Callable[[], None]
    edits: list[Edit] = field(default_factory=list)
    is_confirmed: bool = False
    """Whether the change was seen to take effect."""
    reason: str | None = None
    """Why the change has not taken effect, if that is known."""
    note: str | None = None

    default_reason = "the workload has nothing that it changes"

    def start(self) -> Mapping[str, int]:
        """Run before the workload. Return the parameters to override."""
        return {}

    def visit_model(self, model: Model) -> None:
        """Called once for each model: before an optimizer's creation, or else its first call."""

    def visit_optimizer_call(self, call: ConstructorCall) -> None: ...

    def visit_optimizer(self, optimizer: Optimizer, sites: list[CallSite]) -> None:
        """Called once `optimizer` has its parameter groups."""

    def visit_ddp_call(self, call: ConstructorCall) -> None: ...

    def visit_data_loader_call(self, call: ConstructorCall) -> None: ...

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        """`call.keywords` holds every field of transformers' `TrainingArguments`."""

    def visit_trainer(self, trainer: Any) -> None:
        """Called as transformers' `Trainer.train` starts."""

    def visit_evaluation(self, trainer: Any) -> None:
        """Called as an evaluation or a prediction of transformers' `Trainer` starts."""

    def visit_lightning_call(self, call: ConstructorCall) -> None: ...

    def finish(self, has_failed: bool, has_script_ended: bool) -> None:
        """Run after the workload. Raise `Skip` if the change was only partly made."""

    def confirm(self) -> None:
        if not self.is_confirmed:
            self.is_confirmed = True
            self.on_confirm()

    def confirm_on_call(
        self, function: Callable[..., Any], condition: Callable[[], bool] = torch.is_grad_enabled
    ) -> None:
        """Confirm the change at the first call of `function` for which `condition` holds."""

        def check_call() -> bool:
            if condition():
                self.confirm()
            return self.is_confirmed

        self.call_monitor.watch_code(inspect.unwrap(function).__code__, check_call)

    def build_report(self, has_failed: bool) -> ChangeReport:
        if self.is_confirmed:
            return ChangeReport(
                status="applied", count=self.count, edits=self.edits, note=self.note
            )
        if has_failed and (self.edits or not self.reason):
            return ChangeReport(status="not reached", reason="the run ended before it took effect")
        return ChangeReport(status="not applicable", reason=self.reason or self.default_reason)

    def add_edit(self, edit: Edit) -> None:
        if edit not in self.edits:
            self.edits.append(edit)

    def insert_lines(
        self, location: Location, source: str, **references: Reference
    ) -> dict[str, Any]:
        """Execute `source`, in which `$name` is one of `references`, and return its namespace."""
        namespace = {f"_{name}": reference.value for name, reference in references.items()}
        code = source = inspect.cleandoc(source)
        for name, reference in references.items():
            code = code.replace(f"${name}", reference.expression)
        exec(compile(source.replace("$", "_"), "<apply>", "exec"), namespace)
        action: Any = "insert after" if location.is_after else "insert before"
        self.add_edit(Edit(action=action, line=location.line, code=code))
        return namespace

    def insert_call(self, location: Location, definition: str, *arguments: Reference) -> Any:
        """Insert `definition`, one function, and a call of it. Return what the call returns."""
        function = ast.parse(definition).body[0]
        assert isinstance(function, ast.FunctionDef)
        references = {f"argument{index}_": value for index, value in enumerate(arguments)}
        call = f"{function.name}({', '.join(f'${name}' for name in references)})"
        return self.insert_lines(location, f"{definition.rstrip()}\n\n{call}", **references)

    def set_arguments(self, call: ConstructorCall, **values: object) -> bool:
        """Set keyword arguments of `call`, whose `values` are literals. Return whether it could."""
        if site := call.site:
            code = ", ".join(f"{name}={value!r}" for name, value in values.items())
            target = site.get_text(site.call.func) if site.call else call.cls.__name__
            line = site.format_start(site.call)
            edit = Edit(
                action="set arguments", line=line, target=target, code=code.replace("'", '"')
            )
        elif any(frame.f_code.co_filename.endswith("hf_argparser.py") for frame in iter_frames()):
            code = " ".join(f"--{name} {value}" for name, value in values.items())
            edit = Edit(action="add flags", code=code)
        else:
            self.reason = f"a library, not the workload, calls {call.cls.__name__}"
            return False
        call.keywords.update(values)
        self.add_edit(edit)
        return True

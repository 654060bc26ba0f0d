"""Finds the user's models, the expressions that denote them, and their repeated blocks."""

import ast
import keyword
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from memrepro.engine.instrumentation.user_code import get_user_filename
from memrepro.engine.transforms.call_sites import CallSite, parse_source

_CONTAINERS = (nn.ModuleList, nn.Sequential)


class Reference(NamedTuple):
    """An object, and the expression that denotes it in the user's code."""

    expression: str
    value: Any


class Location(NamedTuple):
    line: str
    is_after: bool = False


class Model(NamedTuple):
    reference: Reference
    site: CallSite
    """The frame in which `reference.expression` is valid."""
    location: Location
    """Where lines that modify the model are inserted."""


def _iter_references(site: CallSite) -> Iterator[Reference]:
    """Yield the frame's variables that are modules, and then its variables' attributes that are."""
    variables = dict(site.frame.f_locals)
    if issubclass(type(variables.get("self")), Optimizer):
        return
    for name, value in variables.items():
        if issubclass(type(value), nn.Module):
            yield Reference(name, value)
    for name, value in variables.items():
        if type(value).__dictoffset__ and type(value).__module__ != "builtins":
            if issubclass(type(value), type | nn.Module):
                continue
            for attribute, member in object.__getattribute__(value, "__dict__").items():
                if issubclass(type(member), nn.Module):
                    yield Reference(f"{name}.{attribute}", member)


def find_models(sites: list[CallSite], is_forward_pass: bool) -> list[Model]:
    """The outermost modules with parameters, each in the innermost of `sites` that names it.

    A forward pass repeats, so with `is_forward_pass` the location follows the model's assignment.
    """
    models: dict[int, Model] = {}
    for site in sites:
        for reference in _iter_references(site):
            location = Location(site.format_start(site.statement))
            if is_forward_pass:
                if not (binding := site.find_binding(reference.expression.partition(".")[0])):
                    continue
                location = Location(site.format_end(binding), is_after=True)
            reference = _unwrap_module(reference)
            if next(reference.value.parameters(), None) is not None:
                models.setdefault(id(reference.value), Model(reference, site, location))
    nested_ids = {
        id(module)
        for model in models.values()
        for child in model.reference.value.children()
        for module in child.modules()
    }
    return [model for key, model in models.items() if key not in nested_ids]


def _unwrap_module(reference: Reference) -> Reference:
    if isinstance(reference.value, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return Reference(f"{reference.expression}.module", reference.value.module)
    return reference


def find_assignment_target(site: CallSite) -> str | None:
    """The source text of `x`, if `site` is in a statement `x = ...`."""
    match site.statement:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            if isinstance(target, ast.Name | ast.Attribute | ast.Subscript):
                return site.get_text(target)
    return None


def find_first_statement(workload: str) -> Location:
    """The start of the file `workload`, after its docstring and `from __future__` imports."""
    path = str(Path(workload).absolute())
    tree = parse_source(path)[1]
    statements = tree.body[ast.get_docstring(tree) is not None :]
    first_lines = (
        min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        for statement in statements
        if not (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")
    )
    return Location(f"{get_user_filename(path) or workload}:{next(first_lines, 1)}")


def iter_children(parent: Reference) -> Iterator[Reference]:
    for name, child in parent.value.named_children():
        if name.isidentifier() and not keyword.iskeyword(name):
            yield Reference(f"{parent.expression}.{name}", child)
        elif name.isdecimal() and isinstance(parent.value, _CONTAINERS):
            yield Reference(f"{parent.expression}[{name}]", child)
        else:
            yield Reference(f"{parent.expression}.get_submodule({name!r})", child)


def count_weighted_layers(module: nn.Module) -> int:
    """The number of submodules that own a matrix or a convolution kernel."""
    return sum(
        any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
        for layer in module.modules()
    )


def is_block(module: nn.Module) -> bool:
    """Whether `module` is callable, and deep enough to have activations of its own."""
    return has_forward(module) and count_weighted_layers(module) > 1


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def find_stacks(root: Reference) -> list[Reference]:
    """The outermost containers of repeated blocks or layers, such as a transformer's."""
    module = root.value
    if isinstance(module, _CONTAINERS) and all(map(has_forward, module)):
        counts = list(map(count_weighted_layers, module))
        # A container whose depth is mostly in one child only wraps that child's stacks.
        if len(counts) > 1 and 0 < max(counts) <= 0.6 * sum(counts):
            return [root]
    return [stack for child in iter_children(root) for stack in find_stacks(child)]


def find_pretrained_models(root: Reference) -> list[Reference]:
    """The outermost transformers models in `root`."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(root.value).__mro__):
        return [root]
    return [model for child in iter_children(root) for model in find_pretrained_models(child)]


def find_entry_modules(root: Reference) -> list[Reference]:
    """The modules whose `forward` covers the model's forward pass.

    Lightning calls `training_step`, which may call either `forward` or the children directly.
    """
    if has_forward(root.value) and not hasattr(root.value, "training_step"):
        return [root]
    children = (child for child in iter_children(root) if count_weighted_layers(child.value))
    return [entry for child in children for entry in find_entry_modules(child)]

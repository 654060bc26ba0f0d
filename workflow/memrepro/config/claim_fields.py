"""The dotted paths by which a claim names a number in a record."""

from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from memrepro.errors import UserError, format_unknown_name
from memrepro.schema.record import Record


def get_field_unit(path: str) -> Literal["bytes", "rate", "seconds", "number"]:
    """The unit of the field at `path`, inferred from its name. A rate is in bytes per step."""
    name = path.rpartition(".")[2]
    if name.endswith("bytes_per_step") or (path.startswith("leak.") and ".interval." in path):
        return "rate"
    if name.endswith("bytes") or (path.startswith("attribution.") and path != "attribution.step"):
        return "bytes"
    return "seconds" if name.endswith("seconds") else "number"


def check_field_path(path: str) -> None:
    """Raise `UserError` unless the dotted `path` can resolve to a number in a record."""
    field_types: list[Any] = [Record]
    for name in path.split("."):
        if get_origin(field_types[0]) is dict and get_args(field_types[0])[0] is str:
            child = get_args(field_types[0])[1]
        elif name in (children := _get_child_types(field_types[0])):
            child = children[name]
        else:
            raise UserError(f"{path}: {format_unknown_name('field', name, children)}")
        members = get_args(child) if get_origin(child) in (Union, UnionType) else [child]
        field_types = [annotation for annotation in members if annotation is not NoneType]
    if int not in field_types and float not in field_types:
        names = ", ".join(_get_child_types(field_types[0]))
        raise UserError(f"{path} is not a number." + (f" It holds: {names}." if names else ""))


def _get_child_types(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) is dict:
        names, child = get_args(annotation)
        return dict.fromkeys(get_args(names), child)
    if get_origin(annotation) is tuple:
        return {str(index): child for index, child in enumerate(get_args(annotation))}
    if get_origin(annotation) is None and issubclass(annotation, BaseModel):
        return {name: info.annotation for name, info in annotation.model_fields.items()}
    return {}

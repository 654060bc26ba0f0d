"""Hashes the Python state that a module's forward pass can read, to tell when it changes.

That is every attribute of the module and its children, and what the code that ran names: globals,
closures, and attributes of other objects. Only weak references are kept, so no tensor lives longer.
"""

import gc
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from copy import copy
from itertools import chain, compress
from operator import attrgetter, call
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.compat import torch_internals
from memrepro.engine.instrumentation.user_code import get_user_filename

# A larger container, such as a dataset, is represented by its length.
_MAX_CONTAINER_LENGTH = 1024
_MAX_CONTAINER_DEPTH = 3
_SCALAR_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
_SCALAR, _CONTAINER, _TENSOR, _OBJECT = range(4)
_describe_tensor = attrgetter("requires_grad", "shape", "dtype")
_get_requires_grad = attrgetter("requires_grad")
_hash_identity = object.__hash__  # `id` would call the audit hooks


class _TypeClasses(dict[type, int]):
    def __missing__(self, cls: type) -> int:
        is_container = issubclass(cls, _CONTAINER_TYPES) and cls is not torch.Size
        self[cls] = (
            _CONTAINER
            if is_container or cls is SimpleNamespace
            else _SCALAR
            if cls in _SCALAR_TYPES or (cls.__module__ == "numpy" and cls.__hash__ is not None)
            else _TENSOR
            if issubclass(cls, torch.Tensor)
            else _OBJECT
        )
        return self[cls]


_type_classes = _TypeClasses()


def _flatten_values(
    values: list[Any], all_containers: list[Any] | None = None
) -> tuple[list[Any], list[torch.Tensor], list[Any]]:
    """Return the scalars, tensors and other objects in `values` and its containers."""
    groups: tuple[list[Any], ...] = [], [], [], []
    scalars, containers, tensors, objects = groups
    appenders = [group.append for group in groups]
    for _ in range(_MAX_CONTAINER_DEPTH + 1):
        classes = map(_type_classes.__getitem__, map(type, values))
        deque(map(call, map(appenders.__getitem__, classes), values), maxlen=0)
        values = []
        for container in filter(None, containers):
            if type(container) is SimpleNamespace:
                container = vars(container)
            scalars.append(length := len(container))
            if length <= _MAX_CONTAINER_LENGTH:
                values += dict.values(container) if isinstance(container, dict) else container
        if all_containers is not None:
            all_containers += containers
        containers.clear()
    return scalars, tensors, objects


class _Snapshot:
    """Detects a change many times as fast as a hash does, but holds strong references."""

    def __init__(self, modules: list[Module], variables: list[Any], values: list[Any]) -> None:
        containers: list[Any] = list(map(vars, modules))
        _, self._tensors, _ = _flatten_values(values, containers)
        containers = [vars(c) if type(c) is SimpleNamespace else c for c in containers]
        mutable = [c for c in containers if not isinstance(c, tuple | frozenset)]
        self._filled = [c for c in mutable if 0 < len(c) <= _MAX_CONTAINER_LENGTH]
        self._others = [c for c in mutable if not 0 < len(c) <= _MAX_CONTAINER_LENGTH]
        self._copies = [
            dict(dict.items(c)) if isinstance(c, dict) else copy(c) for c in self._filled
        ]
        self._variables, self._summary = variables, self._summarize()

    def _summarize(self) -> object:
        return sum(map(len, self._others)), list(map(_get_requires_grad, self._tensors))

    def is_current(self, variables: list[Any]) -> bool:
        try:
            is_equal = self._copies == self._filled and self._variables == variables
        except Exception:  # an element was replaced by an array
            return False
        return is_equal and self._summarize() == self._summary


class ModuleState:
    """Of one outermost module. Call its methods with torch's function modes disabled."""

    def __init__(self, module: Module, is_known: Callable[[torch.Tensor], bool]) -> None:
        self.has_generator = False
        """Whether it can reach a random number generator, whose state is not hashed."""
        self.value_count = 0
        self._root, self._is_known = weakref.ref(module, lambda _: self.drop_snapshot()), is_known
        self._snapshot: tuple[_Snapshot, int] | None = None
        self._codes: set[CodeType] = set()
        self._names: set[str] = set()
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._closures: list[weakref.ref[FunctionType]] = []
        self._modules: list[weakref.ref[Module]] = []
        self._attributes: list[tuple[weakref.ref[Any], list[str]]] = []
        self._known_tensors: list[weakref.ref[torch.Tensor]] = []
        self._walked_hashes: set[int] = set()

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Report that `code`, whose globals are `namespace`, ran inside the module."""
        if code in self._codes or code.co_filename.startswith(ENGINE_PREFIX):
            return
        self._codes.add(code)
        self._walked_hashes.clear()
        self._names.update(code.co_names, (c for c in code.co_consts if type(c) is str))
        if get_user_filename(code.co_filename):
            self._globals += [(namespace, name) for name in code.co_names if name in namespace]
            if set(code.co_freevars) - {"__class__"} and not code.co_name.startswith("<gen"):
                functions = (o for o in gc.get_referrers(code) if type(o) is FunctionType)
                self._closures += map(weakref.ref, functions)

    def compute_hash(self, keeps_snapshot: bool = False) -> int:
        """With `keeps_snapshot`, later calls are faster, and `drop_snapshot` must follow."""
        if self._snapshot and self._snapshot[0].is_current(self._read_variables()):
            return hash((self._snapshot[1], *self._read_versions()))
        self._snapshot = None
        if (state_hash := self._hash_values()) not in self._walked_hashes:
            self._find_objects()
            self._walked_hashes.add(state_hash := self._hash_values())
        if keeps_snapshot:
            snapshot = _Snapshot(self._list_modules(), self._read_variables(), self._read_values())
            self._snapshot = snapshot, state_hash
        return hash((state_hash, *self._read_versions()))

    def drop_snapshot(self) -> None:
        self._snapshot = None

    def list_tensors(self) -> list[torch.Tensor]:
        return _flatten_values(self._read_values())[1]

    def _list_modules(self) -> list[Module]:
        return [module for module in map(call, self._modules) if module is not None]

    def _read_values(self) -> list[Any]:
        attributes = chain.from_iterable(map(dict.values, map(vars, self._list_modules())))
        return [*attributes, *self._read_variables()]

    def _read_variables(self) -> list[Any]:
        values = [namespace.get(name) for namespace, name in self._globals]
        for reference, names in self._attributes:
            values += map(getattr(reference(), "__dict__", {}).get, names)
        for function in filter(None, map(call, self._closures)):
            values += gc.get_referents(*function.__closure__ or ())
        return values

    def _read_versions(self) -> Iterable[int]:
        """A counter in a buffer changes in place."""
        tensors = [tensor for tensor in map(call, self._known_tensors) if tensor is not None]
        return map(torch_internals.get_version, filter(self._is_known, tensors))

    def _hash_values(self) -> int:
        scalars, tensors, objects = _flatten_values(values := self._read_values())
        self.value_count = len(values)
        identities = map(_hash_identity, tensors + objects)
        return hash((*scalars, *identities, *map(_describe_tensor, tensors)))

    def _find_objects(self) -> None:
        self._modules, self._attributes, self._known_tensors = [], [], []
        pending = [self._root(), *self._read_variables()]
        visited: set[int] = set()
        counters: set[int] = set()
        while pending:
            _, tensors, objects = _flatten_values(pending)
            pending = []
            is_watched = [self._is_known(t) and not t.is_inference() for t in tensors]
            self._known_tensors += [
                weakref.ref(tensor)
                for tensor in compress(tensors, is_watched)
                if _hash_identity(tensor) not in counters
                and not isinstance(tensor, torch.nn.Parameter)
            ]
            for instance in objects:
                if (key := _hash_identity(instance)) not in visited:
                    visited.add(key)
                    pending += self._add_object(instance)
                    if issubclass(type(instance), torch_internals.NormalizationBase):
                        counters.add(_hash_identity(getattr(instance, "num_batches_tracked", None)))

    def _add_object(self, instance: Any) -> Iterable[Any]:
        """Watch `instance`, and return the values that are reachable from it."""
        cls = type(instance)
        if issubclass(cls, Module):
            self._modules.append(weakref.ref(instance))
            return [*vars(instance).values(), *filter(_is_user_definition, cls.__mro__)]
        if cls is MethodType:
            return [instance.__self__]
        is_numpy_generator = cls.__module__.startswith("numpy.random")
        if is_numpy_generator or issubclass(cls, random.Random | torch.Generator):
            self.has_generator = True
        is_definition = issubclass(cls, type | ModuleType | FunctionType)
        if not cls.__weakrefoffset__ or (is_definition and not _is_user_definition(instance)):
            return []
        attributes = getattr(instance, "__dict__", {})
        if names := [name for name in attributes if name in self._names and name[:2] != "__"]:
            self._attributes.append((weakref.ref(instance), names))
        return map(attributes.get, names)


def _is_user_definition(definition: Any) -> bool:
    """Return whether the class, function or Python module `definition` is in the user's code."""
    is_module = isinstance(definition, ModuleType)
    module = definition if is_module else sys.modules.get(definition.__module__)
    filename = vars(module).get("__file__") if module else None
    return bool(filename and get_user_filename(filename))

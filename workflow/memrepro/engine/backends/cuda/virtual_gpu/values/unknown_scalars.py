"""The numbers that `item()` returns for a value that was never computed."""

import dis
import math
import operator
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from typing import Any, ClassVar

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import replace_attribute

from ..caveats import UNKNOWN_READ, UNKNOWN_SHAPE, CaveatCollector
from ..source_analysis.dataflow import ValueKind

_COMPARISON_OPCODES = {dis.opmap["COMPARE_OP"], dis.opmap["CONTAINS_OP"]}
_FINITENESS_TESTS = {"isnan", "isinf", "isfinite"}  # training is assumed not to diverge
_UNWRAPPED_MATH = {*_FINITENESS_TESTS, "ceil", "floor", "trunc"}  # these call a special method


class Unknown(float):
    """A number that may be summed, formatted and logged. Branching on it records a caveat.

    It also represents integers, because Python calls no method of an `int` subclass that is used
    as a length. Its value is 1, which is safe to divide by and to take the logarithm of.
    """

    __slots__ = ("assumed_value",)
    assumed_value: float
    """If it is set, comparisons use it instead of the value."""
    # `create_unknown_type` sets these on a subclass.
    caveats: ClassVar[CaveatCollector]
    float_type: ClassVar[type["Unknown"]]
    integer_type: ClassVar[type["Unknown"]]
    """For a value that is an `int` in a real run."""

    def __bool__(self) -> bool:
        self.caveats.record_dependent_branch()
        return bool(getattr(self, "assumed_value", get_placeholder(self)))

    def __float__(self) -> float:
        self.caveats.record_conversion(ValueKind.NUMBER)
        return get_placeholder(self)

    def __index__(self) -> int:
        self.caveats.record_unknown_value(UNKNOWN_SHAPE)
        return int(get_placeholder(self))

    def __format__(self, spec: str) -> str:
        self.caveats.record_conversion(ValueKind.TEXT)
        value = get_placeholder(self)
        return format(int(value) if spec.endswith("d") else value, spec)

    def __repr__(self) -> str:
        return format(self, "")

    def __reduce__(self) -> tuple[Callable[[float], float], tuple[float]]:
        self.caveats.record_conversion(ValueKind.TEXT)
        return float, (get_placeholder(self),)

    def __deepcopy__(self, _: object = None) -> "Unknown":
        return self

    __copy__ = conjugate = __deepcopy__

    @property
    def real(self) -> "Unknown":
        return self

    def __round__(self, digits: Any = None) -> Any:
        result_type = self.integer_type if digits is None else type(self)
        return result_type(round(get_placeholder(self), digits))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __hash__(self) -> int:
        self.caveats.record_dependent_branch()  # a lookup that misses never calls `__eq__`
        return float.__hash__(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        operands = [get_placeholder(x) if isinstance(x, Unknown) else x for x in inputs]
        if ufunc.__name__ not in _FINITENESS_TESTS:
            self.caveats.record_conversion(ValueKind.NUMBER)
        return getattr(ufunc, method)(*operands, **kwargs)


def create_unknown_type(caveats: CaveatCollector) -> type[Unknown]:
    """Return a subclass whose instances report to `caveats`.

    It is no constructor argument, because code such as `statistics.mean` calls `type(x)(value)`.
    """
    float_type: type[Unknown] = type("Unknown", (Unknown,), {"__slots__": (), "caveats": caveats})
    float_type.float_type = float_type
    float_type.integer_type = type("UnknownInteger", (float_type,), {"__slots__": ()})
    return float_type


def get_placeholder(number: float) -> float:
    """Return `number` as an exact `float`, without recording a use."""
    return float.__float__(number) if isinstance(number, float) else number


def _make_arithmetic_method(name: str) -> Callable[..., Any]:
    def method(self: Unknown, *other: object) -> Any:
        result = getattr(float, name)(self, *other)
        if not isinstance(result, float):
            return result
        is_integer = all(isinstance(x, (int, self.integer_type)) for x in (self, *other))
        result_type = self.integer_type if is_integer and "truediv" not in name else self.float_type
        return result_type(result)

    return method


def _make_comparison_method(name: str) -> Callable[..., Any]:
    def method(self: Unknown, other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        self.caveats.record_dependent_branch()
        if name in ("__eq__", "__ne__") and not hasattr(self, "assumed_value"):
            # A token is never the one that ends decoding, but `vocabulary[token]` finds its key.
            caller = sys._getframe(1)
            if caller.f_code.co_code[caller.f_lasti] in _COMPARISON_OPCODES:
                return (self is other) == (name == "__eq__")
        value = getattr(self, "assumed_value", get_placeholder(self))
        return getattr(operator, name)(value, get_placeholder(other))

    return method


def _make_integer_method(name: str) -> Callable[..., Any]:
    def method(self: Unknown) -> Any:
        self.caveats.record_dependent_branch(UNKNOWN_READ)
        return getattr(float, name)(self)

    return method


def _make_conversion_method(name: str) -> Callable[..., Any]:
    def method(self: Unknown) -> Any:
        self.caveats.record_conversion(ValueKind.NUMBER)
        return getattr(float, name)(self)

    return method


for _name in "add sub mul truediv floordiv mod pow".split():
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Unknown, _method, _make_arithmetic_method(_method))
for _make, _names in (
    (_make_arithmetic_method, "neg pos abs"),
    (_make_comparison_method, "lt le gt ge eq ne"),
    (_make_integer_method, "int floor ceil trunc"),
):
    for _name in _names.split():
        setattr(Unknown, f"__{_name}__", _make(f"__{_name}__"))
for _name in ("as_integer_ratio", "is_integer", "hex"):
    setattr(Unknown, _name, _make_conversion_method(_name))


def create_unknown_like(unknown_type: type[Unknown], result: object, assumed: Any) -> object:
    """Replace each number in the `result` of `item` or `tolist`. `assumed` has its structure."""
    if isinstance(result, list):
        pairs = zip(result, assumed or [None] * len(result), strict=False)
        return [create_unknown_like(unknown_type, *pair) for pair in pairs]
    number = unknown_type.integer_type(1) if isinstance(result, int) else unknown_type(1)
    if assumed is not None:
        number.assumed_value = assumed
    return number


def restore_integers(argument: Any) -> Any:
    """Replace each unknown integer in nested lists and tuples with an `int`."""
    if type(argument) in (list, tuple):
        return type(argument)(map(restore_integers, argument))
    is_integer = isinstance(argument, Unknown) and type(argument) is argument.integer_type
    return int(get_placeholder(argument)) if is_integer else argument


class MathFunction:
    """Wraps a function of `math`, which reads a subclass of `float` without calling any method.

    It is a class because a function would become a method when stored as a class attribute.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], unknown_type: type[Unknown]) -> None:
        self._function, self._unknown_type = function, unknown_type
        self._unknown_types = {unknown_type, unknown_type.integer_type}
        self._takes_iterables = function.__name__ in ("fsum", "dist", "sumprod")
        update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands = args
        if self._takes_iterables:
            args = tuple(map(tuple, args))
            operands = sum(args, ())
        result = self._function(*args, **kwargs)
        if self._unknown_types.isdisjoint(map(type, operands)):
            return result
        if isinstance(result, float):
            return self._unknown_type(get_placeholder(result))
        self._unknown_type.caveats.record_conversion(ValueKind.NUMBER)
        return result

    def __reduce__(self) -> str:
        return self._function.__name__

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)


@contextmanager
def track_through_math(unknown_type: type[Unknown]) -> Iterator[None]:
    """Make the functions of `math` return an `Unknown` for an `Unknown` argument."""
    with ExitStack() as stack:
        for name, function in list(vars(math).items()):
            if callable(function) and not name.startswith("_") and name not in _UNWRAPPED_MATH:
                wrapper = MathFunction(function, unknown_type)
                torch_internals.alias_script_builtin(function, wrapper)
                for module in (math, statistics):  # `statistics` has imported them by name
                    if getattr(module, name, None) is function:
                        stack.enter_context(replace_attribute(module, name, wrapper))
        yield

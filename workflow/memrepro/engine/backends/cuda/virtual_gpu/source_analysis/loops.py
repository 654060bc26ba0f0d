"""Detects a loop that cannot end because it waits on an unknown value.

Each test of an unknown value has the same result on the virtual GPU. So a loop whose every exit
condition tests one never ends, while a loop with any other exit condition probably does.
"""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.instrumentation.monitoring import acquire_tool_id
from memrepro.engine.instrumentation.user_code import get_user_filename

from . import syntax
from .syntax import Loop, find_function, find_loops, get_name

MAX_WAITING_TESTS = 200
"""For a loop whose every exit condition tests an unknown value."""
MAX_TESTS = 100_000
"""Within one step, for a loop that also has another exit condition."""
# Files on the stack are parsed only after this many tests, which most workloads never reach.
_MIN_TESTS = 20
_INFINITE_ITERATORS = {"count", "cycle"}
_SCALAR_CALLS = {"abs", "all", "any", "bool", "float", "max", "min"}


@dataclass
class _Execution:
    """One run of a loop, from its entry to its exit."""

    unknown_conditions: set[ast.AST] = field(default_factory=set)
    test_counts: Counter[ast.AST] = field(default_factory=Counter)
    waiting_counts: Counter[ast.AST] = field(default_factory=Counter)


class LoopMonitor:
    def __init__(self) -> None:
        self.spans_steps = False
        """Whether a loop may wait across steps, because no step count ends the run."""
        self._test_count = 0
        self._executions: dict[int, dict[Loop, _Execution]] = {}
        """By the `id` of the loop's code object."""

    def record_test(self) -> tuple[str, int] | None:
        """Count a test of an unknown value. Return an endless loop's location and test count."""
        self._test_count += 1
        if self._test_count < _MIN_TESTS:
            return None
        is_innermost, is_decisive = True, True
        for frame in syntax.iter_callers():
            for loop, node, conditions in _find_enclosing_loops(frame):
                is_counted = conditions or (is_innermost and _is_unbounded(loop))
                is_innermost = False
                unknown = conditions if is_decisive else set()
                if is_counted and (count := self._count_test(frame.f_code, loop, node, unknown)):
                    filename = frame.f_code.co_filename
                    return f"{get_user_filename(filename) or filename}:{loop.lineno}", count
            is_decisive = is_decisive and not _has_other_comparison(frame)
        return None

    def record_known_condition(self) -> None:
        """A known flag was combined with an unknown one, as in `finished | (length >= limit)`."""
        for execution in self._list_executions():
            execution.waiting_counts.clear()

    def end_step(self) -> None:
        for execution in self._list_executions():
            execution.test_counts.clear()
            if not self.spans_steps:
                execution.waiting_counts.clear()

    def _list_executions(self) -> list[_Execution]:
        return [run for runs in list(self._executions.values()) for run in list(runs.values())]

    def _count_test(
        self, code: CodeType, loop: Loop, node: ast.AST, conditions: set[ast.AST]
    ) -> int | None:
        """Return the number of tests at `node` if it has reached its limit."""
        if id(code) not in self._executions:
            self._monitor_exits(code)
        execution = self._executions[id(code)].setdefault(loop, _Execution())
        execution.unknown_conditions |= conditions
        execution.test_counts[node] += 1
        is_waiting = execution.unknown_conditions >= _get_exit_conditions(loop).keys()
        if conditions and is_waiting and _is_unbounded(loop):
            execution.waiting_counts[node] += 1
            if execution.waiting_counts[node] >= MAX_WAITING_TESTS:
                return MAX_WAITING_TESTS
        return MAX_TESTS if execution.test_counts[node] >= MAX_TESTS else None

    def _monitor_exits(self, code: CodeType) -> None:
        """A loop's counts restart when `code` is called again or runs a line outside the loop."""
        events = sys.monitoring.events
        if not self._executions:
            self._tool_id = acquire_tool_id(
                {events.LINE: self._handle_line, events.PY_START: self._handle_start}
            )
        self._executions[id(code)] = {}
        sys.monitoring.set_local_events(self._tool_id, code, events.LINE | events.PY_START)

    def _handle_start(self, code: CodeType, _: int) -> None:
        self._executions[id(code)].clear()

    def _handle_line(self, code: CodeType, line: int) -> None:
        executions = self._executions[id(code)]
        for loop in list(executions):
            if not loop.lineno <= line <= (loop.end_lineno or line):
                executions.pop(loop, None)


@syntax.cache_by_instruction
def _find_enclosing_loops(frame: FrameType) -> list[tuple[Loop, ast.AST, set[ast.AST]]]:
    """Return each loop, the current expression, and the exit conditions that it computes."""
    if frame.f_code.co_name == "<genexpr>" or frame.f_code.co_filename.startswith(ENGINE_PREFIX):
        return []
    if (node := syntax.find_expression(frame)) is None:
        return []
    path = {node, *syntax.iter_ancestors(node)}
    return [
        (loop, node, {test for test, inputs in _get_exit_conditions(loop).items() if inputs & path})
        for loop in find_loops(node)
    ]


@syntax.cache_by_instruction
def _has_other_comparison(frame: FrameType) -> bool:
    """Return whether the function may also decide by a counter, as `is_done(token, length)` may."""
    if (node := syntax.find_expression(frame)) is None or not (function := find_function(node)):
        return False
    path = {node, *syntax.iter_ancestors(node)}
    comparisons = (other for other in ast.walk(function) if isinstance(other, ast.Compare))
    return any(
        other not in path and not isinstance(other.ops[0], ast.Is | ast.IsNot)
        for other in comparisons
    )


@cache
def _is_unbounded(loop: Loop) -> bool:
    if isinstance(loop, ast.While):
        return True
    calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    names = set(map(get_name, calls))
    return bool(names & _INFINITE_ITERATORS) and not names & {"range", "islice", "zip"}


@cache
def _get_exit_conditions(loop: Loop) -> dict[ast.AST, set[ast.AST]]:
    """Map each condition that can end `loop` to the expressions in `loop` that compute it."""
    exits: list[list[ast.expr]] = [[loop.test]] if isinstance(loop, ast.While) else []
    for node in ast.walk(loop):
        is_return = isinstance(node, ast.Return) and find_function(node) is find_function(loop)
        if is_return or (isinstance(node, ast.Break) and find_loops(node)[0] is loop):
            exits.append(_find_guards(node, loop))
    conditions: dict[ast.AST, set[ast.AST]] = {}
    for tests in exits:
        is_header = tests == [getattr(loop, "test", None)]
        for test in tests[:1]:
            for operand in _split_alternatives(test, exit_value=not is_header):
                conditions[operand] = {*tests[1:], *_find_inputs(operand, loop, set())}
    return conditions


def _find_guards(node: ast.AST, loop: Loop) -> list[ast.expr]:
    """Return the tests of the `if` statements between `node` and `loop`, innermost first."""
    ancestors = list(syntax.iter_ancestors(node))
    return [outer.test for outer in ancestors[: ancestors.index(loop)] if isinstance(outer, ast.If)]


def _split_alternatives(test: ast.expr, exit_value: bool) -> Iterator[ast.expr]:
    """Yield the operands of `test` of which each suffices to give it `exit_value`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _split_alternatives(test.operand, not exit_value)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or) == exit_value:
        for operand in test.values:
            yield from _split_alternatives(operand, exit_value)
    elif not isinstance(test, ast.Constant):
        yield test


def _find_inputs(expression: ast.expr, loop: Loop, visited: set[str]) -> set[ast.AST]:
    """Return `expression` and those that assign its variables in `loop`, if they alone do."""
    names = set(_iter_scalar_names(expression))
    inputs: set[ast.AST] = {expression}
    for name in names - visited:
        sources: list[ast.expr] = []
        for node in ast.walk(loop):
            if isinstance(node, ast.Assign) and name in map(get_name, node.targets):
                is_flag = isinstance(node.value, ast.Constant)
                for source in _find_guards(node, loop)[:1] if is_flag else [node.value]:
                    sources += _split_alternatives(source, exit_value=True)
        if len(sources) == 1:
            inputs |= _find_inputs(sources[0], loop, visited | names)
    return inputs


def _iter_scalar_names(node: ast.AST) -> Iterator[str]:
    """Yield the variables whose values decide `node`. `len(tokens)` has none."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield get_name(node)
    elif isinstance(node, ast.Call):
        operands = node.args if get_name(node) in _SCALAR_CALLS else _inline_getter(node)
        for operand in operands:
            yield from _iter_scalar_names(operand)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _iter_scalar_names(child)


def _inline_getter(call: ast.Call) -> list[ast.expr]:
    """Return the expression of a same-file function that only returns one flag."""
    *_, module = syntax.iter_ancestors(call)
    for node in ast.walk(module):
        match node:
            case ast.FunctionDef(body=[ast.Return(ast.expr() as value)]):
                operands = list(_split_alternatives(value, exit_value=True))
                is_flag = len(operands) == 1 and isinstance(operands[0], ast.Attribute)
                if node.name == get_name(call) and is_flag:
                    return operands
    return []

"""Locates the user's statement or call that is running, so that an edit can name its line."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.instrumentation.user_code import get_user_filename

# Between a constructor's caller and its hook there are only frames of these names, and memrepro's.
_CONSTRUCTOR_FRAMES = ("__init__", "__new__", "__post_init__", "wrapper")


@cache
def parse_source(filename: str) -> tuple[str, ast.Module]:
    """Both are empty if the source is unavailable, as for a function from a notebook."""
    source = "".join(linecache.getlines(filename))
    return source, ast.parse(source)


def iter_frames() -> Iterator[FrameType]:
    """Yield the frames outside memrepro's engine, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(ENGINE_PREFIX):
            yield frame
        frame = frame.f_back


class CallSite:
    """The instruction that a frame of user code is executing."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._filename = get_user_filename(frame.f_code.co_filename)
        self._source, tree = parse_source(frame.f_code.co_filename)
        span = inspect.getframeinfo(frame, context=0).positions
        assert span
        start, end = (span.lineno, span.col_offset or 0), (span.end_lineno, span.end_col_offset)
        self._nodes = [  # outermost first
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.stmt | ast.Call)
            and (node.lineno, node.col_offset) <= start
            and (node.end_lineno, node.end_col_offset) >= (end if end[1] else start)
        ]
        self._tree = tree

    @property
    def call(self) -> ast.Call | None:
        return next((node for node in self._nodes[-1:] if isinstance(node, ast.Call)), None)

    @property
    def statement(self) -> ast.stmt | None:
        """The innermost statement before which lines can be inserted."""
        lines = self._source.split("\n")
        for node in reversed(self._nodes):
            line = lines[node.lineno - 1]
            starts_line = node.col_offset == len(line) - len(line.lstrip())
            if isinstance(node, ast.stmt) and starts_line and not line.lstrip().startswith("elif "):
                return node
        return None

    def find_binding(self, name: str) -> ast.stmt | None:
        """The last statement that assigns the variable `name` and precedes this instruction."""
        for parent in (*reversed(self._nodes), self._tree):
            for _, body in ast.iter_fields(parent):
                for index, node in enumerate(body if isinstance(body, list) else ()):
                    if isinstance(node, ast.stmt) and node in self._nodes:
                        for sibling in reversed(body[:index]):
                            if _assigns_name(sibling, name):
                                return sibling  # type: ignore[no-any-return]
        return None

    def get_text(self, node: ast.AST) -> str:
        return ast.get_source_segment(self._source, node) or ""

    def format_start(self, node: ast.stmt | ast.expr | None) -> str:
        return f"{self._filename}:{node.lineno if node else self.frame.f_lineno}"

    def format_end(self, node: ast.stmt) -> str:
        return f"{self._filename}:{node.end_lineno}"


def _assigns_name(statement: ast.stmt, name: str) -> bool:
    return not isinstance(statement, ast.FunctionDef | ast.ClassDef) and any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        for node in ast.walk(statement)
    )


def list_call_sites(include_expressions: bool = False) -> list[CallSite]:
    """One for each frame of user code, innermost first. An expression can hold no statement."""
    return [
        CallSite(frame)
        for frame in iter_frames()
        if get_user_filename(frame.f_code.co_filename)
        and (include_expressions or frame.f_code.co_name not in ("<lambda>", "<genexpr>"))
    ]


def find_constructor_site() -> CallSite | None:
    """The user's call of the constructor that is running; None if a library called it."""
    for frame in iter_frames():
        if get_user_filename(frame.f_code.co_filename) and frame.f_code.co_name != "__post_init__":
            return CallSite(frame)
        if frame.f_code.co_name not in _CONSTRUCTOR_FRAMES:
            break
    return None


@dataclass
class ConstructorCall:
    """An intercepted call, whose `keywords` a change may modify."""

    cls: type
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    site: CallSite | None = field(default_factory=find_constructor_site)
    """None if a library made the call."""
    result: object = None
    """If set, the caller gets this instead of an instance of `cls`."""

"""Decides from the bytecode whether a running script may still start to train.

An evaluation before training must not be taken for the script's steps. The analysis matches names
only, so it errs toward True.
"""

import dis
import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType

from memrepro.common.files import ENGINE_PREFIX
from memrepro.engine.instrumentation.user_code import get_user_filename

_TRAINING_NAME = re.compile(r"backward|fit|train|optim|.*[oO]ptimi[sz]er.*|.*Trainer|AdamW?|SGD")
_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")


def may_train_later(positions: Iterable[tuple[CodeType, int]]) -> bool:
    """Return whether the code after `positions`, or a user function in it, names a training API.

    Each of `positions` is a frame's code and the offset of its current instruction.
    """
    pending: list[str | CodeType] = []
    for code, offset in positions:
        if not code.co_filename.startswith(ENGINE_PREFIX):
            pending += _list_reachable_operands(code, offset)
    user_functions, visited = _index_user_functions(), set()
    while pending:
        if (operand := pending.pop()) in visited:
            continue
        visited.add(operand)
        if isinstance(operand, CodeType):
            pending += _list_reachable_operands(operand, 0)
        elif _TRAINING_NAME.fullmatch(operand):
            return True
        else:
            pending += user_functions[operand]
    return False


@cache
def _list_reachable_operands(code: CodeType, start_offset: int) -> list[str | CodeType]:
    """List the names and nested code that `code` can reach from `start_offset` without raising."""
    instructions = {instruction.offset: instruction for instruction in dis.get_instructions(code)}
    next_offsets = dict(pairwise(instructions))
    # `f_lasti` may point into the inline cache that follows an instruction.
    pending = [max(offset for offset in instructions if offset <= start_offset)]
    operands: list[str | CodeType] = []
    while pending:
        if not (instruction := instructions.pop(pending.pop(), None)):
            continue
        if instruction.opcode in dis.hasname or isinstance(instruction.argval, CodeType):
            operands.append(instruction.argval)
        if instruction.opcode in dis.hasjrel:
            pending.append(instruction.argval)
        if not instruction.opname.startswith(_NO_FALL_THROUGH):
            pending.append(next_offsets.get(instruction.offset, -1))
    return operands


def _index_user_functions() -> dict[str, list[CodeType]]:
    """Map each name to the user functions that a call by that name may run."""
    functions = defaultdict(list)
    for code in _iter_user_code():
        *scopes, name = code.co_qualname.split(".")
        functions[scopes[-1] if name == "__init__" and scopes else name].append(code)
    return functions


def _iter_user_code() -> Iterator[CodeType]:
    for obj in gc.get_objects():
        if type(obj) is FunctionType and get_user_filename(obj.__code__.co_filename):
            yield obj.__code__

"""Derives from an allocation's Python stack which library function made it, and for what."""

import linecache
import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from types import FrameType

from memrepro.engine.instrumentation.user_code import (
    INSTALL_DIRECTORIES,
    find_user_line,
    get_library_filename,
    get_user_filename,
)
from memrepro.schema.peak import Subcategory
from memrepro.trace.events import Frame, Origin

# The files of a framework's own loop: transformers', TRL's and Lightning's.
_LOOP_FILE = re.compile(r"(^|[/_])trainer(_seq2seq)?\.py$|lightning(/pytorch)?/loops/")
# Patterns of `file:function`. The innermost frame that matches one decides.
_SUBCATEGORY_PATTERNS: dict[Subcategory, str] = {
    "inputs": r"/torch/distributed/utils\.py:_recursive_to$",
    "logits": r"/torch/nn/functional\.py:(\w*cross_entropy\w*|\w+_loss|log_softmax|kl_div)$"
    r"|/transformers/(loss/|trainer_pt_utils\.py:nested_concat$)"
    r"|/accelerate/utils/operations\.py:convert_to_fp32$",
    "kv_cache": r"/transformers/cache_utils\.py:",
    "ddp_buckets": r"/torch/nn/parallel/distributed\.py:(_ddp_init_helper|_pre_forward)$",
    "gathered_weights": r"/torch/distributed/fsdp/.*:(\w*all_gather\w*|_?unshard)$",
    "recomputation": r"/torch/utils/checkpoint\.py:(recompute_fn|backward)$",
}
_SUBCATEGORY_REGEXES = {name: re.compile(text) for name, text in _SUBCATEGORY_PATTERNS.items()}
_TOP_LEVEL_DEFINITION = re.compile(r"(class|def) (\w+)")


def list_frames(frames: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """Convert the result of `traceback.walk_stack` or `traceback.walk_tb`."""
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


def find_origin(frames: Sequence[Frame]) -> Origin:
    """`frames` are innermost first."""
    called_frames = takewhile(lambda frame: not get_user_filename(frame[0]), frames)
    # What a backward pass allocates is unrelated to the code that started it.
    pass_frames = takewhile(lambda frame: frame[2] != "_engine_run_backward", frames)
    subcategories = (_match_subcategory(filename, name) for filename, _, name in pass_frames)
    subcategory, line = (
        next(filter(None, subcategories), None),
        find_user_line(f[:2] for f in frames),
    )
    return Origin(_describe_library_call(called_frames), subcategory, line)


@cache
def _match_subcategory(filename: str, function_name: str) -> Subcategory | None:
    location, patterns = f"{filename}:{function_name}", _SUBCATEGORY_REGEXES.items()
    return next((name for name, pattern in patterns if pattern.search(location)), None)


def _describe_library_call(frames: Iterable[Frame]) -> str | None:
    """Name the innermost function outside torch, after the framework's function that called it."""
    library_frames = [frame for frame in frames if _is_third_party(frame[0]) and frame[2][0] != "<"]
    if not library_frames:
        return None
    loop_frame = next((frame for frame in library_frames if _LOOP_FILE.search(frame[0])), None)
    named_frames = dict.fromkeys(filter(None, [loop_frame, library_frames[0]]))
    return " > ".join(_get_qualified_name(*frame) for frame in named_frames)


@cache
def _is_third_party(filename: str) -> bool:
    """torch and NumPy allocate on behalf of any caller, so their functions identify nothing."""
    name = get_library_filename(filename, INSTALL_DIRECTORIES[:-1])  # without the standard library
    return name is not None and name.partition("/")[0] not in ("torch", "numpy", "memrepro")


@cache
def _get_qualified_name(filename: str, line_number: int, function_name: str) -> str:
    """The allocators' stacks lack class names, so this reads the source file."""
    for line in reversed(linecache.getlines(filename)[:line_number]):
        if match := _TOP_LEVEL_DEFINITION.match(line):
            return function_name if match[2] == function_name else f"{match[2]}.{function_name}"
    return function_name

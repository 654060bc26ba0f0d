"""Distinguishes library imports from imports of user code, which may do anything at top level."""

import ast
import dis
import gc
import importlib._bootstrap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

from memrepro.engine.compat import native
from memrepro.engine.compat.patches import wrap_attribute
from memrepro.engine.instrumentation import resource_limits
from memrepro.engine.instrumentation.user_code import get_user_filename

library_import_contexts: list[Callable[[], AbstractContextManager[Any]]] = []
"""Each is entered for the duration of a library's import, in the importing thread."""
_pending_callbacks: list[tuple[str, Callable[[], None]]] = []
_module_patches: dict[str, list[Callable[[Any], None]]] = {}
_precompiled_code: dict[tuple[str, bytes], CodeType] = {}
_thread_state = threading.local()


def precompile_source(path: str, source: bytes, tree: ast.Module) -> None:
    """Compile `tree` in the worker. Scenarios ignore .pyc files, but use it if `source` matches."""
    _precompiled_code[path, source] = compile(tree, path, "exec", dont_inherit=True)


def compile_source(path: str, source: bytes) -> CodeType:
    return _precompiled_code.get((path, source)) or compile(source, path, "exec", dont_inherit=True)


def discard_precompiled_code() -> None:
    _precompiled_code.clear()


def call_when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` now, or as soon as the workload has imported the library `name`."""
    if name in sys.modules:
        callback()
    else:
        _pending_callbacks.append((name, callback))


def patch_on_import(name: str, patch: Callable[[Any], None]) -> None:
    """Pass the module `name` to `patch` before any importer, even another library, can use it."""
    if module := sys.modules.get(name):
        patch(module)
    else:
        _module_patches.setdefault(name, []).append(patch)


def is_importing_library() -> bool:
    return getattr(_thread_state, "is_importing", False)


def install_import_hooks() -> None:
    wrap_attribute(SourceFileLoader, "source_to_code", _wrap_source_to_code)
    wrap_attribute(importlib._bootstrap, "_load_unlocked", lambda load: partial(_load_module, load))


def _wrap_source_to_code(original: Callable[..., CodeType]) -> Callable[..., CodeType]:
    def source_to_code(loader: object, data: Any, path: Any, *args: Any, **kwargs: Any) -> CodeType:
        code = type(data) is bytes and not kwargs and _precompiled_code.get((path, data))
        return code or original(loader, data, path, *args, **kwargs)

    return source_to_code


def _load_module(load: Callable[[ModuleSpec], ModuleType], spec: ModuleSpec) -> ModuleType:
    if not spec.origin or (spec.has_location and get_user_filename(spec.origin)):
        return load(spec)
    if is_importing_library():
        return _apply_patch(spec.name, load(spec))
    with exclude_library_import(_is_top_level_import(sys._getframe(1))):
        module = _apply_patch(spec.name, native.call_unprofiled(load, spec))
    callbacks = [callback for name, callback in _pending_callbacks if name in sys.modules]
    _pending_callbacks[:] = [entry for entry in _pending_callbacks if entry[0] not in sys.modules]
    for callback in callbacks:
        callback()
    return module


def _apply_patch(name: str, module: ModuleType) -> ModuleType:
    for patch in _module_patches.get(name, ()):
        patch(module)
    return module


def _is_top_level_import(frame: FrameType | None) -> bool:
    """Whether the innermost user frame from `frame` is at an import statement in a module body."""
    while frame and not get_user_filename(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "<module>":
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("IMPORT_")


@contextmanager
def exclude_library_import(is_top_level: bool = False) -> Iterator[None]:
    """Exclude a library's initialization from the workload's memory.

    With `is_top_level`, its objects are also frozen, so later collections and scans skip them.
    """
    _thread_state.is_importing = True
    try:
        with ExitStack() as stack:
            if is_top_level:
                gc.collect()
                stack.callback(gc.freeze)
            stack.enter_context(resource_limits.exclude_overhead(is_import=True))
            for create_context in library_import_contexts:
                stack.enter_context(create_context())
            yield
    finally:
        _thread_state.is_importing = False

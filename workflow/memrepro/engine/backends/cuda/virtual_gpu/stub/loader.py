"""Loads the CUDA stub before torch, and binds each exported call to its implementation."""

import ctypes
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import POINTER, Structure, c_char_p, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

from memrepro.engine.compat.patches import wrap_attribute
from memrepro.errors import UserError

from . import calls

_ERROR_NOT_SUPPORTED = 801
_MAX_ARGUMENTS = 20  # as in stub.c
_Callback = ctypes.CFUNCTYPE(c_uint64, POINTER(c_uint64))
_NVIDIA_PREFIXES = ("libcu", "libnccl", "libnvrtc", "libnvshmem")


class _Output(Structure):
    _fields_ = (("argument_index", c_uint64), ("size_bytes", c_uint64), ("data", c_char_p))


class _Call(Structure):
    _fields_ = (
        ("callback", c_void_p),
        ("result", c_uint64),
        ("output_count", c_uint64),
        ("outputs", POINTER(_Output)),
    )


class _DlInfo(Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("start", c_void_p))


class CudaStub:
    def __init__(self) -> None:
        self.report_unsupported: Callable[[str], None] = lambda _: None
        """Receives the description of each call that the stub cannot handle."""
        self._shared_objects: dict[str, ctypes.CDLL] = {}
        self._calls: dict[str, _Call] = {}
        self._handler_names: dict[str, str] = {}
        self._retained: list[object] = []  # everything that C holds a pointer to

    def load_libraries(
        self, directory: Path, exports: dict[str, dict[str, calls.Implementation]]
    ) -> None:
        """Load each soname in `exports` from `directory`, ahead of NVIDIA's libraries."""
        if "torch" in sys.modules:
            raise UserError("the virtual GPU needs a worker that has not yet imported torch.")
        for soname, implementations in exports.items():
            shared_object = ctypes.CDLL(str(directory / soname), mode=ctypes.RTLD_GLOBAL)
            self._shared_objects[soname] = shared_object
            for name, implementation in implementations.items():
                self._calls[name] = _Call.in_dll(shared_object, f"memrepro_{name}")
                if isinstance(implementation, calls.Constant):
                    self.set_constant(name, implementation)
                    continue
                self._calls[name].callback = self._create_unsupported_callback(name)
                if implementation:
                    self._handler_names[name] = implementation.name
        wrap_attribute(ctypes.CDLL, "__getitem__", self._prefer_stub_symbols)

    def set_constant(self, name: str, constant: calls.Constant) -> None:
        outputs = [_Output(i, len(data or b""), data) for i, data in constant.outputs.items()]
        self._retained.append(array := (_Output * len(outputs))(*outputs))
        call, result = self._calls[name], constant.result
        call.outputs, call.output_count, call.callback = array, len(outputs), None
        call.result = result if isinstance(result, int) else self.allocate_string(result)

    def bind_handlers(self, *owners: object) -> None:
        """Bind the exported functions or methods of `owners`, replacing any earlier binding."""
        for owner in owners:
            for name, handler_name in self._handler_names.items():
                if handler := getattr(owner, handler_name, None):
                    self._calls[name].callback = self.create_callback(name, handler)

    def create_callback(self, name: str, handler: Callable[..., int | None]) -> int:
        """Return the address of a C function that passes an array of arguments to `handler`."""
        parameters = inspect.signature(handler).parameters.values()
        is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        argument_count = _MAX_ARGUMENTS if is_variadic else len(parameters)

        def call_handler(arguments: Any) -> int:
            try:
                return handler(*arguments[:argument_count]) or 0
            except Exception as error:  # ctypes would print it and return with the outputs unset
                self.report_unsupported(f"{name} ({error})")
                return _ERROR_NOT_SUPPORTED

        self._retained.append(callback := _Callback(call_handler))
        return ctypes.cast(callback, c_void_p).value or 0

    def get_variable(self, name: str) -> c_uint64:
        return c_uint64.in_dll(self._shared_objects[calls.DRIVER_LIBRARY], f"memrepro_{name}")

    def get_function_address(self, name: str) -> int:
        """Return the address of the export `name`, or of a function that skips the scenario."""
        if function := getattr(self._shared_objects[calls.DRIVER_LIBRARY], name, None):
            return ctypes.cast(function, c_void_p).value or 0
        return self._create_unsupported_callback(name)

    def allocate_string(self, text: bytes) -> int:
        self._retained.append(buffer := ctypes.create_string_buffer(text))
        return ctypes.addressof(buffer)

    def _create_unsupported_callback(self, name: str) -> int:
        return self.create_callback(name, partial(self._reject_call, name))

    def _reject_call(self, name: str) -> int:
        entry_point = _find_nvidia_entry_point() or name
        # NVRTC and cuDNN's heuristics probe for a driver, and work without one.
        if not any(part in entry_point for part in ("nvrtc", "cudnnBackend", "libcudnn_graph")):
            self.report_unsupported(entry_point)
        return _ERROR_NOT_SUPPORTED

    def _prefer_stub_symbols(self, find_symbol: Callable[..., Any]) -> Callable[..., Any]:
        """Code that opens libcudart by name with ctypes would otherwise get the real functions."""

        def find_stub_symbol(shared_object: ctypes.CDLL, name: str) -> Any:
            try:
                return find_symbol(self._shared_objects[calls.DRIVER_LIBRARY], name)
            except AttributeError:
                if name.startswith("nvml") and name not in self._calls:  # the stub shadows NVML
                    return ctypes.CFUNCTYPE(ctypes.c_int)(self._create_unsupported_callback(name))
                return find_symbol(shared_object, name)

        return find_stub_symbol


STUB = CudaStub()
"""The only instance, because the dynamic linker's symbol table is process-wide."""


def is_loaded() -> bool:
    """Return whether the stub is in this process, through `load_libraries` or `LD_PRELOAD`."""
    try:
        driver = ctypes.CDLL(calls.DRIVER_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return hasattr(driver, "memrepro_limit_bytes")


def find_library_path(function: Any) -> Path:
    """Return the shared library that defines the ctypes `function`."""
    ctypes.CDLL(None).dladdr(function, ctypes.byref(symbol := _DlInfo()))
    return Path(os.fsdecode(symbol.file))


@cache
def _resolve_address(address: int) -> tuple[str, str]:
    """`dladdr` searches a library's symbols linearly, which takes milliseconds for torch."""
    if not ctypes.CDLL(None).dladdr(c_void_p(address), ctypes.byref(symbol := _DlInfo())):
        return "", ""
    return Path(os.fsdecode(symbol.file)).name, (symbol.name or b"").decode()


def walk_native_stack() -> Iterator[tuple[str, str]]:
    """Yield the library's file name and the symbol, if exported, of each C frame from outermost."""
    frames = (c_void_p * 64)()
    return map(_resolve_address, frames[: ctypes.CDLL(None).backtrace(frames, len(frames))][::-1])


def _find_nvidia_entry_point() -> str | None:
    """Return the outermost function on the C stack that is in a real NVIDIA library."""
    for filename, symbol in walk_native_stack():
        if filename != calls.DRIVER_LIBRARY and filename.startswith(_NVIDIA_PREFIXES):
            return symbol or f"a function of {filename}"
    return None

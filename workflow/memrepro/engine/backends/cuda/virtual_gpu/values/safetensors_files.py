"""Reads and writes safetensors placeholders, whose unknown tensors take no memory or disk space."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch

from memrepro.engine.compat import torch_internals
from memrepro.engine.compat.patches import intercept_calls
from memrepro.engine.instrumentation.import_hooks import patch_on_import
from memrepro.engine.weights import placeholders

from .shadow_tensors import MAX_FLOAT_BYTES, ShadowTensors
from .storages import exclude_host_allocations

# The worker may have imported these, and with them the functions of safetensors by name.
_IMPORTERS = ("safetensors", "transformers", "accelerate", "peft")


def patch_safetensors(shadows: ShadowTensors) -> None:
    def open_file(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(("framework", "device"), args, strict=False)) | kwargs
        is_torch = options.get("framework") in ("pt", "torch", "pytorch")
        if is_torch and (content := placeholders.read_placeholder(filename)):
            return _PlaceholderFile(*content, options.get("device", "cpu"), shadows)
        return original(filename, *args, **kwargs)

    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        with torch_internals.disable_torch_function():
            is_valid = isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))
            known_names = {
                name for name in tensors if not is_valid or shadows.is_known(tensors[name])
            }
        if len(known_names) == len(tensors):
            return original(tensors, filename, metadata)  # type: ignore[no-any-return]
        original({}, filename, metadata)  # checks its arguments, and starts the phase `saving`
        # As in safetensors, all the tensors are on the host at the same time.
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        entries = {name: placeholders.describe_tensor(on_host[name]) for name in sorted(on_host)}
        values = {
            name: on_host[name].reshape(-1).view(torch.uint8).numpy().tobytes()
            for name in sorted(known_names)
        }
        return placeholders.write_placeholder(Path(filename), entries, metadata or {}, values)

    patch_on_import("safetensors", lambda module: _intercept_all(module, "safe_open", open_file))
    patch_on_import(
        "safetensors.torch", lambda module: _intercept_all(module, "save_file", save_file)
    )


def _intercept_all(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Intercept `owner.name`, also where a library has already imported it under any name."""
    original = getattr(owner, name)
    for module_name in [key for key in sys.modules if key.startswith(_IMPORTERS)]:
        module = sys.modules[module_name]
        for alias, value in list(getattr(module, "__dict__", {}).items()):
            if value is original:
                intercept_calls(module, alias, handler)


class _PlaceholderFile:
    """The interface of `safetensors.safe_open`."""

    def __init__(
        self,
        header: placeholders.Header,
        values: dict[str, bytes],
        device: Any,
        shadows: ShadowTensors,
    ) -> None:
        self._header, self._values, self._shadows = header, values, shadows
        self.device, self._dtypes = device, placeholders.get_torch_dtypes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._header.tensors)

    def offset_keys(self) -> list[str]:
        return list(self._header.tensors)

    def metadata(self) -> dict[str, str] | None:
        return dict(self._header.metadata) or None

    def get_slice(self, name: str) -> "_PlaceholderSlice":
        return _PlaceholderSlice(self, name, self._header.tensors[name])

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.create_host_tensor(name).to(self.device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def create_host_tensor(self, name: str) -> torch.Tensor:
        entry = self._header.tensors[name]
        dtype = self._dtypes[entry.dtype]
        if data := self._values.get(name):
            return torch.frombuffer(bytearray(data), dtype=dtype).reshape(entry.shape)
        # Filling a large float tensor is deferred. Filling an integer one would commit its pages.
        is_filled = dtype.is_floating_point or entry.size_bytes <= MAX_FLOAT_BYTES
        create = torch.zeros if is_filled else torch.empty
        with exclude_host_allocations():  # a real run maps the file
            tensor = create(entry.shape, dtype=dtype, device="cpu")
        with torch_internals.disable_torch_function():
            self._shadows.mark_unknown(tensor)
        return tensor


class _PlaceholderSlice:
    def __init__(self, file: _PlaceholderFile, name: str, entry: placeholders.TensorEntry) -> None:
        self._file, self._name, self._entry = file, name, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file.create_host_tensor(self._name)[index].to(self._file.device)

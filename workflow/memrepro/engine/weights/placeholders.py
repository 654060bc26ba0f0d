"""Placeholders: sparse safetensors files that have each tensor's shape, but not its values."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

LENGTH_BYTES = 8
"""The size of the integer that precedes the header."""
_METADATA_KEY, _MARKER_KEY = "__metadata__", "memrepro_placeholder"
_MARKER = f'{{"{_METADATA_KEY}": {{"{_MARKER_KEY}"'.encode()


class TensorEntry(NamedTuple):
    dtype: str
    """As safetensors names it, such as BF16."""
    shape: list[int]
    size_bytes: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, TensorEntry]
    offsets: dict[str, int]
    """Where each tensor's values start in the file."""
    metadata: dict[str, str]


def parse_header(text: bytes) -> Header:
    items = json.loads(text)
    metadata, tensors, offsets = items.pop(_METADATA_KEY, None) or {}, {}, {}
    for name, item in sorted(items.items(), key=lambda pair: pair[1]["data_offsets"]):
        start, end = item["data_offsets"]
        tensors[name] = TensorEntry(item["dtype"], item["shape"], end - start)
        offsets[name] = LENGTH_BYTES + len(text) + start
    return Header(tensors, offsets, metadata)


def write_placeholder(
    path: Path,
    tensors: Mapping[str, TensorEntry],
    metadata: Mapping[str, str],
    values: Mapping[str, bytes],
) -> None:
    """Only the `tensors` that are in `values` take disk space. The others read as zeros."""
    items: dict[str, Any] = {_METADATA_KEY: {_MARKER_KEY: json.dumps(list(values)), **metadata}}
    end = 0
    for name, entry in tensors.items():
        start, end = end, end + entry.size_bytes
        items[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(items).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    with path.open("wb") as file:
        data_offset = file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for name, data in values.items():
            file.seek(data_offset + items[name]["data_offsets"][0])
            file.write(data)
        file.truncate(data_offset + end)


def read_placeholder(path: str | os.PathLike[str]) -> tuple[Header, dict[str, bytes]] | None:
    """Return the header and the values that are present; None if `path` is no placeholder."""
    with suppress(OSError), Path(path).open("rb") as file:
        start = file.read(LENGTH_BYTES + len(_MARKER))
        if start[LENGTH_BYTES:] == _MARKER:
            file.seek(LENGTH_BYTES)
            header = parse_header(file.read(int.from_bytes(start[:LENGTH_BYTES], "little")))
            return header, {
                name: os.pread(file.fileno(), header.tensors[name].size_bytes, header.offsets[name])
                for name in json.loads(header.metadata.pop(_MARKER_KEY))
            }
    return None


def describe_tensor(tensor: Any) -> TensorEntry:
    names = {dtype: name for name, dtype in get_torch_dtypes().items()}
    return TensorEntry(names[tensor.dtype], list(tensor.shape), tensor.numel() * tensor.itemsize)


def get_torch_dtypes() -> dict[str, Any]:
    import safetensors.torch

    return dict(safetensors.torch._TYPES)

"""Replaces a download of weights from the Hugging Face hub by a placeholder with their header."""

import importlib
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from memrepro.engine.compat.patches import intercept_calls
from memrepro.engine.instrumentation.import_hooks import patch_on_import
from memrepro.engine.weights import placeholders
from memrepro.engine.weights.placeholders import LENGTH_BYTES

# These formats have no header that can be fetched on its own.
_HEADERLESS_WEIGHTS = re.compile(
    r"(^|/)(((diffusion_)?pytorch|tf|(diffusion_)?flax|rust)_model|consolidated)[^/]*"
    r"\.(bin|h5|msgpack|ot|pth)$"
)
# A small integer tensor can hold settings, as bitsandbytes' `quant_state` does in JSON.
_MAX_FETCHED_TENSOR_BYTES = 4096
_FIRST_REQUEST_BYTES, _REQUEST_TIMEOUT_SECONDS, _THREAD_COUNT = 2**17, 60, 8
_PARTIAL_CONTENT = 206


class WeightsNotDownloaded(OSError):
    """The file has no placeholder, so the model's config must describe its tensors."""


class _DownloadReplaced(Exception):
    """Leaves huggingface_hub before it links the file into the cache."""

    def __init__(self, destination: Path, url: str, headers: Mapping[str, str]) -> None:
        self.destination, self.url, self.headers = destination, url, headers


class _Request(threading.local):
    is_weights = False


class HubDownloads:
    def __init__(self, isolate_path: Callable[[Path], bool], report: Callable[[str], None]) -> None:
        """`isolate_path` hides a path from other processes. `report` receives a repository."""
        self._isolate_path, self._report, self._request = isolate_path, report, _Request()
        self.can_use_config = False
        """True while a caller can handle `WeightsNotDownloaded`."""
        patch_on_import("huggingface_hub.file_download", self._patch_file_download)
        patch_on_import("huggingface_hub._snapshot_download", self._patch_snapshot_download)

    def _patch_file_download(self, module: Any) -> None:
        intercept_calls(module, "_download_to_tmp_and_move", self._transfer_file)
        for name in ("_hf_hub_download_to_cache_dir", "_hf_hub_download_to_local_dir"):
            intercept_calls(module, name, self._download_file)

    def _patch_snapshot_download(self, module: Any) -> None:
        intercept_calls(module, "hf_hub_download", self._download_snapshot_file)

    def _download_snapshot_file(self, download: Any, *args: Any, **kwargs: Any) -> Any:
        """Omit weights that can have no placeholder. A snapshot often has several formats."""
        self._request.is_weights = bool(_HEADERLESS_WEIGHTS.search(kwargs.get("filename", "")))
        try:
            return download(*args, **kwargs)
        except WeightsNotDownloaded:
            return None
        finally:
            self._request.is_weights = False

    def _download_file(self, download: Any, **kwargs: Any) -> Any:
        filename, request = kwargs["filename"], self._request
        is_safetensors = filename.endswith(".safetensors")
        is_replaceable = request.is_weights or self.can_use_config
        request.is_weights = kwargs["repo_type"] == "model" and (
            is_safetensors or (is_replaceable and bool(_HEADERLESS_WEIGHTS.search(filename)))
        )
        try:
            return download(**kwargs)
        except _DownloadReplaced as transfer:
            path, url, headers = transfer.destination, transfer.url, transfer.headers
        finally:
            request.is_weights = False
        if "local_dir" not in kwargs:  # `path` is a blob
            ref = path.parents[1] / "refs" / kwargs["revision"]
            commit = ref.read_text() if ref.is_file() else kwargs["revision"]
            path = path.parents[1] / "snapshots" / commit / filename
        if not is_safetensors:
            raise WeightsNotDownloaded(f"a prediction does not download {filename}.")
        header, values = _fetch_header(partial(_fetch_range, url, headers))
        if not self._isolate_path(path):
            raise WeightsNotDownloaded(f"without ptrace, a prediction cannot replace {filename}.")
        placeholders.write_placeholder(path, header.tensors, header.metadata, values)
        self._report(kwargs["repo_id"])
        return str(path)

    def _transfer_file(self, transfer: Any, **kwargs: Any) -> None:
        if self._request.is_weights:
            destination = kwargs["destination_path"]
            raise _DownloadReplaced(destination, kwargs["url_to_download"], kwargs["headers"])
        transfer(**kwargs)


def _fetch_header(
    fetch_range: Callable[[int, int], bytes],
) -> tuple[placeholders.Header, dict[str, bytes]]:
    """Return the header, and the values of the small integer tensors."""
    data = fetch_range(0, _FIRST_REQUEST_BYTES)
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    if end > len(data):
        data += fetch_range(len(data), end - len(data))
    header = placeholders.parse_header(data[LENGTH_BYTES:end])
    sizes = {
        name: entry.size_bytes
        for name, entry in header.tensors.items()
        if "F" not in entry.dtype and 0 < entry.size_bytes <= _MAX_FETCHED_TENSOR_BYTES
    }
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        values = pool.map(lambda name: fetch_range(header.offsets[name], sizes[name]), sizes)
        return header, dict(zip(sizes, values, strict=True))


def _fetch_range(url: str, headers: Mapping[str, str], offset: int, size_bytes: int) -> bytes:
    """The body is streamed, so that a server which ignores `Range` cannot send the whole file."""
    utilities = importlib.import_module("huggingface_hub.utils")
    session = utilities.get_session()
    headers = {**headers, "Range": f"bytes={offset}-{offset + size_bytes - 1}"}
    options = {"headers": headers, "timeout": _REQUEST_TIMEOUT_SECONDS}
    if is_httpx := callable(session.stream):  # huggingface_hub used requests before 1.0
        context = session.stream("GET", url, follow_redirects=True, **options)
    else:
        context = closing(session.get(url, stream=True, **options))
    with context as response:
        utilities.hf_raise_for_status(response)
        if response.status_code != _PARTIAL_CONTENT:
            raise WeightsNotDownloaded("the hub ignored the request for a range of bytes.")
        return bytes(response.read() if is_httpx else response.content)

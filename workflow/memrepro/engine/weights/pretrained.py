"""Gives `from_pretrained` of transformers and diffusers a placeholder where weights are absent."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from memrepro.common.files import PLACEHOLDER_DIRECTORY_PREFIX
from memrepro.engine.compat.patches import intercept_calls
from memrepro.engine.instrumentation.import_hooks import patch_on_import
from memrepro.engine.weights import placeholders
from memrepro.engine.weights.hub_downloads import HubDownloads, WeightsNotDownloaded
from memrepro.errors import UserError
from memrepro.schema.caveat import Caveat
from memrepro.schema.record import RecordFields, WeightSource

_ABSENT_WEIGHTS = re.compile(r"no file named|does not appear to have|couldn't connect")
_LFS_POINTER = b"version https://git-lfs"
_MAX_SHARD_BYTES = 2**31  # Linux refuses a private mapping that exceeds the machine's memory


class AbsentWeights:
    """Patches the libraries for the rest of a prediction's process."""

    def __init__(
        self, isolate_path: Callable[[Path], bool], send_fields: Callable[[RecordFields], None]
    ) -> None:
        self._send_fields = send_fields
        self._sources: dict[str, WeightSource] = {}
        self._hub = HubDownloads(isolate_path, lambda name: self._record_source(name, "headers"))
        patch_on_import("transformers.modeling_utils", self._patch_transformers)
        patch_on_import("diffusers.models.modeling_utils", self._patch_diffusers)

    def _record_source(self, name: object, source: WeightSource) -> None:
        self._sources[str(name)] = source
        self._send_fields({"absent_weights": self._sources.copy()})

    def _patch_transformers(self, module: Any) -> None:
        intercept_calls(module, "_get_resolved_checkpoint_files", self._find_transformers_files)

    def _patch_diffusers(self, module: Any) -> None:
        intercept_calls(module, "_get_model_file", self._find_diffusers_file)
        intercept_calls(module, "_fetch_index_file", _find_complete_index)

    def _find_weights(self, find: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of the library's `find`; None if the weights are absent."""
        self._hub.can_use_config = True
        try:
            return find(*args, **kwargs)
        except OSError as error:
            if not _is_absence(error):
                raise
            return None
        finally:
            self._hub.can_use_config = False

    def _find_transformers_files(self, find: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._find_weights(find, args, kwargs)
        if result and all(map(_has_content, result[0] or ())):
            return result
        if (variables := _get_loader_variables()) is None:
            return find(*args, **kwargs)
        name = variables["pretrained_model_name_or_path"]
        source = _prepare_quantizer(variables["hf_quantizer"], name)
        config = copy.deepcopy(variables["config"])
        model = _build_on_meta(
            variables["cls"], config, *variables["model_args"], **variables["model_kwargs"]
        )
        tensors = _list_tensors(model, getattr(variables["config"], "dtype", None))
        # A checkpoint keeps each expert apart, and loading takes memory to merge them.
        if loading := sys.modules.get("transformers.core_model_loading"):
            with suppress(NotImplementedError):  # a conversion that has no inverse
                tensors = loading.revert_weight_conversion(model, tensors)
        files = _write_shards(tensors, _MAX_SHARD_BYTES)
        self._record_source(Path(name, variables["subfolder"] or ""), source)
        metadata = {
            "all_checkpoint_keys": list(files),
            "weight_map": {key: file.name for key, file in files.items()},
        }
        return sorted(set(map(str, files.values()))), metadata

    def _find_diffusers_file(self, find: Any, *args: Any, **kwargs: Any) -> Any:
        file = self._find_weights(find, args, kwargs)
        if file and _has_content(file):
            return file
        if (variables := _get_loader_variables()) is None:
            return find(*args, **kwargs)
        if not file and variables["allow_pickle"]:  # diffusers would try this format next
            name = re.sub(r"\.safetensors$", ".bin", kwargs["weights_name"])
            file = self._find_weights(find, args, kwargs | {"weights_name": name})
            if file and _has_content(file):
                return file
        name = variables["pretrained_model_name_or_path"]
        source = _prepare_quantizer(variables["hf_quantizer"], name)
        config = copy.deepcopy(variables["config"])
        model = _build_on_meta(variables["cls"].from_config, config, **variables["unused_kwargs"])
        tensors = _list_tensors(model, variables["torch_dtype"])
        self._record_source(Path(name, variables["subfolder"] or ""), source)
        return str(next(iter(_write_shards(tensors, sys.maxsize).values())))


def format_notices(sources: Mapping[str, WeightSource]) -> list[str]:
    return [
        f"No weights were loaded for {name}: the shapes come from its {source}."
        for name, source in sources.items()
    ]


def list_caveats(sources: Mapping[str, WeightSource]) -> list[Caveat]:
    text = "includes quantizing the weights, which a quantized checkpoint does not need"
    caveat = Caveat(kind="quantized on load", direction="too high", text=text)
    return [caveat] * ("quantized config" in sources.values())


def _is_absence(error: BaseException | None) -> bool:
    """The libraries wrap the hub's errors in their own."""
    return error is not None and (
        isinstance(error, WeightsNotDownloaded)
        or bool(_ABSENT_WEIGHTS.search(str(error)))
        or _is_absence(error.__cause__)
    )


def _has_content(file: str | Path) -> bool:
    with suppress(FileNotFoundError), Path(file).open("rb") as stream:
        return stream.read(len(_LFS_POINTER)) != _LFS_POINTER
    return False


def _find_complete_index(find: Any, *args: Any, **kwargs: Any) -> Any:
    """Ignore a local index whose shards are absent."""
    index = find(*args, **kwargs)
    if index and kwargs.get("is_local") and index.is_file():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return index if all(_has_content(index.parent / shard) for shard in shards) else None
    return index


def _get_loader_variables() -> dict[str, Any] | None:
    """The locals of the calling `from_pretrained`, which has resolved the class and its config."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "from_pretrained":
        frame = frame.f_back
    return dict(frame.f_locals) if frame and "hf_quantizer" in frame.f_locals else None


def _prepare_quantizer(quantizer: Any, name: object) -> WeightSource:
    """A config does not describe quantized tensors, so the quantizer must produce them."""
    if quantizer and quantizer.pre_quantized:
        if quantizer.requires_calibration:
            raise UserError(
                f"{name} has no weights, and its config does not give the layout that "
                f"{type(quantizer).__name__} stores. Load it by its name on the hub instead."
            )
        quantizer.pre_quantized = False
        return "quantized config"
    return "config"


def _build_on_meta(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    with torch.device("meta"):
        return build(*args, **kwargs)


def _list_tensors(model: Any, dtype: Any) -> dict[str, Any]:
    """Return what a checkpoint of `model` holds: floats in `dtype`, and tied weights only once."""
    import torch

    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    unique: dict[int, tuple[str, Any]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return {
        name: torch.empty(
            tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype, device="meta"
        )
        for name, tensor in unique.values()
    }


def _write_shards(tensors: Mapping[str, Any], max_shard_bytes: int) -> dict[str, Path]:
    """Write placeholders for `tensors`, and return the file of each."""
    directory = Path(tempfile.mkdtemp(prefix=PLACEHOLDER_DIRECTORY_PREFIX))
    shards: dict[Path, dict[str, placeholders.TensorEntry]] = {}
    offset = 0
    for name, tensor in tensors.items():
        path = directory / f"{offset // max_shard_bytes:05}.safetensors"
        entry = shards.setdefault(path, {})[name] = placeholders.describe_tensor(tensor)
        offset += entry.size_bytes
    for path, entries in shards.items():
        placeholders.write_placeholder(path, entries, {"format": "pt"}, {})
    return {name: path for path, entries in shards.items() for name in entries}

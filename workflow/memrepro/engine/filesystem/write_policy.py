"""Decides which of a scenario's writes reach the real file system, and where its layer is."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from memrepro.common import hub
from memrepro.common.files import get_cache_directory
from memrepro.engine.filesystem.layer import WritePolicy
from memrepro.engine.instrumentation.user_code import KERNEL_CACHE_VARIABLES
from memrepro.schema.scenario import Scenario

_COMPILER_CACHE_VARIABLES = (
    *KERNEL_CACHE_VARIABLES,
    "CUDA_CACHE_PATH",
    "PYTORCH_KERNEL_CACHE_PATH",
)


def redirect_compiler_caches() -> None:
    """Have compilers cache under memrepro's directory, unless a variable names another one."""
    with suppress(OSError):  # with a read-only cache, each scenario compiles into its layer
        for variable in _COMPILER_CACHE_VARIABLES:
            directory = get_cache_directory() / "compilers" / variable.lower()
            directory.mkdir(parents=True, exist_ok=True)
            os.environ.setdefault(variable, str(directory))


def create_policy(scenario: Scenario, is_prediction: bool) -> WritePolicy:
    """A prediction computes meaningless values, so it may write nothing but downloads."""
    if is_prediction:
        return WritePolicy((), (), _get_download_prefixes())
    writable = _to_prefixes(map(Path, scenario.options.writable))
    return WritePolicy(writable, _get_compiler_prefixes(), _get_download_prefixes())


@cache
def _get_download_prefixes() -> tuple[str, ...]:
    return _to_prefixes(hub.list_download_directories())


@cache
def _get_compiler_prefixes() -> tuple[str, ...]:
    return _to_prefixes([get_cache_directory() / "compilers"])


def _to_prefixes(paths: Iterable[Path]) -> tuple[str, ...]:
    return tuple(f"{path.resolve()}/".replace("//", "/") for path in paths)


@cache
def get_layer_parent() -> Path:
    """Return the directory for layers: TMPDIR, or else /tmp or /var/tmp, whichever has more space.

    A layer may hold checkpoints, and /tmp is often a small tmpfs.
    """
    candidates = [tempfile.gettempdir()]
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        candidates.append("/var/tmp")
    return Path(max(candidates, key=lambda path: shutil.disk_usage(path).free >> 30)).resolve()

"""One module for each NVIDIA library. It declares and implements that library's calls.

Names, argument indices and constants are those of NVIDIA's public headers. The host imports this
package to list the stub's exports, so importing it must not import torch or load a library.
"""

import os
from pathlib import Path

from ..stub import calls, loader
from . import (
    cublas,
    cudnn,
    cudnn_graph,
    cudnn_rnn,
    cufft,
    cupti,
    cusolver,
    cusparse,
    driver,
    graphs,
    managed,
    nvml,
    runtime,
)

_MODULES = (
    driver,
    runtime,
    graphs,
    managed,
    cublas,
    cudnn,
    cudnn_graph,
    cudnn_rnn,
    cufft,
    cupti,
    cusolver,
    cusparse,
    nvml,
)


def collect_exports() -> dict[str, dict[str, calls.Implementation]]:
    """Map the soname of each of the stub's files to its calls."""
    exports: dict[str, dict[str, calls.Implementation]] = {}
    for module in _MODULES:
        exports.setdefault(module.library.soname, {}).update(module.library.calls)
    return exports


def load_stub() -> None:
    """Load the stub unless it is loaded, and bind the handlers that are module-level functions."""
    if not loader.is_loaded():
        loader.STUB.load_libraries(Path(os.environ[calls.DIRECTORY_VARIABLE]), collect_exports())
        loader.STUB.bind_handlers(*_MODULES)

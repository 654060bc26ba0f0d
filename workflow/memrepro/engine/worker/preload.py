"""Imports slow libraries once in the worker, so that each scenario's fork inherits them.

They are predicted from the workload's source, because running it would repeat its side effects. If
one is missed, the scenario imports it, and the worker does so before the next scenario.
"""

import ast
import gc
import importlib
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from memrepro.common.files import PACKAGE_DIRECTORY
from memrepro.engine.backends.cpu import cpu_tracer
from memrepro.engine.filesystem.fingerprints import list_module_names
from memrepro.engine.instrumentation import import_hooks
from memrepro.engine.instrumentation.source_roots import SOURCE_ROOTS
from memrepro.engine.worker.environment import collect_package_versions
from memrepro.schema.launch import Launch, find_entry_point

PRELOADABLE_LIBRARIES = ("torch", "torch._dynamo", "autograd")
_MODEL_LIBRARIES = ("transformers", "peft", "accelerate")
_BUILT_ON_TORCH = frozenset(
    """accelerate diffusers lightning peft pytorch_lightning sentence_transformers timm torchaudio
    torchmetrics torchvision transformers""".split()
)
# These parts of torch import its compiler as soon as they are used.
_DYNAMO_USE_PATTERN = re.compile(
    rb"\b(optim|checkpoint|export|func|_dynamo|torch\.compile|DistributedDataParallel|fsdp)\b"
)
# transformers reads its settings on import. These libraries change none; matching code may.
_SETTINGS_SAFE_LIBRARIES = _BUILT_ON_TORCH | {"datasets", "memrepro", "numpy", "torch", "tqdm"}
_SETTINGS_CHANGE_PATTERN = re.compile(
    rb"environ|putenv|setattr|import_module|__import__|sys\.(path|modules)"
)


@cache
def _scan_sources(workload: Path, module: str | None) -> tuple[set[str], bytes]:
    """Return the libraries that `workload` and its local modules import, and all their source."""
    libraries: set[str] = set()
    import_root, module = find_entry_point(workload, Launch(module=module))
    roots = [import_root, *SOURCE_ROOTS]
    module_files = {path for root in roots for path in _find_source_files(root, module or "")}
    sources, pending = {}, sorted({workload, *module_files})
    if module and not workload.is_file():
        libraries.add(module.partition(".")[0])
    while pending:
        file = pending.pop()
        with suppress(OSError, RecursionError, SyntaxError, ValueError):  # reported by the scenario
            sources[file] = file.read_bytes()
            tree = ast.parse(sources[file], file)
            import_hooks.precompile_source(str(file), sources[file], tree)
            for name, level in _list_imports(tree):
                directory = file.parents[level - 1] if level else import_root
                if name.startswith("memrepro.experiments"):
                    directory = PACKAGE_DIRECTORY.parent
                roots = [directory] if level else [directory, *SOURCE_ROOTS]
                paths = [path for root in roots for path in _find_source_files(root, name)]
                pending += [path for path in paths if path not in sources and path not in pending]
                libraries |= set() if paths or level else {name.partition(".")[0]}
    return libraries, b"\n".join(sources.values())


@cache
def predict_imports(workload: Path, module: str | None) -> tuple[str, ...]:
    libraries, source = _scan_sources(workload, module)
    names = {"autograd"} & libraries
    if libraries & _BUILT_ON_TORCH:
        names |= {"torch", "torch._dynamo"}
    elif "torch" in libraries:
        names |= {"torch", "torch._dynamo"} if _DYNAMO_USE_PATTERN.search(source) else {"torch"}
    return tuple(name for name in PRELOADABLE_LIBRARIES if name in names)


@cache
def can_preload_transformers(workload: Path, module: str | None) -> bool:
    """Whether `workload` uses transformers, and does nothing that could affect its import."""
    libraries, source = _scan_sources(workload, module)
    import_root = find_entry_point(workload, Launch(module=module)).import_root
    return (
        "transformers" in libraries
        and libraries <= _SETTINGS_SAFE_LIBRARIES | sys.stdlib_module_names
        and not _SETTINGS_CHANGE_PATTERN.search(source)
        # A module that transformers imports must not shadow a local module of the same name.
        and not any(
            PathFinder.find_spec(name)
            for directory in {import_root, *SOURCE_ROOTS}
            for name in list_module_names(str(directory))
        )
    )


def clear_source_caches() -> None:
    """The user's files may have changed since they were scanned."""
    for function in (_scan_sources, predict_imports, can_preload_transformers):
        function.cache_clear()
    import_hooks.discard_precompiled_code()


def _list_imports(tree: ast.AST) -> list[tuple[str, int]]:
    """Return each imported name that may be a module, with its number of leading dots."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(alias.name, 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(f"{node.module or ''}.{alias.name}", node.level) for alias in node.names]
    return imports


def _find_source_files(directory: Path, name: str) -> list[Path]:
    """Return the files below `directory` that importing `name` executes."""
    candidates = []
    for part in filter(None, name.split(".")):
        directory /= part
        candidates += [directory.with_suffix(".py"), directory / "__init__.py"]
    return [
        file for file in candidates if file.is_file() and file != PACKAGE_DIRECTORY / "__init__.py"
    ]


def preload_module(name: str) -> None:
    gc.disable()  # an import creates little garbage, but triggers many collections
    try:
        importlib.import_module(name)
        if name == "torch":
            importlib.import_module("memrepro.engine.attribution.categories")
            importlib.import_module("memrepro.engine.instrumentation.compile_hooks")
            cpu_tracer.verify_allocator_hooks("torch")
            sys.modules["torch"].backends.cpu.get_cpu_capability()  # reads /proc and /sys, once
    except ImportError as error:
        # The workload's own import reports a missing library. A missing memrepro module is a bug.
        if str(error.name).startswith("memrepro"):
            raise
    finally:
        collect_package_versions()
        gc.freeze()
        gc.enable()


def list_model_library_modules() -> tuple[str, ...]:
    """The imported modules that `can_preload_transformers` also vouches for."""
    return tuple(name for name in sys.modules if name.partition(".")[0] in _MODEL_LIBRARIES)


def get_imported_libraries() -> tuple[str, ...]:
    return tuple(name for name in PRELOADABLE_LIBRARIES if name in sys.modules)

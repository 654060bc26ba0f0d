"""How a workload's file is started, and where a module's imports are rooted."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from memrepro.schema.data import FrozenModel


class Launch(FrozenModel):
    """The part of a launch command that `args`, `env` and `ranks` cannot express."""

    module: str | None = None
    """The name after `-m`."""
    accelerate_options: list[str] | None = None
    """The options of `accelerate launch`; null for another launcher."""
    passes_local_rank: bool = False
    """Whether the script gets `--local-rank`, as from `torch.distributed.launch`."""


class EntryPoint(NamedTuple):
    import_root: Path
    """The first entry of `sys.path`."""
    module: str | None
    """The workload's dotted name below `import_root`; None if it runs as a plain file."""


def find_entry_point(workload: Path, launch: Launch) -> EntryPoint:
    """A file that needs relative imports runs as a module of its package, as with `python -m`."""
    if launch.module:
        return EntryPoint(Path.cwd(), launch.module)
    path, level = workload.absolute(), 0
    with suppress(OSError, RecursionError, SyntaxError, ValueError):  # reported when it is loaded
        level = _find_max_import_level(path.read_bytes())
    if not level:
        return EntryPoint(path.parent, None)
    directories = (path.parent.resolve() / path.name).parents
    root = next(
        (parent for parent in directories[level:] if not (parent / "__init__.py").is_file()),
        directories[-1],
    )
    return EntryPoint(root, ".".join([*directories[0].relative_to(root).parts, path.stem]))


@lru_cache
def _find_max_import_level(source: bytes) -> int:
    return max(_iter_import_levels(ast.parse(source)), default=0)


def _iter_import_levels(node: ast.AST) -> Iterator[int]:
    """Skip imports under `if` or `try`: the file may have a fallback for running as a script."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom):
            yield child.level
        elif isinstance(child, ast.stmt) and not isinstance(child, ast.If | ast.Try):
            yield from _iter_import_levels(child)

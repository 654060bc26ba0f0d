"""Paths of the package and the project, hashing, and atomic writes."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
ENGINE_PREFIX = f"{PACKAGE_DIRECTORY / 'engine'}/"
"""The prefix of the file name of each stack frame in the profiler's code."""
PROJECT_DIRECTORY = PACKAGE_DIRECTORY.parents[1]  # meaningless for an installed package
CONFIG_NAMES = ("memrepro.yaml", "config.yaml")  # the first is for a repository that has the second
CACHE_VARIABLE = "MEMREPRO_CACHE"
PLACEHOLDER_DIRECTORY_PREFIX = "memrepro-weights-"
INDUCTOR_CACHE_MARKER = "/torchinductor_"
"""A substring of the path of Inductor's default cache, in any temporary directory."""


def hash_json(value: object) -> str:
    """SHA-256 of the JSON-serializable `value`, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_files(root: Path, paths: Iterable[Path]) -> str:
    """SHA-256 of the contents of `paths` and their names relative to `root`."""
    return hash_json({path.relative_to(root).as_posix(): hash_file(path) for path in paths})


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically. A file that already has `content` keeps its mtime."""
    data = content.encode() if isinstance(content, str) else content
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """The per-user cache. A worker has a different $HOME, so it is passed `CACHE_VARIABLE`."""
    from platformdirs import user_cache_path

    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("memrepro"))


def find_config_file(project: Path) -> Path:
    preferred_path, default_path = (project / name for name in CONFIG_NAMES)
    return preferred_path if preferred_path.exists() else default_path

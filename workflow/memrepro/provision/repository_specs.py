"""Converts a repository's declared dependencies into a spec that every image includes."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from memrepro.errors import UserError
from memrepro.provision.cache import log_status

SPEC_NAME = "repository.in"
# Each image pins its own PyTorch, which determines the versions of these packages.
_TORCH_BOUND_PATTERN = re.compile(r"torch(vision|audio)?")
_TORCH_DEPENDENCY_PATTERN = re.compile(
    r"(pytorch-)?triton|cuda-(bindings|toolkit)|nvidia-(cuda-\w+|cublas|cudnn|cufft|cufile|curand"
    r"|cusolver|cusparse|cusparselt|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
_INCLUDE_PATTERN = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")
_SELF_PATTERN = re.compile(r"((-e|--editable)[\s=]*)?\./?(\[.*\])?")


def write_repository_spec(envs: Path, files: Sequence[Path]) -> None:
    """Write the requirements in `files` to `SPEC_NAME` in `envs`, and include it in image.in."""
    sources = " ".join(f"--from {file.name}" for file in files)
    lines = [f"# Written by ./reproduce lock {sources}"]
    for file in files:
        lines += filter(None, (_convert_requirement(file, line) for line in _read_lines(file)))
    (envs / SPEC_NAME).write_text("\n".join(dict.fromkeys(lines)) + "\n")
    image_lines = (envs / "image.in").read_text().splitlines()
    if f"-r {SPEC_NAME}" not in image_lines:
        (envs / "image.in").write_text("\n".join([*image_lines, f"-r {SPEC_NAME}"]) + "\n")


def _read_lines(file: Path) -> list[str]:
    try:
        if file.suffix != ".toml":
            return list(_read_requirements_file(file, set()))
        return list(map(str, tomllib.loads(file.read_text())["project"]["dependencies"]))
    except (KeyError, TypeError):
        raise UserError(
            f"{file} has no list `project.dependencies`. Give --from a requirements file instead."
        ) from None
    except ValueError as error:
        raise UserError(f"Cannot parse {file}: {error}") from None


def _read_requirements_file(file: Path, visited: set[Path]) -> Iterator[str]:
    visited.add(file.resolve())
    for raw_line in file.read_text(encoding="utf-8-sig").replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[=\s]\S+", "", raw_line).strip()
        if match := _INCLUDE_PATTERN.fullmatch(line):
            if (included := file.parent / match[1]).resolve() not in visited:
                yield from _read_requirements_file(included, visited)
        elif line and not _SELF_PATTERN.fullmatch(line):
            yield line


def _convert_requirement(file: Path, line: str) -> str | None:
    """Return the spec's line for `line` of `file`, or None if it is omitted."""
    if line.startswith("-") and not line.startswith(("-e", "--editable")):
        log_status(f"{file}: ignoring the option {line.split()[0].partition('=')[0]}.")
        return None
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url:
        raise UserError(
            f"{file}: {line!r} is not a package on an index, so it cannot be locked by its hash. "
            "List the other packages in envs/image.in, and run ./reproduce lock."
        )
    name = canonicalize_name(requirement.name)
    if _TORCH_DEPENDENCY_PATTERN.fullmatch(name):
        return None
    if _TORCH_BOUND_PATTERN.fullmatch(name) and requirement.specifier:
        log_status(f"{file}: ignoring the version in {line}, as each image pins its own PyTorch.")
        requirement.specifier = SpecifierSet()
    return str(requirement)

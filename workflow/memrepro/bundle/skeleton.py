"""The files that make a working project. Bundles, `init` and the wheel share this one list.

The wheel's build hook loads this file alone, so it imports only the standard library.
"""

from pathlib import Path

WHEEL_DIRECTORY = "_skeleton"
"""The subdirectory of an installed package that holds the project files outside the package."""
SOURCE_PREFIX = "workflow/memrepro/"
EXECUTABLE = "reproduce"
OPTIONAL_FILES = ("pyproject.toml", "README.md")
"""A repository may have its own. The workflow runs without them."""
LICENSE_PATH = "workflow/LICENSE"
"""memrepro's license stays with its code, since one at the root would label the user's."""
FALLBACK_DOCS_DIRECTORY = "workflow/docs"
"""Where the manual is in a repository that has its own `docs`."""

_PATTERNS = (
    EXECUTABLE,
    "Snakefile",
    "containers/images.toml",
    "envs/*.in",
    "envs/*.lock",
    "profiles/*/config.yaml",
    "workflow/rules/*.smk",
    "workflow/captions/*.rst",
)
_DOCS_PATTERNS = tuple(f"**/*.{kind}" for kind in ("md", "png", "svg", "schema.json"))
_SOURCE_PATTERNS = (
    "py.typed",
    "**/*.py",
    "**/*.c",
    "**/*.toml",
    *(f"**/templates/*.{kind}" for kind in ("css", "html", "js", "md", "tex")),
)


def find_files(root: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    """Files matching `patterns`, by name below `root`, except hidden files and external links."""
    matches = {
        path.relative_to(root).as_posix(): path for glob in patterns for path in root.glob(glob)
    }
    return {
        name: path
        for name, path in sorted(matches.items())
        if "/." not in f"/{name}"
        and path.is_file()
        and path.resolve().is_relative_to(root.resolve())
    }


def find_package_files(package: Path) -> dict[str, Path]:
    """The source files in `package`, by their names in a project."""
    return {
        SOURCE_PREFIX + name: path
        for name, path in find_files(package, _SOURCE_PATTERNS).items()
        if not name.startswith(f"{WHEEL_DIRECTORY}/")
    }


def find_skeleton_files(project: Path) -> dict[str, Path]:
    """memrepro's files in `project`, by their standard names, without the repository's files."""
    docs = project / (
        FALLBACK_DOCS_DIRECTORY if (project / FALLBACK_DOCS_DIRECTORY).is_dir() else "docs"
    )
    # Only memrepro's own checkout lacks `LICENSE_PATH`.
    licenses = find_files(project, (LICENSE_PATH,)) or find_files(project, ("LICENSE",))
    return (
        find_files(project, _PATTERNS)
        | dict(zip([LICENSE_PATH], licenses.values(), strict=False))
        | (find_files(project, OPTIONAL_FILES) if _has_memrepro_pyproject(project) else {})
        | {f"docs/{name}": path for name, path in find_files(docs, _DOCS_PATTERNS).items()}
        | find_package_files(project / SOURCE_PREFIX)
    )


def _has_memrepro_pyproject(project: Path) -> bool:
    path = project / "pyproject.toml"
    return path.is_file() and b'name = "memrepro"' in path.read_bytes().splitlines()


def find_template_files(project: Path) -> dict[str, Path]:
    """The files of a new project: the skeleton and the config of `project`."""
    configs = find_files(project, ("memrepro.yaml",)) or find_files(project, ("config.yaml",))
    return find_skeleton_files(project) | dict(zip(["config.yaml"], configs.values(), strict=False))

"""Finds or installs Apptainer, and builds its settings and commands."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from memrepro.common.files import get_cache_directory, hash_file
from memrepro.errors import UserError
from memrepro.provision.cache import GB, check_disk_space, ensure_directory, log_status

_PREFIXES = ("APPTAINER", "SINGULARITY")
_ALLOWED_SETTINGS = ("CACHEDIR", "CONFIGDIR", "TMPDIR")
"""The user's settings that only locate Apptainer's own files."""
_SIZE_BYTES = 1 * GB
_LOCK = "envs/apptainer.conda.lock"


def find_system_apptainer() -> Path | None:
    path = shutil.which("apptainer") or shutil.which("singularity")
    return Path(path) if path and not Path(path).is_relative_to(get_cache_directory()) else None


def get_apptainer_path(project: Path) -> Path:
    """Return the system's Apptainer or Singularity, or else its install path in the cache."""
    name = f"apptainer-{hash_file(project / _LOCK)[:16]}"
    return find_system_apptainer() or get_cache_directory() / name / "launch/apptainer"


def ensure_apptainer(project: Path) -> Path:
    binary, lock = get_apptainer_path(project), project / _LOCK
    if binary.exists():
        return binary
    directory = binary.parents[1]

    def install_into(staging: Path) -> None:
        from memrepro.provision import conda

        size_mb = conda.get_download_bytes(lock) / 1e6
        log_status(f"This host has no Apptainer. Installing it: {size_mb:.0f} MB to download.")
        check_disk_space(staging.parent, _SIZE_BYTES, "Apptainer")
        conda.install_packages(lock, staging, directory)
        # On PATH, bin/ would shadow the host's openssl, xz and other programs.
        (staging / "launch").mkdir()
        for name in ("apptainer", "singularity"):
            (staging / "launch" / name).symlink_to("../bin/apptainer")

    ensure_directory(directory, install_into)
    return binary


def has_reserved_characters(path: str | Path) -> bool:
    """Whether `path` contains a delimiter of Apptainer's list of mounts."""
    return not set(str(path)).isdisjoint(':,"')


def build_container_env(binds: Iterable[Path], gpu: bool) -> dict[str, str]:
    """Return Apptainer's settings as variables, which `--apptainer-args` cannot override."""
    paths = list(dict.fromkeys(map(str, binds)))
    for path in paths:
        if has_reserved_characters(path):
            raise UserError(f'Apptainer cannot mount {path}. Rename it without : , or ".')
    # As root without every capability, `exec` fails unless it drops them all.
    settings = {"NO_PRIVS": "1", "BIND": ",".join(paths), "NV": "1" if gpu else ""}
    return {
        f"{prefix}_{key}": value for prefix in _PREFIXES for key, value in settings.items() if value
    }


def list_injected_variables() -> list[str]:
    """Return the variables through which Apptainer would add settings, mounts or variables."""
    return [
        name
        for name in os.environ
        if name.startswith(_PREFIXES) and name.partition("_")[2] not in _ALLOWED_SETTINGS
    ]


def apply_container_env(binds: Iterable[Path], gpu: bool) -> None:
    """Make `build_container_env` this process's only Apptainer settings."""
    for name in list_injected_variables():
        del os.environ[name]
    os.environ.update(build_container_env(binds, gpu))


def build_exec_command(binary: Path, image: Path) -> list[str]:
    """Return the prefix that runs a command in `image`, as Snakemake does."""
    return [str(binary), "exec", "--home", str(Path.cwd()), str(image)]


def probe_container(binary: Path, image: Path) -> str | None:
    """Start `image` as Snakemake will. Return Apptainer's stderr if that fails."""
    return run_probe([*build_exec_command(binary, image), "bash", "-c", "true"], gpu=False)


def run_probe(command: list[str], gpu: bool) -> str | None:
    """Run `command` with a worker's Apptainer settings. Return its stderr if it fails."""
    injected = list_injected_variables()
    env = {name: value for name, value in os.environ.items() if name not in injected}
    try:
        result = subprocess.run(
            command,
            env=env | build_container_env([], gpu),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if result.returncode == 0:
        return None
    return " ".join(result.stderr.split()[-80:]) or f"exit status {result.returncode}"


def check_containers(binary: Path, image: Path) -> None:
    if error := probe_container(binary, image):
        raise UserError(
            f"This host cannot run containers. {binary.name} failed: {error}\n"
            "Ask an administrator for a working Apptainer (on a cluster: module load apptainer). "
            "Or measure without a container, unpinned: ./reproduce --config image=none"
        )

"""Distinguishes the user's files from those of the system, Python, its libraries and memrepro."""

import os
import re
import sys
from pathlib import Path

from memrepro.common import hub
from memrepro.common.files import get_cache_directory
from memrepro.engine.filesystem.file_log import Scope
from memrepro.engine.instrumentation import user_code
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT
from memrepro.host.bootstrap import IMAGE_LABEL_PATH

_SYSTEM_DIRECTORIES = """/proc /sys /dev /etc /run /var/run /var/cache /bin /sbin /lib /lib32 /lib64
    /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/include /usr/local/bin
    /usr/local/lib /usr/local/cuda /usr/share/fonts /usr/share/locale /usr/share/zoneinfo
    /usr/local/include /usr/x86_64-linux-gnu /.singularity.d""".split()


def create_user_scope() -> Scope:
    """Return the scope of the files that can be a scenario's inputs."""
    # In a container, only the mounts hold the user's files. The rest belongs to the image.
    in_container = IMAGE_LABEL_PATH.startswith("/etc/") and os.path.exists(IMAGE_LABEL_PATH)
    # Of what the hub's libraries store, only downloads and processed datasets are inputs.
    hub_inputs = hub.get_hub_cache(), hub.get_hf_home() / "datasets"
    # A later entry overrides an earlier one for the same directory.
    is_user_directory = {
        "/": not in_container,
        **dict.fromkeys(_list_user_mounts() if in_container else (), True),
        **dict.fromkeys(_format_prefixes(*_list_excluded_directories()), False),
        **dict.fromkeys(_format_prefixes(*hub_inputs), True),
        **dict.fromkeys((f"{PROJECT_ROOT}/", f"{user_code.BUILTIN_WORKLOAD_DIRECTORY}/"), True),
    }
    return Scope(sorted(is_user_directory.items(), key=lambda item: -len(item[0])))


def _format_prefixes(*directories: str | Path) -> list[str]:
    """Return each of `directories` as written and with symlinks resolved."""
    return [f"{path}/" for name in directories for path in (name, os.path.realpath(name))]


def _list_user_mounts() -> list[str]:
    escaped = re.findall(r"^(?:\S+ ){4}(\S+)", Path("/proc/self/mountinfo").read_text(), re.M)
    mounts = (re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), path) for path in escaped)
    system_prefixes = ("//", *(f"{path}/" for path in _SYSTEM_DIRECTORIES))
    return [f"{path}/" for path in mounts if not f"{path}/".startswith(system_prefixes)]


def _list_excluded_directories() -> list[str | Path]:
    search_path = ":".join(os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
    return [
        *_SYSTEM_DIRECTORIES,
        *user_code.LIBRARY_DIRECTORIES,
        # Compiled kernels are a cache, and change no result.
        *user_code.list_kernel_caches(),
        *(PROJECT_ROOT / name for name in (".memrepro", ".snakemake")),
        get_cache_directory(),
        hub.get_hf_home(),
        *(
            path
            for path in (*search_path.split(":"), sys.prefix, sys.base_prefix)
            if path.startswith("/") and path != "/usr" and not PROJECT_ROOT.is_relative_to(path)
        ),
    ]

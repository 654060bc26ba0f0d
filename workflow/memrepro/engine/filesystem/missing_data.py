"""Names the file that a failed workload did not find."""

import re
from collections.abc import Iterable
from pathlib import Path

from memrepro.engine.filesystem.file_log import Entry
from memrepro.engine.instrumentation.user_code import PROJECT_ROOT

_MISSING_FILE = re.compile(
    r"FileNotFoundError|DatasetNotFoundError|No such file|Found 0 (images|files)"
    r"|(data|file|director|folder|path).*(not found|not exist|n't exist)",
    re.IGNORECASE,
)
_QUOTED_PATH = re.compile(r"""(?:No such file or directory:|Unable to find) ['"](.+?)['"]""")
_CODE_SUFFIXES = (".py", ".pyc", ".so", ">")  # a traceback looks for sources such as `<unknown>`
# A missing program, module or model is not data, and a broken symlink has its own explanation.
_OTHER_CAUSES = re.compile(
    r"in _execute_child|^(ModuleNotFound|Import)Error|from_pretrained|is a symlink", re.MULTILINE
)


def explain_missing_data(error: str, entries: Iterable[Entry]) -> list[str]:
    """Return one line if `error` is about a missing file. `entries` is the scenario's file log."""
    # Only the last exception of a chain counts, without the source lines of its traceback.
    last_error = error.rpartition("Traceback (most recent call last):\n")[2]
    message = "\n".join(line for line in last_error.splitlines() if not line.startswith(" "))
    if not _MISSING_FILE.search(message) or _OTHER_CAUSES.search(last_error):
        return []
    absent_paths = [
        Path(path)
        for use, path, state in entries
        if use in ("stat", "read") and state is None and not path.endswith(_CODE_SUFFIXES)
    ]
    named_paths = [path for path in absent_paths if path.name in message]
    candidates = list(map(Path, _QUOTED_PATH.findall(message))) or named_paths or absent_paths
    name = "a file"
    if candidates:
        path = candidates[-1]
        name = str(path.relative_to(PROJECT_ROOT) if path.is_relative_to(PROJECT_ROOT) else path)
    return [
        f"The workload did not find {name}. If that is a dataset, a little made-up data in its "
        "format will do: only shapes matter, such as the image size or the longest sequence."
    ]

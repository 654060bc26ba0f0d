"""Recognizes commands that act outside a scenario. The tracer imports it: standard library only."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby

from memrepro.engine.filesystem.connection_policy import GIT_OPTIONS, UPLOAD_OPTIONS

_ALWAYS_REFUSED = """shutdown reboot poweroff halt telinit kexec systemctl loginctl wall crontab
    sendmail mail mailx mutt msmtp ssmtp scp sftp rclone aws gsutil gcloud az azcopy
    runpodctl vastai sbatch scancel"""
# A program is refused if its pattern is in its command line, whose arguments each end in NUL.
_REFUSED_ARGUMENTS = {
    **dict.fromkeys(_ALWAYS_REFUSED.split(), ""),
    **UPLOAD_OPTIONS,
    "rsync": r"\0[^-/\0][^/\0]*:",  # a remote path
    "ssh": r"(?s)^(?!.*(\0-[GV]\0|git-upload-pack|git-lfs-))",  # git downloads through it
    "git": rf"^{GIT_OPTIONS}push\0",
}
# These run another command. Without privileges, `sudo` would fail before it does.
_WRAPPERS = {*"sudo doas env nohup nice timeout setsid exec".split()}
_WRAPPER_OPTION = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?", re.S)
_SHELLS = {*"sh bash dash zsh".split()}
_ASSIGNMENT_OR_KEYWORD = re.compile(r"\w+=.*|if|then|else|do|!|\{", re.S)
CHECKED_PROGRAMS = {*_REFUSED_ARGUMENTS, "sudo", "doas"}
"""Those whose arguments the tracer reads. It sees another wrapper's command when that starts."""


def find_refused_program(argv: Sequence[str]) -> str | None:
    """Return the name of the program that makes `argv` act outside the scenario, if any."""
    program = os.path.basename(argv[0]) if argv else ""
    if program in _WRAPPERS:
        starts = (i for i, token in enumerate(argv) if i and not _WRAPPER_OPTION.fullmatch(token))
        return find_refused_program(argv[next(starts, len(argv)) :])
    pattern = _REFUSED_ARGUMENTS.get(program)
    return program if pattern is not None and re.search(pattern, "\0".join([*argv, ""])) else None


def list_refused_programs(argv: Sequence[str]) -> Iterator[str]:
    """Like `find_refused_program`, but also yield those in the command string of a shell."""
    if len(argv) > 2 and os.path.basename(argv[0]) in _SHELLS and re.fullmatch("-[a-z]*c", argv[1]):
        for command in _split_commands(argv[2]):
            yield from list_refused_programs(command)
    elif program := find_refused_program(argv):
        yield program


def _split_commands(script: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split = " \t", True
    try:
        tokens = list(lexer)
    except ValueError:  # the shell reports the unbalanced quote
        return
    for is_separator, group in groupby(
        tokens, lambda token: bool(re.fullmatch(r"[();|&\n]+", token))
    ):
        command = [] if is_separator else list(group)
        while command and _ASSIGNMENT_OR_KEYWORD.fullmatch(command[0]):
            del command[0]
        yield command

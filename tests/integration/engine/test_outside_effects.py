"""A prediction acts on no other process. Each target is a mock, or is started by the test."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from support import BIN, IMAGE, UNDER_DEBUGGER, find_line, format_sweep, run_cli, write_file

SCRIPT = """
    import ctypes, os, signal, smtplib, subprocess, sys
    import numpy as np

    action, bystander = sys.argv[1], int(sys.argv[2])
    os.environ["PATH"] = os.path.abspath("mocks")  # so that no real program can be found
    np.empty(5000, np.uint8)
    if action == "unchecked":
        subprocess.run(["rsync", "-a", "out", "backup"], check=True)
        subprocess.run(["rsync", "-a", "out", "lab.invalid:runs"])
        os.system("cd . && sudo shutdown -h now; echo done | mail -s done me")
        subprocess.run(["/bin/sh", "finish.sh"])
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        child.terminate()
        assert child.wait() == -signal.SIGTERM
        os.kill(bystander, 0)
        # The kernel would reject these magic numbers with EINVAL.
        ctypes.CDLL(None).syscall(169, 0, 0, 0, 0)
    elif action == "checked":
        subprocess.run(["scp", "model.pt", "lab.invalid:"], check=True)
    elif action == "status":
        if os.system("shutdown -r now"):
            raise RuntimeError("no restart")
    elif action == "exit":
        sys.exit(subprocess.call("shutdown"))
    elif action == "signal":
        os.kill(bystander, signal.SIGTERM)
    elif action == "group":
        os.killpg(bystander, signal.SIGTERM)
    elif action == "pidfd":
        libc = ctypes.CDLL(None, use_errno=True)  # the image's Python lacks these two calls
        if libc.syscall(424, libc.syscall(434, bystander, 0), signal.SIGTERM, None, 0):
            raise OSError(os.strerror(ctypes.get_errno()))
    elif action == "fifo":
        os.write(os.open("control", os.O_RDWR), b"stop")
    elif action == "smtp":
        smtplib.SMTP("127.0.0.1", int(sys.argv[3]))
    np.empty(7000, np.uint8)
"""


@pytest.fixture
def bystander(tmp_path):
    """Also writes the script and the mocks. There is none for `scp`, `sudo` or `mail`."""
    write_file(tmp_path / "job.py", SCRIPT)
    write_file(tmp_path / "finish.sh", "mocks/poweroff")
    for name in ("shutdown", "poweroff", "rsync"):
        write_file(tmp_path / "mocks" / name, f'#!/bin/sh\necho "ran {name} $*" >&2').chmod(0o755)
    os.mkfifo(tmp_path / "control")
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as process:
        yield process


def list_mock_calls(result):
    return [line for line in result.stderr.splitlines() if line.startswith("ran ")]


def test_calls_are_refused_and_named_and_the_result_stands(bystander, tmp_path):
    script = tmp_path / "job.py"
    calls = {
        "checked": f"`scp` at {find_line(script, 'scp')}",
        "status": f"`shutdown` at {find_line(script, 'shutdown -r')}",
        "exit": f"`shutdown` at {find_line(script, 'sys.exit')}",
        **dict.fromkeys(("signal", "group", "pidfd"), "a signal to another process"),
        "fifo": "a write to a named pipe",
        "smtp": f"mail by SMTP at {find_line(script, 'SMTP(')}",
    }
    with socket.create_server(("127.0.0.1", 0)) as mail_server:
        result = run_cli(
            *("predict", "job.py", format_sweep("action", ["unchecked", *calls]), "--json"),
            *("--image", IMAGE, "--", "{action}", bystander.pid, mail_server.getsockname()[1]),
            cwd=tmp_path,
        )
    assert result.returncode == 0, result.stderr
    assert bystander.poll() is None
    assert list_mock_calls(result) == ["ran rsync -a out backup"]
    finished, *interrupted = map(json.loads, result.stdout.splitlines())
    assert (finished["peak_bytes"], finished["coverage"]) == (7000, "whole run")
    shell_line = find_line(script, "sudo")
    assert finished["notices"] == [
        "A prediction has no effect outside its own processes, so it refused: "
        f"`rsync` at {find_line(script, 'lab.invalid:runs')}; `shutdown` at {shell_line}; "
        f"`mail` at {shell_line}; `poweroff`; the system call `reboot`."
    ]
    for record, call in zip(interrupted, calls.values(), strict=True):
        [caveat] = record["caveats"]
        assert (record["peak_bytes"], caveat["kind"]) == (5000, "incomplete")
        assert f"so it refused {call}," in caveat["text"]


def test_a_measurement_is_not_restricted(bystander, tmp_path):
    options = "--device=cpu", "--image", IMAGE, "--", "{action}", bystander.pid
    result = run_cli("measure", "job.py", "action=status,signal", *options, cwd=tmp_path)
    assert list_mock_calls(result) == ["ran shutdown -r now"]
    assert bystander.wait(timeout=10) == -signal.SIGTERM


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_without_ptrace_python_starts_no_such_command(bystander, tmp_path):
    command = [BIN / "memrepro", "predict", "job.py", "--image=none", "--json", "--", "status"]
    result = subprocess.run(
        [*UNDER_DEBUGGER, *command, str(bystander.pid)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert list_mock_calls(result) == []
    assert "refused `shutdown`" in json.loads(result.stdout)["caveats"][0]["text"]

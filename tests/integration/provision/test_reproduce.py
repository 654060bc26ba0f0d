import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from memrepro.bundle.init import create_project

SNAKEFILE = """
rule all:
    run:
        print("cores:", workflow.cores)
        assert "fail" not in config
"""


def run_reproduce(project, *arguments):
    command = [sys.executable, project / "reproduce", *arguments]
    return subprocess.run(command, cwd="/", capture_output=True, text=True)


@pytest.mark.usefixtures("bytecode_on_import")
def test_setup_survives_python_change_kill_and_move_without_compiler(tmp_path, monkeypatch):
    project = tmp_path / "prójèct one"
    create_project(project, minimal=True)
    venv.create(project / ".venv", prompt="memrepro")
    (project / ".venv/memrepro.stamp").write_text(json.dumps({"root": str(project)}))
    (old_library := project / ".venv/lib/python3.11").mkdir()
    monkeypatch.setenv("CC", "false")
    command = [sys.executable, project / "reproduce"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as killed:
        assert any(b"Installing envs/host.lock" in line for line in killed.stderr)
        os.killpg(killed.pid, signal.SIGKILL)
    resumed = run_reproduce(project, "--version")
    assert resumed.returncode == 0, resumed.stderr
    assert "host.lock" in resumed.stderr
    assert "bootstrap.lock" not in resumed.stderr and not old_library.exists()

    project = project.rename(tmp_path / "moved")
    (project / "Snakefile").write_text(SNAKEFILE)
    moved = run_reproduce(project, "--workflow-profile", "none", "--cores", "2")
    assert (moved.returncode, moved.stdout) == (0, "cores: 2\n"), moved.stderr
    assert json.loads((project / ".venv/memrepro.stamp").read_text())["root"] == str(project)

    failed = run_reproduce(project, "--workflow-profile", "none", "--config", "fail=1")
    assert (failed.returncode, failed.stdout) == (2, "cores: 1\n")
    assert "Installing" not in failed.stderr

import importlib
import sys

import pytest

from memrepro.engine.worker.loaded_state import LoadedState


@pytest.mark.parametrize("filename", ["installed_library.py", "newly_installed_library.py"])
def test_an_edited_or_installed_library_is_detected(tmp_path, monkeypatch, filename):
    (tmp_path / "installed_library.py").write_text("")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    state = LoadedState()
    importlib.import_module("installed_library")
    state.record_new_modules()
    del sys.modules["installed_library"]
    assert state.is_current()
    (tmp_path / filename).write_text("VERSION = 2\n")
    assert not state.is_current()

import compileall

import pytest
from support import IMAGE, ROOT

from memrepro.provision.image import ensure_image


@pytest.fixture(scope="session", autouse=True)
def image():
    """Builds the image before the first test, so that no test's timeout covers that."""
    if IMAGE != "none":
        ensure_image(ROOT, IMAGE)


@pytest.fixture(scope="session", autouse=True)
def package_bytecode():
    """Under PYTHONDONTWRITEBYTECODE, each command would compile the package again."""
    compileall.compile_dir(ROOT / "workflow", quiet=1)


@pytest.fixture
def bytecode_on_import(monkeypatch):
    """`./reproduce` would compile every module that it installs, though few are imported."""
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

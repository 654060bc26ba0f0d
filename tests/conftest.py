import compileall
import shutil
import sys

import pytest
from hypothesis import settings
from support import Project, write_file

from memrepro.bundle.init import create_project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These paths in integration/ run first, so that only short files remain when a worker is idle.
SLOW_PATHS = ("workflow", "test_user_pages", "leaks", "provision", "advisor", "gpu", "engine")


def pytest_collection_modifyitems(items):
    def get_priority(item):
        matches = [item.nodeid.startswith(f"tests/integration/{path}") for path in SLOW_PATHS]
        return [*matches, True].index(True)

    items.sort(key=get_priority)


@pytest.fixture(scope="session", autouse=True)
def limit_torch_threads():
    """On a busy machine torch's threads spend minutes waiting for each other."""
    if torch := sys.modules.get("torch"):  # a collected module has imported it
        torch.set_num_threads(1)


@pytest.fixture
def project(project_template, tmp_path):
    return Project(shutil.copytree(project_template, tmp_path / project_template.name))


@pytest.fixture(scope="module")
def shared_project(project_template, tmp_path_factory):
    root = tmp_path_factory.mktemp("shared") / project_template.name
    return Project(shutil.copytree(project_template, root))


@pytest.fixture(scope="session")
def project_template(tmp_path_factory):
    """A project whose workloads hold a known number of bytes, in a path with a space and é."""
    root = tmp_path_factory.mktemp("template") / "mon projet é"
    create_project(root, minimal=True)
    write_file(root / "w/sizes.py", "UNIT = 1000\n")
    write_file(root / "w/extra.txt", "0\n")
    write_file(
        root / "w/block.py",
        """
        import numpy as np
        import sizes

        def setup(a: int = 1, b: int = 0, note: str = ""):
            return lambda: np.empty((a + 10 * b) * sizes.UNIT, dtype=np.uint8)
        """,
    )
    write_file(
        root / "w/reader.py",
        """
        from pathlib import Path
        import numpy as np

        def setup():
            return lambda: np.empty(500 + int(Path("w/extra.txt").read_text()), dtype=np.uint8)
        """,
    )
    compileall.compile_dir(root / "workflow", quiet=1)  # once, instead of once in each copy
    return root

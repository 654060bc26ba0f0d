"""An author's repository goes from `init` to a bundle unchanged, and a reviewer reruns it."""

import json
import re

import pytest
from ruamel.yaml import YAML
from support import IMAGE, Project, run_cli, unpack_bundle, write_file

from memrepro.bundle.init import create_project

needs_image = pytest.mark.skipif(IMAGE == "none", reason="needs an image")
FILES = {
    "LICENSE.txt": "The author's license",
    "pyproject.toml": """
        [project]
        name = "blocks"
        license = "apache-2.0"
        dependencies = ["numpy"]
        [tool.setuptools.packages.find]
        where = ["lib"]
        """,
    "docs/index.md": "The author's manual",
    "lib/sizes/__init__.py": "UNIT = 1000",
    "size.txt": "3",
    "scripts/train.py": """
        import numpy as np
        from memrepro import Skip
        from sizes import UNIT

        def setup(count: int = 1):
            if count == 2:
                raise Skip("not at this size")
            size = count * UNIT * int(open("size.txt").read())
            return lambda: np.empty(size, dtype=np.uint8)
        """,
}


def write_files(root, files):
    for name, text in files.items():
        write_file(root / name, text)


def test_a_rerun_of_the_bundle_ends_with_its_verdicts(tmp_path):
    author = Project(tmp_path / "author")
    write_files(author.root, FILES)
    create_project(author.root, minimal=True)
    manual_page = re.search(r"\S*config\.md", (author.root / "config.yaml").read_text())[0]
    assert (author.root / manual_page).is_file()
    claim = {"text": "t", "source": "s", "quantity": {"experiment": "e", "where": {"count": 1}}}
    claims = {
        "enough": claim | {"relation": "at least", "expected": 3000},
        "small": claim | {"relation": "at most", "expected": 2999},
    }
    author.configure(
        {"e": {"workload": "scripts/train.py", "params": {"count": [1, 2]}}}, claims=claims
    )
    verdict_lines = ["  reproduced: enough", "  not reproduced: small"]
    assert author.run().output.splitlines()[-2:] == verdict_lines
    author.run_command("bundle", "-o", tmp_path / "study.zip")

    reviewer = Project(unpack_bundle(tmp_path / "study.zip"))
    assert run_cli("verify", reviewer.root).returncode == 0
    assert [path.read_text() for path in reviewer.root.glob("LICENSE*")] == [FILES["LICENSE.txt"]]
    assert "MIT License" in (reviewer.root / "workflow/LICENSE").read_text()
    assert YAML(typ="safe").load(reviewer.root / "CITATION.cff")["license"] == "Apache-2.0"
    assert "| 1 (besides 1 skipped) | 0 |" in (reviewer.root / "README.md").read_text()
    match_line = (
        "This run matches the reference: 1 scenario, with 2 of 2 values identical to the byte. "
        "Not compared: 1 without a result in both runs."
    )
    for measured_count in (2, 0):  # the second run skips the report job
        result = reviewer.run()
        assert result.counts[0] == measured_count
        assert result.output.splitlines()[-3:] == [*verdict_lines, match_line]
    assert reviewer.read_exact_fields() == author.read_exact_fields()
    assert (reviewer.results / "comparison.md").exists()
    assert run_cli("compare", tmp_path / "study.zip", reviewer.results).returncode == 0

    write_file(reviewer.root / "size.txt", "9")
    assert (
        reviewer.run()
        .output.splitlines()[-1]
        .startswith(
            "This run does not match the reference in 1 scenario of 2. "
            "The runs differ in input size.txt."
        )
    )
    assert run_cli("compare", tmp_path / "study.zip", reviewer.results).returncode == 1


@needs_image
def test_own_packages_and_external_symlinks_work_and_errors_name_their_remedy(tmp_path):
    root = tmp_path / "repository"
    workload = """
        import importlib
        import numpy as np

        def setup(source: str):
            if source.endswith(".txt"):  # a parameter that is a path would be mounted
                size = int(open(f"configs/{source}").read())
            else:
                size = importlib.import_module(source).SIZE
            return lambda: np.empty(size, dtype=np.uint8)
        """
    files = {"scripts/train.py": workload, "requirements.txt": "not-in-the-image"}
    # The image has its own peft.
    files |= {"src/peft/__init__.py": "SIZE = 1000", "flat/__init__.py": "SIZE = 2000"}
    write_files(root, files)
    write_file(tmp_path / "storage/size.txt", "3000")
    for link, target in {
        "links/size.txt": "../storage/size.txt",
        "repository/configs/linked.txt": "../../links/size.txt",
        "repository/configs/broken.txt": "../../absent/size.txt",
    }.items():
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to(target)
    sources = "source=peft,flat,linked.txt,broken.txt,not_in_the_image"
    options = "--json", "--repeats=0", "--device=cpu", f"--image={IMAGE}"
    result = run_cli("measure", "scripts/train.py", sources, *options, cwd=root)
    peaks = [json.loads(line)["peak_bytes"] for line in result.stdout.splitlines()]
    assert peaks == [1000, 2000, 3000], result.stderr
    assert "configs/broken.txt is a symlink whose target does not exist" in result.stderr
    assert re.search(
        r"'not_in_the_image'.*: \./reproduce lock --from requirements.txt", result.stderr
    )

"""CITATION.cff against the format's own schema, which cffconvert's wheel contains."""

import json
import subprocess
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML
from run_factory import make_result, make_run

from memrepro.bundle.citation import CFF_LICENSES, normalize_citation
from memrepro.bundle.metadata import generate_metadata_files
from memrepro.schema.config import Citation


@pytest.fixture(scope="module")
def build_valid_cff(tmp_path_factory):
    # cffconvert requires an old jsonschema, so it cannot be in the tests' lock.
    directory = tmp_path_factory.mktemp("cffconvert")
    install = "-m uv pip install --quiet --no-deps cffconvert==2.0.0 --target".split()
    subprocess.run([sys.executable, *install, directory, "--python", sys.executable], check=True)
    schema = json.loads((directory / "cffconvert/schemas/1.2.0/schema.json").read_text())
    validator, run = jsonschema.Draft7Validator(schema), make_run([make_result({}, 1)])

    def build_cff(**fields):
        citation = normalize_citation(Citation(**fields), None)
        files = generate_metadata_files(run, citation, "config.yaml", [])
        validator.validate(cff := YAML(typ="safe").load(files["CITATION.cff"]))
        return cff

    return build_cff


def test_every_spelling_of_a_license_gives_a_valid_file(build_valid_cff):
    spellings = {
        "mit": "MIT",
        "Apache 2.0": "Apache-2.0",
        "GPLv3": "GPL-3.0",
        "cc by 4.0": "CC-BY-4.0",
    }
    spellings |= {
        "Apache License, Version 2": "Apache-2.0",
        "All rights reserved": None,
        None: None,
    }
    for text, identifier in (spellings | {name: name for name in CFF_LICENSES}).items():
        assert build_valid_cff(license=text).get("license") == identifier
    # This identifier is newer than the schema.
    url = build_valid_cff(license="unicode-3.0")["license-url"]
    assert url == "https://spdx.org/licenses/Unicode-3.0.html"


@pytest.mark.parametrize(
    ("authors", "expected"),
    [
        ([], [{"name": "Anonymous"}]),
        (["", " "], [{"name": "Anonymous"}]),
        (["Doe, Jane", "Doe,Jane "], [{"family-names": "Doe", "given-names": "Jane"}]),
        (["Doe, ", ", Lab", "Lab"], [{"name": "Doe"}, {"name": "Lab"}]),
    ],
)
def test_blank_and_repeated_authors_give_a_valid_file(build_valid_cff, authors, expected):
    assert build_valid_cff(authors=authors, title="")["authors"] == expected

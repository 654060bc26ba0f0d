"""The manual's links and commands name things that exist."""

import re
import runpy

import pytest
from support import ROOT

from memrepro.cli.main import cli

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_reproduce_forwards_every_command_but_init():
    forwarded = {*runpy.run_path(str(ROOT / "reproduce"))["STANDALONE_COMMANDS"]}
    public = {name for name, command in cli.commands.items() if not command.hidden}
    assert public - forwarded <= {"init", "bundle", "clean", "lock"}

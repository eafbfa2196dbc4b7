import re
import shlex
from pathlib import Path

import pytest

from h3lean.cli.main import main

REPOSITORY = Path(__file__).parents[1]
PAGES = [*sorted(REPOSITORY.glob("README*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_plan_in_the_manual_is_what_the_command_prints(capsys):
    manual = (REPOSITORY / "docs" / "python.md").read_text(encoding="utf-8")
    command, output = re.search(r"\$ h3lean (plan .*?)\n(.*?)```", manual, re.S).groups()
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out == output

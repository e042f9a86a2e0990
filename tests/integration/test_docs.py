"""The docs' examples run, their links lead somewhere, and the tests that they name exist."""

import re

import pytest

from tests.support import run_python
from utils.releases import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_on_a_page_runs_without_a_warning_and_prints_what_the_page_shows(page, tmp_path):
    quiet = {"PYTHONWARNINGS": "ignore:'set_vital' is deprecated"}  # of torchdata
    result = run_python(code="".join(blocks(page, "python")), env=quiet, cwd=tmp_path)
    assert result.stdout == "".join(blocks(page, "output")) and "UserWarning" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda script: script.name)
def test_the_example_scripts_run_without_being_told_to_set_the_epoch(script):
    assert "set_epoch" not in run_python(script).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_difference_names_a_test_that_exists():
    defined = {
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    rows = [line for line in (ROOT / "docs/differences.md").read_text().splitlines() if line.startswith("| ")]
    for row in rows:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert row.endswith("| Test |") or (named and named <= defined), row

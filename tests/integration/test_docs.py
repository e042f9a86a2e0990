"""The docs' examples run, their links lead somewhere, and the tests that they name exist."""

import re
import shutil

import pytest

import collatekit
from tests.releases.record_docs import blocks, without_logs
from tests.support import run_python
from utils import reference
from utils.releases import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
JOBS = [page for page in PAGES if page.parent.name == "jobs"]


def with_code():
    for page in PAGES:
        if code := "".join(blocks(page, "python")):
            is_slow = page in JOBS or ".train()" in code
            yield pytest.param(page, code, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("page", "code"), list(with_code()))
def test_the_python_on_a_page_runs_without_a_warning_and_prints_what_the_page_shows(page, code, tmp_path):
    shutil.copytree(ROOT / "docs/jobs/data", tmp_path, dirs_exist_ok=True)
    quiet = {"PYTHONWARNINGS": "ignore:'set_vital' is deprecated,ignore:'pin_memory' argument"}  # of torch
    result = run_python(code=code, env=quiet | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}, cwd=tmp_path)
    assert without_logs(result.stdout) == "".join(blocks(page, "output"))
    # A subclass of UserWarning is printed under its own name.
    categories = [UserWarning, collatekit.CollatekitWarning, *collatekit.CollatekitWarning.__subclasses__()]
    assert not [kind for kind in categories if f"{kind.__name__}: " in result.stderr], result.stderr[-3000:]


@pytest.mark.parametrize("page", [page for page in JOBS if page.stem != "inference"], ids=lambda page: page.name)
def test_each_job_is_audited_and_trains(page):
    assert re.search(r"audit\(trainer.*raise_for_findings\(\)\ntrainer.train\(", "".join(blocks(page, "python")))


def test_the_manual_is_short_and_the_readme_leads_to_every_page():
    readme, pages = ROOT / "README.md", sorted((ROOT / "docs").rglob("*.md"))
    manual = [readme, *(page for page in pages if page.parent.name != "reference")]
    assert sum(len(page.read_text().split()) for page in manual) <= 10_000
    assert not [page for page in pages if f"]({page.relative_to(ROOT).as_posix()})" not in readme.read_text()]


def test_the_figures_in_the_readme_are_those_of_their_page():
    section = (ROOT / "README.md").read_text().split("## Figures")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| ")]
    assert rows and not [row for row in rows if f"\n{row}" not in (ROOT / "docs/performance.md").read_text()]


@pytest.mark.slow
def test_the_shrunk_benchmark_prints_the_tables_of_the_docs(tmp_path):
    def outlines(text):
        """The header of each table, with the titles of its rows."""
        tables = (table.splitlines() for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE))
        return [(header, [row.split(" | ")[0] for row in rows]) for header, _, *rows in tables]

    printed = run_python("-m", "utils.benchmark", "--shrunk", "--plot", tmp_path / "plot.png", cwd=ROOT).stdout
    found = re.findall(r"^For (.*):\n\n((?:\|.*\n)+)", printed, re.MULTILINE)
    assert len(found) == 4 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    for page, table in found:
        assert outlines(table)[0] in outlines((ROOT / page).read_text()), page


def test_the_reference_is_what_the_docstrings_say():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m utils.reference."
    assert reference.CODES_PAGE.read_text() == reference.codes_page(), "Run python -m utils.reference."
    assert all(f"`{name}`" in reference.page() for name in collatekit.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda script: script.name)
def test_the_example_scripts_run_without_being_told_to_set_the_epoch(script):
    assert "set_epoch" not in run_python(script).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text(errors="ignore")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_difference_names_a_test_that_exists():
    defined = {
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    rows = [line for line in (ROOT / "docs/reference/differences.md").read_text().splitlines() if line.startswith("| ")]
    for row in rows:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert row.endswith("| Test |") or (named and named <= defined), row

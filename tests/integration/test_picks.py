"""Each pick, in a checkout made from the released wheel of the version that it is for."""

import shutil
import subprocess

import pytest

from tests.support import run_python
from utils.picks import all_picks
from utils.releases import ROOT, environment, release_folder

PICKS = all_picks()
COLLATORS = "src/transformers/data/data_collator.py"


def git(checkout, *arguments):
    return subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True, text=True).stdout


def pick(*arguments, check=True):
    return run_python(ROOT / "utils/pick.py", *arguments, check=check)


def make_checkout(folder, version, whole=True):
    package = release_folder(version) / "transformers"
    skipped = shutil.ignore_patterns("__pycache__", *([] if whole else ["models"]))
    shutil.copytree(package, folder / "src/transformers", ignore=skipped)
    git(folder, "init", "--initial-branch=main")
    git(folder, "config", "user.name", "test")
    git(folder, "config", "user.email", "test@example.invalid")
    git(folder, "add", ".")
    git(folder, "commit", "-m", version)
    return folder


def state(checkout):
    return [git(checkout, *command) for command in (["status", "--porcelain"], ["show-ref", "--head"], ["diff"])]


@pytest.mark.slow
@pytest.mark.parametrize("name", PICKS)
def test_its_test_fails_before_the_commit_and_passes_after_a_cherry_pick(name, tmp_path):
    chosen, branch = PICKS[name], f"collatekit/{name}"
    checkout = make_checkout(tmp_path, chosen.release)
    pick(name, checkout)
    assert git(checkout, "log", "--format=%s", f"main..{branch}") == chosen.subject + "\n"
    changed = git(checkout, "diff", "--name-status", "main", branch).split()
    assert changed[0::2] == ["M", "A"] and changed[1].startswith("src/transformers/") and changed[3] == chosen.test_path
    patch = git(checkout, "format-patch", "--stdout", "-1", branch)
    assert "collatekit" not in patch and all(len(line) <= 120 for line in patch.splitlines() if line.startswith("+"))

    env = environment(chosen.release, overlay=False, tensorflow=name == "seeded-masking")
    env |= {"PYTHONPATH": f"{checkout / 'src'}:{env['PYTHONPATH']}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run_its_test():
        arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", chosen.test_path]
        return run_python(*arguments, env=env, cwd=checkout, check=False).stdout

    git(checkout, "checkout", branch, "--", chosen.test_path)
    before = run_its_test().splitlines()[-1]
    assert " failed" in before and "passed" not in before and "error" not in before

    git(checkout, "reset", "--hard")
    git(checkout, "switch", "-c", "other")
    git(checkout, "commit", "--allow-empty", "-m", "Elsewhere")
    git(checkout, "cherry-pick", branch)
    after = run_its_test()
    assert " passed" in after and "failed" not in after and "skipped" not in after, after
    assert "already there" in pick(name, checkout, check=False).stderr


@pytest.fixture
def checkout(tmp_path):
    return make_checkout(tmp_path, "5.27.1", whole=False)


def test_list_and_diff_change_nothing(checkout):
    before = state(checkout)
    assert [line.split()[0] for line in pick("--list").stdout.splitlines()] == list(PICKS)
    verdicts = dict(zip(PICKS, pick("--list", checkout).stdout.splitlines()[1::2], strict=True))
    assert [name for name in PICKS if verdicts[name].strip() == "applies"] == [
        name for name in PICKS if PICKS[name].release == "5.27.1"
    ]
    diff = pick("epoch-seed", checkout, "--diff").stdout
    subprocess.run(["git", "apply", "--check"], cwd=checkout, input=diff, text=True, check=True)
    assert "+    def set_epoch" in diff and state(checkout) == before


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("dirty", "uncommitted changes"),
        ("moved", "code has moved"),
        ("again", "exists already"),
        ("no git", "no git checkout"),
    ],
)
def test_trouble_gets_a_clear_message_and_leaves_the_checkout_as_it_was(checkout, trouble, message):
    file = checkout / COLLATORS
    if trouble in ("dirty", "moved"):
        file.write_text(file.read_text().replace("def create_rng", "def renamed"))
    if trouble == "moved":
        git(checkout, "commit", "-am", "Rename")
    if trouble == "again":
        pick("epoch-seed", checkout)
    before = state(checkout)
    result = pick("epoch-seed", checkout / "missing" if trouble == "no git" else checkout, check=False)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert state(checkout) == before

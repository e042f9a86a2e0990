import ast
import re
import shutil
import sys
import tarfile
import tomllib

from tests.support import run_python
from utils.releases import ROOT


def test_the_source_distribution_has_all_the_source_and_no_tests(tmp_path):
    for name in ("src", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run_python("-m", "build", "--sdist", "--no-isolation", cwd=tmp_path)
    with tarfile.open(*(tmp_path / "dist").iterdir()) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames() if name.endswith(".py")}
    assert shipped == {"setup.py", *(path.relative_to(ROOT).as_posix() for path in (ROOT / "src").rglob("*.py"))}


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"[\w-]+", entry)[0].replace("-", "_") for entry in project["dependencies"]}
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        tree = ast.parse(path.read_text())
        at_run_time = [one for one in tree.body if getattr(getattr(one, "test", None), "id", None) != "TYPE_CHECKING"]
        for node in (node for statement in at_run_time for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    ours = {path.stem for path in (ROOT / "src").iterdir()}
    imported -= {"transformers", "accelerate"}  # only where the user hands us a trainer or a model of theirs
    assert imported - sys.stdlib_module_names - ours - project["optional-dependencies"].keys() == declared

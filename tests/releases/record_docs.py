"""The programs in the docs. `python -m tests.releases.record_docs` stores those of the current version."""

import json
import re
from pathlib import Path

import collatekit
from utils.releases import ROOT

STORED = Path(__file__).parent.parent / "stored"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def without_logs(printed):
    """What a program printed, without the figures that `Trainer` logs."""
    return re.sub(r"^\{'(loss|eval_\w+|train_runtime)'.*\n", "", printed, flags=re.MULTILINE)


def programs(root=ROOT):
    """The code of each page and each script, with the output that the page shows."""
    found = {
        page: {"code": code, "output": "".join(blocks(page, "output"))}
        for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
        if (code := "".join(blocks(page, "python")))
    }
    found |= {
        script: {"code": script.read_text(), "output": None} for script in sorted(root.glob("docs/examples/*.py"))
    }
    return {path.relative_to(root).as_posix(): program for path, program in found.items()}


def store(root=ROOT, version=collatekit.__version__):
    data = root / "docs/jobs/data"
    files = {path.relative_to(data).as_posix(): path for path in sorted(data.rglob("*")) if path.is_file()}
    with open(STORED / f"docs-{version}.json", "x") as file:
        # Latin-1 turns any bytes into text, those of an image too.
        contents = {name: path.read_bytes().decode("latin-1") for name, path in files.items()}
        json.dump({"programs": programs(root), "files": contents}, file, indent=1)


if __name__ == "__main__":
    store()

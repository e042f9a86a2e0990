"""A git checkout. The commit is built beside it, so that a failure at any point leaves it as it was."""

import difflib
import os
import subprocess
import tempfile
from pathlib import Path

from .editing import PickError


class Checkout:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._path = Path(self._git("rev-parse", "--show-toplevel").strip())
            self._head = self._git("rev-parse", "--verify", "HEAD").strip()
        except PickError as error:
            raise PickError(f"{path} is no git checkout with a commit ({error})") from None

    def _git(self, *arguments: str, given: str = "", **variables: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(self._path), *arguments]
        result = subprocess.run(command, input=given.encode(), env=os.environ | variables, capture_output=True)
        if result.returncode:
            raise PickError(f"git {arguments[0]} says: {result.stderr.decode().strip()}")
        return result.stdout.decode()

    def read(self, path: str) -> str | None:
        """A file as HEAD has it."""
        return self._git("cat-file", "blob", f"{self._head}:{path}") if self._mode(path) else None

    def _mode(self, path: str) -> str:
        return self._git("ls-tree", self._head, "--", path).partition(" ")[0]

    def require_clean(self) -> None:
        changes = self._git("status", "--porcelain", "--untracked-files=all", "--", ":!*.pyc").splitlines()
        if changes:
            raise PickError(
                f"the checkout is dirty, with uncommitted changes such as {changes[0][3:]}. Commit or stash them"
            )

    def diff(self, files: dict[str, str]) -> str:
        lines: list[str] = []
        for path, text in files.items():
            old = self.read(path)
            names = "/dev/null" if old is None else f"a/{path}", f"b/{path}"
            lines += difflib.unified_diff((old or "").splitlines(True), text.splitlines(True), *names)
        return "".join(lines)

    def commit_to_new_branch(self, branch: str, files: dict[str, str], message: str) -> None:
        if self._git("branch", "--list", branch):
            raise PickError(f"the branch {branch} exists already. Use it, or delete it with git branch -D {branch}")
        with tempfile.TemporaryDirectory() as folder:
            index = {"GIT_INDEX_FILE": str(Path(folder, "index"))}
            self._git("read-tree", self._head, **index)
            for path, text in files.items():
                blob = self._git("hash-object", "-w", "--stdin", given=text).strip()
                self._git("update-index", "--add", "--cacheinfo", self._mode(path) or "100644", blob, path, **index)
            tree = self._git("write-tree", **index).strip()
        self._git("branch", branch, self._git("commit-tree", tree, "-p", self._head, given=message).strip())

"""Adds the start-up hook to wheels, editable or not. Everything else is in pyproject.toml."""

import py_compile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK_FILES = {
    # The name sorts after `__editable__*.pth`, which must put src/ on the path first.
    "collatekit.pth": "import _collatekit_startup; _collatekit_startup.install()\n",
    # Python 3.15 reads this in place of the import line above (PEP 829).
    "collatekit.start": "_collatekit_startup:install\n",
}


class BuildWithHook(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from the install command's folder, and ignores build_lib.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in HOOK_FILES.items():
            (folder / name).write_text(text)
        if self.editable_mode:
            # pip compiles only what it copies, and under PYTHONDONTWRITEBYTECODE every start would pay 2 ms for it.
            py_compile.compile("src/_collatekit_startup.py")


setup(cmdclass={"build_py": BuildWithHook})

"""Whether the overlay may touch this copy of transformers."""

import json
from importlib import metadata
from pathlib import Path

from packaging.version import Version

OLDEST = (4, 41, 0)
REFERENCE = (5, 27, 1)
# These ship releases, but build them from an unpacked folder, which pip records as if it were a checkout.
_PACKAGERS = {"conda", "debian", "rpm"}


def reason_to_stay_off(version: str, package: Path) -> str | None:
    if (origin := source_checkout(package)) is not None:
        return f"transformers comes from the source checkout {origin}, and the overlay would hide your edits"
    if not OLDEST <= Version(version).release < (REFERENCE[0] + 1,):
        return f"transformers {version} is outside the supported releases, 4.41 to 5.x"
    return None


def source_checkout(package: Path) -> str | None:
    """The tree that the package lies in, or that pip built it from."""
    installed = list(metadata.distributions(name="transformers", path=[str(package.parent)]))
    for found in installed:
        is_packaged = (found.read_text("INSTALLER") or "").strip() in _PACKAGERS
        if not is_packaged and {"vcs_info", "dir_info"} & json.loads(found.read_text("direct_url.json") or "{}").keys():
            return f"that its direct_url.json in {package.parent} names"  # not the URL, which may hold a password
    root = package.parent.parent if package.parent.name == "src" else package.parent
    if root == package.parent and any(found.read_text("METADATA") for found in installed):  # no egg-info
        return None
    return str(root) if any((root / name).exists() for name in (".git", "setup.py", "pyproject.toml")) else None

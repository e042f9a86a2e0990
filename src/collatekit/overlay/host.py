"""Whether the overlay may touch this copy of transformers."""

import json
import re
from pathlib import Path

OLDEST = (4, 41, 0)
REFERENCE = (5, 27, 1)
# These ship releases, but build them from an unpacked folder, which pip records as if it were a checkout.
_PACKAGERS = {"conda", "debian", "rpm"}


def release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return tuple(int(number or 0) for number in numbers.groups()) if numbers else ()


def reason_to_stay_off(version: str, package: Path) -> str | None:
    if (origin := source_checkout(package)) is not None:
        return f"transformers comes from the source checkout {origin}, and the overlay would hide your edits"
    if not OLDEST <= release(version) < (REFERENCE[0] + 1,):
        return f"transformers {version} is outside the supported releases, 4.41 to 5.x"
    return None


def source_checkout(package: Path) -> str | None:
    """The tree that the package lies in, or that pip built it from."""
    installed = list(package.parent.glob("transformers-*.dist-info"))
    for record in (folder / "direct_url.json" for folder in installed if _installer(folder) not in _PACKAGERS):
        if record.is_file() and {"vcs_info", "dir_info"} & json.loads(record.read_bytes()).keys():
            return f"named in {record}"  # not the URL itself, which may hold a password
    root = package.parent.parent if package.parent.name == "src" else package.parent
    if root == package.parent and installed:
        return None
    return str(root) if any((root / name).exists() for name in (".git", "setup.py", "pyproject.toml")) else None


def _installer(dist_info: Path) -> str:
    record = dist_info / "INSTALLER"
    return record.read_text().strip() if record.is_file() else ""

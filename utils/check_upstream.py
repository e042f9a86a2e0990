"""`make check-upstream [VERSION=x.y.z]`: how the two mirrored modules of transformers differ from ours.

It exits with 1 if anything is new, changed or gone beyond what is listed as being on purpose.
"""

import importlib
import inspect
import sys
from importlib import metadata
from types import ModuleType
from typing import Any

from collatekit.overlay.compare import Difference, compare, removed_parameters
from collatekit.overlay.names import KEPT, LEFT_OUT, MIRRORS, SWAPPED, TRIMMED, resolve

from .releases import environment
from .remote import Remote

ON_PURPOSE = "left out on purpose"
KEPT_ON_PURPOSE = "gone, and kept on purpose"
DRIFT = ("new", "changed", "gone")


def _defined_in(module: ModuleType) -> list[str]:
    things = (
        (name, value) for name, value in vars(module).items() if inspect.isclass(value) or inspect.isfunction(value)
    )
    return [name for name, value in things if value.__module__ == module.__name__ and not name.startswith("_")]


def _differences(name: str, theirs: Any, ours: Any) -> list[Difference]:
    if theirs is None:
        return [Difference(KEPT_ON_PURPOSE, name, KEPT[name]) if name in KEPT else Difference("gone", name, "")]
    if ours is None:
        return [Difference(ON_PURPOSE, name, LEFT_OUT[name]) if name in LEFT_OUT else Difference("new", name, "")]
    if name in TRIMMED:
        members = (
            _differences(f"{name}.{member}", resolve(theirs, member), resolve(ours, member)) for member in TRIMMED[name]
        )
        rest = Difference(ON_PURPOSE, name, f"all but its special tokens and {', '.join(TRIMMED[name])}")
        return [rest, *(difference for found in members for difference in found)]
    gone = [Difference("gone", name, f"the parameter {parameter}") for parameter in removed_parameters(theirs, ours)]
    return compare(name, theirs, ours) + gone


def survey() -> tuple[str, list[Difference]]:
    """Runs with the overlay off, on the release to be checked."""
    differences = []
    for module_name, mirror in MIRRORS.items():
        module = importlib.import_module(module_name)
        names = {*_defined_in(module), *(name.partition(".")[0] for name in SWAPPED[module_name])}
        for name in sorted(names):
            differences += _differences(name, resolve(module, name), resolve(mirror, name))
    return importlib.import_module("transformers").__version__, differences


def main(version: str | None = None) -> int:
    with Remote(environment(version or metadata.version("transformers"), overlay=False)) as remote:
        # By its module's name: run with -m, this file is `__main__`, which the other process cannot import.
        found, differences = remote(importlib.import_module("utils.check_upstream").survey)
    print(f"transformers {found} against collatekit")
    for kind in (*DRIFT, ON_PURPOSE, KEPT_ON_PURPOSE):
        listed = [difference for difference in differences if difference.kind == kind]
        print(f"\n{kind.capitalize()}:{'' if listed else ' nothing'}")
        for difference in listed:
            print(f"  {difference.name}{': ' if difference.detail else ''}{difference.detail}")
    return int(any(difference.kind in DRIFT for difference in differences))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

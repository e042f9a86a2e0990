"""`python -m collatekit`: what the overlay does to the installed transformers."""

import importlib
import importlib.util

import _collatekit_loader as loader
import _collatekit_startup as startup

from . import __version__
from .overlay import report
from .overlay.names import SWAPPED

_NO_HOOK = "the start-up hook did not run. Install collatekit with pip, and restart Python without -S"


def describe() -> list[str]:
    lines = [f"collatekit {__version__}"]
    if importlib.util.find_spec("transformers") is None:
        return [*lines, "transformers is not installed, so there is nothing to replace. Import from collatekit."]
    package = importlib.import_module("transformers")
    for name in SWAPPED:
        importlib.import_module(name)
    lines.append(f"transformers {package.__version__} ({package.__path__[0]})")

    reason: str | None
    if loader.setting() == "off":
        reason = "COLLATEKIT_OVERLAY turns it off"
    elif not startup.is_installed():
        reason = f"transformers was imported before collatekit, and {_NO_HOOK}"
    else:
        reason = loader.failure or report.why_off
    if reason is None and startup.started_late:
        lines.append(f"overlay: needs `import collatekit` before transformers ({_NO_HOOK})")
    elif reason is None:
        lines.append("overlay: on")
        lines.append("If a process started before the install, restart it or import collatekit before transformers.")
    else:
        lines.append(f"overlay: {'partly on' if report.replaced else 'off'} ({reason})")
    lines += [f"  replaced    {name}" for name in report.replaced]
    lines += [f"  added       {name}" for name in report.added]
    lines += [f"  left alone  {name}: {why}" for name, why in report.left_alone.items()]
    return lines


if __name__ == "__main__":
    print("\n".join(describe()))

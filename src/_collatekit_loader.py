"""Hands transformers' modules to the overlay. Standard library only, so that it can report a broken collatekit."""

import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.abc import Loader

WATCHED = (
    "transformers",
    "transformers.tokenization_utils_base",
    "transformers.data.data_collator",
    "transformers.trainer",
)

failure: str | None = None
_asking: set[str] = set()
_off = False


def setting() -> str:
    """`"off"`, `"force"` or `"on"`, from COLLATEKIT_OVERLAY."""
    value = os.environ.get("COLLATEKIT_OVERLAY", "").strip().lower()
    if value in ("0", "off", "false", "no"):
        return "off"
    return "force" if value == "force" else "on"


class _Loader:
    """Runs a module with its own loader, then hands it to the overlay before anybody else sees it."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        global failure
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if failure is None:
            try:
                from collatekit.overlay import apply

                apply(name, sys.modules.get(name, module), forced=setting() == "force")
            except Exception as error:  # No fault of ours may stop a program from importing transformers.
                failure = f"{type(error).__name__}: {error}"
                problem = f"collatekit: the overlay failed ({failure}), so {name} is unchanged."
                try:
                    warnings.warn(f"{problem} Set COLLATEKIT_OVERLAY=0 to skip it.", stacklevel=2)
                except Warning as raised:  # under `-W error`
                    print(raised, file=sys.stderr)


def find_spec(name: str, path: list[str] | None, target: Any) -> ModuleSpec | None:
    global _off
    if name not in WATCHED or name in _asking:
        return None
    if name == WATCHED[0] and name not in sys.modules:
        _off = setting() == "off"  # decided once, so that the overlay is never half on
    if _off:
        return None
    _asking.add(name)  # We ask all finders, including our own, so this stops the recursion.
    try:
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
    finally:
        _asking.discard(name)
    if spec is not None and spec.loader is not None and hasattr(spec.loader, "exec_module"):
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
    return spec

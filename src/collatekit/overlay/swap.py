import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from packaging.version import Version

from .._mirror.subclassing.overrides import helper_modules
from ..backends import use_container
from ..errors import warn_once
from ..randomness.process import is_main_process
from ..tokenization_utils_base import BatchEncoding
from ..trainer.fitting import patch_trainer
from . import host
from .compare import compare
from .names import COLLATORS, MIRRORS, SWAPPED, TOKENIZATION, TRAINER, resolve


@dataclass
class OverlayState:
    version: str | None = None
    why_off: str | None = None
    replaced: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)


report = OverlayState()  # There is one transformers in a process, so there is one report.


def _say(message: str) -> None:
    if is_main_process():  # Workers would only repeat their parent.
        try:
            warn_once(report, f"collatekit: {message}")
        except Warning as raised:  # under `-W error`, which must not break the import of transformers
            print(raised, file=sys.stderr)


def apply(name: str, module: ModuleType, forced: bool) -> None:
    """Called right after a watched module has run, and so before other modules bind its names."""
    if report.version is None:
        _check_host(sys.modules["transformers"], forced)
    if report.why_off is not None:
        return
    if name in SWAPPED:
        _swap(name, module)
    elif name == TRAINER:
        patch_trainer(module.Trainer)
    else:
        _export_collators(module)


def _check_host(package: ModuleType, forced: bool) -> None:
    version = str(package.__version__)
    reason = None if forced else host.reason_to_stay_off(version, Path(str(package.__file__)).resolve().parent)
    report.version, report.why_off = version, reason
    if reason is not None:
        advice = "Set COLLATEKIT_OVERLAY=force to replace them anyway, or COLLATEKIT_OVERLAY=0 to silence this warning."
        _say(f"transformers keeps its own collators, because {reason}. {advice}")
    elif Version(version).release > host.REFERENCE:
        tested = ".".join(map(str, host.REFERENCE))
        _say(f"transformers {version} is untested. Batches will be as in {tested}. See python -m collatekit.")


def _swap(module_name: str, module: ModuleType) -> None:
    # Everything that can fail comes before the first change, so that a failure leaves the module whole.
    changes, left_alone = [], {}
    for name in SWAPPED[module_name]:
        theirs, ours = resolve(module, name), resolve(MIRRORS[module_name], name)
        differences = [] if theirs is None else compare(name, theirs, ours)
        if unknown := [f"{found.name}: {found.detail}" for found in differences if found.kind == "new"]:
            left_alone[name] = f"collatekit does not know {'; '.join(unknown)}"
        else:
            parent, _, attribute = name.rpartition(".")
            changes.append((name, getattr(module, parent) if parent else module, attribute, ours, theirs is None))

    for name, owner, attribute, ours, is_new in changes:
        setattr(owner, attribute, ours)
        (report.added if is_new else report.replaced).append(f"{module_name}.{name}")
        if is_new and name.startswith("DataCollator"):
            setattr(sys.modules["transformers.data"], name, ours)
    if module_name == TOKENIZATION:
        if "BatchEncoding" in left_alone:
            use_container(module.BatchEncoding)  # `isinstance` checks need one BatchEncoding class per process.
        else:
            BatchEncoding.__module__ = TOKENIZATION  # so that its pickles load without collatekit
    elif all(name.startswith("DataCollator") for name in left_alone):
        helper_modules.append(module)
    for name, reason in left_alone.items():
        report.left_alone[f"{module_name}.{name}"] = reason
        _say(f"{name} of transformers {report.version} was not replaced, because {reason}.")


class _LazyCollator:
    """Serves a collator that the host lacks from the top of `transformers`.

    It sits on the class of the lazy module, because transformers builds that module a second time behind our back.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: object, owner: type | None = None) -> object:
        if getattr(module, "__name__", None) != "transformers":
            raise AttributeError(self.name)
        __import__(COLLATORS)
        return getattr(sys.modules[COLLATORS], self.name)


def _export_collators(package: ModuleType) -> None:
    exported = set(getattr(package, "__all__", ()))
    if type(package) is not ModuleType:
        for name in SWAPPED[COLLATORS]:
            if name.startswith("DataCollator") and name not in exported:
                setattr(type(package), name, _LazyCollator(name))

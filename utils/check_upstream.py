"""`make check-upstream [VERSION=x.y.z]`: how the two mirrored modules of transformers differ from ours.

It exits with 1 if anything is new, changed or gone beyond what is listed as being on purpose.
"""

import importlib
import inspect
import sys
from importlib import metadata
from types import ModuleType
from typing import Any

from collatekit.overlay.compare import Difference, compare
from collatekit.overlay.names import MIRRORS, SWAPPED, resolve

from .releases import environment
from .remote import Remote

ON_PURPOSE = "left out on purpose"
KEPT_ON_PURPOSE = "gone, and kept on purpose"
DRIFT = ("new", "changed", "gone")

_LOADING = "serves loading and converting tokenizers, which stays with transformers"
_HELPER = "a helper of upstream's own implementation"
LEFT_OUT = {
    "import_protobuf_decode_error": _LOADING,
    "get_fast_tokenizer_file": _LOADING,
    "find_sentencepiece_model_file": _LOADING,
    "load_vocab_and_merges": _LOADING,
    "generate_merges": _LOADING,
    "SpecialTokensMixin": "part of PreTrainedTokenizerBase, as in 5.x",
    "flatten": _HELPER,
    "to_numpy": _HELPER,
    "tolist": _HELPER,
}

KEPT = dict.fromkeys(
    ["DataCollatorForSOP", "DataCollatorForWholeWordMask", "tf_default_data_collator", "_tf_collate_batch"],
    "programs written for 4.x use it",
)

# Of these classes, only the listed members are mirrored.
TRIMMED = {"PreTrainedTokenizerBase": ("pad", "_pad", "get_special_tokens_mask")}


def _defined_in(module: ModuleType) -> list[str]:
    things = (
        (name, value) for name, value in vars(module).items() if inspect.isclass(value) or inspect.isfunction(value)
    )
    return [name for name, value in things if value.__module__ == module.__name__ and not name.startswith("_")]


def _removed_parameters(theirs: Any, ours: Any) -> list[str]:
    """Our positional parameters that upstream lacks. What collatekit adds is keyword-only, so these are gone."""
    their_own, our_own = (
        inspect.signature(one.__init__ if inspect.isclass(theirs) else one).parameters for one in (theirs, ours)
    )
    if any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in their_own.values()):
        return []
    return [name for name, item in our_own.items() if item.kind <= item.POSITIONAL_OR_KEYWORD and name not in their_own]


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
    gone = [Difference("gone", name, f"the parameter {parameter}") for parameter in _removed_parameters(theirs, ours)]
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

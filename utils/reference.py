"""`python -m utils.reference` writes docs/reference/api.md from the docstrings. A test checks that it is current."""

import enum
import inspect
import re
from collections.abc import Iterator

import collatekit

from .releases import ROOT

PAGE = ROOT / "docs/reference/api.md"
_HEAD = """# Reference

These are all public names of `collatekit`. `help(name)` also shows an example, and the arguments of the methods.
This page is made from the docstrings by `python -m utils.reference`.
"""
_ALIASES = """
## Type aliases

`DataCollator` is a function from a list of `InputDataClass` to a dict of columns. `InputDataClass` is any row.
"""


def page() -> str:
    names = [
        name for name in sorted(collatekit.__all__, key=str.lower) if name not in ("DataCollator", "InputDataClass")
    ]
    return _HEAD + "".join("\n" + "\n\n".join(_entry(name)) + "\n" for name in names) + _ALIASES


def _entry(name: str) -> Iterator[str]:
    value = getattr(collatekit, name)
    text = inspect.cleandoc(value.__doc__)
    yield f"## `{name}`"
    yield _one_line(text.split("\n\n")[0])
    has_arguments = not (inspect.isclass(value) and issubclass(value, (enum.Enum, Warning)))
    defaults = inspect.signature(value).parameters if has_arguments else {}
    items = []
    for section in re.findall(r"^(?:Args|Attributes):\n((?: .*\n)*)", text + "\n", re.MULTILINE):
        for names, meaning in re.findall(r"^ {4}(\S.*?): +(.*(?:\n {5,}.*)*)", section, re.MULTILINE):
            default = defaults[names].default if names in defaults else inspect.Parameter.empty
            shown = f"={default!r}" if isinstance(default, (str, int, float, tuple, type(None))) else ""
            items.append(f"- `{names}{shown}`: {_one_line(meaning)}")
    if inspect.isclass(value) and issubclass(value, collatekit.Collator) and value is not collatekit.Collator:
        items.append("- The other arguments are those of [`Collator`](#collator).")
    if items:
        yield "\n".join(items)
    if inspect.isclass(value) and value is not collatekit.Batch and (members := _members(value)):
        yield "Members: " + ", ".join(f"`{member}`" for member in members) + "."


def _members(cls: type) -> list[str]:
    found = {name: inspect.getattr_static(cls, name) for name in dir(cls) if name[0] != "_"}
    functions = {name: getattr(member, "fget", getattr(member, "__func__", member)) for name, member in found.items()}
    ours = (name for name, one in functions.items() if inspect.isfunction(one) and "collatekit" in one.__module__)
    return list(cls.__members__) if isinstance(cls, enum.EnumType) else list(ours)


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page())

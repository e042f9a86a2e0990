"""`python -m utils.reference` writes two pages of docs/reference from the docstrings. Tests keep them current."""

import enum
import inspect
import re
from collections.abc import Callable, Iterator

import collatekit
from collatekit.inspection.checks import CHECKS
from collatekit.unpadding.handle import UnpadHandle

from .releases import ROOT

PAGE = ROOT / "docs/reference/api.md"
_HEAD = """# API

These are all public names of `collatekit`. `python -m utils.reference` makes this page from the docstrings.
A method that several classes have is described under the first of them.
"""
_ALIASES = """
## Type aliases

`DataCollator` is a function from a list of `InputDataClass` to a dict of columns. `InputDataClass` is any row.
"""
CODES_PAGE = ROOT / "docs/reference/audit-codes.md"
_CODES_HEAD = """# The audit's codes

`python -m utils.reference` makes this page from the checks of [the audit](../audit.md). Where a code has several
causes, the report names the one that it found, with the fix for that cause and your trainer.

| Code | Meaning | Usual fix |
|---|---|---|
"""
_REMAKE = "Make the rows with tokenize_chats, or give trl lists of messages."
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n((?:(?: .*)?\n)*)", re.MULTILINE)


def page() -> str:
    values = {name: getattr(collatekit, name) for name in collatekit.__all__} | {"UnpadHandle": UnpadHandle}
    del values["DataCollator"], values["InputDataClass"]
    described: set[object] = set()
    entries = (_entry(name, values[name], described) for name in sorted(values, key=str.lower))
    return _HEAD + "".join("\n" + "\n\n".join(filter(None, entry)) + "\n" for entry in entries) + _ALIASES


def codes_page() -> str:
    rows = (f"| `{code}` | {check.meaning} | {check.fix} |\n" for code, check in sorted(CHECKS.items()))
    return _CODES_HEAD + "".join(rows).replace("{remake}", _REMAKE)


def _entry(name: str, value: Callable[..., object], described: set[object]) -> Iterator[str]:
    yield f"## `{name}`"
    prose, *parts = _SECTION.split(_docstring(value))
    yield from _paragraphs(prose)
    for title, body, prose in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if title in ("Args", "Attributes"):
            yield "\n".join(_items(body, value))
        elif title.startswith("Example"):
            yield "```pycon\n" + inspect.cleandoc("\n" + body) + "\n```"
        else:
            yield f"**{title}:** {_one_line(body)}"
        yield from _paragraphs(prose)
    if isinstance(value, enum.EnumType):
        yield f"Members: {', '.join(f'`{member}`' for member in value.__members__)}."
    elif inspect.isclass(value) and value is not collatekit.Batch:
        yield from _members(value, described)


def _items(section: str, function: Callable[..., object]) -> Iterator[str]:
    parameters = inspect.signature(function).parameters
    for names, meaning in re.findall(r"^ {4}(\S.*?): +(.*(?:\n {5,}.*)*)", section, re.MULTILINE):
        default = parameters[names].default if names in parameters else inspect.Parameter.empty
        shown = f"={default!r}" if isinstance(default, (str, int, float, tuple, type(None))) else ""
        yield f"- `{names}{shown}`: {_one_line(meaning)}"


def _members(cls: type, described: set[object]) -> Iterator[str]:
    lines, inherited = [], []
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if name[0] == "_" or not inspect.isfunction(function) or "collatekit" not in function.__module__:
            continue
        if function in described or not function.__doc__:
            inherited.append(f"`{name}`")
            continue
        described.add(function)
        prose, *parts = _SECTION.split(_docstring(function))
        lines.append(f"- `.{name}`: {_one_line(prose)}")
        for title, body in zip(parts[::3], parts[1::3], strict=True):
            if title == "Args":
                lines += ["  " + item for item in _items(body, function)]
    yield "\n".join(lines)
    yield f"{'Other members' if lines else 'Members'}: {', '.join(inherited)}." if inherited else ""


def _docstring(value: object) -> str:
    return inspect.cleandoc(value.__doc__ or "") + "\n"


def _paragraphs(text: str) -> Iterator[str]:
    return map(_one_line, text.split("\n\n"))


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page())
    CODES_PAGE.write_text(codes_page())

"""State that goes with one of the mirror's collators, but stays out of its attributes.

Programs read `vars(collator)` as its settings, and a subclass is free to take any name that upstream's class lacks.
"""

import weakref
from typing import TypeVar, cast

_Part = TypeVar("_Part")

_parts: dict[int, dict[type, object]] = {}


def hidden(owner: object, kind: type[_Part]) -> _Part:
    """The owner's one instance of `kind`, made on first use."""
    parts = _parts.get(id(owner))
    if parts is None:
        weakref.finalize(owner, _parts.pop, id(owner), None).atexit = False
        parts = _parts.setdefault(id(owner), {})
    return cast(_Part, parts[kind] if kind in parts else parts.setdefault(kind, kind()))


def has_hidden(owner: object, kind: type) -> bool:
    return kind in _parts.get(id(owner), ())

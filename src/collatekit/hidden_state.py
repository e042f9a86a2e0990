"""State that goes with an object and its pickles, but stays out of its attributes.

Programs read `vars(collator)` as its settings, and subclasses are free to take any name. So the mirror cannot keep
its random stream, or what it has warned of, in an attribute. Our own collators share that stream code, and stored
pickles name `restore`. Nothing else belongs here: what a trial found is in `collator.attention`.
"""

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex, TypeVar

_Part = TypeVar("_Part")
_Owner = TypeVar("_Owner")

_parts: dict[int, dict[type, Any]] = {}


def _parts_of(owner: object) -> dict[type, Any]:
    parts = _parts.get(id(owner))
    if parts is None:
        weakref.finalize(owner, _parts.pop, id(owner), None).atexit = False
        parts = _parts.setdefault(id(owner), {})
    return parts


def hidden(owner: object, kind: type[_Part]) -> _Part:
    """The owner's one instance of `kind`, made on first use."""
    parts = _parts_of(owner)
    part: _Part = parts[kind] if kind in parts else parts.setdefault(kind, kind())
    return part


def has_hidden(owner: object, kind: type) -> bool:
    return kind in _parts.get(id(owner), ())


class CarriesHiddenState:
    """Pickles and copies take along each part whose `saved(owner)` is not `None`, and get `kind(saved)`."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        plain = super().__reduce_ex__(protocol)
        parts = sorted(_parts_of(self).items(), key=lambda item: item[0].__name__)
        saved = {
            kind: state for kind, part in parts if hasattr(part, "saved") and (state := part.saved(self)) is not None
        }
        return (restore, (*plain[:2], saved), *plain[2:]) if saved else plain


def restore(make: Callable[..., _Owner], arguments: tuple[object, ...], saved: Mapping[type, object]) -> _Owner:
    """Stored pickles name this function and the classes of the parts."""
    owner = make(*arguments)
    _parts_of(owner).update({kind: kind(state) for kind, state in saved.items()})
    return owner


_rehearsed: contextvars.ContextVar[dict[tuple[int, type], Any] | None] = contextvars.ContextVar("parts", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Within this, collators work on copies of their state and do not warn, however they are reached."""
    token = _rehearsed.set({})
    try:
        yield
    finally:
        _rehearsed.reset(token)


def is_rehearsal() -> bool:
    return _rehearsed.get() is not None


def current_state(owner: object, kind: type[_Part]) -> _Part:
    """`hidden` or, in a rehearsal, a copy of it."""
    copies = _rehearsed.get()
    if copies is None:
        return hidden(owner, kind)
    if (id(owner), kind) not in copies:
        original: Any = hidden(owner, kind)
        state = copy.deepcopy(original.saved(owner))
        copies[id(owner), kind] = owner, type(original)(*[state] * (state is not None))  # the owner keeps its id
    part: _Part = copies[id(owner), kind][1]
    return part

"""A rehearsal runs a user's collator or model without leaving a trace on it. The audit needs that."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar, cast

_State = TypeVar("_State")

# By the id of each original: that original, so that its id stays its own, and its copy.
_copies: ContextVar[dict[int, tuple[object, object]] | None] = ContextVar("copies", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Within this, collators work on copies of their state and do not warn, however they are reached."""
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def is_rehearsal() -> bool:
    return _copies.get() is not None


def rehearsed(state: _State, copy: Callable[[_State], _State]) -> _State:
    """The state itself or, in a rehearsal, that rehearsal's one copy of it."""
    copies = _copies.get()
    if copies is None:
        return state
    if id(state) not in copies:
        copies[id(state)] = state, copy(state)
    return cast(_State, copies[id(state)][1])

"""A switch for those who have to know what a model does without `unpad`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")

_switched_off = ContextVar[tuple[object, ...]]("switched off", default=())


def switched_off(handle: object = None) -> contextlib.AbstractContextManager[None]:
    """Inside this, and only in this thread, the model with this handle makes the plain call. Without one, all do."""
    return assigned(_switched_off, (*_switched_off.get(), handle))


def is_switched_off(handle: object) -> bool:
    return not {handle, None}.isdisjoint(_switched_off.get())


@contextlib.contextmanager
def assigned(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

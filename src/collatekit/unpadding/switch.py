"""A switch for those who have to know what a model does without `unpad`."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_switched_off = contextvars.ContextVar("unpad is switched off", default=False)


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Inside this, and only in this thread, every model makes the plain call."""
    token = _is_switched_off.set(True)
    try:
        yield
    finally:
        _is_switched_off.reset(token)


def is_switched_off() -> bool:
    return _is_switched_off.get()

"""A rehearsal runs a user's collator or model without leaving a trace on it. The audit needs that."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

# In a rehearsal, the copy of each state that was used, by that state. Otherwise `None`.
copies: ContextVar[dict[object, object] | None] = ContextVar("copies", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Within this, collators work on copies of their state and do not warn, however they are reached."""
    token = copies.set({})
    try:
        yield
    finally:
        copies.reset(token)


def is_rehearsal() -> bool:
    return copies.get() is not None

"""Why a check gives no answer. Any other error in a check is a fault of ours, and the audit lets it through."""

import contextlib
from collections.abc import Iterator

from ..models.facts import is_instance


class CannotCheck(Exception):
    """A check lacks something that it needs. The message says what, and what would let it run."""


class Crash(Exception):
    """The user's model, loss, collator or tokenizer raised an error. The message has its type and its text."""


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error!s:.300}".rstrip(":. ")


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    try:
        yield
    except (CannotCheck, Crash):
        raise
    except Exception as error:
        raise Crash(described(error)) from error


def crash_if_out_of_memory(error: Exception) -> None:
    """A lack of memory is not the fault of the rows."""
    # On a CPU, torch raises a plain `RuntimeError`, so only its text tells.
    is_on_a_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if is_on_a_cpu or isinstance(error, MemoryError) or is_instance(error, "torch", "OutOfMemoryError"):
        raise Crash(described(error)) from error

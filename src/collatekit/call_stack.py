"""The only code that reads the call stack. The stack is no interface, so each use here says why nothing else serves."""

import inspect
import site
import sysconfig
from collections.abc import Iterator
from types import FrameType


def _callers() -> Iterator[FrameType]:
    """The frames from the caller of a function in this module outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def users_line() -> tuple[int, str]:
    """The `stacklevel` of the user's nearest line, and its file and number.

    A warning has to point there, and a collator is called through any number of frames of ours and of other libraries.
    Where the stack has no line of the user's, as in a spawned worker, it is the nearest line that is not ours.
    """
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    others = [
        (level, frame)
        for level, frame in enumerate(_callers(), start=1)
        if frame.f_globals.get("__name__", "").partition(".")[0] != __package__
    ]
    users = [pair for pair in others if not (pair[1].f_globals.get("__file__") or "").startswith(libraries)]
    return next(((level, f"{frame.f_code.co_filename}:{frame.f_lineno}") for level, frame in users or others), (1, ""))


def calling_object(module: str, method: str) -> object:
    """The object whose method this call comes from, however indirectly, or `None`.

    A loader passes a collator nothing but the rows. So only the stack shows that a persistent worker has begun a new
    pass, or that accelerate is going to join this batch with others.
    """
    for frame in _callers():
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") == module:
            return frame.f_locals.get("self")
    return None

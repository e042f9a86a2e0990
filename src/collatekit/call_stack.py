"""The only code that reads the call stack. The stack is no interface, so each use here says why nothing else serves."""

import inspect
import re
import site
import sysconfig
from collections.abc import Iterator
from types import FrameType

_OUR_MODULES = re.compile(r"collatekit(\.|$)|_collatekit_")


def _callers() -> Iterator[FrameType]:
    """The frames from the caller of a function in this module outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def users_frame() -> FrameType:
    """The user's nearest line. Where there is none, as in a spawned worker, the nearest line that is not ours.

    A warning has to point there, and a collator is called through any number of frames of ours and of other libraries.
    """
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    frames = list(_callers())
    others = [frame for frame in frames if not _OUR_MODULES.match(frame.f_globals.get("__name__", ""))]
    users = [frame for frame in others if not (frame.f_globals.get("__file__") or "").startswith(libraries)]
    return (users or others or frames)[0]


def calling_object(module: str, method: str, having: str = "__class__") -> object:
    """The object that this call comes from, however indirectly, by a method whose name starts so. Or else `None`.

    Loaders tell a collator, a dataset and a sampler nothing about themselves. So only the stack shows that a persistent
    worker has begun a new pass, that a `Subset` reads packed rows, that a second loader of accelerate sets the epoch,
    that workers fetch ahead, or that accelerate divides batches that are divided already.

    `having` is an attribute that the object must have.
    """
    for frame in _callers():
        is_method = frame.f_code.co_name.startswith(method) and frame.f_globals.get("__name__") == module
        if is_method and hasattr(found := frame.f_locals.get("self"), having):
            return found
    return None

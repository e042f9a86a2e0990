"""The only code that asks the interpreter in place of an object: for frames, live objects, or the home of some code.

None of those is an interface, so each function says why nothing else serves.
"""

import functools
import gc
import inspect
import re
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_OUR_MODULES = re.compile(r"collatekit(\.|$)|_collatekit_")
_LIBRARIES = ("accelerate", "collatekit", "torch", "transformers", "transformers_modules", "trl")


def users_frame() -> FrameType:
    """The user's nearest line. Where there is none, as in a spawned worker, the nearest line that is not ours.

    A warning has to point there, and a collator is called through any number of frames of ours and of other libraries.
    """
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]  # This one would hold itself.
    others = [frame for frame in frames if not _OUR_MODULES.match(frame.f_globals.get("__name__", ""))]
    users = [frame for frame in others if not (frame.f_globals.get("__file__") or "").startswith(libraries)]
    return (users or others or frames)[0]


def _calling_object(module: str, method: str, having: str = "__class__") -> Any:
    """The object with the attribute `having` that this call comes from, by a method whose name starts so. Or `None`.

    Loaders tell a collator, a dataset and a sampler nothing about themselves, so the next five functions need this.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_method = frame.f_code.co_name.startswith(method) and frame.f_globals.get("__name__") == module
        if is_method and hasattr(found := frame.f_locals.get("self"), having):
            return found
    return None


def loader_pass() -> object:
    """Another object for each pass over a `DataLoader`. A persistent worker has to start its random stream again."""
    return _calling_object("torch.utils.data._utils.fetch", "fetch")


def is_read_through_subset() -> bool:
    """A `Subset` of packed rows has to keep its examples, or held-out ones would be trained in a later epoch."""
    return _calling_object("torch.utils.data.dataset", "__getitem", having="indices") is not None


def datasets_of_interrupted_loaders() -> list[object]:
    """A loader of accelerate sets its own epoch as it starts, even if others are in the middle of these datasets."""
    starting = _calling_object("accelerate.data_loader", "__iter__", having="gradient_state")
    loaders = () if starting is None else starting.gradient_state.dataloader_references
    return [loader.dataset for loader in loaders if loader not in (None, starting) and not loader.end_of_dataloader]


def accelerate_divides_batches() -> bool:
    """If a sampler has divided its batches among the ranks already, most examples would never be trained."""
    sharding = _calling_object("accelerate.data_loader", "_iter_with", having="num_processes")
    return sharding is not None and sharding.num_processes > 1


def counter_of_used_batches(first: int) -> Callable[[], int] | None:
    """Workers fetch batches ahead of training, and a resumed run would skip those. `None` without workers."""
    if (iterator := _calling_object("torch.utils.data.dataloader", "_try_put_index", having="_num_yielded")) is None:
        return None
    counts = vars(iterator)  # The iterator itself would keep its workers alive.
    return lambda: int(first + counts["_num_yielded"])


def live_instances(kind: type) -> Iterator[object]:
    """PEFT's prompt learning leaves no trace on the model that it wraps, so only this search finds the wrapper."""
    return (one for one in gc.get_objects() if issubclass(type(one), kind))


def comes_from(function: object, *packages: str) -> bool:
    """Whether the code that does the work, inside all its wrappers, stands in one of these packages.

    No function says what it reads or changes. We know that for some libraries, and treat all other code with care.
    """
    return _is_inside([*_layers(function)][-1], packages)


def is_stock(function: object) -> bool:
    """Whether a function and all its wrappers come from transformers, its neighbours or a model's own repository."""
    return all(_is_inside(layer, _LIBRARIES) for layer in _layers(function))


def package_of(kind: object) -> str:
    """The package that defines a class or a function. It tells the user's own code from a library's."""
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def _layers(function: object) -> Iterator[object]:
    """The function, and each one that it wraps."""
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__self__") and hasattr(function, "__func__"):
            function = function.__func__
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def _is_inside(function: object, packages: tuple[str, ...]) -> bool:
    # `functools.wraps` copies `__module__`, but the globals stay those of the module that holds the code.
    home = str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))
    return any(home == package or home.startswith(f"{package}.") for package in packages)

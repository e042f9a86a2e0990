"""Copies of a user's objects for the audit to work on, so that the originals stay as they are."""

import collections
import contextlib
import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..backends import backend_of
from ..guesses import package_of
from ..models.facts import is_instance

_Value = TypeVar("_Value")
_LIBRARIES = ("builtins", "datasets", "torch", "transformers", "trl")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LARGEST_COPY, _LARGEST_TENSOR = 10_000, 2**20  # entries; anything larger holds data, and not counters


def deep_copy(value: _Value, shared: Iterable[object]) -> _Value:
    """A copy that has its own generators and counters. It shares tokenizers, models and the `shared` objects."""
    attributes = getattr(value, "__dict__", {}).values()
    large = [*shared, *(one for one in attributes if hasattr(one, "pad") or hasattr(one, "parameters"))]
    try:
        return copy.deepcopy(value, {id(one): one for one in large})
    except Exception:  # The user's object holds something that cannot be copied, such as an open file.
        return value


def with_own_state(value: _Value) -> _Value:
    """For an object of the user's own class, a shallow copy that has its own counters, lists and generators."""
    kind = type(value)
    has_hidden_state = any(package_of(base) == "collatekit" or vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    if package_of(kind) in _LIBRARIES or has_hidden_state or not is_plain:
        return value
    twin = object.__new__(kind)
    vars(twin).update({name: copied_state(one) for name, one in vars(value).items()})
    return twin


def copied_state(value: Any) -> Any:
    """A copy of a generator, a small tensor or a small container. Anything else is returned as it is."""
    if type(value) in _GENERATORS or is_instance(value, "torch", "Generator"):
        return copy.deepcopy(value)
    if type(value) in (dict, collections.defaultdict, collections.Counter) and len(value) <= _LARGEST_COPY:
        twin = copy.copy(value)
        dict.update(twin, {name: copied_state(one) for name, one in value.items()})
        return twin
    if type(value) in (list, set, collections.deque) and len(value) <= _LARGEST_COPY:
        return copy.copy(value)
    is_tensor = backend_of(value) is not None and hasattr(value, "clone")
    return value.detach().clone() if is_tensor and value.numel() <= _LARGEST_TENSOR else value


@contextlib.contextmanager
def preserving_settings(tokenizers: Iterable[object]) -> Iterator[None]:
    """A fast tokenizer keeps the truncation and the padding of its last call, and saves them. A copy would be slow."""
    with contextlib.ExitStack() as stack:
        for backend in filter(None, (getattr(one, "backend_tokenizer", None) for one in tokenizers)):
            for name in ("truncation", "padding"):
                settings = getattr(backend, name)
                stack.callback(getattr(backend, f"enable_{name}" if settings else f"no_{name}"), **settings or {})
        yield


def fresh(rows: list[Any]) -> list[Any]:
    """Copies of the rows, because collators that are written by hand often pop keys from them."""
    return [row.copy() if type(row) is dict else row for row in rows]

"""Our pickles are data: a call of `load` with a class's name, the version of the format and plain values.

They name no other module of ours, so the code is free to move. Public attributes, and those of a user's subclass, go
beside the values in the usual way. `migrations.py` opens what earlier releases wrote.
"""

import copyreg
import importlib
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex

FORMAT = 1

Values = dict[str, Any]

_classes: dict[str, type] = {}  # ours, by name
# The patches of `unpad` need torch, so they are imported only when a pickle names one. This module imports them all.
_PATCHES = "collatekit.unpadding.multimodal"

# For a class and its subclasses: takes what an earlier release stored out of the attributes, and loads it.
migrations: dict[type, Callable[[Any, Values], None]] = {}


class PickledAsData:
    """The members have long names, because a user's subclass may take any other name."""

    __slots__ = ()

    # The attributes that stay out of a pickle. `_collatekit_load` makes them from what `_collatekit_save` returns.
    _collatekit_private: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("collatekit."):
            _classes[cls.__name__] = cls

    def _collatekit_save(self) -> Values:
        return {}

    def _collatekit_load(self, values: Values) -> None:
        pass

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        kind, usual = type(self), super().__reduce_ex__(2)
        if isinstance(usual, str):
            return usual
        make, arguments, *rest = usual
        call: tuple[object, ...] = make, FORMAT, self._collatekit_save(), arguments
        if make is copyreg.__newobj__ and arguments == (kind,):  # type: ignore[attr-defined]
            call = kind.__name__ if _classes.get(kind.__name__) is kind else kind, *call[1:3]
        private = {name for base in kind.__mro__ for name in vars(base).get("_collatekit_private", ())}
        return load, call, _without(rest[0] if rest else None, private), *rest[1:]

    def __setstate__(self, state: Values | tuple[Values | None, Values]) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        attributes = {**(attributes or {}), **slots}
        for base in filter(migrations.__contains__, type(self).__mro__):
            migrations[base](self, attributes)
        for name, value in attributes.items():
            if name in slots:
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value


def _without(state: object, names: set[str]) -> object:
    """Python's state of an object is a dict of attributes or, with slots, a pair of such dicts."""
    if type(state) is tuple and len(state) == 2:
        return tuple(_without(part, names) for part in state)
    return {name: value for name, value in state.items() if name not in names} if type(state) is dict else state


def load(kind: Any, version: int, values: Values, arguments: tuple[object, ...] | None = None) -> object:
    """`kind` is the name of a class of ours, or a subclass. With `arguments`, it is what the subclass asked to call."""
    if version > FORMAT:
        raise ValueError(f"This pickle has format {version}, but this collatekit reads up to {FORMAT}. Upgrade it.")
    if isinstance(kind, str) and kind not in _classes:
        importlib.import_module(_PATCHES)
    kind = _classes[kind] if isinstance(kind, str) else kind
    loaded: object = kind.__new__(kind) if arguments is None else kind(*arguments)
    if isinstance(loaded, PickledAsData):
        loaded._collatekit_load(values)
    return loaded

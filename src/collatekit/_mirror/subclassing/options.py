"""The options that collatekit adds to upstream's classes. A subclass owns every name that upstream's class lacks.

So on a subclass an option counts only if it came through our constructor, and we never assign to its own names.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Self, TypeVar, cast

from ...collators.model_option import new_dataclasses
from ...pickles import PickledAsData, Values
from .overrides import is_stock_class, stock
from .side_table import has_hidden, hidden

_Value = TypeVar("_Value")
_Class = TypeVar("_Class", bound=type)

_ADDED = "collatekit"
_KEEP = object()  # Assigning this leaves the attribute unchanged.

# These two are tables because any attribute that we put on a class could collide with a name of a user's subclass.
_defaults: dict[type, dict[str, object]] = {}  # The added options of each class.
_guarded: weakref.WeakSet[type] = weakref.WeakSet()  # The classes whose constructor was checked.


def added(default: _Value) -> _Value:
    """The default of a field that upstream's class does not have."""
    return field(default=default, metadata={_ADDED: True})


def set_option(collator: object, name: str, value: object) -> None:
    """Set an option as if it had been passed to the constructor."""
    if is_stock_class(type(collator)):
        setattr(collator, name, value)
        return
    given = hidden(collator, Given)
    if inspect.getattr_static(collator, name) is given.get(name, added_options(collator)[name]):
        vars(collator)[name] = value  # The attribute is not the subclass's own.
    given[name] = value


def _added_fields(cls: type) -> dict[str, object]:
    return {item.name: item.default for item in dataclasses.fields(cls) if _ADDED in item.metadata}


def added_options(collator: object) -> dict[str, object]:
    return next((_defaults[base] for base in type(collator).__mro__ if base in _defaults), {})


def is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


class Given(dict[str, object]):
    """The options that a subclass's instance passed to our constructor. It may use the same attribute names."""


class HasAddedOptions(PickledAsData):
    def __new__(cls, *args: object, **kwargs: object) -> Self:
        _guard_constructors(cls)
        return super().__new__(cls)

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelt attribute.

        def __setattr__(self, name: str, value: object) -> None:
            if value is _KEEP:
                return
            super().__setattr__(name, value)
            # A program may change an option that it passed to us. A value of another type is the subclass's own.
            is_given = has_hidden(self, Given) and name in (given := hidden(self, Given))
            if is_given and (isinstance(value, type(given[name])) or is_default(value, added_options(self)[name])):
                given[name] = value

    def _collatekit_save(self) -> Values:
        given = {} if is_stock_class(type(self)) else {"options": dict(hidden(self, Given))}
        return super()._collatekit_save() | given

    def _collatekit_load(self, values: Values) -> None:
        super()._collatekit_load(values)
        if "options" in values:
            hidden(self, Given).update(values["options"])


def _guard_constructors(cls: type) -> None:
    """If `@dataclass` wrote a class's `__init__`, the options that it inherited are ours."""
    for base in new_dataclasses(cls, _guarded):
        if options := _added_fields(base):
            base.__init__ = _guarded_init(base.__init__, options)  # type: ignore[misc]


def _guarded_init(init: Callable[..., None], options: dict[str, object]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        if not is_stock_class(type(self)):
            for name, default in options.items():
                value = kwargs.get(name, default)
                if not is_default(value, default):
                    hidden(self, Given)[name] = value
                present = inspect.getattr_static(self, name)  # With `slots=True`, an empty slot hides our default.
                if not inspect.ismemberdescriptor(present) and (is_default(value, default) or present is not default):
                    kwargs[name] = _KEEP
        init(self, *args, **kwargs)

    return __init__


def mirrored(cls: _Class) -> _Class:
    """For a dataclass that stands for one of upstream's, and has fields that are `added`."""
    _guard_constructors(cls)
    _defaults[cls] = _added_fields(cls)
    return stock(cls)


class _SubclassSettings:
    def __init__(self, collator: object) -> None:
        self.__collator = collator
        options, given = added_options(collator), hidden(collator, Given)
        vars(self).update(options | given)
        rng = inspect.getattr_static(collator, "rng", None)
        if "rng" in options and "rng" not in given and isinstance(rng, str) and rng == "example":
            # Only a program written for collatekit sets rng="example", so its seed and id_column are ours too.
            names = {"rng", "seed", "id_column"} & options.keys() - given.keys()
            vars(self).update({name: getattr(collator, name) for name in names})
        if "seed" in options:  # Upstream's class has no seed, so a `generator` is the subclass's own.
            self.generator = None

    def __getattr__(self, name: str) -> object:
        return getattr(self.__collator, name)


def settings_of(collator: _Value) -> _Value:
    """The collator's attributes, with our options as far as they count."""
    return collator if is_stock_class(type(collator)) else cast(_Value, _SubclassSettings(collator))

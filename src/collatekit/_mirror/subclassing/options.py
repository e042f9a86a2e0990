"""The options that collatekit adds to upstream's classes. A subclass owns every name that upstream's class lacks.

So on a subclass an option counts only if it came through our constructor, and we never assign to its own names.
"""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar, cast

from ...hidden_state import CarriesHiddenState, has_hidden, hidden
from .overrides import is_stock_class, stock

_Value = TypeVar("_Value")
_Class = TypeVar("_Class", bound=type)

_ADDED = "collatekit"
_OPTIONS_OF_0_1 = {"seed", "rng", "id_column", "min_masked", "padding_free", "pad_values"}
_KEEP = object()  # Assigning this leaves the attribute unchanged.

# These two are tables because any attribute that we put on a class could collide with a name of a user's subclass.
_defaults: dict[type, dict[str, object]] = {}  # The added options of each class.
_guarded: weakref.WeakSet[type] = weakref.WeakSet()  # The classes whose constructor was checked.


def added(default: _Value, use: Callable[[Any, Any], None] | None = None) -> _Value:
    """The default of a field that upstream's class does not have.

    With `use`, a value is never assigned: that is called with it, once the collator is built.
    """
    return field(default=default, metadata={_ADDED: use})


def set_option(collator: object, name: str, value: object) -> None:
    """Set an option as if it had been passed to the constructor."""
    if is_stock_class(type(collator)):
        setattr(collator, name, value)
        return
    given = hidden(collator, Given)
    if inspect.getattr_static(collator, name) is given.get(name, _options(collator)[name]):  # Not the subclass's own.
        vars(collator)[name] = value
    given[name] = value


def _added_fields(cls: type) -> dict[str, object]:
    return {item.name: item.default for item in dataclasses.fields(cls) if _ADDED in item.metadata}


def _options(collator: object) -> dict[str, object]:
    return next((_defaults[base] for base in type(collator).__mro__ if base in _defaults), {})


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


class Given(dict[str, object]):
    """The options that a subclass's instance passed to our constructor.

    They are hidden state, because the subclass may use the same attribute names. Stored pickles name this class.
    """

    def saved(self, owner: object) -> dict[str, object] | None:
        # An empty dict is saved too. It tells the loader that attributes with our options' names are the subclass's.
        return dict(self) if self or not _options(owner).keys().isdisjoint(vars(owner)) else None


class HasAddedOptions(CarriesHiddenState):
    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Not in `__init_subclass__`, which runs before `@dataclass` writes the subclass's constructor.
        if cls not in _guarded:
            for base in cls.__mro__:
                if issubclass(base, HasAddedOptions) and base not in _guarded:
                    _guard_constructor(base)
        return super().__new__(cls)

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelt attribute.

        def __setattr__(self, name: str, value: object) -> None:
            if value is _KEEP:
                return
            super().__setattr__(name, value)
            # A program may change an option that it passed to us. What a constructor assigns belongs to the subclass.
            if has_hidden(self, Given) and name in (given := hidden(self, Given)):
                same_kind = isinstance(value, type(given[name])) or _is_default(value, _options(self)[name])
                if same_kind and sys._getframe(1).f_code.co_name not in ("__init__", "__post_init__"):
                    given[name] = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if not is_stock_class(type(self)):
            hidden(self, Given)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, object] | tuple[dict[str, object] | None, dict[str, object]]) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            setattr(self, name, value)
        # 0.1.0 stored its options as plain attributes. An attribute named like a later option is the subclass's own.
        defaults = _options(self)
        stored = {name: vars(self)[name] for name in _OPTIONS_OF_0_1 & defaults.keys() & vars(self).keys()}
        is_from_0_1 = stored.keys() >= ({"rng", "id_column"} if "rng" in defaults else {"pad_values"})
        if is_from_0_1 and not is_stock_class(type(self)) and not has_hidden(self, Given):
            changed = {name: value for name, value in sorted(stored.items()) if not _is_default(value, defaults[name])}
            hidden(self, Given).update(changed)


def _guard_constructor(cls: type) -> None:
    """If `@dataclass` wrote the class's `__init__`, the options that it inherited are ours."""
    _guarded.add(cls)
    init = vars(cls).get("__init__")
    if init is None or "__dataclass_fields__" not in vars(cls):
        return
    fields = {item.name: item.type for item in dataclasses.fields(cls) if item.init}
    parameters = inspect.signature(init).parameters
    if not all(name in parameters and parameters[name].annotation is kind for name, kind in fields.items()):
        return
    options = _added_fields(cls)
    if not options:
        return
    uses = {item.name: use for item in dataclasses.fields(cls) if (use := item.metadata.get(_ADDED))}

    @functools.wraps(init)
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        used = {name: value for name in uses if (value := kwargs.pop(name, None)) is not None}
        if not is_stock_class(type(self)):
            for name, default in options.items():
                value = kwargs.get(name, default)
                if not _is_default(value, default):
                    hidden(self, Given)[name] = value
                if _is_default(value, default) or inspect.getattr_static(self, name) is not default:
                    kwargs[name] = _KEEP
        init(self, *args, **kwargs)
        for name, value in used.items():
            uses[name](self, value)

    cls.__init__ = __init__  # type: ignore[misc]


def mirrored(cls: _Class) -> _Class:
    """For a dataclass that stands for one of upstream's, and has fields that are `added`."""
    _guard_constructor(cls)
    _defaults[cls] = _added_fields(cls)
    return stock(cls)


class _SubclassSettings:
    def __init__(self, collator: object) -> None:
        self.__collator = collator
        options, given = _options(collator), hidden(collator, Given)
        vars(self).update(options | given)
        rng = inspect.getattr_static(collator, "rng", None)
        if "rng" in options and "rng" not in given and isinstance(rng, str) and rng == "example":
            # Only a program written for collatekit sets rng="example", so its seed and id_column are ours too.
            names = {"rng", "seed", "id_column"} & options.keys() - given.keys()
            vars(self).update({name: getattr(collator, name) for name in names})
        if "seed" in options:  # Upstream's class has no seed, so a `generator` is the subclass's own.
            self.generator = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__collator, name)


def settings_of(collator: _Value) -> _Value:
    """The collator's attributes, with our options as far as they count."""
    return collator if is_stock_class(type(collator)) else cast(_Value, _SubclassSettings(collator))

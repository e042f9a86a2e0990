"""The causal and span collators are older than `Collator`. This keeps the subclasses of that time working.

Such a subclass may use, for itself, a name that `Collator` later took. A value that makes no sense as our option is
the subclass's own, so we neither overwrite it nor read it. A value that does make sense counts as our option.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

from ..backends import Framework
from ..collators.base import Collator, check_options, is_assigned_by_constructor
from ..collators.steps import Steps
from ..errors import warn_once
from ..layout.forms import FORMS, Form
from ..rows.table import Features
from .calls import AnyFrameworkCollator
from .subclassing.overrides import is_stock_class, stock

if TYPE_CHECKING:
    from collatekit import BatchEncoding


def _is_hook(value: Any) -> bool:
    try:
        inspect.signature(getattr(value, "forward", value)).bind("batch", "random")
    except (TypeError, ValueError):
        return False
    return True


def _is_names(value: object) -> bool:
    return isinstance(value, (list, tuple, set, frozenset)) and all(isinstance(name, str) for name in value)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or hasattr(value, "shape")


def _is_one_of(value: object, *names: str) -> bool:
    return isinstance(value, str) and value in names


# For each name that came with `Collator`: whether a value makes sense as ours, on this collator.
_MAKES_SENSE: dict[str, Callable[[Any, Any], bool]] = {
    "transform": lambda value, _: _is_hook(value),
    "padding": lambda value, collator: (
        value is True
        or _is_one_of(value, "longest")
        or (_is_one_of(value, "max_length") and _is_number(collator.max_length) and not collator.padding_free)
    ),
    "attention": lambda value, _: isinstance(value, Form) or _is_one_of(value, *FORMS),
    "rng": lambda value, collator: (
        _is_one_of(value, "stream") or (_is_one_of(value, "example") and _is_number(collator.seed))
    ),
    "id_column": lambda value, collator: isinstance(value, str) and _is_one_of(collator.rng, "example"),
    "seed": lambda value, _: _is_number(value) and not isinstance(value, float),
    "max_length": lambda value, _: _is_number(value),
    "position_ids_start": lambda value, _: _is_number(value),
    "padding_free": lambda value, _: not callable(value),
    "return_seq_idx": lambda value, _: not callable(value),
    "pad_values": lambda value, _: isinstance(value, Mapping),
    "fillers": lambda value, _: isinstance(value, Mapping),
    "concat_columns": lambda value, _: _is_names(value),
    "own_width": lambda value, _: _is_names(value),
    "model": lambda *_: False,  # Only the constructor reads it.
    "main_column": lambda value, _: isinstance(value, str),
    "predicts_next": lambda value, _: isinstance(value, bool),
}
# A subclass of 0.1.0 that has one of these for itself gets another batch now.
_CHANGE_THE_BATCH = ("max_length", "padding", "padding_free", "ignore_token_ids")


@stock
class ReleasedCollator(AnyFrameworkCollator):
    """Calls go through `torch_call` and its siblings, which a subclass may override."""

    return_tensors: Framework
    _collatekit_first_options: ClassVar[tuple[str, ...]]  # those that it had before `Collator`

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: Framework | None = None) -> BatchEncoding[Any]: ...  # type: ignore[override]

    def __setattr__(self, name: str, value: object) -> None:
        is_option = name in _MAKES_SENSE and is_assigned_by_constructor() and _is_our_field(self, name)
        if is_option and value is getattr(_stock_base(self), name):
            present = inspect.getattr_static(self, name)
            if getattr(present, "fset", None) is None and _is_its_own(self, name, present):
                return  # Our default would overwrite an attribute or a method of the subclass.
        super().__setattr__(name, value)
        if is_option and _is_its_own(self, name, value):  # The program passed this to us, so it is a mistake.
            check_options(cast(Collator, self))


def _stock_base(collator: object) -> type:
    return next(base for base in type(collator).__mro__ if is_stock_class(base))


def _is_its_own(collator: ReleasedCollator, name: str, value: object) -> bool:
    is_new = name not in collator._collatekit_first_options
    return is_new and value is not getattr(_stock_base(collator), name) and not _MAKES_SENSE[name](value, collator)


def _is_our_field(collator: Any, name: str) -> bool:
    return collator.__dataclass_fields__.get(name) in dataclasses.fields(_stock_base(collator))


def _declares(collator: object, name: str) -> bool:
    """Whether a subclass gives the name a value in its body or its own constructor."""
    mro = type(collator).__mro__
    for base in mro[: mro.index(_stock_base(collator))]:
        code = getattr(vars(base).get("__init__"), "__code__", None)
        sets_it = code is not None and code.co_filename != "<string>" and name in code.co_names
        if sets_it or name in vars(base) or name in inspect.get_annotations(base):
            return True
    return False


class _Options:
    """A subclass's attributes, with our defaults in the place of those that are its own."""

    def __init__(self, collator: ReleasedCollator, own: list[str]) -> None:
        self._collator, base = collator, _stock_base(collator)
        vars(self).update({name: getattr(base, name) for name in own})
        if "transform" in own:
            self.transform = self.transform.__get__(collator)  # type: ignore[has-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collator, name)


class ReleasedSteps(Steps):
    @staticmethod
    def options_of_subclass(collator: Collator) -> Collator:
        released = cast(ReleasedCollator, collator)
        own = [name for name in _MAKES_SENSE if _is_its_own(released, name, getattr(collator, name))]
        if "transform" in own and getattr(collator.transform, "__code__", _is_hook.__code__).co_varnames[1:2] == (
            "batch",
        ):
            name = type(collator).__name__
            warn_once(collator, f"{name}.transform is not called, since it does not take (self, batch, random).")
        for field in dataclasses.fields(_stock_base(collator)):
            name = field.name
            is_new = name in _CHANGE_THE_BATCH and name not in (*own, *released._collatekit_first_options)
            if is_new and getattr(collator, name) is not field.default and _declares(collator, name):
                message = (
                    f"{type(collator).__name__} sets {name!r}, which has been an option of its base class since "
                    "collatekit 0.2.0, and the base class acts on it. If the attribute means something else in your "
                    "class, rename it. If you mean the option, pass it to the constructor to stop this warning."
                )
                warn_once(collator, message)
        return cast(Collator, _Options(released, own)) if own else collator

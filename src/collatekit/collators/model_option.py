"""How a model reaches a collator: through `model=`, or from a trainer. The collator keeps only what the trial finds."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from ..errors import check_count
from ..layout.forms import Attention, Form, checked_form
from ..rows.conventions import PadValues
from ..rows.processors import tokenizer_of
from ..tokenizer_protocol import Tokenizer
from .choice import Request, choose_form


class PackingOptions(Protocol):
    """The options that every collator has which can pack."""

    tokenizer: Tokenizer
    pad_to_multiple_of: int | None
    padding_free: bool
    pad_values: PadValues | None
    id_column: str | None
    attention: Attention | Form | None
    position_ids_start: int
    return_seq_idx: bool


class PackingCollator(NamedTuple):
    """A collator that can pack, as a trial sees it."""

    options: PackingOptions
    predicts_next: bool | None
    set_option: Callable[[str, object], None]

    def form_for(self, model: object, *, with_router_loss: bool = False, with_neftune: bool = False) -> Form:
        """What an earlier trial wrote into the options does not count as the user's request."""
        options, earlier = self.options, checked_form(self.options.attention)
        name = None if earlier is None else earlier.name
        if earlier is not None and earlier != Form(earlier.name):
            name = earlier.facts.requested
        asked = tokenizer_of(options.tokenizer), name, self._named_start(), options.return_seq_idx, self.predicts_next
        return choose_form(model, Request(*asked, with_router_loss, with_neftune), earlier)

    def use(self, form: Form) -> None:
        if (start := self._named_start() or form.facts.start or 0) != self.options.position_ids_start:
            self.set_option("position_ids_start", start)
        self.set_option("attention", form)

    def _named_start(self) -> int:
        start, form = check_count("position_ids_start", self.options.position_ids_start, 0), self.options.attention
        return 0 if isinstance(form, Form) and start == form.facts.start else start


@functools.singledispatch
def as_packing(collator: object) -> PackingCollator | None:
    """The classes that can pack register here."""
    return None


_Class = TypeVar("_Class", bound=type)
_seen: weakref.WeakSet[type] = weakref.WeakSet()


def new_dataclasses(cls: type, seen: weakref.WeakSet[type]) -> Iterator[type]:
    """Those of the class and its bases whose `__init__` was written by `@dataclass`, and that were not `seen` before.

    Ask as an instance is made: `__init_subclass__` runs before `@dataclass`, and `__post_init__` may be skipped.
    """
    for base in () if cls in seen else set(cls.__mro__).difference(seen):
        seen.add(base)
        if {"__init__", "__dataclass_fields__"} <= vars(base).keys():
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            fields = [field for field in dataclasses.fields(base) if field.init]
            if all(field.name in parameters and parameters[field.name].annotation is field.type for field in fields):
                yield base


def takes_model(declaring: _Class) -> _Class:
    """For a dataclass with the field `model`. Its constructor and those of its subclasses try that model."""
    ours = vars(declaring)["__dataclass_fields__"]["model"]

    @functools.wraps(vars(declaring)["__init__"], assigned=(), updated=())  # The class keeps its signature.
    def __new__(cls: type, *args: object, **kwargs: object) -> object:
        collator = super(declaring, cls).__new__(cls)  # type: ignore[arg-type]
        for base in new_dataclasses(cls, _seen):
            if ours in dataclasses.fields(base):  # A subclass may use the name `model` for itself.
                base.__init__ = _with_trial(base.__init__)  # type: ignore[misc]
        return collator

    declaring.__new__ = staticmethod(__new__)  # type: ignore[assignment, method-assign]
    return declaring


def _with_trial(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: object, *args: object, model: object = None, **kwargs: object) -> None:
        own = vars(self).get("model")  # A subclass may have assigned a model for itself already.
        init(self, *args, **kwargs)
        if own is not None:
            vars(self)["model"] = own
        if model is not None and (collator := as_packing(self)) is not None:
            form = collator.form_for(model)
            if form.facts.refusal is not None and form.try_again is None and collator.options.padding_free:
                raise ValueError(form.facts.refusal)  # Otherwise the first packed row raises it, if there is one.
            collator.use(form)

    return __init__

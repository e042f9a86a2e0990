"""How a model reaches a collator: through `model=`, or from a trainer. The collator keeps only what the trial finds."""

import functools
import inspect
import weakref
from collections.abc import Callable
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


def takes_model(declaring: _Class) -> _Class:
    """For a dataclass with the field `model`. Its constructor and those of its subclasses try that model.

    They are wrapped on first use: `__init_subclass__` runs before `@dataclass`, and `__post_init__` may be skipped.
    """

    @functools.wraps(vars(declaring)["__init__"], assigned=(), updated=())  # The class keeps its signature.
    def __new__(cls: type, *args: object, **kwargs: object) -> object:
        collator = super(declaring, cls).__new__(cls)  # type: ignore[arg-type]
        if cls not in _seen:
            _wrap_constructors(cls, vars(declaring)["__dataclass_fields__"]["model"])
        return collator

    declaring.__new__ = staticmethod(__new__)  # type: ignore[assignment, method-assign]
    return declaring


def _wrap_constructors(cls: type, model_field: object) -> None:
    """Only those that `@dataclass` wrote with our field. A subclass may use the name `model` for itself."""
    for base in set(cls.__mro__).difference(_seen):
        _seen.add(base)
        init = vars(base).get("__init__")
        if init is not None and vars(base).get("__dataclass_fields__", {}).get("model") is model_field:
            parameter = inspect.signature(init).parameters.get("model")
            if parameter is not None and parameter.annotation is object and parameter.kind is parameter.KEYWORD_ONLY:
                base.__init__ = _with_trial(init)  # type: ignore[misc]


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

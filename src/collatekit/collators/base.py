"""The base of every collator of our own, and of users' collators."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast, overload

from ..backends import Array, Backend, Framework, collator_framework, get_backend
from ..layout.forms import Attention, checked_form
from ..randomness.named import Random
from ..randomness.source import FollowsEpochs, Rng, Seeding
from ..rows.conventions import PadValues
from ..rows.table import Features
from ..tokenizer_protocol import Tokenizer
from .batch import Batch, Value
from .choice import Request, choose_form
from .steps import Steps, length_limits

if TYPE_CHECKING:
    from collatekit import BatchEncoding


def is_assigned_by_constructor() -> bool:
    """Whether the assignment in progress is one of those in the `__init__` that `@dataclass` writes."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__setattr__" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "__init__" and frame.f_code.co_filename == "<string>"


class _TriedModel:
    """Runs the trial when the constructor assigns the model, so that a subclass's `__post_init__` cannot skip it.

    The collator does not keep that model. Whatever a program assigns to `model` later is the program's own.
    """

    def __get__(self, collator: object, owner: type | None = None) -> object:
        return None if collator is None else vars(collator).get("model")

    def __set__(self, collator: "Collator", model: object) -> None:
        if not is_assigned_by_constructor():
            vars(collator)["model"] = model
        elif model is not None:
            request = Request.of(collator._collatekit_steps.options_of(collator), collator.predicts_next)
            form = choose_form(model, request, collator.padding_free)
            collator.attention = cast(Attention, form)
            collator.position_ids_start = request.start or form.facts.start or 0


@dataclass
class Collator(FollowsEpochs):
    """The base class for a collator with an objective of your own. A subclass writes `transform`.

    A call reads the rows, calls `transform`, truncates, pads or packs, and converts the result to tensors.

    Args:
        tokenizer: It gives the pad token, or else EOS, and the sides to pad and to truncate on.
        max_length: The most tokens that an example keeps.
        padding: `True` pads to the longest example, and `"max_length"` pads to `max_length`.
        pad_to_multiple_of: The width of a batch is rounded up to a multiple of this.
        padding_free: Put all examples of a batch into one row, without padding.
        pad_values: The value to pad each named column with. It is needed for columns that are not standard.
        concat_columns: Columns that are joined along their first axis, such as the patches of images.
        return_tensors: `"pt"`, `"tf"`, `"np"` or `"jax"`.
        seed: It gives the collator a random generator of its own.
        rng: With `"example"`, an example's random draws depend only on the seed, the epoch and that example.
        id_column: With `rng="example"`, the column that identifies an example in place of its tokens.
        attention: The inputs that keep packed examples apart. Leave it out, and pass `model` instead.
        position_ids_start: The first position of each packed example, such as 2 for RoBERTa. `model` finds it too.
        return_seq_idx: Add `seq_idx`, the number of each token's example, to packed batches.
        model: A torch model. The constructor tries on it which inputs keep packed examples apart, and then lets it go.

    Example:
        >>> import collatekit
        >>> class DropFirstToken(collatekit.Collator):
        ...     def transform(self, batch, random):
        ...         return {"input_ids": batch["input_ids"].slice(1)}
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> DropFirstToken(tokenizer)([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])["input_ids"].tolist()
        [[6, 7], [9, 0]]
    """

    __slots__ = ("_collatekit_source",)  # So that `vars(collator)` holds only its options.

    tokenizer: Tokenizer
    _: KW_ONLY
    max_length: int | None = None
    padding: Literal[True, "max_length"] = True
    pad_to_multiple_of: int | None = None
    padding_free: bool = False
    pad_values: PadValues | None = None
    concat_columns: Sequence[str] | None = None
    return_tensors: Framework = "pt"
    seed: int | None = None
    rng: Rng = "stream"
    id_column: str | None = None
    attention: Attention | None = None
    position_ids_start: int = 0
    return_seq_idx: bool = False
    model: object = _TriedModel()

    # The column that every row has, and that identifies an example.
    main_column: ClassVar[str] = "input_ids"
    # The columns that do not line up with the ids, such as a decoder's targets. They are padded on the right.
    own_width: ClassVar[tuple[str, ...]] = ()
    # Whether a label is predicted from the token before it. `None` means: if an example's labels are its own ids.
    predicts_next: ClassVar[bool | None] = None
    # The values that columns are padded with, where 0 is wrong and `pad_values` names none.
    fillers: ClassVar[PadValues] = {}

    _collatekit_steps: ClassVar[type[Steps]] = Steps

    def __post_init__(self) -> None:
        options = self._collatekit_steps.options_of(self)
        check_options(options)
        if options.attention is not None:  # As a form, a name is unequal to the same name with a model's facts.
            self.attention = cast(Attention, checked_form(options.attention))

    def transform(self, batch: Batch, random: Random) -> Mapping[str, Value]:
        """Return the columns of the batch by name. By default, those are all columns of the rows.

        Args:
            batch: The columns of the rows, without padding.
            random: Named random draws for these examples.

        Returns:
            `input_ids` as a `Ragged`, and any other columns. A `Ragged` lines up with the ids unless `own_width` names
            it. An array or a list has one value for each example.
        """
        return batch

    @overload
    def __call__(self, features: Features, return_tensors: Literal["np"]) -> "BatchEncoding[Array]": ...
    @overload
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding[Any]": ...
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding[Any]":
        """Make a batch of `features`, a list of rows or a dict of columns. `return_tensors` overrides the option."""
        return self._collate(features, get_backend(collator_framework(return_tensors or self.return_tensors)))

    def _collate(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        with self._collatekit_steps(self, backend) as steps:
            batch = steps.read(features)  # checked columns, with one entry for each example
            columns = steps.transform(batch)  # the objective
            columns = steps.truncate(columns)  # at most max_length tokens for each example
            columns, layouts = steps.lay_out(columns)  # where each token goes, padded or packed
            return steps.emit(columns, layouts)  # tensors, with the inputs that say what each token may see

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        return self._collatekit_source.current().stream(backend, seed)


def check_options(options: Collator) -> None:
    Seeding.checked(options.seed, options.rng, options.id_column)
    collator_framework(options.return_tensors)
    length_limits(options)
    checked_form(options.attention)

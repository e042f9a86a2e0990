"""The base of every collator of our own, and of users'."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast, overload

import numpy as np

from ..attention.forms import Attention, facts_of
from ..attention.packer import expects_packed, form_for_model
from ..backends import Array, Backend, Framework, collator_framework, get_backend
from ..columns.batch import Batch, Value
from ..columns.conventions import PadValues, holds_ids
from ..columns.layout import pads_left
from ..columns.stacking import fitted
from ..columns.table import Features, Table, read_table, warn_dropped
from ..hidden_state import current_state, has_hidden, hidden
from ..randomness.named import Keys, Random
from ..randomness.source import FollowsEpochs, Rng, Seeding, Source
from ..tokenizer_protocol import Tokenizer
from .arrangement import Arrangement, length_limits

if TYPE_CHECKING:
    from collatekit import BatchEncoding


class _TriedModel:
    """Runs the trial as the constructor assigns the model, so that no `__post_init__` can skip it, and keeps nothing.

    Whatever else is assigned to `model` is a subclass's own.
    """

    def __get__(self, collator: object, owner: type | None = None) -> object:
        return None if collator is None else vars(collator).get("model")

    def __set__(self, collator: "Collator", model: object) -> None:
        if "return_seq_idx" not in vars(collator) or has_hidden(collator, _TriedModel):
            vars(collator)["model"] = model
            return
        hidden(collator, _TriedModel)
        if model is not None:
            form = form_for_model(collator, model)
            collator.attention = cast(Attention, form)
            collator.position_ids_start = collator.position_ids_start or form.facts.start or 0


@dataclass
class Collator(FollowsEpochs):
    """Reads rows, calls `transform`, truncates, pads or packs, and converts. A subclass writes `transform`.

    Rows are cut to `max_length` on the tokenizer's `truncation_side`, and padded on its `padding_side` to the longest
    or, with `padding="max_length"`, to that. `pad_values` maps columns to their fillers, and the
    `concat_columns` of all rows, such as images, are joined along their first axis.

    `padding_free` gives one flat row. What keeps its examples apart, and those of rows that come packed, is found by
    a trial on `model` or named by `attention`.
    """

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

    # The column that every row has, and that an example is known by.
    main_column: ClassVar[str] = "input_ids"
    # Columns that do not line up with the ids, such as a decoder's targets. They are padded on the right.
    own_width: ClassVar[tuple[str, ...]] = ()
    # Whether a label is predicted from the token before it. `None`: where an example's labels are its own ids.
    predicts_next: ClassVar[bool | None] = None

    # What columns are padded with, where neither 0 nor `pad_values` is right.
    fillers: ClassVar[PadValues] = {}

    def __post_init__(self) -> None:
        Seeding.checked(self.seed, self.rng, self.id_column)
        collator_framework(self.return_tensors)
        length_limits(self)
        facts_of(self.attention)

    def transform(self, batch: Batch, random: Random) -> Mapping[str, Value]:
        """The columns of the batch by name: `input_ids`, others that line up with it, and those in `own_width`.

        An array or a list gives one value for each example.
        """
        return batch

    @overload
    def __call__(self, features: Features, return_tensors: Literal["np"]) -> "BatchEncoding[Array]": ...
    @overload
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding[Any]": ...
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding[Any]":
        return self._collate(features, get_backend(collator_framework(return_tensors or self.return_tensors)))

    def _collate(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        batch = self._batch(read_table(features, self.main_column, self.concat_columns))
        batch.drop_padding()
        arranged = Arrangement(self, batch, self.transform(batch, self._random(batch, backend)), backend)
        if batch.table.late:
            warn_dropped(self, batch.table.late)
        return arranged.delivered({name: converted(name, value, backend) for name, value in arranged.columns.items()})

    def _batch(self, table: Table) -> Batch:
        return Batch(table, self.main_column, self.id_column, self.own_width, expects_packed(self))

    def _pads_left(self) -> bool:
        return pads_left(getattr(self.tokenizer, "padding_side", "right"))

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        return current_state(self, Source).stream(backend, seed)

    def _random(self, batch: Batch, backend: Backend) -> Random:
        return Random(batch[batch.main], Keys(self, batch.names, backend, self._generator))


def converted(name: str, value: Any, backend: Backend) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind == "f" and value.itemsize == 8:
        return backend.default_floats(value)
    narrow = value.dtype.kind == "i" and value.itemsize < 8 and holds_ids(name)  # torch's losses take int64 alone
    return fitted(name, value.astype(np.int64) if narrow else value, backend)

"""The base of every collator of our own, and of users' collators."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, overload

from ..backends import (
    METHOD_PREFIXES,
    NUMPY,
    Array,
    Backend,
    Framework,
    collator_framework,
    convert_arrays,
    get_backend,
)
from ..layout.forms import Attention, Form, checked_form
from ..randomness.named import Random
from ..randomness.source import FollowsEpochs, Rng, check_seeding
from ..rows.conventions import PadValues
from ..rows.table import Features
from ..tokenizer_protocol import Tokenizer
from .batch import Batch, Value
from .images import with_images
from .model_option import PackingCollator, as_packing, takes_model
from .preparing import Steps, length_limits

if TYPE_CHECKING:
    from collatekit import BatchEncoding


@takes_model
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
            Packed rows need it, or else `attention`.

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
    attention: Attention | Form | None = None
    position_ids_start: int = 0
    return_seq_idx: bool = False
    model: object = None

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
        check_seeding(self.seed, self.rng, self.id_column)
        collator_framework(self.return_tensors)
        length_limits(self)
        self.attention = checked_form(self.attention)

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
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding": ...
    def __call__(self, features: Features, return_tensors: Framework | None = None) -> "BatchEncoding":
        """Make a batch of `features`, a list of rows or a dict of columns. `return_tensors` overrides the option."""
        method = METHOD_PREFIXES[collator_framework(return_tensors or self.return_tensors)] + "_call"
        batch: BatchEncoding = getattr(self, method)(features)
        return batch

    def torch_call(self, examples: Features) -> "BatchEncoding":
        """Make a batch of torch tensors from the rows in `examples`."""
        return self._collate(examples, get_backend("pt"))

    def tf_call(self, examples: Features) -> "BatchEncoding":
        """Make a batch of TensorFlow tensors from the rows in `examples`."""
        return self._collate(examples, get_backend("tf"))

    def numpy_call(self, examples: Features) -> "BatchEncoding":
        """Make a batch of NumPy arrays from the rows in `examples`."""
        return self._collate(examples, NUMPY)

    def jax_call(self, features: Features) -> "BatchEncoding":
        """Make a batch of JAX arrays from the rows in `features`. A subclass's own `numpy_call` serves JAX too."""
        if type(self).numpy_call is not Collator.numpy_call:
            return convert_arrays(self.numpy_call(features), get_backend("jax"))
        return self._collate(features, get_backend("jax"))

    def _collate(self, features: Features, backend: Backend) -> "BatchEncoding":
        has_processor = "image_processor" in getattr(self.tokenizer, "__dict__", ())  # This enters no function.
        kind: type = self._collatekit_steps
        steps: Steps = (with_images(kind) if has_processor else kind)(self, backend)
        try:
            batch = steps.read(features)  # checked columns, with one entry for each example
            columns = steps.transform(batch)  # the objective
            columns = steps.truncate(columns)  # at most max_length tokens for each example
            columns, layouts = steps.lay_out(columns)  # where each token goes, padded or packed
            return steps.emit(columns, layouts)  # tensors, with the inputs that say what each token may see
        except BaseException:
            steps.undo_draws()  # A refused batch leaves the generator as it was.
            raise

    def _generator(self, backend: Backend, seed: int | None) -> contextlib.AbstractContextManager[object]:
        return self._collatekit_source.current().stream(backend, seed)


@as_packing.register
def _(collator: Collator) -> PackingCollator:
    return PackingCollator(collator, collator.predicts_next, functools.partial(setattr, collator))

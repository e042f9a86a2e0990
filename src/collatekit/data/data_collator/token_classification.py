import operator
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..._mirror.calls import AnyFrameworkCollator, Batched
from ..._mirror.dtypes import for_backend
from ..._mirror.padding.routes import label_filler, pad_with, required_layout
from ..._mirror.refusals import refuse_word_labels
from ..._mirror.subclassing.options import added, mirrored, settings_of
from ...backends import Array, Backend
from ...errors import bad_length, warn_once
from ...layout.padded import ExtraSize, Layout
from ...objectives.words import label_tokens
from ...rows.conventions import PadValues
from ...rows.ragged import Ragged
from ...rows.reading import check_aligned, read_flat, read_integers
from ...rows.table import Features, Table, deliver, read_table
from ...rows.values import row_lengths, to_integers
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import Tokenizer

_SHORT_LABELS = "Some rows have fewer labels than ids. The tokens without a label are not scored."


@mirrored
@dataclass
class DataCollatorForTokenClassification(AnyFrameworkCollator):
    """Pads the inputs together with their labels, of which each token has one.

    Args:
        tokenizer: The tokenizer that made the rows. It decides the pad token and the padding side.
        padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not pad.
        max_length: The width for padding="max_length". Longer rows are not truncated.
        pad_to_multiple_of: Round the width up to a multiple of this number.
        label_pad_token_id: The value to pad the labels with. The loss ignores -100.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        pad_values: The value to pad each further column with, such as `{"tags": -100}`.
        word_labels: Use this if the rows have one label for each word, and a `word_ids` column. "first" puts a word's
            label on its first token, and "all" on all of its tokens.
        float_labels: Keep the labels as floats, for regression.

    Example:
        >>> from collatekit import DataCollatorForTokenClassification, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [{"input_ids": [5, 6, 7], "labels": [1, 2, 2]}, {"input_ids": [8], "labels": [3]}]
        >>> DataCollatorForTokenClassification(tokenizer, return_tensors="np")(rows)["labels"].tolist()
        [[1, 2, 2], [3, -100, -100]]
    """

    tokenizer: Tokenizer
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)
    word_labels: Literal["first", "all"] | None = added(None)
    float_labels: bool = added(False)

    # Upstream calls the argument `features` here, and `examples` in the other collators.
    def torch_call(self, features: Features) -> Batched:
        """Make a batch of torch tensors from the rows in `features`."""
        return super().torch_call(features)

    def tf_call(self, features: Features) -> Batched:
        """Make a batch of TensorFlow tensors from the rows in `features`."""
        return super().tf_call(features)

    def numpy_call(self, features: Features) -> Batched:
        """Make a batch of NumPy arrays from the rows in `features`."""
        return super().numpy_call(features)

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> BatchEncoding: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        settings = settings_of(self)
        table = read_table(features, pad_values=settings.pad_values)
        name, rows = table.take_labels()
        words = None if settings.word_labels is None else _take_word_ids(table, settings.word_labels, rows is not None)
        if rows is not None and words is None and row_lengths(rows) != row_lengths(table.require("input_ids")):
            filler = label_filler(self, name, self.label_pad_token_id)
            refuse_word_labels(self.tokenizer, table, name, Ragged(*read_flat(name, rows)), filler)
        batch, layout, _ = pad_with(self, table, backend, ExtraSize(columns=rows is not None))
        if rows is not None:
            ids, filler = required_layout(layout, table), label_filler(self, name, self.label_pad_token_id)
            values, lengths = read_flat(name, rows)
            if settings.float_labels:
                values = values.astype(np.float64)
            else:
                values = to_integers(name, values, lengths, "For regression targets, pass float_labels=True.")
            if words is not None:
                check_aligned("word_ids", words.lengths.tolist(), ids.lengths)
                values = label_tokens(name, Ragged(values, lengths), words, settings.word_labels == "all", filler)
                lengths = ids.lengths
            elif lengths != ids.lengths and any(map(operator.lt, lengths, ids.lengths)):
                warn_once(self, _SHORT_LABELS)
            labels = _padded_labels(name, values, lengths, ids, filler)
            batch[name] = for_backend(name, labels, backend, settings.float_labels)
            if backend.name == "tf":
                # Upstream's TensorFlow path returns a dict of int64, which always has `labels`.
                batch = {key: _widened(value) for key, value in batch.items()} | {"labels": batch[name]}
        return deliver(batch, backend, table)


def _take_word_ids(table: Table, mode: str, needed: bool) -> Ragged | None:
    if mode not in ("first", "all"):
        raise ValueError(f'word_labels={mode!r} is unknown. Use "first" or "all".')
    rows = table.take("word_ids")
    if rows is None and needed:
        raise ValueError(
            "Column 'word_ids' is missing, and word_labels needs it. Store encoding.word_ids() in each row, and pass "
            "remove_unused_columns=False in TrainingArguments, so that Trainer keeps the column."
        )
    return None if rows is None else Ragged(*read_integers("word_ids", rows))


def _widened(value: object) -> object:
    return value.astype(np.int64) if isinstance(value, np.ndarray) and value.dtype.kind in "biu" else value


def _padded_labels(name: str, values: Array, lengths: list[int], ids: Layout, filler: object) -> Array:
    if lengths == ids.lengths:
        return ids.place(values, filler)
    # Labels may stop early or come padded already, but none may land on padding.
    too_long = np.array(lengths) > ids.width
    if not too_long.any():
        labels = Layout(name, lengths, ids.width, ids.left).place(values, filler)
        scored = (labels != filler).any(axis=tuple(range(2, labels.ndim)))
        too_long = np.asarray((scored & ~ids.filled).any(axis=1))
        if not too_long.any():
            return labels
    row = int(too_long.argmax())
    fix = 'Truncate the labels together with the ids. If you have one label for each word, pass word_labels="first".'
    raise bad_length(name, row, lengths[row], f"but the row has {ids.lengths[row]} ids", fix)

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import cast

from ..._mirror.calls import Batched, main_input
from ..._mirror.padding.routes import PADDING_OPTIONS, call_own_pad, has_stock_pad, label_filler, pad_with
from ..._mirror.refusals import refuse_packed_rows, refuse_position_axes
from ..._mirror.subclassing.options import HasAddedOptions, added, mirrored, settings_of
from ...backends import get_backend
from ...layout.media import joined_media
from ...layout.padded import Layout
from ...rows.conventions import IGNORED_LABEL, PadValues
from ...rows.ragged import Ragged
from ...rows.reading import read_integers
from ...rows.stacking import fitted
from ...rows.table import Features, deliver, read_rows, read_table
from ...rows.values import Column, depth, is_sequence, row_lengths
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import CanPad


@mirrored
@dataclass
class DataCollatorWithPadding(HasAddedOptions):
    """Pads the rows of a batch to one width, and renames `label` or `label_ids` to `labels`.

    Use it for classification, and with a feature extractor for speech.

    Args:
        tokenizer: A tokenizer, feature extractor or processor. Its `pad` method decides how rows are padded.
        padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not pad.
        max_length: The width for padding="max_length". Longer rows are not truncated.
        pad_to_multiple_of: Round the width up to a multiple of this number.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        pad_values: The value to pad each further column with, such as `{"tags": -100}`.
        concat_columns: Columns whose rows are joined along their first axis and not padded, such as images.
        decoder_start_token_id: If labels begin with this token, it is removed, because the model adds it again.

    Example:
        >>> from collatekit import DataCollatorWithPadding, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [{"input_ids": [5, 6, 7], "label": 1}, {"input_ids": [8], "label": 0}]
        >>> batch = DataCollatorWithPadding(tokenizer, return_tensors="np")(rows)
        >>> batch["input_ids"].tolist(), batch["attention_mask"].tolist(), batch["labels"].tolist()
        ([[5, 6, 7], [8, 0, 0]], [[1, 1, 1], [1, 0, 0]], [1, 0])
    """

    tokenizer: CanPad
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)
    concat_columns: Sequence[str] | None = added(None)
    decoder_start_token_id: int | None = added(None)

    def __call__(self, features: Features) -> BatchEncoding:
        """Make a batch from `features`, which is a list of rows or a mapping of columns."""
        if not has_stock_pad(self.tokenizer) and _passes_rows_unchanged(self, features):
            if isinstance(features, (list, tuple)):
                table = read_rows(features)
                table.refuse_late()
                refuse_packed_rows(self, table)
                refuse_position_axes(table)
            settings = {name: getattr(self, name) for name in (*PADDING_OPTIONS, "return_tensors")}
            rows = dict(features) if isinstance(features, Mapping) else features
            batch = call_own_pad(self.tokenizer, rows, **settings)
        else:
            batch = _pad(self, features)
        for name in ("label", "label_ids"):
            if name in batch:
                batch["labels"] = batch.pop(name)
        return cast(BatchEncoding, batch)


def _passes_rows_unchanged(collator: DataCollatorWithPadding, features: Features) -> bool:
    """Whether a tokenizer's own `pad` can get the same objects that the collator got."""
    settings = settings_of(collator)
    if settings.pad_values or settings.concat_columns or settings.decoder_start_token_id is not None:
        return False
    if isinstance(features, Mapping):  # only that `pad` knows how many axes one of its examples has
        return not _are_transcripts(collator, features.get("labels"))
    rows = features if isinstance(features, (list, tuple)) else ()
    if collator.return_tensors in ("tf", "jax") or not rows or not all(isinstance(row, Mapping) for row in rows):
        return False
    return depth(rows[0].get("input_ids")) < 2 and not _are_transcripts(collator, [row.get("labels") for row in rows])


def _are_transcripts(collator: DataCollatorWithPadding, labels: Column | None) -> bool:
    """Whether the labels are ragged and belong to a feature extractor, which would not pad them."""
    is_ragged = labels is not None and is_sequence(labels) and len(set(row_lengths(labels) or ())) > 1
    return is_ragged and main_input(collator.tokenizer) != "input_ids"


def _pad(collator: DataCollatorWithPadding, features: Features) -> Batched:
    settings = settings_of(collator)
    table = read_table(features, main_input(collator.tokenizer), settings.concat_columns, settings.pad_values)
    backend = get_backend("np" if collator.return_tensors is None else collator.return_tensors)
    start = settings.decoder_start_token_id
    rows = table.take("labels") if start is not None or _are_transcripts(collator, table.get("labels")) else None
    batch = pad_with(collator, table, None if collator.return_tensors is None else backend).batch
    if rows is not None:
        labels = Ragged(*read_integers("labels", rows))
        # Rows with a decoder input for each label are shifted already, and the model adds no start token to them.
        if start is not None and row_lengths(table.get("decoder_input_ids", [])) != labels.rows.sizes:
            labels = labels.keep((labels.values != start) | (labels.positions() > 0))
        layout = Layout("labels", labels.lengths.tolist(), int(labels.lengths.max()), False)
        padded = layout.place(labels.values, label_filler(collator, "labels", IGNORED_LABEL))
        batch["labels"] = fitted("labels", padded, backend)
    deliver(batch, backend, table)
    if table.media:
        batch.update(joined_media(table.media, backend))
    return batch

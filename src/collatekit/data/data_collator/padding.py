from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from ..._mirror.calls import Batched, main_input
from ..._mirror.options import HasAddedOptions, added, mirrored, settings_of
from ..._mirror.tokenizer_padding import (
    call_own_pad,
    label_filler,
    pad_as_asked,
    padding_settings,
    pads_as_stock,
)
from ...backends import get_backend
from ...columns.container import deliver
from ...columns.conventions import IGNORED_LABEL, PadValues
from ...columns.layout import ExtraSize, Layout
from ...columns.media import joined_media
from ...columns.ragged import Ragged
from ...columns.reading import read_integers
from ...columns.stacking import fitted, row_lengths
from ...columns.table import Features, read_table
from ...columns.values import Column, depth, is_sequence
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import CanPad


@mirrored
@dataclass
class DataCollatorWithPadding(HasAddedOptions):
    """Pads each batch with the tokenizer's `pad`, and renames `label` or `label_ids` to `labels`.

    `pad_values` maps further ragged columns to their fillers, and the `concat_columns` of all rows, such as images, are
    joined along their first axis. Labels that begin with `decoder_start_token_id` lose it, since the model adds it.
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

    def __call__(self, features: Features) -> BatchEncoding[Any]:
        if not pads_as_stock(self.tokenizer) and _goes_as_it_is(self, features):
            settings = padding_settings(self) | {"return_tensors": self.return_tensors}
            batch = call_own_pad(
                self.tokenizer, dict(features) if isinstance(features, Mapping) else features, **settings
            )
        else:
            batch = _pad(self, features)
        for name in ("label", "label_ids"):
            if name in batch:
                batch["labels"] = batch.pop(name)
        return cast("BatchEncoding[Any]", batch)


def _goes_as_it_is(collator: DataCollatorWithPadding, features: Features) -> bool:
    """Whether another `pad` than the stock one gets the very objects that the collator got."""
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
    """Ragged labels, which a feature extractor would not pad."""
    is_ragged = labels is not None and is_sequence(labels) and len(set(row_lengths(labels) or ())) > 1
    return is_ragged and main_input(collator.tokenizer) != "input_ids"


def _pad(collator: DataCollatorWithPadding, features: Features) -> Batched:
    settings = settings_of(collator)
    table = read_table(features, main_input(collator.tokenizer), settings.concat_columns)
    backend, start = get_backend(collator.return_tensors or "np"), settings.decoder_start_token_id
    rows = table.take("labels") if start is not None or _are_transcripts(collator, table.get("labels")) else None
    batch = pad_as_asked(collator, table, collator.return_tensors, ExtraSize())
    if rows is not None:
        labels = Ragged(*read_integers("labels", rows))
        # Rows with a decoder input for each label are shifted already, and the model adds no start token to them.
        if start is not None and row_lengths(table.get("decoder_input_ids", [])) != labels.rows.sizes:
            labels = labels.keep((labels.values != start) | (labels.positions() > 0))
        layout = Layout("labels", labels.lengths.tolist(), int(labels.lengths.max()), False)
        padded = layout.place(labels.values, label_filler(collator, "labels", IGNORED_LABEL))
        batch.update(deliver({"labels": fitted("labels", padded, backend)}, backend, table))
    if table.media:
        batch.update(joined_media(table.media, backend))
    return batch

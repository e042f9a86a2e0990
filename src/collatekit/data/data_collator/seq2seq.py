import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from ..._mirror.calls import main_input
from ..._mirror.padding.columns import Padder
from ..._mirror.padding.request import padding_strategy
from ..._mirror.padding.routes import label_filler, pad_with, pads_on_left
from ..._mirror.subclassing.options import HasAddedOptions, added, mirrored, settings_of
from ...backends import Array, Backend, Tensor, get_backend, to_numpy
from ...errors import check_count
from ...layout.padded import ExtraSize, Layout, round_up
from ...models.facts import is_instance
from ...rows.conventions import PadValues
from ...rows.reading import read_flat
from ...rows.stacking import fitted, stack_numbers
from ...rows.table import Features, Table, deliver, read_table
from ...rows.values import Column, row_lengths, to_integers
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import Tokenizer


@mirrored
@dataclass
class DataCollatorForSeq2Seq(HasAddedOptions):
    """Pads the inputs and the labels, each to their own width, as translation and summarization need.

    Rows without labels give a batch without `labels`.

    Args:
        tokenizer: The tokenizer that made the rows. It decides the pad token and the padding side.
        model: If it has `prepare_decoder_input_ids_from_labels`, the batch also gets `decoder_input_ids`.
        padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not pad.
        max_length: The width for padding="max_length". Longer rows are not truncated.
        pad_to_multiple_of: Round the width up to a multiple of this number.
        label_pad_token_id: The value to pad the labels with. The loss ignores -100.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        pad_values: The value to pad each further column with, such as `{"tags": -100}`.

    Example:
        >>> from collatekit import DataCollatorForSeq2Seq, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [{"input_ids": [5, 6, 7], "labels": [1]}, {"input_ids": [8], "labels": [2, 3]}]
        >>> batch = DataCollatorForSeq2Seq(tokenizer, return_tensors="np")(rows)
        >>> batch["input_ids"].tolist(), batch["labels"].tolist()
        ([[5, 6, 7], [8, 0, 0]], [[1, -100], [2, 3]])
    """

    tokenizer: Tokenizer
    model: object = None
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)

    def __call__(self, features: Features, return_tensors: str | None = None) -> BatchEncoding:
        """Make a batch.

        Args:
            features: A list of rows, or a mapping of columns.
            return_tensors: The framework for this call. The default is the collator's own.
        """
        return_tensors = self.return_tensors if return_tensors is None else return_tensors
        backend = get_backend("np" if return_tensors is None else return_tensors)
        of_inputs, pad_values = None if return_tensors is None else backend, settings_of(self).pad_values or {}
        table = read_table(features, main_input(self.tokenizer), pad_values=pad_values)
        name, rows = table.take_labels()
        if rows is None:
            unpadded = table.take("labels")  # beside a `label` that is None
            batch = pad_with(self, table, of_inputs).batch
            if unpadded is not None:
                labels = to_integers("labels", stack_numbers("labels", unpadded))
                batch["labels"] = fitted("labels", labels, backend)
            return cast(BatchEncoding, deliver(batch, backend, table))
        values, lengths = read_flat(name, rows)
        layout = Layout(name, lengths, _label_width(self, max(lengths)), pads_on_left(self.tokenizer))
        shifts = hasattr(self.model, "prepare_decoder_input_ids_from_labels")
        following = {} if return_tensors is None else _take_decoder_columns(table, layout)
        extra = ExtraSize(bytes=8 * math.prod(layout.shape) * (1 + shifts + len(following)))
        batch = pad_with(self, table, of_inputs, extra).batch

        labels = layout.place(to_integers(name, values, lengths), label_filler(self, name, self.label_pad_token_id))
        batch["labels"] = fitted(name, labels, backend)
        for other, column in following.items():
            padder = Padder(layout, backend, getattr(self.tokenizer, "pad_token_id", None), pad_values)
            batch[other] = padder.padded(other, column)
        if shifts:
            batch["decoder_input_ids"] = _decoder_inputs(self.model, batch["labels"], backend)
        return cast(BatchEncoding, deliver(batch, backend, table))


def _label_width(collator: DataCollatorForSeq2Seq, longest: int) -> int | None:
    strategy = padding_strategy(collator.padding)
    if strategy is PaddingStrategy.DO_NOT_PAD:
        return None
    if strategy is PaddingStrategy.MAX_LENGTH and collator.max_length is not None:
        longest = check_count("max_length", collator.max_length, least=0)
    return round_up(longest, collator.pad_to_multiple_of)


def _take_decoder_columns(table: Table, labels: Layout) -> dict[str, Column]:
    """The decoder's inputs that have one entry for each label, which have to stay as wide as the labels."""
    names = [name for name in ("decoder_input_ids", "decoder_attention_mask") if name in table and not labels.is_full]
    return {name: table.pop(name) for name in names if row_lengths(table[name]) == labels.lengths}


def _decoder_inputs(model: Any, labels: Array, backend: Backend) -> Tensor:
    method_backend = get_backend("pt") if is_instance(model, "torch.nn", "Module") else backend
    shifted = model.prepare_decoder_input_ids_from_labels(labels=method_backend.from_numpy(labels))
    return shifted if method_backend is backend else to_numpy(shifted)

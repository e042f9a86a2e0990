import warnings
from typing import Any

import numpy as np

from ..._mirror.calls import Batched
from ..._mirror.dtypes import for_backend
from ..._mirror.grid import Examples, Grid, written_back
from ..._mirror.masked_batch import ids_grid
from ..._mirror.masking import Masking
from ..._mirror.options import settings_of
from ..._mirror.overrides import is_stock, stock
from ...backends import NUMPY, Array, Backend, Tensor, backend_of
from ...columns.container import deliver
from ...columns.conventions import IGNORED_LABEL
from ...columns.reading import check_aligned, read_integers
from ...columns.stacking import stack_numbers
from ...columns.table import Features, read_table
from ...columns.values import to_integers
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from .language_modeling import DataCollatorForLanguageModeling


@stock
class DataCollatorForSOP(DataCollatorForLanguageModeling):
    """The collator of transformers 4.x for masking with sentence order prediction, as in ALBERT.

    Rows hold `input_ids`, `token_type_ids` and `sentence_order_label`. As upstream's, the `attention_mask` that it
    returns is 0 at the targets and 1 elsewhere, padding included.
    """

    def __post_init__(self) -> None:
        message = (
            "DataCollatorForSOP is gone from transformers 5, and its attention mask covers the targets, not the "
            "padding. DataCollatorForLanguageModeling takes the same rows."
        )
        warnings.warn(message, FutureWarning, stacklevel=5)
        super().__post_init__()
        if settings_of(self).padding_free or not self.mlm:
            raise ValueError("This class always pads and masks. Use DataCollatorForLanguageModeling.")

    def __call__(
        self, examples: Features, return_tensors: str | None = None
    ) -> BatchEncoding[Any]:  # upstream's name for the argument
        return super().__call__(examples, return_tensors)

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        masking, table = Masking(self), read_table(features)
        grid, layout = ids_grid(masking, table, backend, self.pad_to_multiple_of, columns=4)
        types, lengths = read_integers("token_type_ids", table.require("token_type_ids"))
        check_aligned("token_type_ids", lengths, layout.lengths)
        name = "sentence_order_label"
        others = {
            "token_type_ids": layout.place(types, self.tokenizer.pad_token_id),  # upstream's filler
            name: to_integers(name, stack_numbers(name, table.require(name))),
        }
        others = {key: for_backend(key, array, backend) for key, array in others.items()}
        if not is_stock(self, "mask_tokens"):
            with grid.in_progress(), masking.generator(backend):
                inputs, labels, attention = self.mask_tokens(backend.from_numpy(grid.ids))
        else:
            inputs, labels, attention = _mask_and_attention(masking, grid, backend)
        return deliver({"input_ids": inputs, "labels": labels, "attention_mask": attention, **others}, backend, table)

    def mask_tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mask padded ids in place, and return them with their labels and attention mask."""
        backend = backend_of(inputs) or NUMPY
        masked, labels, attention = _mask_and_attention(Masking(self), Grid.of(inputs), backend)
        return *written_back(backend, inputs, masked, labels), backend.beside(attention, inputs)


def _mask_and_attention(masking: Masking, grid: Grid, backend: Backend) -> tuple[Array, Array, Array]:
    special = Examples(grid, masking.tokenizer, tokens_only=False).special_or_padding()
    inputs, labels = masking.mask(grid, backend, special)
    return inputs, labels, (labels == IGNORED_LABEL).astype(np.float32)

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...backends import NUMPY, get_backend
from ...columns.table import Table
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.overrides import is_stock
from ...tokenization_utils_base.pad_request import pad_request
from ...tokenization_utils_base.padding import pad_table
from .base import deliver, main_input, read_batch
from .tokenizer_padding import pad_with, pad_without_fast_tokenizer_warning, padding_settings


@dataclass
class DataCollatorWithPadding:
    """Pads each batch with the tokenizer's `pad`, and renames `label` or `label_ids` to `labels`.

    `pad_values` maps further ragged columns to their fillers.
    """

    tokenizer: Any
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: Mapping[str, Any] | None = None

    def __call__(self, features: Any) -> Any:
        if isinstance(features, Mapping) and not is_stock(self.tokenizer, "pad"):
            # Only that `pad` knows how many axes one of its examples has.
            settings = padding_settings(self) | {"return_tensors": self.return_tensors}
            batch = pad_without_fast_tokenizer_warning(self.tokenizer, dict(features), **settings)
        else:
            table = read_batch(features, self, main_input(self.tokenizer))
            batch = pad_as_asked(self, table, self.return_tensors)
        for name in ("label", "label_ids"):
            if name in batch:
                batch["labels"] = batch.pop(name)
        return batch


def pad_as_asked(collator: Any, table: Table, return_tensors: str | None) -> Any:
    """The finished batch. With `return_tensors=None`, it holds lists."""
    tokenizer, settings = collator.tokenizer, padding_settings(collator)
    if return_tensors is not None:
        backend = get_backend(return_tensors)
        return deliver(pad_with(tokenizer, table, backend, collator.pad_values, **settings)[0], backend, table)
    if is_stock(tokenizer, "pad"):
        batch = pad_table(tokenizer, table, pad_request(tokenizer, *settings.values()), None, collator.pad_values)
    else:
        batch = pad_without_fast_tokenizer_warning(tokenizer, table.rows(), **settings, return_tensors=None)
    return deliver(batch, NUMPY, table)

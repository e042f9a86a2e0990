from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..._mirror.calls import main_input, read_batch
from ..._mirror.overrides import is_stock, stock
from ..._mirror.tokenizer_padding import pad_as_asked, pad_without_fast_tokenizer_warning, padding_settings
from ...tokenization_utils_base import PaddingStrategy


@stock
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

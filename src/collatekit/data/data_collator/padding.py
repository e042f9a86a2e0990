from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

from ..._mirror.calls import main_input
from ..._mirror.options import HasAddedOptions, added, mirrored, settings_of
from ..._mirror.tokenizer_padding import (
    call_own_pad,
    pad_as_asked,
    padding_settings,
    pads_as_stock,
)
from ...columns.conventions import PadValues
from ...columns.layout import Room
from ...columns.table import Features, read_table
from ...columns.values import depth
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import CanPad


@mirrored
@dataclass
class DataCollatorWithPadding(HasAddedOptions):
    """Pads each batch with the tokenizer's `pad`, and renames `label` or `label_ids` to `labels`.

    `pad_values` maps further ragged columns to their fillers.
    """

    tokenizer: CanPad
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)

    def __call__(self, features: Features) -> BatchEncoding[Any]:
        if not pads_as_stock(self.tokenizer) and _goes_as_it_is(self, features):
            settings = padding_settings(self) | {"return_tensors": self.return_tensors}
            batch = call_own_pad(
                self.tokenizer, dict(features) if isinstance(features, Mapping) else features, **settings
            )
        else:
            table = read_table(features, main_input(self.tokenizer))
            batch = pad_as_asked(self, table, self.return_tensors, Room())
        for name in ("label", "label_ids"):
            if name in batch:
                batch["labels"] = batch.pop(name)
        return cast("BatchEncoding[Any]", batch)


def _goes_as_it_is(collator: DataCollatorWithPadding, features: Features) -> bool:
    """Whether another `pad` than the stock one gets the very objects that the collator got."""
    if isinstance(features, Mapping):
        return True  # only that `pad` knows how many axes one of its examples has
    if settings_of(collator).pad_values or collator.return_tensors in ("tf", "jax"):
        return False
    first = features[0] if isinstance(features, (list, tuple)) and features else None
    return isinstance(first, Mapping) and depth(first.get("input_ids")) < 2

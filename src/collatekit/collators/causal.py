"""Next-token prediction."""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ..errors import warn_once
from ..randomness.named import Random
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, TOKENIZER_NOTES
from ..rows.values import to_integers
from .base import Collator
from .batch import Batch, Value
from .returned import goes_with_ids


@dataclass
class CausalLM(Collator):
    """The objective of `DataCollatorForCausalLM`, on the columns that go with the ids."""

    _: KW_ONLY
    ignore_token_ids: Sequence[int] | None = None

    predicts_next = True

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        ids = batch["input_ids"]
        ignored = [batch.aligned(name).values == 0 for name in LOSS_MASKS if name in batch]
        columns = {
            name: batch[name]
            for name in batch
            if name not in (*LOSS_MASKS, *TOKENIZER_NOTES) and goes_with_ids(self, batch, name)
        }
        if (padding := batch.given_padding()) is not None:
            ignored.append(padding)
            columns["attention_mask"] = ids.like((~padding).astype(np.int64))
        if self.ignore_token_ids is not None:
            ignored.append(np.isin(ids.values, list(self.ignore_token_ids)))
        labels = ids.values
        if "labels" in batch:
            labels = to_integers("labels", batch.aligned("labels").values, ids.lengths.tolist())
        if ignored:
            labels = np.where(functools.reduce(operator.or_, ignored), IGNORED_LABEL, labels)
        for name in filter(_looks_like_a_loss_mask, columns):
            if columns[name].values.ndim == 1 and ((columns[name].values == 0) & (labels != IGNORED_LABEL)).any():
                message = (
                    f"Column {name!r} looks like a loss mask, but this collator only passes it on, so tokens are "
                    "scored where it is 0. Rename it to 'completion_mask', unless your own loss applies it."
                )
                warn_once(self, message)
        return {**columns, "labels": ids if labels is ids.values else ids.like(labels)}


@functools.lru_cache(maxsize=256)
def _looks_like_a_loss_mask(name: str) -> bool:
    return re.search("(loss|label|target|train|assistant|completion|response|answer).*_masks?$", str(name)) is not None

"""Pairs of answers, for DPO and its relatives."""

from dataclasses import dataclass

import numpy as np

from ..columns.batch import Batch, Value
from ..columns.ragged import Ragged
from ..randomness.named import Random
from .base import Collator

_SEQUENCES = ("prompt_ids", "chosen_ids", "rejected_ids")


@dataclass
class DataCollatorForPreference(Collator):
    """Rows of `chosen_ids`, `rejected_ids` and perhaps `prompt_ids` give all chosen rows, and then all rejected ones.

    `completion_mask` is 1 for the answers. Columns with one value for each pair are passed on.
    """

    main_column = "chosen_ids"
    predicts_next = True

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        chosen, rejected = batch["chosen_ids"], batch.ids("rejected_ids")
        ids = _one_after_the_other(chosen, rejected)
        completion = ids.like(1)
        if (given := batch.optional_ids("prompt_ids")) is not None:
            prompts = _one_after_the_other(given, given)
            ids = Ragged.join(prompts, ids)
            completion = ids.like((ids.positions() >= ids.spread(prompts.lengths)).astype(np.int64))
        if self.padding_free:  # a first token would be predicted from another answer
            completion = ids.like(completion.values * (ids.positions() > 0))
        others = {name: batch[name] for name in batch if name not in (*_SEQUENCES, "input_ids", "attention_mask")}
        return others | {"input_ids": ids, "completion_mask": completion}

    def _pads_left(self) -> bool:
        return False  # trainers for pairs pass no position ids, so padding on the left would shift the tokens


def _one_after_the_other(*parts: Ragged) -> Ragged:
    return Ragged(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

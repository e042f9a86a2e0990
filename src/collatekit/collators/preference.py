"""Pairs of answers, for DPO and its relatives."""

from dataclasses import dataclass

import numpy as np

from ..layout.unpacking import take_text
from ..randomness.named import Random
from ..rows.ragged import Ragged, Rows
from .base import Collator
from .batch import Batch, Value
from .preparing import Steps

PAIR_TEXTS = ("prompt_ids", "chosen_ids", "rejected_ids")


class _PairSteps(Steps):
    def may_pad_left(self, with_labels: bool) -> bool:
        return False  # Trainers for pairs pass no position ids, so padding on the left would shift the tokens.


@dataclass
class DataCollatorForPreference(Collator):
    """Batches pairs of answers for DPO and its relatives: first all chosen sequences, and then all rejected ones.

    A row has `chosen_ids`, `rejected_ids` and perhaps `prompt_ids`. In the batch, `completion_mask` is 1 for the tokens
    of the answers. Columns with one value for each pair are passed on.

    Args:
        tokenizer: It gives the pad token and the side to truncate on. Padding is always on the right.

    The other arguments are those of `Collator`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> pair = {"prompt_ids": [5], "chosen_ids": [6, 7], "rejected_ids": [8]}
        >>> batch = collatekit.DataCollatorForPreference(tokenizer)([pair])
        >>> batch["input_ids"].tolist(), batch["completion_mask"].tolist()
        ([[5, 6, 7], [5, 8, 0]], [[0, 1, 1], [0, 1, 0]])
    """

    main_column = "chosen_ids"
    predicts_next = True
    _collatekit_steps = _PairSteps

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        chosen = take_text(batch.table, "chosen_ids", batch["chosen_ids"])
        ids = _one_after_the_other(chosen, take_text(batch.table, "rejected_ids"))
        completion = ids.like(1)
        if (given := batch.optional_ids("prompt_ids")) is not None:
            prompt = take_text(batch.table, "prompt_ids", given)
            prompts = _one_after_the_other(prompt, prompt)
            ids = Ragged.join(prompts, ids)
            completion = ids.like((ids.positions() >= ids.spread(prompts.lengths)).astype(np.int64))
        if self.padding_free:  # A first token would be predicted from another answer.
            completion = ids.like(completion.values * (ids.positions() > 0))
        others = {name: batch[name] for name in batch if name not in (*PAIR_TEXTS, "input_ids", "attention_mask")}
        return others | {"input_ids": ids, "completion_mask": completion}


def _one_after_the_other(first: Ragged, second: Ragged) -> Ragged:
    return Ragged(np.concatenate([first.values, second.values]), Rows(first.rows.sizes + second.rows.sizes))

"""The forward process of masked diffusion models, such as LLaDA."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..columns.batch import Batch, Value
from ..columns.conventions import IGNORED_LABEL, LOSS_MASKS, TOKENIZER_NOTES, PadValues
from ..objectives.vocabulary import required_mask_id
from ..randomness.named import Random
from .base import Collator

_LEAST_SHARE = 0.001


@dataclass
class DataCollatorForMaskedDiffusion(Collator):
    """Each example draws t, and each of its tokens is masked with p = 0.001 + 0.999 t.

    Tokens are spared where `completion_mask` or `assistant_masks` is 0. `labels` has the masked tokens, and `p_mask`
    each token's p, by which its loss is to be divided.
    """

    predicts_next = False
    fillers: ClassVar[PadValues] = {"p_mask": 1.0}  # so that dividing by it is safe everywhere

    def __post_init__(self) -> None:
        super().__post_init__()
        required_mask_id(self.tokenizer)

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        ids = batch["input_ids"]
        spared = [batch.aligned(name).values == 0 for name in LOSS_MASKS if name in batch]
        chance = ids.spread(_LEAST_SHARE + (1 - _LEAST_SHARE) * random.per_row("t"))
        masked = random.per_token("mask") < chance
        for tokens in spared:
            masked &= ~tokens
        cells = masked.nonzero()[0]
        inputs, labels = ids.values.copy(), np.full(len(masked), IGNORED_LABEL)
        inputs[cells], labels[cells] = required_mask_id(self.tokenizer), ids.values[cells]
        others = {name: batch[name] for name in batch if name not in ("labels", *LOSS_MASKS, *TOKENIZER_NOTES)}
        return others | {"input_ids": ids.like(inputs), "labels": ids.like(labels), "p_mask": ids.like(chance)}

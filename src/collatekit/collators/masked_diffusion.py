"""The forward process of masked diffusion models, such as LLaDA."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..objectives.vocabulary import required_mask_id
from ..randomness.named import Random
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, TOKENIZER_NOTES, PadValues
from ..rows.labels import APPLIED_MASKS
from ..rows.ragged import Ragged
from .base import Collator
from .batch import Batch, Value

_LEAST_SHARE = 0.001


@dataclass
class DataCollatorForMaskedDiffusion(Collator):
    """Masks tokens as masked diffusion models such as LLaDA are trained: each example draws its own masking rate.

    An example draws a uniform t, and each of its tokens is masked with the probability p = 0.001 + 0.999 t. A token is
    spared where `completion_mask`, `assistant_masks` or `loss_mask` is 0, or `labels` is -100. In the batch, `labels`
    holds the masked tokens, and `p_mask` holds each token's p. Divide each token's loss by that.

    Args:
        tokenizer: It needs a mask token.

    The other arguments are those of `Collator`.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> collator = collatekit.DataCollatorForMaskedDiffusion(tokenizer, seed=0, rng="example")
        >>> batch = collator([tokenizer("The cat is on the mat", add_special_tokens=False)])
        >>> tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(batch["labels"][0])
        ('[MASK] [MASK] [MASK] [MASK] [MASK] [MASK]', 'the cat is on the mat')
    """

    predicts_next = False
    fillers: ClassVar[PadValues] = {"p_mask": 1.0}  # so that dividing by it is safe everywhere

    def __post_init__(self) -> None:
        super().__post_init__()
        required_mask_id(self.tokenizer)

    def transform(self, batch: Batch, random: Random) -> dict[str, Value]:
        ids = batch["input_ids"]
        chance = ids.spread(_LEAST_SHARE + (1 - _LEAST_SHARE) * random.per_row("t"))
        masked = random.per_token("mask") < chance
        for name in filter(batch.__contains__, APPLIED_MASKS):
            masked &= batch.aligned(name).values != 0
        if "labels" in batch and isinstance(batch["labels"], Ragged) and batch.is_aligned("labels"):
            masked &= batch["labels"].values != IGNORED_LABEL
        cells = masked.nonzero()[0]
        inputs, labels = ids.values.copy(), np.full(len(masked), IGNORED_LABEL)
        inputs[cells], labels[cells] = required_mask_id(self.tokenizer), ids.values[cells]
        others = {name: batch[name] for name in batch if name not in ("labels", *LOSS_MASKS, *TOKENIZER_NOTES)}
        return others | {"input_ids": ids.like(inputs), "labels": ids.like(labels), "p_mask": ids.like(chance)}

"""BART's text infilling, on public names alone."""

import math
from dataclasses import dataclass

import numpy as np

from collatekit import Collator, PreTrainedTokenizerFast, Ragged, show


@dataclass(kw_only=True)
class TextInfilling(Collator):
    """Spans of Poisson lengths cover `rate` of the text between BOS and EOS, and each becomes one mask token."""

    own_width = ("labels",)
    rate: float = 0.3
    mean_span: float = 3.0

    def transform(self, batch, random):
        ids = batch["input_ids"]
        text = ids.slice(1, -1)
        budget = np.rint(text.lengths * self.rate).astype(int)

        # Draw more spans than can be needed. Keep those that start within the budget, and cut the last to it.
        chances = [math.exp(k * math.log(self.mean_span) - self.mean_span - math.lgamma(k + 1)) for k in range(64)]
        slots = rows_of((2 * budget / self.mean_span).astype(int) + 24)
        spans = slots.like(np.searchsorted(np.cumsum(chances), random.per_token("length", slots)))
        left = spans.spread(budget) - (spans.cumsum() - spans.values)
        spans = spans.like(np.minimum(spans.values, left)).keep(left > 0)

        # Each place of the result takes one token of the text, or a whole span: none if its length is 0.
        places = rows_of(text.lengths - spans.sum() + spans.lengths)
        is_span = random.choose("place", spans.lengths, places)
        taken = np.ones(len(is_span), int)
        taken[is_span] = spans.values
        tokens = np.append(text.values, 0)[taken.cumsum() - taken]
        noisy = places.like(np.where(is_span, self.tokenizer.mask_token_id, tokens))
        return {"input_ids": Ragged.join(ids.slice(0, 1), noisy, ids.slice(1 + text.lengths)), "labels": ids}


def rows_of(lengths):
    return Ragged(np.zeros(lengths.sum(), bool), lengths)


if __name__ == "__main__":
    bart = PreTrainedTokenizerFast.from_pretrained("FacebookAI/roberta-base")  # which has BART's vocabulary
    rows = [bart("The quick brown fox jumps over the lazy dog, and then runs off into the woods.")]
    show(TextInfilling(bart, seed=0)(rows), bart)

"""BART's text infilling, on public names alone."""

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
        text = np.maximum(ids.lengths - 2, 0)
        budget = np.rint(text * self.rate).astype(int)

        # Draw more spans than can be needed. Keep those that start within the budget, and cut the last to it.
        chances = np.cumprod([np.exp(-self.mean_span), *(self.mean_span / np.arange(1, 64))])
        slots = rows_of((1.5 * budget / self.mean_span).astype(int) + 16)
        spans = slots.like(chances.cumsum().searchsorted(random.per_token("length", slots)))
        left = spans.spread(budget) - (spans.cumsum() - spans.values)
        spans = spans.like(np.minimum(spans.values, left)).keep(left > 0)

        # Each span goes into a gap between the tokens that stay. Gaps are counted over all rows.
        staying = ids.lengths - spans.sum()
        within = 1 + (random.per_token("gap", spans) * spans.spread(staying - 1)).astype(int)
        places = np.sort(spans.spread(staying.cumsum() - staying) + within) + np.arange(len(within))
        taken = np.ones(staying.sum() + len(places), int)  # of the text, by each token of the result
        taken[places] = spans.values
        noisy = ids.values.take(taken.cumsum() - taken)
        noisy[places] = self.tokenizer.mask_token_id
        return {"input_ids": Ragged(noisy, staying + spans.lengths), "labels": ids}


def rows_of(lengths):
    return Ragged(np.zeros(lengths.sum(), bool), lengths)


if __name__ == "__main__":
    bart = PreTrainedTokenizerFast.from_pretrained("FacebookAI/roberta-base")  # which has BART's vocabulary
    rows = [bart("The quick brown fox jumps over the lazy dog, and then runs off into the woods.")]
    show(TextInfilling(bart, seed=0)(rows), bart)

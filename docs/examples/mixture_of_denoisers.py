"""UL2's mixture of denoisers, on public names alone."""

from dataclasses import dataclass

import numpy as np

from collatekit import Collator, PreTrainedTokenizerFast, Ragged, show

TAGS = {"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}
# The kind, the mean span and the rate. S has one span, of a uniform length.
DENOISERS = [
    ("R", 3, 0.15),
    ("R", 8, 0.15),
    ("X", 3, 0.5),
    ("X", 8, 0.5),
    ("X", 64, 0.15),
    ("X", 64, 0.5),
    ("S", np.inf, 0),
]
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


@dataclass(kw_only=True)
class MixtureOfDenoisers(Collator):
    """Each example draws a denoiser, and gets its tag in front. The tokenizer needs `TAGS` and T5's sentinels."""

    own_width = ("labels",)

    def __post_init__(self):
        super().__post_init__()
        self.tags = np.array(self.tokenizer.convert_tokens_to_ids([TAGS[kind] for kind, _, _ in DENOISERS]))
        self.settings = np.array([(mean, rate) for _, mean, rate in DENOISERS])
        self.sentinels = np.array(self.tokenizer.convert_tokens_to_ids(SENTINELS))

    def transform(self, batch, random):
        ids, eos_id = batch["input_ids"], self.tokenizer.eos_token_id
        last = ids.slice(-1)
        text = ids.slice(0, ids.lengths - last.keep(last.values == eos_id).lengths)
        chosen, share = np.divmod(random.per_row("denoiser") * len(DENOISERS), 1)  # what is left is uniform too
        tags, (means, rates) = self.tags[chosen.astype(int)], self.settings[chosen.astype(int)].T

        most = np.maximum(text.lengths - 1, 0)
        noise = np.where(rates == 0, 1 + share * most, np.rint(text.lengths * rates))
        noise = np.minimum(np.maximum(noise, 1), most).astype(int)
        room = np.minimum(np.minimum(noise, text.lengths - noise), len(SENTINELS))
        spans = rows_of(np.minimum(np.maximum(np.rint(noise / means), 1), room).astype(int))

        # Runs of text and of noise take turns, and the last is noise.
        kept, hidden = split(random, "text", text.lengths - noise, spans), split(random, "noise", noise, spans)
        starts = spans.spread(text.lengths.cumsum() - text.lengths) + spans.like(kept + hidden).cumsum() - hidden
        marks = self.sentinels[spans.positions()]
        runs = rows_of(hidden + 1)  # each span's sentinel and tokens
        places, is_mark = runs.spread(starts - 1) + runs.positions(), runs.positions() == 0
        labels, inputs, stays = text.values.take(places), text.values.copy(), np.ones(len(text.values), bool)
        labels[is_mark] = inputs[starts] = marks
        stays[places[~is_mark]], stays[starts] = False, True
        return {
            "input_ids": Ragged.join(ids.token(tags), text.like(inputs).keep(stays), end := ids.token(eos_id)),
            "labels": Ragged.join(Ragged(labels, noise + spans.lengths), end),
        }


def rows_of(lengths):
    return Ragged(np.zeros(lengths.sum(), bool), lengths)


def split(random, name, totals, parts):
    """Each total as so many lengths of at least 1, flat. What is beyond those ones is cut at uniform places."""
    spare = (totals - parts.lengths) * (parts.lengths > 0)
    cuts = (random.per_token(name, parts) * parts.spread(spare + 1)).astype(int)
    cuts[parts.lengths.cumsum()[parts.lengths > 0] - 1] = spare[parts.lengths > 0]
    return 1 + np.diff(np.sort(cuts + parts.spread(spare.cumsum() - spare)), prepend=0)


if __name__ == "__main__":
    t5 = PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
    t5.add_tokens(list(TAGS.values()), special_tokens=True)
    rows = [t5("The quick brown fox jumps over the lazy dog, and then runs off into the woods.")] * 4
    show(MixtureOfDenoisers(t5, seed=0)(rows), t5)

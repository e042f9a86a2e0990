"""UL2's mixture of denoisers, on public names alone."""

from dataclasses import dataclass

import numpy as np

from collatekit import Collator, PreTrainedTokenizerFast, Ragged, show

TAGS = {"R": "[NLU]", "X": "[NLG]", "S": "[S2S]"}
# The kind, the mean span and the rate. S has one span, of a uniform length.
DENOISERS = [("R", 3, 0.15), ("R", 8, 0.15), ("X", 3, 0.5), ("X", 8, 0.5), ("X", 64, 0.15), ("X", 64, 0.5), ("S", 1, 0)]
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


@dataclass(kw_only=True)
class MixtureOfDenoisers(Collator):
    """Each example draws a denoiser, and gets its tag in front. The tokenizer needs `TAGS` and T5's sentinels."""

    own_width = ("labels",)

    def __post_init__(self):
        super().__post_init__()
        self.tags = np.array(self.tokenizer.convert_tokens_to_ids([TAGS[kind] for kind, _, _ in DENOISERS]))
        self.sentinels = np.array(self.tokenizer.convert_tokens_to_ids(SENTINELS))

    def transform(self, batch, random):
        ids, eos_id = batch["input_ids"], self.tokenizer.eos_token_id
        last = ids.slice(-1)
        text = ids.slice(0, ids.lengths - last.keep(last.values == eos_id).lengths)
        chosen = (random.per_row("denoiser") * len(DENOISERS)).astype(int)
        kind, mean, rate = (np.array(column)[chosen] for column in zip(*DENOISERS, strict=True))

        most = np.maximum(text.lengths - 1, 0)
        noise = np.where(kind == "S", 1 + random.per_row("split") * most, np.rint(text.lengths * rate))
        noise = np.minimum(np.maximum(noise, 1), most).astype(int)
        room = np.minimum(np.minimum(noise, text.lengths - noise), len(SENTINELS))
        spans = np.maximum(np.minimum(np.where(kind == "S", 1, np.rint(noise / mean)), room), 1).astype(int)

        # Runs of text and of noise take turns, and the last is noise.
        runs = np.stack([split(random, "text", text.lengths - noise, spans), split(random, "noise", noise, spans)], 1)
        starts = (runs.cumsum() - runs.ravel())[1::2][runs[:, 1] > 0]
        marks = self.sentinels[rows_of(spans).positions()][runs[:, 1] > 0]
        is_noise = np.tile([False, True], len(runs)).repeat(runs.ravel())
        inputs, kept = text.values.copy(), ~is_noise
        inputs[starts], kept[starts] = marks, True
        hidden = np.insert(text.values[is_noise], (runs[:, 1].cumsum() - runs[:, 1])[runs[:, 1] > 0], marks)
        return {
            "input_ids": Ragged.join(ids.token(self.tags[chosen]), text.like(inputs).keep(kept), ids.token(eos_id)),
            "labels": Ragged.join(Ragged(hidden, noise + spans * (noise > 0)), ids.token(eos_id)),
        }


def rows_of(lengths):
    return Ragged(np.zeros(lengths.sum(), bool), lengths)


def split(random, name, totals, parts):
    """The lengths of so many parts of each total, flat, by cuts at uniformly chosen gaps."""
    gaps = rows_of(np.maximum(totals - 1, 0))
    cuts = gaps.like(gaps.positions() + 1).keep(random.choose(name, parts - 1, gaps))
    return Ragged.join(cuts, cuts.token(totals)).values - Ragged.join(cuts.token(0), cuts).values


if __name__ == "__main__":
    t5 = PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
    t5.add_tokens(list(TAGS.values()), special_tokens=True)
    rows = [t5("The quick brown fox jumps over the lazy dog, and then runs off into the woods.")] * 4
    show(MixtureOfDenoisers(t5, seed=0)(rows), t5)

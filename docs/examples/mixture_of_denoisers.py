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
        tokens = np.append(ids.values, eos_id)  # never empty
        has_eos = (tokens[ids.lengths.cumsum() - 1] == eos_id) & (ids.lengths > 0)
        length = ids.lengths - has_eos
        chosen, share = np.divmod(random.per_row("denoiser") * len(DENOISERS), 1)  # what is left is uniform too
        chosen = chosen.astype(int)
        means, rates = self.settings[chosen].T

        most = np.maximum(length - 1, 0)
        noise = np.where(rates == 0, 1 + share * most, np.rint(length * rates))
        noise = np.minimum(np.maximum(noise, 1), most).astype(int)
        clean = length - noise
        room = np.minimum(np.minimum(noise, clean), len(SENTINELS))
        spans = np.minimum(np.maximum(np.rint(noise / means), 1), room).astype(int)

        # Runs of text and of noise take turns, and the last is noise. All rows' runs lie end to end.
        draws = random.per_token("cuts", Ragged(np.empty(2 * spans.sum()), 2 * spans))
        kept, hidden = split(clean, spans, draws[0::2]), split(noise, spans, draws[1::2])
        number = np.arange(len(kept)) - (spans.cumsum() - spans).repeat(spans)
        marks, unsplit = self.sentinels[number], clean * (spans == 0)

        # A sentinel stands for its noise in the inputs, and for the text before that in the labels.
        lengths = clean + spans + 2
        places, ends = (kept + 1).cumsum() + (unsplit + 2).cumsum().repeat(spans) - 2, lengths.cumsum()
        tags = (ends - lengths, self.tags[chosen], 0)
        inputs = Ragged(marked(tokens, ends[-1], tags, (places, marks, hidden), (ends - 1, eos_id, has_eos)), lengths)
        lengths = noise + spans + 1
        places, ends = (hidden + 1).cumsum() - hidden - 1 + np.arange(len(ids)).repeat(spans), lengths.cumsum()
        labels = marked(tokens, ends[-1], (places, marks, kept), (ends - 1, eos_id, unsplit + has_eos))
        return {"input_ids": inputs, "labels": Ragged(labels, lengths)}


def split(totals, parts, draws):
    """Each total as so many lengths of at least 1, flat. What is beyond those ones is cut at uniform places."""
    is_split = parts > 0
    spare = (totals - parts) * is_split
    ends = spare.cumsum()
    cuts = np.zeros(1 + len(draws), int)
    cuts[1:] = (draws * (spare + 1).repeat(parts)).astype(int) + (ends - spare).repeat(parts)
    cuts[parts.cumsum()[is_split]] = ends[is_split]
    cuts.sort()
    return 1 + cuts[1:] - cuts[:-1]


def marked(tokens, size, *kinds):
    """The tokens with marks put in. A kind has its places in the result, its ids, and how many tokens each replaces."""
    steps = np.ones(size, int)
    for places, _, replaced in kinds:
        steps[places] = replaced
    result = tokens.take(steps.cumsum() - 1)
    for places, marks, _ in kinds:
        result[places] = marks
    return result


if __name__ == "__main__":
    t5 = PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
    t5.add_tokens(list(TAGS.values()), special_tokens=True)
    rows = [t5("The quick brown fox jumps over the lazy dog, and then runs off into the woods.")] * 4
    show(MixtureOfDenoisers(t5, seed=0)(rows), t5)

"""What the words of some texts say about their labels, and about which texts belong together."""

import collections
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ..backends import Array
from .dataset_rows import words
from .faults import FEWEST_ROWS
from .sample import SampledRow


class WordVotes:
    """Guesses a text's label by its most telling word. That is enough to show a dependence, and needs no tuning."""

    def __init__(self, known: Iterable[tuple[str, Hashable]]) -> None:
        self._counts: dict[str, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
        for text, label in known:
            for word in set(words(text)):
                self._counts[word][label] += 1

    def guess(self, text: str, own_label: Hashable = None) -> Hashable:
        """The `own_label` of a known text does not count."""
        best: tuple[float, Hashable] = 0, None
        for counts in filter(None, map(self._counts.get, dict.fromkeys(words(text)))):
            others = counts.total() - (own_label is not None)
            votes = (((count - (label == own_label)) / (others + 2), label) for label, count in counts.items())
            best = max(best, *votes, key=lambda vote: vote[0])
        return best[1]


def _accuracy(texts: Sequence[str], labels: Sequence[Hashable]) -> float:
    """The share of the labels that can be guessed from the words of the other texts."""
    votes = WordVotes(known := list(zip(texts, labels, strict=True)))
    return sum(votes.guess(text, label) == label for text, label in known) / len(known)


def tells_far_more(wholes: Sequence[str], rows: Sequence[SampledRow]) -> bool:
    """Whether these texts tell the rows' targets much better than the parts of them that the model gets."""
    if len(rows) < 2 * FEWEST_ROWS:
        return False
    kept = [row.prompt or " ".join(row.inputs) for row in rows]
    wholes = [f"{part} {whole}" for part, whole in zip(kept, wholes, strict=True)]
    if rows[0].label is not None:
        labels = [row.label for row in rows]
        return _accuracy(wholes, labels) > max(_accuracy(kept, labels) + 0.25, 0.8)
    before, after = (overlaps(texts, [row.answer for row in rows])[0] for texts in (wholes, kept))
    return bool(before.diagonal().mean() - before.mean() > 3 * max(after.diagonal().mean() - after.mean(), 0.5))


def usual_values(pairs: Sequence[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
    """For each first value, the second value that it has most often."""
    return dict(pair for pair, _ in reversed(collections.Counter(pairs).most_common()))


def off_the_rule(pairs: Sequence[tuple[Hashable, Hashable]]) -> list[int]:
    """The indices of the pairs whose second value is not the usual one for their first."""
    usual = usual_values(pairs)
    return [index for index, (first, second) in enumerate(pairs) if usual[first] != second]


def overlaps(firsts: Sequence[str], seconds: Sequence[str]) -> tuple[Array, float]:
    """For each first and each second text, the weight of the rare words that they share.

    The number is how much a second text would share with its best match by chance. That is more than its words alone
    suggest if many first texts are like it, as those in its own language are.
    """
    sets = [
        [{word for word in words(text) if word.isalpha() and word[2:]} for text in side] for side in (firsts, seconds)
    ]
    shared = sorted(set().union(*sets[0]) & set().union(*sets[1]))[:8192]
    first, second = (np.array([[word in one for word in shared] for one in side], np.float32) for side in sets)
    weighted = first * np.log(len(first) / np.maximum(first.sum(0), second.sum(0)))
    found, drawn = weighted @ second.T, weighted @ np.random.default_rng(0).permuted(second, axis=0).T
    return found, float(max(drawn.max(0).mean(), np.sort(found, 0)[-3].mean()))

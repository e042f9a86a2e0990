"""Draws by name, for objectives on the core. They are stored data, specified in docs/reference/mask-format.md."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..backends import NUMPY, Array, Backend
from ..rows.ragged import Ragged
from .example import Names, RowDraws, example_keys, scrambled_names, scrambled_places
from .murmur import murmur, scramble
from .source import Seeding, Source

if TYPE_CHECKING:
    from collatekit import Collator

_OPS = NUMPY.ops
_ROW_PLACE = scramble(_OPS, np.full(1, 2**32 - 1, np.uint32))  # no token's position


class Random:
    """Random draws by name, as `Collator.transform` gets them. You do not build one.

    Each draw is a uniform float64 in [0, 1). Draws with different names are independent, and their order does not
    matter. The same name gives the same numbers again.

    Example:
        >>> import collatekit
        >>> class DropTokens(collatekit.Collator):
        ...     def transform(self, batch, random):
        ...         return {"input_ids": batch["input_ids"].keep(random.per_token("drop") >= 0.5)}
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("google-t5/t5-small")
        >>> DropTokens(tokenizer, seed=0, rng="example")([{"input_ids": [5, 6, 7, 8]}])["input_ids"].tolist()
        [[6, 8]]
    """

    def __init__(self, ids: Ragged, source: "Keys") -> None:
        self._ids, self._source = ids, source
        self._keys: Array | None = None

    def per_row(self, name: str) -> Array:
        """One number for each example."""
        low, high = self._named_keys(name)
        return _uniform(murmur(_OPS, high, _ROW_PLACE, scramble(_OPS, low)))

    def per_token(self, name: str, like: Ragged | None = None) -> Array:
        """One number for each token of the ids or, given `like`, of those rows."""
        rows, (low, high) = (self._ids if like is None else like).rows, self._named_keys(name)
        if len(rows) != len(low):
            raise ValueError(f"`like` has {len(rows)} rows, but there are {len(low)} examples. Give it one for each.")
        return _uniform(murmur(_OPS, rows.spread(low), scrambled_places(rows), rows.spread(scramble(_OPS, high))))

    def _named_keys(self, name: str) -> Array:
        if self._keys is None:  # not before, so that an objective that draws nothing leaves the stream alone
            self._keys = self._source.of(self._ids)
        return np.asarray(murmur(_OPS, self._keys, *_name_words(name)))


class Keys:
    """Where the keys of a batch's draws come from: its examples, or the collator's stream."""

    def __init__(self, collator: "Collator", names: Names | None, backend: Backend) -> None:
        self.collator, self.names, self.backend = collator, names, backend
        self._rewind: Callable[[], object] | None = None

    def undo(self) -> None:
        """Put the generator back to where it was before this batch drew from it."""
        if self._rewind is not None:
            self._rewind()

    def of(self, ids: Ragged) -> Array:
        source, (seed, by_example, _) = self._state()
        if not by_example:
            return self._from_stream(ids, (2, len(ids))).astype(np.uint32)
        if self.names is None and (pads := ids.values == self.collator.tokenizer.pad_token_id).any():
            ids = ids.keep(~pads)
        keys = example_keys(seed or 0, source.epoch.value, ids, self.names)
        source.watch_examples(keys, ids.rows)
        return keys

    def priorities(self, ids: Ragged) -> Array:
        source, (seed, by_example, _) = self._state()
        if not by_example:
            return self._from_stream(ids, ids.values.shape)
        draws = RowDraws(seed or 0, source.epoch.value, ids, self.names)
        source.watch_examples(draws.keys, ids.rows)
        return draws.priorities(ids.values)

    def _state(self) -> tuple[Source, Seeding]:
        collator = self.collator
        return collator._collatekit_source.current(), Seeding.checked(collator.seed, collator.rng, collator.id_column)

    def _from_stream(self, ids: Ragged, shape: tuple[int, ...]) -> Array:
        source, (seed, _, _) = self._state()
        if seed is not None:
            source.watch_stream(ids, self.collator.tokenizer)
        with self.collator._generator(self.backend, seed) as generator:
            stream = self.backend.stream(generator)
            self._rewind = self._rewind or stream.checkpoint()
            return np.asarray(stream.integers(np.empty(shape, bool), 2**32))


@functools.lru_cache(maxsize=256)
def _name_words(name: str) -> tuple[Array, Array]:
    words = scrambled_names([name])
    return words[:1], words[1:]


def _uniform(words: Array) -> Array:
    return words * 2.0**-32


def format_1_priorities(random: Random, ids: Ragged) -> Array:
    """One word for each token, as span corruption drew them before draws had names."""
    return random._source.priorities(ids)

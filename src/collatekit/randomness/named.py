"""Draws by name, for objectives on the core. They are stored data, specified in docs/reference/mask-format.md."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..backends import NUMPY_OPS, Array, Backend
from ..rows.ragged import Ragged
from .example import Names, example_keys, scrambled_names, scrambled_places
from .murmur import murmur, scramble
from .source import check_seeding

if TYPE_CHECKING:
    from collatekit import Collator

_ROW_PLACE = scramble(NUMPY_OPS, np.full(1, 2**32 - 1, np.uint32))  # no token's position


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

    def __init__(self, ids: Ragged, source: tuple["Collator", Names | None, Backend]) -> None:
        self._ids, (self._collator, self._names, self._backend) = ids, source
        self._keys: Array | None = None
        self._rewind: Callable[[], object] | None = None  # It puts the generator back to where it was for this batch.

    def per_row(self, name: str) -> Array:
        """One number for each example."""
        low, high = self._named_keys(name)
        return _uniform(murmur(NUMPY_OPS, high, _ROW_PLACE, scramble(NUMPY_OPS, low)))

    def per_token(self, name: str, like: Ragged | None = None) -> Array:
        """One number for each token of the ids or, given `like`, of those rows."""
        rows, (low, high) = (self._ids if like is None else like).rows, self._named_keys(name)
        if len(rows) != len(low):
            raise ValueError(f"`like` has {len(rows)} rows, but there are {len(low)} examples. Give it one for each.")
        return _uniform(
            murmur(NUMPY_OPS, rows.spread(low), scrambled_places(rows), rows.spread(scramble(NUMPY_OPS, high)))
        )

    def _named_keys(self, name: str) -> Array:
        if self._keys is None:  # not before, so that an objective that draws nothing leaves the stream alone
            self._keys = self._draw(self._ids, for_each_token=False)
        return np.asarray(murmur(NUMPY_OPS, self._keys, *_name_words(name)))

    def _draw(self, ids: Ragged, for_each_token: bool) -> Array:
        """Two words for each example, or one for each token. They come from the examples, or from the stream."""
        collator, source = self._collator, self._collator._collatekit_source.current()
        seed, by_example = check_seeding(collator.seed, collator.rng, collator.id_column)
        if not by_example:
            if seed is not None:
                source.watch_stream(ids, collator.tokenizer)
            with collator._generator(self._backend, seed) as generator:
                stream = self._backend.stream(generator)
                self._rewind = self._rewind or stream.checkpoint()
                words = stream.integers(np.empty(ids.values.shape if for_each_token else (2, len(ids)), bool), 2**32)
                return np.asarray(words, None if for_each_token else np.uint32)
        if for_each_token:
            return source.row_draws(seed, ids, self._names).priorities(ids.values)
        if self._names is None and (pads := ids.values == collator.tokenizer.pad_token_id).any():
            ids = ids.keep(~pads)
        keys = example_keys(seed or 0, source.epoch.value, ids, self._names)
        source.watch_examples(keys, ids.rows)
        return keys


@functools.lru_cache(maxsize=256)
def _name_words(name: str) -> tuple[Array, Array]:
    words = scrambled_names([name])
    return words[:1], words[1:]


def _uniform(words: Array) -> Array:
    return words * 2.0**-32

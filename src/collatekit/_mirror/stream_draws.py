"""`rng="stream"`: upstream's draws, in upstream's order, from a framework's generator."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import NUMPY, Array, Stream, Tensor
from ..randomness.draws import Runs, TokenDraws


class StreamDraws:
    def __init__(self, stream: Stream, narrowed_to: tuple[Array, Array] | None = None) -> None:
        self.stream = stream
        self._narrowed_to = narrowed_to

    def narrowed(self, like: Array, indices: Array) -> TokenDraws:
        return type(self)(self.stream, (like, indices))

    def _for_every_token(self, draw: Callable[[Tensor, Any], Tensor], like: Tensor, parameter: Any) -> Tensor:
        """The stream has to move as upstream's does, also past the tokens that are not asked for."""
        if self._narrowed_to is None:
            return draw(like, parameter)
        return draw(self._narrowed_to[0], parameter)[self._narrowed_to[1]]

    def select(self, candidates: Tensor, probability: float) -> Tensor:
        return self.stream.bernoulli_among(candidates, probability)

    def actions(self, like: Tensor, hide: float, swap: float) -> tuple[Tensor, Tensor | None]:
        hidden = self._for_every_token(self.stream.bernoulli, like, hide)
        if hide == 1 or swap == 0:
            return hidden, None
        # For the defaults this is a hair above 0.5, and NumPy's bits depend on the hair. For 0.8 and 0.2 it passes 1.
        of_the_rest = min(swap / (1 - hide), 1.0)
        return hidden, self._for_every_token(self.stream.bernoulli, like, of_the_rest) & ~hidden

    def random_ids(self, ids: Tensor, chosen: Tensor, size: int, special: Runs) -> Tensor:
        if not isinstance(self.stream, NUMPY.stream):  # with NumPy, upstream draws for the replaced cells alone
            return self._for_every_token(self.stream.integers, ids, size)
        drawn = ids.copy()
        drawn[chosen] = self.stream.integers(ids[chosen], size)
        return drawn

    def priorities(self, like: Array) -> Array:
        return np.asarray(self.stream.integers(like, 2**32))

    def permutation(self, row: int, size: int) -> Array:
        return self.stream.permutation(size)

    def row_integers(self, row: int) -> Callable[[int], int]:
        return self.stream.below


class InclusiveSpanDraws(StreamDraws):
    """Upstream's unseeded NumPy and TensorFlow spans come from Python's `randint`, which includes its bound."""

    def row_integers(self, row: int) -> Callable[[int], int]:
        return lambda high: random.randint(0, high)


class LegacyWordDraws(StreamDraws):
    """`DataCollatorForWholeWordMask` draws ids for every cell, and without a seed shuffles with Python's `random`."""

    def random_ids(self, ids: Tensor, chosen: Tensor, size: int, special: Runs) -> Tensor:
        return self._for_every_token(self.stream.integers, ids, size)

    def permutation(self, row: int, size: int) -> Array:
        if self.stream.generator is not None:
            return super().permutation(row, size)
        order = list(range(size))
        random.shuffle(order)
        return np.array(order, np.int64)

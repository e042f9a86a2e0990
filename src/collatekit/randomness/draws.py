"""What an objective may ask of a random source. Tokens lie end to end, and `row` counts examples."""

from collections.abc import Callable
from typing import Protocol

from ..backends import Array, Native

# Half-open ranges of ids, in rising order.
Runs = tuple[tuple[int, int], ...]


class TokenDraws(Protocol[Native]):
    """Enough for token masking, on arrays of any shape."""

    def select(self, candidates: Native, probability: float) -> Native:
        """Each candidate with the given probability."""

    def actions(self, like: Native, hide: float, swap: float) -> tuple[Native, Native | None]:
        """Two disjoint sets of tokens with these probabilities. The second is `None` if it has to be empty."""

    def random_ids(self, ids: Native, chosen: Native, size: int, special: Runs) -> Native:
        """Ids below `size`, valid where `chosen`. It follows `actions`."""


class Draws(TokenDraws[Array], Protocol):
    def narrowed(self, like: Array, indices: Array) -> TokenDraws[Array]:
        """The draws for these tokens of `like` alone, given in rising order."""

    def priorities(self, like: Array) -> Array:
        """A uniform 32-bit number for each token."""

    def permutation(self, row: int, size: int) -> Array:
        """An order for some of a row's tokens or words."""

    def row_integers(self, row: int) -> Callable[[int], int]:
        """A function that draws the row's next integer below a bound, at most twice for each token."""

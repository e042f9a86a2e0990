"""Examples in one row, where a prefix that several of them have is stored once."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..backends import Array
from ..rows.ragged import Ragged, Rows

# A shorter prefix saves less than it costs to copy its keys and values in every layer.
SHORTEST_PREFIX = 16


class SharedLayout:
    """Each example adds to the row only the tokens that follow its shared prefix.

    ```text
    examples   A B C D    A B C E F    G H
    row        A B C D    E F          G H
    places     0 1 2 3    0 1 2 4 5    6 7
    ```

    A token may see the places of its own example, and no others.

    Args:
        examples: The lengths of the examples. None is empty.
        keys: One row for each token, with all that two tokens must have in common. Without keys, nothing is shared.
        shortest_prefix: Shorter prefixes are not shared.
    """

    def __init__(self, examples: Rows, keys: Array | None = None, shortest_prefix: int = SHORTEST_PREFIX) -> None:
        shared, order = np.zeros(len(examples), np.int64), np.zeros(0, np.int64)
        if keys is not None:
            order, prefixes = shared_prefixes(Ragged(keys, examples), shortest_prefix)
            shared[order] = prefixes
        self.examples, self._keys, self._shortest_prefix = examples, keys, shortest_prefix
        # How many tokens each example adds to the row.
        self.added = Rows(examples.lengths - shared)
        # For each place in the row, its token. Tokens are counted through all examples.
        self.tokens: Array = self.added.indices(examples.starts + shared)
        # For each token, its place in the row.
        self.places: Array = examples.indices(self.added.starts - shared)
        for owner, example in itertools.pairwise(order.tolist()):
            start, owner_start, length = examples.starts[example], examples.starts[owner], shared[example]
            self.places[start : start + length] = self.places[owner_start : owner_start + length]

    @property
    def width(self) -> int:
        return self.added.total

    @property
    def shares(self) -> bool:
        return self.width < self.examples.total

    def split(self, width: int) -> Iterator[tuple[Array, "SharedLayout"]]:
        """Rows of about this width, each with the tokens of its examples. Those that share a prefix stay together."""
        _, families = np.unique(self.places[self.examples.starts], return_inverse=True)
        sizes = np.bincount(families, self.added.lengths)
        rows = ((sizes.cumsum() - sizes) // width)[families]
        for row in np.unique(rows):
            tokens = np.flatnonzero(self.examples.spread(rows == row))
            keys = None if self._keys is None else self._keys[tokens]
            yield tokens, SharedLayout(Rows(self.examples.lengths[rows == row]), keys, self._shortest_prefix)


def shared_prefixes(keys: Ragged, shortest: int) -> tuple[Array, Array]:
    """The examples that are long enough to share, sorted, and the prefix that each shares with the one before it.

    In sorted order, no earlier example has more in common with an example than the one just before it.
    """
    rows = np.split(keys.values, keys.rows.ends[:-1])
    order = sorted(np.flatnonzero(keys.lengths >= shortest).tolist(), key=lambda example: rows[example].tobytes())
    prefixes = np.zeros(len(order), np.int64)
    for place, (owner, example) in enumerate(itertools.pairwise(order), 1):
        length = min(len(rows[owner]), len(rows[example]))
        differs = (rows[owner][:length] != rows[example][:length]).any(1)
        length = int(differs.argmax()) if differs.any() else length
        prefixes[place] = length if length >= shortest else 0
    return np.array(order, np.int64), prefixes

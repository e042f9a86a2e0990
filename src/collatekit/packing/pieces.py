"""What is planned: the examples, or what `overflow` leaves of those that are too long."""

from typing import Literal, NamedTuple

import numpy as np

from ..backends import Array
from ..rows.ragged import Rows

Overflow = Literal["error", "drop", "truncate", "split"]


class TooLong(NamedTuple):
    """What `overflow` did to the examples that are longer than a row."""

    overflow: Overflow
    examples: Array  # their numbers in the dataset, in rising order
    lost_tokens: int  # 0 for "split"


class Pieces(NamedTuple):
    """The stretches of tokens that go into rows."""

    lengths: Array
    examples: Array | None = None  # the example of each piece; `None` if piece i is example i
    starts: Array | None = None  # each piece's first token in its example; `None` if nothing was split

    def select(self, pieces: Array) -> tuple[Array, Array, Array]:
        """The example, the first token and the length of each of these pieces."""
        examples = pieces if self.examples is None else self.examples[pieces]
        starts = np.zeros(len(pieces), np.int64) if self.starts is None else self.starts[pieces]
        return examples, starts, self.lengths[pieces]

    def too_long(self, example_lengths: Array) -> TooLong | None:
        """Compare the pieces with the examples that they were cut from. `None` if every example is whole."""
        lost_tokens = int(example_lengths.sum()) - int(self.lengths.sum())
        if self.examples is None:
            cut = np.flatnonzero(example_lengths > self.lengths)
            return TooLong("truncate", cut, lost_tokens) if lost_tokens else None
        counts = np.bincount(self.examples, minlength=len(example_lengths))
        return TooLong("drop" if self.starts is None else "split", np.flatnonzero(counts != 1), lost_tokens)


def cut_into_pieces(lengths: Array, room: int, overflow: Overflow) -> Pieces:
    """Apply `overflow` to the examples that have more than `room` tokens."""
    too_long = np.flatnonzero(lengths > room)
    if not len(too_long):
        return Pieces(lengths)
    if overflow == "error":
        first = too_long[0]
        raise ValueError(
            f"Input row {first} has {lengths[first]:,} tokens, but a packed row has room for {room:,} (too long: "
            f"{len(too_long):,} of {len(lengths):,} examples). Raise max_length, or pass "
            'overflow="drop" to leave such examples out, overflow="truncate" to cut off their ends, or '
            'overflow="split" to keep every token.'
        )
    if overflow == "drop":
        kept = np.flatnonzero(lengths <= room)
        return Pieces(lengths[kept], kept)
    if overflow == "truncate":
        return Pieces(np.minimum(lengths, room))
    counts = Rows(np.maximum(-(-lengths.astype(np.int64) // room), 1))
    examples, starts = counts.spread(np.arange(len(lengths))), counts.positions() * room
    return Pieces(np.minimum(lengths[examples] - starts, room), examples, starts)


def describe_overflow(pieces: Pieces, lengths: Array, room: int) -> str | None:
    """A sentence without its subject, which says what `overflow` did. `None` if it did nothing."""
    if (found := pieces.too_long(lengths)) is None:
        return None
    examples = f"{len(found.examples):,} of {len(lengths):,} examples for being longer than {room:,} tokens"
    tokens, total = found.lost_tokens or int(lengths[found.examples].sum()), int(lengths.sum())
    share = f"{tokens:,} of {total:,} tokens ({tokens / total:.1%})"
    if found.overflow == "split":
        count = len(pieces.lengths) - len(lengths) + len(found.examples)
        return f"split {examples}. That made {count:,} pieces, which hold {share}."
    return f"{'dropped' if found.overflow == 'drop' else 'truncated'} {examples}. That leaves out {share}."

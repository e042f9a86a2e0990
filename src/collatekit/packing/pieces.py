"""What is planned: the examples, or what `overflow` leaves of those that are too long."""

from collections.abc import Container, Mapping
from typing import Literal, NamedTuple, get_args

import numpy as np

from ..backends import Array
from ..columns.conventions import LOSS_MASKS
from ..columns.errors import bad_length
from ..columns.ragged import Rows
from ..columns.stacking import is_opaque, row_lengths
from ..columns.table import all_none
from ..columns.values import Column

Overflow = Literal["error", "drop", "truncate", "split"]


class TooLong(NamedTuple):
    """What `overflow` did to the examples that are longer than a row."""

    overflow: Overflow
    examples: Array  # their numbers in the dataset, in rising order
    lost_tokens: int  # 0 for "split"


class Pieces(NamedTuple):
    """The stretches of tokens that go into rows. Stored pickles name this class and its fields."""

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


def check_overflow(overflow: object) -> None:
    if overflow not in get_args(Overflow):
        raise ValueError(f'overflow={overflow!r} is unknown. Use "error", "drop", "truncate" or "split".')


def cut_into_pieces(lengths: Array, room: int, overflow: Overflow) -> Pieces:
    """Apply `overflow` to the examples that have more than `room` tokens."""
    too_long = np.flatnonzero(lengths > room)
    if not len(too_long):
        return Pieces(lengths)
    if overflow == "error":
        problem = f"over the {room} that fit, as are {len(too_long):,} of the {len(lengths):,} rows in all"
        fix = 'Pass overflow="split" to keep every token, or overflow="truncate", or raise max_length.'
        raise bad_length("input_ids", int(too_long[0]), int(lengths[too_long[0]]), problem, fix)
    if overflow == "drop":
        kept = np.flatnonzero(lengths <= room)
        return Pieces(lengths[kept], kept)
    if overflow == "truncate":
        return Pieces(np.minimum(lengths, room))
    counts = Rows(np.maximum(-(-lengths.astype(np.int64) // room), 1))
    examples, starts = counts.spread(np.arange(len(lengths))), counts.positions() * room
    return Pieces(np.minimum(lengths[examples] - starts, room), examples, starts)


def refuse_packed(names: Container[str]) -> None:
    if "seq_lengths" in names:
        raise ValueError("Column 'seq_lengths' says that the rows are packed already. Pass them to the collator.")


def token_columns(columns: Mapping[str, Column]) -> list[str]:
    """Those with one number for each token, the ids first."""
    refuse_packed(columns)
    lengths = row_lengths(columns.get("input_ids", [None]))
    others = {name: rows for name, rows in columns.items() if name != "input_ids" and not is_opaque(rows)}
    aligned = [name for name, rows in others.items() if lengths and row_lengths(rows) == lengths]
    for name in others.keys() & {"attention_mask", *LOSS_MASKS} - set(aligned):
        if lengths and not all_none(others[name]):
            aligned.append(name)  # so that the row in which it does not fit is named
    return ["input_ids", *aligned]

"""Reading the tokens of a batch's pieces. A piece costs its own length, however long its example is."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..rows.arrow import LazyList, loaded
from ..rows.ragged import Rows
from ..rows.values import Column
from .examples import Example, count_tokens, measure_example, present_tokens, read_tokens


class PiecesToRead(NamedTuple):
    """Each list has one entry for each piece. Tokens are counted without padding."""

    numbers: list[int]  # its example
    starts: list[int]  # its first token in that example
    lengths: list[int]
    totals: list[int]  # the length that its example was planned with


class _TokenRuns:
    """Where the tokens of a padded example are stored: in runs between padding, and mostly in a single run."""

    def __init__(self, present: Array) -> None:
        edges = np.flatnonzero(np.diff(present, prepend=False, append=False))
        self._stored_starts, self._runs = edges[::2], Rows(edges[1::2] - edges[::2])
        self.total = self._runs.total

    def stored_index(self, token: int) -> int:
        run = self._runs.ends.searchsorted(token, "right")
        return int(self._stored_starts[run] + token - self._runs.starts[run])


class PieceReader:
    """It remembers the padding of each example that was cut, so that it reads that example's mask only once.

    With `lengths=` or a transform, nothing has checked the examples yet. So quick tests run on the whole batch here,
    and the examples are looked at one by one only when such a test fails.
    """

    def __init__(self) -> None:
        self._runs: dict[int, _TokenRuns] = {}

    def read(self, examples: list[Example], pieces: PiecesToRead, token_names: Collection[str]) -> dict[str, Array]:
        """The columns that have one entry for each token, with all pieces end to end and no padding."""
        names = [name for name in token_names if name != "attention_mask"]
        if not {"seq_lengths", "position_ids"}.difference(names).isdisjoint(itertools.chain(*examples)):
            for number, example in zip(pieces.numbers, examples, strict=True):
                measure_example(number, example, names)  # It raises if the example is packed already.
        if (columns := self._stored_pieces(examples, pieces, names)) is not None:
            flat = {name: read_tokens(name, rows, pieces.numbers) for name, rows in columns.items()}
            stored, mask = list(map(len, columns["input_ids"])), flat.pop("attention_mask", None)
            lengths, present = count_tokens(stored, mask, flat.get("position_ids"))
            if lengths.tolist() == pieces.lengths:
                return flat if present is None else {name: values[present] for name, values in flat.items()}
        raise _first_fault(examples, pieces, names)

    def _stored_pieces(
        self, examples: list[Example], pieces: PiecesToRead, names: list[str]
    ) -> dict[str, Column] | None:
        """Each column's rows, cut to the pieces but still with padding. `None` if an example is faulty."""
        columns: dict[str, Column] = {name: [example.get(name) for example in examples] for name in names}
        if (sizes := _sizes(columns["input_ids"])) is None:
            return None
        masks = [example.get("attention_mask") for example in examples]
        if set(map(type, masks)) != {type(None)}:
            pairs = zip(masks, sizes, strict=True)
            columns["attention_mask"] = [np.broadcast_to(1, size) if mask is None else mask for mask, size in pairs]
        if any(_sizes(rows) != sizes for name, rows in columns.items() if name != "input_ids"):
            return None
        if pieces.lengths == pieces.totals:
            return {
                name: list(map(loaded, rows)) if LazyList in map(type, rows) else rows for name, rows in columns.items()
            }
        parts = list(map(self._stored_part, masks, sizes, *pieces))
        if None in parts:
            return None
        return {name: [row[part] for row, part in zip(rows, parts, strict=True)] for name, rows in columns.items()}

    def _stored_part(self, mask: object, size: int, number: int, start: int, length: int, total: int) -> slice | None:
        """Where a piece lies in an example of `size` stored entries. `None` if that does not have `total` tokens."""
        if length == total:
            return slice(None)
        if size == total:
            return slice(start, start + length)
        if number not in self._runs:
            if mask is None or (present := present_tokens(number, mask)) is None:
                return None
            self._runs[number] = _TokenRuns(present)
        if (runs := self._runs[number]).total != total:
            return None
        return slice(runs.stored_index(start), runs.stored_index(start + length - 1) + 1)


def _sizes(rows: Column) -> list[int] | None:
    try:
        return list(map(len, rows))
    except TypeError:  # A row is `None`, or a single value.
        return None


def _first_fault(examples: list[Example], pieces: PiecesToRead, names: list[str]) -> ValueError:
    problem = f"One of the input rows {pieces.numbers} has changed since it was last read."
    for number, example, total in zip(pieces.numbers, examples, pieces.totals, strict=True):
        if (length := measure_example(number, example, names)) != total:  # It raises for all other faults.
            problem = f"Input row {number} has {length} tokens, but it was planned with {total}."
            break
    return ValueError(
        f"{problem} If you pass lengths=, count each example's tokens without its padding. If the dataset has a "
        "transform, it has to give the same number of tokens every time."
    )

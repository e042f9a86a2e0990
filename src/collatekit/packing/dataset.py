"""A dataset of packed rows, each a function of the lengths, the seed, the epoch and its number."""

import itertools
import operator
from collections import UserDict
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from ..backends import Array
from ..columns.errors import bad_length, check_count
from ..columns.packed_rows import SeqLengths
from ..columns.ragged import Rows
from ..columns.reading import read_flat
from ..hidden_state import hidden
from ..randomness.source import FollowsEpochs, Source
from .arguments import check_seed, read_lengths
from .pieces import Overflow, TooLong, check_overflow, cut_into_pieces, token_columns
from .plan import EpochRows, Plan
from .sources import Example, Indexable, examples_of

_SAMPLE = 64  # examples that tell which columns have one entry for each token


class PackedRow(UserDict[str, Any]):
    """No `dict`, since `Trainer` would remove from that what its model does not take, such as `seq_lengths`."""


class PieceOfExample(NamedTuple):
    """The tokens `start:stop` of an example that has `total` tokens. None of the three counts padding."""

    example: int
    start: int
    stop: int
    total: int


class PackedDataset(FollowsEpochs):
    """Rows of at most `max_length` tokens, which hold every example once in each epoch.

    An item has its examples' columns end to end, and `seq_lengths`. A column that has no entry for each token becomes
    a list with one value for each example.

    Args:
        dataset: Anything with a length and an index. Its tokens are not copied.
        max_length: The width of the rows, and of the batches that collators make of them.
        seed: Decides each row's examples and the order of the rows, with the epoch.
        overflow: What happens to an example that is too long: an error, truncation, or a split into several.
        lengths: Each example's tokens without padding, which saves measuring them.
        reserve: ExtraSize to leave for each example, for an objective that adds tokens.
    """

    def __init__(
        self,
        dataset: Indexable,
        max_length: int,
        *,
        seed: int = 0,
        overflow: Overflow = "error",
        lengths: Sized | None = None,
        reserve: int = 0,
    ) -> None:
        self.max_length, self.seed = check_count("max_length", max_length), check_seed(seed)
        reserve = check_count("reserve", reserve, least=0)
        if reserve >= self.max_length:
            raise ValueError(f"reserve={reserve} leaves no extra in max_length={max_length}. It is for each example.")
        check_overflow(overflow)
        self._examples = examples_of(dataset)
        self._lengths = self._examples.lengths() if lengths is None else read_lengths(lengths)
        count = len(self._examples)
        if len(self._lengths) != count:
            raise ValueError(f"lengths has {len(self._lengths)} entries, but the dataset {count}. Give one each.")
        self._pieces = cut_into_pieces(self._lengths, self.max_length - reserve, overflow)
        self._plan = Plan(self._pieces.lengths.astype(np.int64) + reserve, self.max_length)
        sample = self._examples.fetch(np.linspace(0, count - 1, min(_SAMPLE, count), dtype=int).tolist())
        self._names = list(dict.fromkeys(name for example in sample for name in example))
        self._token_names = token_columns({name: [row.get(name) for row in sample] for name in self._names})
        self._arranged: tuple[tuple[int, int], EpochRows] | None = None

    @property
    def _splits_examples(self) -> bool:
        return self._pieces.starts is not None

    def _too_long(self) -> TooLong | None:
        """For the audit: the examples that were dropped, truncated or split. `None` if there are none."""
        return self._pieces.too_long(self._lengths)

    def _row_contents(self, index: int) -> list[PieceOfExample]:
        """For the audit: what a row holds in this epoch, in the order of its `seq_lengths`."""
        examples, starts, lengths = self._pieces.select(self._arrangement().row(index))
        fields = examples, starts, starts + lengths, self._lengths[examples]
        return list(map(PieceOfExample, *(field.tolist() for field in fields)))

    def _example(self, number: int) -> Example:
        """For the audit: an example as it is stored, whole and with its padding."""
        return self._examples.fetch([number])[0]

    def __len__(self) -> int:
        return len(self._plan)

    def __repr__(self) -> str:
        padding = 1 - int(self._pieces.lengths.sum()) / (len(self) * self.max_length) if len(self) else 0
        rows = f"{len(self):,} rows of {self.max_length:,} tokens"
        return f"PackedDataset({len(self._lengths):,} examples in {rows}, {padding:.2%} padding)"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_arranged": None}

    def __iter__(self) -> Iterator[PackedRow]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> PackedRow:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[PackedRow]:
        """Several rows for little more than the cost of one. A `DataLoader` asks this way."""
        arrangement, count = self._arrangement(), len(self)
        for index in indices:
            if not -count <= operator.index(index) < count:
                raise IndexError(f"There is no row {index}: the examples make {count} rows.")
        groups = [arrangement.row(operator.index(index)) for index in indices]
        if not groups:
            return []
        pieces = np.concatenate(groups)
        origins, starts, sizes = self._pieces.select(pieces)
        numbers, lengths = origins.tolist(), sizes.tolist()
        examples = self._examples.fetch(numbers)
        columns = self._token_columns(examples, numbers, starts, lengths)

        has_others = not set(self._token_names).issuperset(itertools.chain(self._names, *examples))
        rows, first, start = [], 0, 0
        for group in groups:
            last = first + len(group)
            own_lengths = SeqLengths(lengths[first:last])
            own_lengths.width, end = self.max_length, start + sum(own_lengths)
            row = PackedRow.__new__(PackedRow)  # its constructor would set the items one by one
            row.data = {name: values[start:end] for name, values in columns.items()}
            if has_others:
                row.data |= self._other_columns(examples[first:last])
            row.data["seq_lengths"] = own_lengths
            rows.append(row)
            first, start = last, end
        return rows

    def _arrangement(self) -> EpochRows:
        key, arranged = (self.seed, hidden(self, Source).epoch.value), self._arranged
        if arranged is None or arranged[0] != key:
            arranged = self._arranged = key, self._plan.arrange(*key)
        return arranged[1]

    def _other_columns(self, examples: list[Example]) -> dict[str, list[object]]:
        names = dict.fromkeys(itertools.chain(self._names, *examples))
        return {name: [example.get(name) for example in examples] for name in names if name not in self._token_names}

    def _token_columns(
        self, examples: list[Example], indices: list[int], starts: Array, lengths: list[int]
    ) -> dict[str, Any]:
        columns, stored = {}, None
        for name in self._token_names:
            values, own = _read(name, [example.get(name) for example in examples], indices)
            if stored is not None and own != stored:
                at = next(at for at, pair in enumerate(zip(own, stored, strict=True)) if pair[0] != pair[1])
                fix = "Give it one entry for each token."
                raise bad_length(name, indices[at], own[at], f"but the row has {stored[at]} ids", fix)
            columns[name], stored = values, own
        mask, real = columns.pop("attention_mask", None), stored or []
        if mask is not None and np.count_nonzero(mask) < len(mask):
            real = Rows(real).sum(mask != 0).tolist()
            columns = {name: values[mask != 0] for name, values in columns.items()}
        if real != (planned := self._lengths[indices].tolist()):
            at = next(at for at, length in enumerate(real) if length != planned[at])
            fix = "Pass lengths that count no padding, or none, and do not let a transform change them."
            raise bad_length("input_ids", indices[at], real[at], f"but it was planned with {planned[at]}", fix)
        if real != lengths:
            kept = Rows(lengths).indices(Rows(real).starts + starts)
            columns = {name: values[kept] for name, values in columns.items()}
        return columns


def _read(name: str, rows: list[object], indices: list[int]) -> tuple[Array, list[int]]:
    try:
        return read_flat(name, rows)
    except ValueError as error:
        raise ValueError(f"{error} Its rows count the examples {indices} of the dataset.") from None

"""A dataset of packed rows. Each row depends only on the lengths, the arguments, the epoch and its number."""

import itertools
import operator
from collections import UserDict
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, SupportsIndex, get_args

import numpy as np

from ..backends import Array
from ..errors import check_choice, check_count, warn
from ..guesses import datasets_of_interrupted_loaders, is_read_through_subset
from ..pickles import PickledAsData, Values
from ..randomness.source import FollowsEpochs
from ..rows.arrow import loaded
from ..rows.packed_rows import SeqLengths
from ..rows.ragged import Ragged
from .arguments import check_seed, read_lengths
from .examples import Example, absent_targets, refuse_rare_targets, token_columns
from .groups import Parts, check_group_by, find_parts
from .pieces import Overflow, Pieces, TooLong, cut_into_pieces, describe_overflow
from .plan import Plan, PlanKind
from .reader import PieceReader, PiecesToRead
from .sources import Indexable, examples_of
from .wrappers import find_datasets

_SAMPLE = 64  # This many examples decide which columns have one entry for each token.
_PLAIN = ("names", "token_names", "absent_targets", "lengths", "skips_empty")  # A pickle holds these as they are.


class PackedRow(UserDict[str, Any], PickledAsData):
    """This is not a `dict`, because `Trainer` removes from a `dict` what the model does not take, as `seq_lengths`."""


class PieceOfExample(NamedTuple):
    """The tokens `start:stop` of an example that has `total` tokens. None of the three counts padding."""

    example: int
    start: int
    stop: int
    total: int


class PackedDataset(FollowsEpochs):
    """A dataset whose rows each hold several examples, so that almost no compute goes to padding.

    Each example is in one row in each epoch, and every epoch has the same number of rows. A row has the columns of its
    examples end to end, and their lengths in `seq_lengths`. A column that has one value for each example becomes a
    list. Give the rows to a collator with `model=`, which keeps the examples apart. Split off your evaluation set
    before you pack, because a `Subset` of the rows gets no new rows in later epochs.

    Args:
        dataset: The tokenized examples: anything with a length and an index, a dict of columns, a data frame or an
            Arrow table. Padding that an `attention_mask` marks is left out, and so are examples without tokens.
        max_length: The most tokens in a row, and the width of the batches that collators make of the rows.
        seed: Decides which examples share a row and the order of the rows, together with the epoch.
        overflow: What to do with an example that is longer than a row: raise an `"error"`, `"drop"` it, `"truncate"`
            it to its start, or `"split"` it into several. One warning says how many examples and tokens that affects.
        lengths: The tokens in each example, without padding. If you have them, the dataset is not scanned.
        reserve: How many tokens to leave free for each example, for a collator that adds tokens.
        plan: `"tight"` makes the fewest rows, but puts examples of similar length together. `"mixed"` spreads long and
            short examples over all rows, so that a step sees the data as in a shuffled run. Use it for fine-tuning.
        group_by: A column whose equal values keep examples in one row, such as the turns of a conversation. A prefix
            that they share counts once for `max_length`, so the model needs `unpad`. The rows leave the column out.

    Example:
        >>> from collatekit import PackedDataset
        >>> examples = [{"input_ids": [5, 6, 3]}, {"input_ids": [7, 8, 9, 10, 3]}, {"input_ids": [11, 3]}]
        >>> packed = PackedDataset(examples, max_length=5, plan="mixed")
        >>> packed
        PackedDataset(3 examples in 2 rows of 5 tokens, 0.00% padding)
        >>> packed[0]
        {'input_ids': array([ 5,  6,  3, 11,  3]), 'seq_lengths': [3, 2]}
    """

    _collatekit_private = tuple(
        f"_{name}" for name in (*_PLAIN, "examples", "pieces", "parts", "plan", "arranged", "reader")
    )

    def __init__(
        self,
        dataset: Indexable,
        max_length: int,
        *,
        seed: int = 0,
        overflow: Overflow = "error",
        lengths: Sized | None = None,
        reserve: int = 0,
        plan: PlanKind = "tight",
        group_by: str | None = None,
    ) -> None:
        self.max_length, self.seed = check_count("max_length", max_length), check_seed(seed)
        reserve = check_count("reserve", reserve, least=0)
        if reserve >= self.max_length:
            raise ValueError(
                f"reserve={reserve} leaves no room for an example in max_length={max_length}. Set reserve to the "
                "number of tokens that the collator adds to one example."
            )
        check_choice("overflow", overflow, get_args(Overflow))
        check_choice("plan", plan, get_args(PlanKind))

        self._examples = examples_of(dataset)
        count = len(self._examples)
        sample = self._examples.fetch(np.linspace(0, count - 1, min(_SAMPLE, count), dtype=int).tolist())
        self._names = list(dict.fromkeys(name for example in sample for name in example))
        if group_by is not None:
            check_group_by(group_by, self._names)
        names = [name for name in self._names if name not in ("attention_mask", group_by)]
        columns = {name: [example.get(name) for example in sample] for name in names}
        self._token_names, self._absent_targets = token_columns(columns), absent_targets(sample)
        self._lengths = self._examples.measure(self._token_names) if lengths is None else read_lengths(lengths)
        if len(self._lengths) != count:
            raise ValueError(
                f"lengths has {len(self._lengths):,} entries, but the dataset has {count:,} examples. Pass one length "
                "for each example."
            )
        self._pieces = cut_into_pieces(self._lengths, self.max_length - reserve, overflow)
        self._reader = PieceReader()
        self._parts: Parts | None = None
        if group_by is not None:
            self._parts = find_parts(self._examples, group_by, self._pieces, self._keys, self.max_length, reserve)
        sizes = self._pieces.lengths.astype(np.int64) + reserve if self._parts is None else self._parts.sizes
        self._plan = Plan(sizes, self.max_length, plan)
        self._arranged: tuple[tuple[int, int], Ragged] | None = None

        if what_happened := describe_overflow(self._pieces, self._lengths, self.max_length - reserve):
            warn(f"PackedDataset {what_happened}")
        # A 0 in `seq_lengths` makes trl join two examples. With `reserve`, the collator gives empty examples tokens.
        empty = count - np.count_nonzero(self._lengths)
        self._skips_empty = bool(empty and not reserve and self._pieces.lengths.any())
        if self._skips_empty:
            warn(f"PackedDataset dropped {empty:,} of {count:,} examples for having no tokens.")

    def set_epoch(self, epoch: int) -> None:
        """Give the examples new neighbours and the rows a new order, also in DataLoader workers that are running.

        Call it before each epoch. With `Trainer`, pass `callbacks=[EpochCallback()]` instead.

        Args:
            epoch: The number of the epoch, from 0.

        Example:
            >>> from collatekit import PackedDataset
            >>> packed = PackedDataset([[5], [6], [7], [8]], max_length=2)
            >>> for epoch in range(2):
            ...     packed.set_epoch(epoch)
            ...     print([row["input_ids"].tolist() for row in packed])
            [[7, 6], [5, 8]]
            [[5, 6], [7, 8]]
        """
        # An evaluation on the training set must not change the rows in the middle of a training epoch.
        in_use = (found for one in datasets_of_interrupted_loaders() for found in find_datasets(one, PackedDataset))
        if all(found.dataset is not self for found in in_use):
            super().set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._plan)

    def __repr__(self) -> str:
        tokens = int((self._pieces.lengths if self._parts is None else self._parts.sizes).sum())
        padding = 1 - tokens / (len(self) * self.max_length) if len(self) else 0
        examples = len(self._pieces.lengths if self._pieces.starts is None else self._lengths)
        rows = f"{len(self):,} rows of {self.max_length:,} {'tokens' if self._parts is None else 'distinct tokens'}"
        return f"PackedDataset({examples:,} examples in {rows}, {padding:.2%} padding)"

    def _collatekit_save(self) -> Values:
        values = {"examples": self._examples.saved(), "pieces": self._pieces._asdict(), "plan": self._plan.saved()}
        if self._parts is not None:
            values["parts"] = self._parts._asdict()
        return super()._collatekit_save() | values | {name: getattr(self, f"_{name}") for name in _PLAIN}

    def _collatekit_load(self, values: Values) -> None:
        super()._collatekit_load(values)
        vars(self).update({f"_{name}": values[name] for name in _PLAIN})
        self._examples, self._pieces = examples_of(**values["examples"]), Pieces(**values["pieces"])
        self._plan, self._arranged, self._reader = Plan(**values["plan"]), None, PieceReader()
        self._parts = Parts(**values["parts"]) if "parts" in values else None

    def __iter__(self) -> Iterator[PackedRow]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: SupportsIndex) -> PackedRow:
        return (self._rows if self._overrides("__getitem__") else self.__getitems__)([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[PackedRow]:
        """Several rows for little more than the cost of one. A `DataLoader` asks for its batches this way."""
        if self._overrides("__getitem__") and not self._overrides("__getitems__"):
            return [self[index] for index in indices]
        return self._rows(indices)

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(PackedDataset, method)

    def _rows(self, indices: Sequence[SupportsIndex]) -> list[PackedRow]:
        arrangement = self._arrangement()
        contents = [self._pieces_in(arrangement, operator.index(index)) for index in indices]
        if not contents:
            return []
        pieces = self._pieces_to_read(np.concatenate(contents))
        examples = self._examples.fetch(pieces.numbers)
        columns = self._reader.read(examples, pieces, self._token_names)
        names = dict.fromkeys(itertools.chain(self._names, *examples))
        has_others = not names.keys() <= {*columns, "attention_mask"}
        refuse_rare_targets(pieces.numbers, examples, names.keys() & self._absent_targets)

        rows, first, start = [], 0, 0
        for content in contents:
            last = first + len(content)
            seq_lengths = SeqLengths(pieces.lengths[first:last])
            stop = start + sum(seq_lengths)
            if self._parts is None:
                seq_lengths.width = self.max_length
            else:
                seq_lengths.is_grouped = True
            row = PackedRow.__new__(PackedRow)  # Its constructor would set the items one by one, which is slow.
            row.data = {name: values[start:stop] for name, values in columns.items()}
            if has_others:
                row.data |= self._other_columns(examples[first:last])
            row.data["seq_lengths"] = seq_lengths
            rows.append(row)
            first, start = last, stop
        return rows

    def _arrangement(self) -> Ragged:
        epoch = self._collatekit_source.epoch.value
        # In another epoch, the rows of a `Subset` would hold other examples, and so held-out ones would be trained.
        key, arranged = (self.seed, 0 if epoch and is_read_through_subset() else epoch), self._arranged
        if arranged is None or arranged[0] != key:
            arranged = self._arranged = None  # The old epoch is freed before the new one takes its memory.
            arranged = self._arranged = key, self._plan.arrange(*key)
        return arranged[1]

    def _pieces_in(self, arrangement: Ragged, index: int) -> Array:
        """Empty examples keep their places in the plan, which is a stored format, and are left out only here."""
        if not -(count := len(self._plan)) <= index < count:
            raise IndexError(f"There is no row {index}. The PackedDataset has {count} rows.")
        planned = arrangement.values[arrangement.rows.starts[index] : arrangement.rows.ends[index]]
        pieces = planned if self._parts is None else self._parts.pieces_of(planned)
        return pieces[self._pieces.lengths[pieces] > 0] if self._skips_empty else pieces

    def _pieces_to_read(self, pieces: Array) -> PiecesToRead:
        numbers, starts, lengths = self._pieces.select(pieces)
        return PiecesToRead(numbers.tolist(), starts.tolist(), lengths.tolist(), self._lengths[numbers].tolist())

    def _keys(self, pieces: Array) -> Array:
        """For each token of these pieces, all that `unpad` compares before it shares the token."""
        wanted = self._pieces_to_read(pieces)
        names = [name for name in ("input_ids", "token_type_ids") if name in self._token_names]
        return np.stack(list(self._reader.read(self._examples.fetch(wanted.numbers), wanted, names).values()), 1)

    def _example_columns(self, names: Iterable[str]) -> list[str]:
        """Those of the names that a row has with one value for each example."""
        left_out = (*self._token_names, "attention_mask", None if self._parts is None else self._parts.column)
        return [name for name in names if name not in left_out]

    def _other_columns(self, examples: list[Example]) -> dict[str, list[object]]:
        """An example that lacks one of these columns gives `None`."""
        names = self._example_columns(dict.fromkeys(itertools.chain(self._names, *examples)))
        return {name: [loaded(example.get(name)) for example in examples] for name in names}

    # The audit uses the rest.

    def _too_long(self) -> TooLong | None:
        """The examples that were dropped, truncated or split. `None` if there are none."""
        return self._pieces.too_long(self._lengths)

    def _row_contents(self, index: int) -> list[PieceOfExample]:
        """What a row holds in this epoch, in the order of its `seq_lengths`."""
        pieces = zip(*self._pieces_to_read(self._pieces_in(self._arrangement(), index)), strict=True)
        return [PieceOfExample(number, start, start + length, total) for number, start, length, total in pieces]

    def _example(self, number: int) -> Example:
        """An example as it is stored: whole, and with its padding."""
        return {name: loaded(value) for name, value in self._examples.fetch([number])[0].items()}

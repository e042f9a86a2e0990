"""Fetching and measuring the examples of a dataset: by ordinary indexing, or from its Arrow buffers."""

import itertools
import sys
from collections.abc import Collection, Iterable, Sized
from typing import Any, Protocol

import numpy as np

from ..backends import Array
from ..rows.arrow import NOT_A_LIST, ArrowColumn
from ..rows.data_frames import is_arrow_table
from ..rows.datasets import TableRows, read_example
from ..rows.progress import with_progress
from .examples import Example, count_tokens, measure_example

_TOKENS_IN_A_BLOCK = 2**21  # Masks and positions are scanned in blocks, so that a large table is never copied.


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


class IndexedExamples:
    def __init__(self, dataset: Indexable) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def saved(self) -> dict[str, object]:
        """The arguments of `examples_of`."""
        return {"dataset": self._dataset.columns() if isinstance(self._dataset, TableRows) else self._dataset}

    def fetch(self, numbers: list[int]) -> list[Example]:
        return [read_example(number, self._dataset[number]) for number in numbers]

    def measure(self, token_names: Collection[str]) -> Array:
        """Each example's tokens without padding, or an error about the first that cannot be packed."""
        return self._measure_each(range(len(self)), token_names)

    def _measure_each(self, numbers: Iterable[int], token_names: Collection[str]) -> Array:
        shown = with_progress(numbers, "Measuring examples")
        return np.fromiter((measure_example(at, self.fetch([at])[0], token_names) for at in shown), np.int64)


class ArrowExamples(IndexedExamples):
    """An Arrow table or a `datasets.Dataset`. A list of numbers comes as a view of the buffers, or as a `LazyList`."""

    def __init__(self, dataset: Any, with_mask: bool = True) -> None:
        super().__init__(dataset)
        self._decoder = self._order = None
        if is_arrow_table(dataset):
            names = dataset.column_names
            self.columns = {name: ArrowColumn(dataset[name], as_lists=True) for name in names}
        else:
            shown = dataset.format
            names = dataset.column_names if shown["output_all_columns"] else shown["columns"]
            columns = {name: ArrowColumn(dataset.data.column(name), as_lists=False) for name in names}
            self.columns = {name: column for name, column in columns.items() if column.depth}
            if others := [name for name in names if name not in self.columns]:  # Images, for one, need decoding.
                self._decoder = dataset.with_format(None, columns=others)
            if dataset._indices is not None:  # `shuffle`, `select` and `filter` leave the table as it is.
                self._order = dataset._indices.column(0).to_numpy()
        self._names, self._with_mask = names, with_mask
        self._may_have_batch_axis = any(self._depth(name) > 1 for name in ("input_ids", "labels"))

    def saved(self) -> dict[str, object]:
        """A dataset on disk pickles as the names of its files, which views of its buffers would not."""
        return {"dataset": self._dataset, "with_mask": self._with_mask}

    def _depth(self, name: str) -> int:
        return self.columns[name].depth if name in self.columns else 0

    def fetch(self, numbers: list[int]) -> list[Example]:
        places = numbers if self._order is None else self._order[numbers].tolist()
        columns = {
            name: column.rows(places)
            for name, column in self.columns.items()
            if self._with_mask or name != "attention_mask"
        }
        examples: list[dict[str, object]] = [{} for _ in places]
        for name, values in (columns if self._decoder is None else columns | self._decoder[numbers]).items():
            for example, value in zip(examples, values, strict=True):
                example[name] = value
        return list(map(read_example, numbers, examples)) if self._may_have_batch_axis else list(examples)

    def measure(self, token_names: Collection[str]) -> Array:
        """The usual rows are measured all at once. The others, which are mostly errors, are measured one by one."""
        decisive = {"input_ids", "attention_mask", "position_ids", "seq_lengths"} & set(self._names)
        if self._may_have_batch_axis or any(self._depth(name) != 1 for name in {"input_ids", *decisive}):
            return super().measure(token_names)
        stored = self.columns["input_ids"].lengths()
        is_usual = stored != NOT_A_LIST
        for name in {*token_names, *decisive} - {"input_ids"}:
            if self._depth(name):
                is_usual &= self.columns[name].lengths() == (NOT_A_LIST if name == "seq_lengths" else stored)
        lengths = self._without_padding(stored, is_usual)
        if self._order is not None:
            stored, lengths = stored[self._order], lengths[self._order]
        lengths[lengths < 0] = self._measure_each(np.flatnonzero(lengths < 0).tolist(), token_names)
        self._with_mask = not np.array_equal(lengths, stored)  # If nothing is padded, the mask need not be read again.
        return lengths

    def _without_padding(self, stored: Array, is_usual: Array) -> Array:
        """The lengths of the usual rows, and -1 for the others and for those that seem to be packed already."""
        lengths, marks = np.where(is_usual, stored, -1), list(map(self.columns.get, ("attention_mask", "position_ids")))
        if marks == [None, None]:
            return lengths
        blocks = np.maximum(stored, 1).cumsum() // _TOKENS_IN_A_BLOCK
        bounds = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(stored)]
        for start, stop in with_progress(itertools.pairwise(bounds), "Measuring examples", len(bounds) - 1):
            wanted = is_usual[start:stop]
            mask, positions = (None if column is None else column.flat(start, wanted) for column in marks)
            lengths[start:stop][wanted] = count_tokens(stored[start:stop][wanted], mask, positions)[0]
        return lengths


def examples_of(dataset: Indexable, with_mask: bool | None = None) -> IndexedExamples:
    """A pickle gives `with_mask` for examples that were read from their buffers."""
    if is_arrow_table(dataset) or with_mask is not None:
        return ArrowExamples(dataset, with_mask is not False)
    if TableRows.suits(dataset):
        return IndexedExamples(TableRows(dataset))
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise ValueError(
            f"PackedDataset needs a dataset with a length and an index, but got a {type(dataset).__name__}. For "
            "streamed data, use collatekit.pack."
        )
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    # A transform, or a subclass's own `__getitem__`, gives other rows than those in the buffers.
    in_buffers = type(dataset) is kind and getattr(dataset, "format", {}).get("type") != "custom"
    return ArrowExamples(dataset) if in_buffers else IndexedExamples(dataset)

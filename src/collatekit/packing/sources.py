"""Reading the examples of a dataset: by ordinary indexing, or from the Arrow buffers of a `datasets.Dataset`."""

import bisect
import itertools
import sys
from collections.abc import Mapping, Sized
from typing import Any, Protocol

import numpy as np

from ..backends import Array, to_numpy
from ..columns.arrow import chunks_of, has_nulls, is_number_list, list_lengths, list_values
from ..columns.datasets import TableRows, read_example
from ..columns.errors import bad_value, not_a_sequence
from ..columns.progress import with_progress
from ..columns.ragged import Rows
from ..columns.values import is_sequence

Example = Mapping[str, Any]


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class IndexedExamples:
    def __init__(self, dataset: Indexable) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def fetch(self, indices: list[int]) -> list[Example]:
        return [read_example(index, self._dataset[index]) for index in indices]

    def lengths(self) -> Array:
        """Without padding."""
        indices = with_progress(range(len(self._dataset)), "Measuring examples")
        return np.fromiter((_length(index, self.fetch([index])[0]) for index in indices), np.int64)


def _length(index: int, example: Example) -> int:
    ids, mask = example.get("input_ids"), example.get("attention_mask")
    if "input_ids" not in example:
        raise bad_value("input_ids", index, list(example), "are all the keys it has", "Tokenize the rows first.")
    if ids is None or not is_sequence(ids):
        raise not_a_sequence("input_ids", index, ids)
    if mask is None:
        return len(ids)
    return len(mask) - mask.count(0) if type(mask) is list else int(np.count_nonzero(to_numpy(mask)))


class _ArrowLists:
    """One column. A chunk's buffers are looked at when a row in it is first asked for."""

    def __init__(self, column: object) -> None:
        self.chunks = chunks_of(column)
        self._firsts = [0, *itertools.accumulate(map(len, self.chunks))]
        self._opened: dict[int, tuple[Array, memoryview]] = {}

    def rows(self, indices: list[int]) -> list[Array]:
        rows, firsts = [], self._firsts
        for index in indices:
            number = bisect.bisect_right(firsts, index) - 1
            values, offsets = self._opened.get(number) or self._open(number)
            place = index - firsts[number]
            rows.append(values[offsets[place] : offsets[place + 1]])
        return rows

    def _open(self, number: int) -> tuple[Array, memoryview]:
        chunk = self.chunks[number]
        return self._opened.setdefault(number, (list_values(chunk), np.append(0, list_lengths(chunk).cumsum()).data))


class ArrowExamples(IndexedExamples):
    """Lists of numbers come as views of the buffers. The dataset itself decodes its other columns."""

    def __init__(self, dataset: Any, with_mask: bool = True) -> None:
        super().__init__(dataset)
        shown = dataset.format
        names = dataset.column_names if shown["output_all_columns"] else shown["columns"]
        columns = {name: dataset.data.column(name) for name in names}
        self._lists = {
            name: _ArrowLists(column)
            for name, column in columns.items()
            if is_number_list(column.type) and not any(map(has_nulls, chunks_of(column)))
        }
        rest = [name for name in names if name not in self._lists]
        if not with_mask:
            self._lists.pop("attention_mask", None)
        self._rest = dataset.with_format(None, columns=rest) if rest else None
        # What `shuffle`, `select` and `filter` leave behind.
        self._order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()

    def __reduce__(self) -> tuple[object, ...]:
        """The dataset pickles as the names of its files, which views of its buffers would not."""
        return ArrowExamples, (self._dataset, "attention_mask" in self._lists)

    def fetch(self, indices: list[int]) -> list[Example]:
        places = indices if self._order is None else self._order[indices].tolist()
        columns = {name: column.rows(places) for name, column in self._lists.items()}
        examples: list[dict[str, object]] = [{} for _ in places]
        for name, values in (columns if self._rest is None else columns | self._rest[indices]).items():
            for example, value in zip(examples, values, strict=True):
                example[name] = value
        return list(examples)

    def lengths(self) -> Array:
        if "input_ids" not in self._lists or not len(self._dataset):
            return super().lengths()
        lengths = stored = np.concatenate(list(map(list_lengths, self._lists["input_ids"].chunks)))
        if "attention_mask" in self._lists:
            chunks = with_progress(self._lists["attention_mask"].chunks, "Measuring chunks")
            lengths = np.concatenate([_present(list_values(chunk), list_lengths(chunk)) for chunk in chunks])
            if np.array_equal(lengths, stored):  # then nothing is padded, and the mask need not be read again
                del self._lists["attention_mask"]
        return lengths if self._order is None else lengths[self._order]


def _present(mask: Array, lengths: Array) -> Array:
    return lengths if mask.all() else Rows(lengths).sum(mask != 0)


def examples_of(dataset: Indexable) -> IndexedExamples:
    if TableRows.suits(dataset):
        return IndexedExamples(TableRows(dataset))
    if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        name = type(dataset).__name__
        raise ValueError(f"A {name} has no examples to count and index. For streamed data, use collatekit.pack.")
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    # A transform, or a subclass's own `__getitem__`, gives other rows than those in the buffers.
    in_buffers = type(dataset) is kind and getattr(dataset, "format", {}).get("type") != "custom"
    return ArrowExamples(dataset) if in_buffers else IndexedExamples(dataset)

"""The audit's copy of a loader: a dataset's rows, how they are grouped, and the collator that gets them."""

import bisect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from ..models.facts import is_instance
from ..packing.dataset import PackedDataset
from ..rows.datasets import TableRows
from .copied_state import deep_copy, fresh, with_own_state

# A `datasets.Dataset` in one of these formats gives tables, and not rows.
_TABLE_FORMATS = ("arrow", "pandas", "polars")


class ReadyBatch:
    """Stands for the rows of a batch that a loader made in its own way."""

    def __init__(self, batch: object) -> None:
        self.batch = batch


@dataclass
class LoaderCopy:
    dataset: Any
    collator: Callable[..., Any]  # a copy of the user's
    batch_size: int
    shared: Sequence[object]  # what further copies of the collator share with it
    evaluation_name: str | None = None  # `None` for the training set
    kept_columns: Container[str] | None = None  # what `Trainer` leaves of a dict
    batch_sampler: Iterable[Sequence[int]] | None = None  # `None` takes the rows in order
    most_rows: int | None = None  # where training stops reading a stream
    leaves_out_shuffling: bool = False  # whether the audit takes the rows in order, although training may not
    workers: int = 0
    packing_problem: str | None = None  # why the trainer cannot take this collator's packed batches

    def __post_init__(self) -> None:
        self.table_format = name if (name := format_of(self.dataset)) in _TABLE_FORMATS else None
        if self.table_format is not None:
            self.dataset = self.dataset.with_format(None)
        self.dataset = TableRows(self.dataset) if TableRows.suits(self.dataset) else self.dataset

    @property
    def is_training(self) -> bool:
        return self.evaluation_name is None

    @classmethod
    def of_batches(cls, loader: Iterable[object], evaluation_name: str | None) -> "LoaderCopy":
        """For a loader whose rows cannot be seen. Each batch counts as one row."""
        return cls(map(ReadyBatch, loader), lambda rows: rows[0].batch, 1, (), evaluation_name)

    def count(self, limit: int | None) -> int | None:
        """The number of rows that will be audited, or `None` for a stream."""
        is_stream = is_instance(self.dataset, "torch.utils.data", "IterableDataset")
        if is_stream or not isinstance(self.dataset, Sized) or not hasattr(self.dataset, "__getitem__"):
            return None
        return len(self.dataset) if limit is None else min(len(self.dataset), limit)

    def count_batches(self, limit: int | None) -> int | None:
        has_one_size = self.batch_sampler is None or hasattr(self.batch_sampler, "batch_size")
        count = self.count(limit)
        return -(-count // self.batch_size) if count and has_one_size else None

    def batches(self, limit: int | None) -> Iterator[tuple[Sequence[int], list[Any]]]:
        """The row numbers and the rows of each batch."""
        data, size = with_own_state(self.dataset), self.batch_size
        if (count := self.count(limit)) is None:
            rows, first = itertools.islice(data, limit or self.most_rows), 0
            while batch := list(itertools.islice(rows, size)):
                yield range(first, first + len(batch)), batch
                first += len(batch)
            return
        fetch = getattr(data, "__getitems__", None) or (lambda numbers: [data[number] for number in numbers])
        in_order = (range(start, min(start + size, count)) for start in range(0, count, size))
        remaining = count  # A sampler may go on for ever.
        for group in in_order if self.batch_sampler is None else self.batch_sampler:
            numbers = list(map(int, group))[:remaining]
            yield numbers, fetch(numbers)
            if not (remaining := remaining - len(numbers)):
                return

    def repeats_in_each_worker(self) -> bool:
        """Whether the workers of a stream all give the same rows. A real loader takes from each of them in turn."""
        if self.workers < 2 or self.count(None) is not None or is_instance(self.dataset, "datasets", "IterableDataset"):
            return False
        from torch.utils.data import DataLoader

        loader = DataLoader(self.dataset, batch_size=4, num_workers=2, collate_fn=repr)
        return len(first := list(itertools.islice(loader, 2))) == 2 and first[0] == first[1]

    def as_passed(self, rows: list[Any]) -> list[Any]:
        """The rows as the collator gets them. It is the same list if `Trainer` removes nothing."""
        kept = self.kept_columns
        if kept is None or all(name in kept for row in rows if isinstance(row, dict) for name in row):
            return rows
        return [{name: row[name] for name in row if name in kept} if isinstance(row, dict) else row for row in rows]

    def collate(self, rows: list[Any]) -> Any:
        return self.collator(fresh(rows))

    def spare_collator(self) -> Callable[..., Any]:
        """Another copy, for trials that must not move the draws of the audit's own batches."""
        return deep_copy(self.collator, self.shared)

    def packed_row(self, number: int) -> tuple[PackedDataset, int] | None:
        """The `PackedDataset` that a row comes from, also through `Subset` and `ConcatDataset`, and its row there."""
        dataset = self.dataset
        while not isinstance(dataset, PackedDataset):
            if hasattr(dataset, "cumulative_sizes"):
                part = bisect.bisect_right(dataset.cumulative_sizes, number)
                dataset, number = dataset.datasets[part], number - [0, *dataset.cumulative_sizes][part]
            elif hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
                dataset, number = dataset.dataset, int(dataset.indices[number])
            else:
                return None
        return dataset, number


def format_of(dataset: object) -> str | None:
    """The format of a `datasets.Dataset` or of a stream of that library."""
    stated = getattr(dataset, "format", None)
    streamed = getattr(getattr(dataset, "_formatting", None), "format_type", None)
    return stated.get("type") if isinstance(stated, dict) else streamed

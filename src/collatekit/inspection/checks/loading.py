"""Faults on the way from the dataset to the batch."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...backends import preserving_generators, to_numpy
from ...rehearsal import rehearsal
from ...rows.conventions import LOSS_MASKS
from ...rows.values import is_sequence, to_python
from ...trainer.copied_loader import LoaderCopy
from ...trainer.copied_state import fresh
from ..failures import crash_if_out_of_memory
from .registry import check

_TRIES = 3
_COMPARED = ("input_ids", "labels", "position_ids")

check(
    "refused",
    "The collator or the loader raises an error on these rows.",
    "Follow the advice in the error, or filter the rows out.",
)


def collate_what_works(loader: LoaderCopy, rows: list[Any]) -> tuple[Any, dict[int, str]]:
    """The batch of the rows that the collator takes, and the error of each other row by its index."""

    def attempt(indices: Sequence[int]) -> Any:
        try:
            return loader.collate([rows[index] for index in indices])
        except Exception as error:  # A collator may raise anything.
            crash_if_out_of_memory(error)
            return error.with_traceback(None)

    if not isinstance(batch := attempt(range(len(rows))), Exception):
        return batch, {}
    errors = {index: error for index in range(len(rows)) if isinstance(error := attempt([index]), Exception)}
    rest = [index for index in range(len(rows)) if index not in errors]
    # A row that is fine alone may not go with the others, for example because it lacks a key.
    while rest and isinstance(batch := attempt(rest), Exception):
        others = {index: [other for other in rest if other != index] for index in reversed(rest)}
        odd = next((index for index, left in others.items() if not isinstance(attempt(left), Exception)), rest[-1])
        errors[odd], rest = batch, others[odd]
    # The error counts rows within its batch, which would contradict the report's row number.
    texts = {
        index: f"{type(error).__name__}: {error}".replace("', row 0: ", "': ", 1) for index, error in errors.items()
    }
    return batch, texts


check(
    "dropped_column",
    "Trainer removes a column that would have changed the tokens, the labels or the boundaries of these rows.",
    "Pass remove_unused_columns=False to TrainingArguments, and remove the columns that you do not need yourself.",
)


class DroppedColumns:
    """Tries whether a removed column matters, on the first few batches in which it says anything."""

    def __init__(self, loader: LoaderCopy) -> None:
        self._loader = loader
        self._tries: collections.Counter[str] = collections.Counter()
        self._needed: set[str] = set()

    def find(self, stored: list[Any], passed: list[Any]) -> Iterator[tuple[str, list[int]]]:
        """Each column that matters, and the indices of the rows that lose it."""
        rows = {index: row for index, row in enumerate(stored) if isinstance(row, dict)}
        removed = {name for row in rows.values() for name in row if name not in (self._loader.kept_columns or ())}
        for name in sorted(removed, key=str):
            if name in self._needed or self._tries[name] < _TRIES:
                indices = [index for index, row in rows.items() if _says_something(name, row)]
                if indices and name not in self._needed:
                    self._tries[name] += 1
                    self._needed.update([name] if self._matters(name, stored, passed) else [])
                if indices and name in self._needed:
                    yield name, indices

    def _matters(self, name: str, stored: list[Any], passed: list[Any]) -> bool:
        with_it = [kept | ({name: row[name]} if name in row else {}) for row, kept in zip(stored, passed, strict=True)]
        results = []
        for given in (passed, with_it):
            with rehearsal(), preserving_generators():  # Both batches get the same draws.
                try:
                    batch = self._loader.spare_collator()(fresh(given))
                except Exception:  # The collator refuses the column, or its absence. That is another finding.
                    return False
            results.append([to_python(batch.get(key)) for key in _COMPARED])
        return results[0] != results[1]


def _says_something(name: str, row: Mapping[str, Any]) -> bool:
    value = row.get(name)
    if value is None or not is_sequence(value):
        return value is not None
    if name in LOSS_MASKS:
        return 0 in value if type(value) is list else not to_numpy(value).all()
    return len(value) > 1 if name == "seq_lengths" else True

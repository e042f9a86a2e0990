"""The faults that show only by trying: a row that is refused, a column that is missed, and a leak."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends import preserving_generators, to_numpy
from ..columns.conventions import LOSS_MASKS
from ..columns.unpacking import unpack_batch
from ..columns.values import is_sequence
from ..hidden_state import rehearsal
from ..models.trial import ordinary_tokens, reaches
from .block import Collated, examples_in
from .subject import Subject

if TYPE_CHECKING:
    from ..models.runner import ModelRunner

_TRIES = 3
_COMPARED = ("labels", "position_ids")
_SHORT = (5, 7)


def collate_or_find(collate: Callable[..., Any], rows: list[Any]) -> tuple[list[tuple[list[int], Any]], dict[int, str]]:
    """For rows that were refused together: batches of the others, by their places, and the error of each culprit."""

    def attempt(places: Sequence[int]) -> Any:
        try:
            return collate(fresh([rows[place] for place in places]))
        except Exception as error:  # whatever a collator raises
            return error

    errors = {place: error for place in range(len(rows)) if isinstance(error := attempt([place]), Exception)}
    rest = [place for place in range(len(rows)) if place not in errors]
    # A row that is fine alone may not go with the others, as one that lacks a key does not.
    while rest and isinstance(batch := attempt(rest), Exception):
        others = {place: [other for other in rest if other != place] for place in reversed(rest)}
        odd = next((place for place, left in others.items() if not isinstance(attempt(left), Exception)), rest[-1])
        errors[odd], rest = batch, others[odd]
    return [(rest, batch)] if rest else [], {place: _described(error) for place, error in errors.items()}


def _described(error: Exception) -> str:
    """Without the row's number in its batch, which the report would contradict."""
    return f"{type(error).__name__}: {error}".replace("', row 0: ", "': ", 1)


def fresh(rows: list[Any]) -> list[Any]:
    """Collators written by hand often pop keys from their rows."""
    return [row.copy() if type(row) is dict else row for row in rows]


class DroppedColumns:
    """Whether a column matters is tried on the first few batches in which it says anything."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._tries: collections.Counter[str] = collections.Counter()
        self.missed: set[str] = set()

    def places(self, rows: list[Any], passed: list[Any]) -> Iterator[tuple[str, list[int]]]:
        names = {name for row in rows if isinstance(row, dict) for name in row}.difference(
            self._subject.kept_columns or ()
        )
        for name in sorted(names, key=str):
            if name in self.missed or self._tries[name] < _TRIES:
                places = [
                    place for place, row in enumerate(rows) if isinstance(row, dict) and _says_something(name, row)
                ]
                if places and name not in self.missed:
                    self._tries[name] += 1
                    self.missed.update([name] * self._matters(name, rows, passed))
                if places and name in self.missed:
                    yield name, places

    def _matters(self, name: str, rows: list[Any], passed: list[Any]) -> bool:
        with_it = [kept | ({name: row[name]} if name in row else {}) for row, kept in zip(rows, passed, strict=True)]
        results = []
        for given in (passed, with_it):
            with rehearsal(), preserving_generators():  # so that both get the same draws
                try:
                    batch = Collated((), given, self._subject.stand_in()(fresh(given)))
                except Exception:  # then the column is refused, or its absence is: another finding
                    return False
            results.append([None if (values := batch.array(key)) is None else values.tolist() for key in _COMPARED])
        return results[0] != results[1]


def _says_something(name: str, row: Mapping[str, Any]) -> bool:
    value = row.get(name)
    if value is None or not is_sequence(value):
        return value is not None
    if name in LOSS_MASKS:
        return 0 in value if type(value) is list else not to_numpy(value).all()
    return len(value) > 1 if name == "seq_lengths" else True


def shares_rows(one: Collated) -> list[int]:
    """The places of the rows whose examples stand beside others in a row of the batch."""
    ids = one.batch.get("input_ids")
    if ids is not None and len(ids) == 1 < len(one.rows):
        return list(range(len(one.rows)))
    packed = (isinstance(row, Mapping) and ("seq_lengths" in row or "position_ids" in row) for row in one.rows)
    return [place for place, maybe in enumerate(packed) if maybe and examples_in(one.rows[place]) > 1]


def leaks(subject: Subject, runner: "ModelRunner", like: Mapping[str, Any]) -> bool:
    """Whether two short examples, stored as the row `like` is and collated, attend to each other."""
    if getattr(subject.config, "is_encoder_decoder", False):  # its decoder attends to the whole row
        return True
    tokens = ordinary_tokens(runner, subject.tokenizer)
    examples = [part.tolist() for part in np.split(tokens[: sum(_SHORT)], _SHORT[:1])]
    rows = []
    for group in [examples] if examples_in(like) > 1 else [[example] for example in examples]:
        ids = list(itertools.chain(*group))
        columns = {"input_ids": ids, "labels": ids, "seq_lengths": list(map(len, group))}
        columns |= {"position_ids": [place for example in group for place in range(len(example))]}
        columns |= {name: [1] * len(ids) for name in ("attention_mask", *LOSS_MASKS)}
        named = {
            name: [0] * len(group) if len(group) > 1 else 0
            for name in like
            if name == getattr(subject.collator, "id_column", None)
        }
        rows.append({name: columns[name] for name in like if name in columns} | named)
    with runner.borrowed():
        batch = subject.stand_in()(rows)
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "p_mask")}
        inputs["input_ids"] = to_numpy(inputs["input_ids"])
        places = np.arange(inputs["input_ids"].size).reshape(inputs["input_ids"].shape)
        # An objective may add tokens, so the boundary is where the batch says, if it does.
        starts = unpack_batch(inputs).examples.starts
        second = starts[1] if len(starts) > 1 else _SHORT[0]
        watched = (places >= second) & (places < second + _SHORT[0])
        return reaches(runner, tokens, inputs, runner.outputs(inputs), places < second, watched)

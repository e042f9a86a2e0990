"""Takes the records out of a list, a table or a `datasets.Dataset`, and puts the rows into one of the same kind."""

import dataclasses
import functools
import importlib
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..rows.data_frames import columns_of_frame, frame_like
from ..rows.datasets import TableRows
from ..rows.progress import with_progress
from ..rows.table import as_dict, read_columns
from ..version import __version__
from .notes import Note, Notes
from .options import Options
from .records import CONVERSATION_COLUMNS, SIDES
from .row_maker import CHAT_COLUMNS, PAIR_COLUMNS, Row, RowMaker
from .stored import column_key, is_blank, plain

_TITLE = "Tokenizing chats"
_NOTES_COLUMN = "collatekit_notes"


def is_dataset(data: object) -> bool:
    return hasattr(data, "flatten_indices") and not isinstance(data, Mapping)


def tokenize_in_memory(data: Any, options: Options) -> tuple[Any, Notes, int]:
    """The rows, what to warn about, and the number of records."""
    if hasattr(data, "map_batches") or (hasattr(data, "column_names") and not hasattr(data, "__len__")):
        raise ValueError(
            "tokenize_chats takes a stream one batch at a time. Call it in the stream's map(..., batched=True, "
            "remove_columns=...), or in Ray Data's map_batches."
        )
    if not TableRows.suits(data):
        if isinstance(data, (str, Path)) or not isinstance(data, Iterable):
            raise ValueError(f"The data is {data!r:.80}. Load it first, and pass a list of records or a dataset.")
        records = [as_dict(number, record) for number, record in enumerate(data)]
        names = list(dict.fromkeys(name for record in records for name in record))
        rows, maker = _tokenize(records, names if records else options.keep_columns, options)
        return rows, maker.notes, len(records)

    if isinstance(data, Mapping) and options.record_column is not None:
        raise ValueError(
            "record_column cannot number a dict of columns. That is what a batched map passes, and each batch would "
            "start at 0 again. Pass the whole dataset, a file or a list of records. On a stream, give the records a "
            "column of ids, and name it in keep_columns."
        )
    columns = _columns_of(data)
    rows, maker = _tokenize(records := _records_in(columns), list(columns), options)
    result = _as_columns(rows, maker)
    return result if isinstance(data, Mapping) else frame_like(data, result), maker.notes, len(records)


def _columns_of(table: Any) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        return columns_of_frame(table)
    columns = dict(table)
    for name, column in columns.items():
        first = column[0] if isinstance(column, list) and column and name in CONVERSATION_COLUMNS else None
        if isinstance(column, str) or (isinstance(first, Mapping) and ("role" in first or "from" in first)):
            raise ValueError(
                "The data looks like one record, and not like a dict of columns. Put the record in a list, or pass "
                "batched=True to map."
            )
    return columns


def _records_in(columns: Mapping[str, Any]) -> list[Row]:
    is_empty = all(hasattr(column, "__len__") and len(column) == 0 for column in columns.values())
    return [] if is_empty else read_columns(columns).rows()


def _tokenize(records: list[Row], names: Collection[str], options: Options) -> tuple[list[Row], RowMaker]:
    sides = _side_columns(names)
    answers = (plain(record.get(side)) for record in records for side in sides)
    pairs = not all(map(is_blank, answers)) if records else bool(sides)
    _check_columns(options, names, pairs)
    maker = RowMaker(options, pairs)
    return maker.rows(enumerate(with_progress(records, _TITLE))), maker


def _side_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if column_key(name) in SIDES]


def _check_columns(options: Options, names: Collection[str], pairs: bool) -> None:
    for name in options.other_columns():
        argument = "record_column" if name == options.record_column else "keep_columns"
        if name in options.keep_columns and name not in names:
            raise ValueError(f"keep_columns has {name!r}, but the data's columns are {list(names)}.")
        if name in (PAIR_COLUMNS if pairs else CHAT_COLUMNS):
            raise ValueError(f"{argument} has {name!r}, which tokenize_chats writes itself. Rename that column.")


def _as_columns(rows: list[Row], maker: RowMaker) -> dict[str, list[Any]]:
    names = (*(PAIR_COLUMNS if maker.pairs else CHAT_COLUMNS), *maker.options.other_columns())
    return {name: [row[name] for row in rows] for name in names}


def tokenize_dataset(dataset: Any, options: Options, num_proc: int | None) -> tuple[Any, Notes, int]:
    """The notes travel in a column, so they come back from other processes and from the cache alike."""
    datasets = importlib.import_module("datasets")
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    stored = dataset.data
    pairs = any(stored[side].null_count < max(len(stored), 1) for side in _side_columns(stored.column_names))
    _check_columns(options, dataset.column_names, pairs)
    token_columns = PAIR_COLUMNS if pairs else CHAT_COLUMNS
    features = {name: datasets.Sequence(datasets.Value("int32")) for name in token_columns}
    features |= {name: dataset.features[name] for name in options.keep_columns}
    if options.record_column is not None:
        features[options.record_column] = datasets.Value("int64")
    if not len(dataset):
        return datasets.Dataset.from_dict({name: [] for name in features}, datasets.Features(features)), Notes(), 0

    rows = dataset.map(
        functools.partial(_tokenize_batch, options, pairs, __version__),
        batched=True,
        with_indices=True,
        remove_columns=dataset.column_names,
        features=datasets.Features(features | {_NOTES_COLUMN: datasets.Value("string")}),
        num_proc=num_proc if num_proc != 1 else None,
        desc=_TITLE,
    ).with_format(None)
    notes = Notes()
    for text in rows.data[_NOTES_COLUMN].drop_null().to_pylist():
        for fields in json.loads(text):
            notes.add(Note(**fields))
    rows = rows.remove_columns(_NOTES_COLUMN)
    if (first := rows.data[token_columns[0]]).null_count:
        rows = rows.select(first.is_valid().to_numpy().nonzero()[0])
    return rows, notes, len(dataset)


def _tokenize_batch(
    options: Options, pairs: bool, version: str, batch: Mapping[str, Any], numbers: list[int]
) -> dict[str, list[Any]]:
    """`version` only enters the fingerprint, so that the cache never returns the rows of another release."""
    maker = RowMaker(options, pairs)
    records = _records_in(dict(batch))
    columns = _as_columns(maker.rows(zip(numbers, records, strict=True)), maker)
    if not any(columns.values()):  # every record was skipped, and the notes need a row
        columns = {name: [records[0][name] if name in options.keep_columns else None] for name in columns}
    notes = json.dumps([dataclasses.asdict(note) for note in maker.notes.values()])
    return columns | {_NOTES_COLUMN: [notes] + [None] * (len(next(iter(columns.values()))) - 1)}

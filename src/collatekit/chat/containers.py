"""Takes the records out of a file, a list, a table or a `datasets.Dataset`, and puts the rows into a container."""

import copy
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ..errors import check_count
from ..rows.data_frames import columns_of_frame, frame_like
from ..rows.datasets import TableRows
from ..rows.image_files import IMAGES
from ..rows.progress import with_progress
from ..rows.table import as_dict, read_columns
from ..version import __version__
from .columns import CONVERSATION_COLUMNS, is_side
from .files import Entry, entries_of
from .image_parts import state_of_files
from .notes import Note, Notes
from .options import Options
from .row_maker import Row, RowMaker, own_columns
from .stored import is_blank, plain

_Result: TypeAlias = tuple[Any, Notes, int]  # the rows, what to warn about, and the number of records

_TITLE = "Tokenizing chats"
_NOTES_COLUMN = "collatekit_notes"
_RECORDS_IN_A_BATCH, _RECORDS_WITH_IMAGES = 1000, 50


def rows_of(data: Any, options: Options, num_proc: int | None) -> Any:
    num_proc = None if num_proc in (None, 1) else check_count("num_proc", num_proc)
    is_path = isinstance(data, (str, os.PathLike))
    if options.processor is not None:
        folders = [str(Path(data).expanduser().absolute().parent)] if is_path else []
        options = dataclasses.replace(options, image_folders=tuple(dict.fromkeys([*folders, os.getcwd()])))
    if is_path and importlib.util.find_spec("datasets"):
        rows, notes, total = _from_file(Path(data).expanduser(), options, num_proc)
    elif hasattr(data, "flatten_indices") and not isinstance(data, Mapping):
        rows, notes, total = _from_dataset(data, options, num_proc)
    elif num_proc is not None:
        raise ValueError("num_proc works only for a datasets.Dataset. Convert the data to one, or remove num_proc.")
    elif is_path:
        rows, notes, total = _from_list(list(map(Entry.record, entries_of(Path(data).expanduser()))), options)
    else:
        rows, notes, total = _from_memory(data, options)
    notes.warn(total)
    return rows


def _from_memory(data: Any, options: Options) -> _Result:
    if hasattr(data, "map_batches") or (hasattr(data, "column_names") and not hasattr(data, "__len__")):
        raise ValueError(
            "tokenize_chats takes a stream one batch at a time. Call it in the stream's map(..., batched=True, "
            "remove_columns=...), or in Ray Data's map_batches."
        )
    if not TableRows.suits(data):
        if not isinstance(data, Iterable):
            raise ValueError(f"The data is {data!r:.80}. Pass the path of a file, a list of records or a dataset.")
        return _from_list([as_dict(number, record) for number, record in enumerate(data)], options)

    if isinstance(data, Mapping) and options.record_column is not None:
        raise ValueError(
            "record_column cannot number a dict of columns. That is what a batched map passes, and each batch would "
            "start at 0 again. Pass the whole dataset, a file or a list of records. On a stream, give the records a "
            "column of ids, and name it in keep_columns."
        )
    columns = _columns_of(data)
    records = _records_in(columns)
    maker = _maker(options, columns, records if records else None)
    rows = maker.rows(enumerate(with_progress(records, _TITLE)))
    if options.is_for_trl:
        return rows, maker.notes, len(records)
    result = _as_columns(rows, maker)
    return result if isinstance(data, Mapping) else frame_like(data, result), maker.notes, len(records)


def _from_list(records: list[Any], options: Options) -> _Result:
    names = dict.fromkeys(name for record in records for name in record) if records else options.keep_columns
    maker = _maker(options, names, records)
    return maker.rows(enumerate(with_progress(records, _TITLE))), maker.notes, len(records)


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


def _maker(options: Options, names: Collection[str], records: Iterable[Mapping[str, Any]] | None) -> RowMaker:
    """The data holds pairs if any record has a side. Without records, the names of the columns decide."""
    sides = [name for name in names if is_side(name) and name not in options.ignored_keys]
    pairs = options.is_for_trl or bool(sides)
    if sides and records is not None and not options.is_for_trl:
        pairs = any(not is_blank(plain(record.get(side))) for record in records for side in sides)
    for name in options.other_columns():
        argument = "record_column" if name == options.record_column else "keep_columns"
        if name in options.keep_columns and name not in names:
            raise ValueError(f"keep_columns has {name!r}, but the data's columns are {list(names)}.")
        if name in own_columns(options, pairs):
            raise ValueError(f"{argument} has {name!r}, which tokenize_chats writes itself. Rename that column.")
    return RowMaker(options, pairs)


def _as_columns(rows: list[Row], maker: RowMaker) -> dict[str, list[Any]]:
    names = (*own_columns(maker.options, maker.pairs), *maker.options.other_columns())
    return {name: [row.get(name) for row in rows] for name in names}


def _from_dataset(dataset: Any, options: Options, num_proc: int | None) -> _Result:
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    kept = {name: copy.deepcopy(dataset.features.get(name)) for name in options.keep_columns}
    dataset = copy.deepcopy(dataset)  # The table is shared.
    _keep_media_encoded(dataset.info.features)
    maker = _maker(options, dataset.column_names, dataset if len(dataset) else None)
    return _mapped(dataset, maker, kept, num_proc)


def _keep_media_encoded(feature: Any) -> None:
    """To decode an image, `datasets` would fetch its URL. And rows store the file, which is smaller than its pixels."""
    datasets = importlib.import_module("datasets")
    if isinstance(feature, (datasets.Image, datasets.Audio, datasets.Video)):
        feature.decode = False
    elif isinstance(feature, (dict, list)):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)


def _from_file(path: Path, options: Options, num_proc: int | None) -> _Result:
    """The entries of the file become a dataset on disk. A first pass learns its columns, and finds its errors."""
    datasets, arrow = importlib.import_module("datasets"), importlib.import_module("pyarrow")
    names: dict[str, None] = {}
    schemas, records, images = [], map(Entry.record, entries_of(path)), hashlib.sha256()
    try:
        while batch := list(itertools.islice(records, _RECORDS_IN_A_BATCH)):
            names |= dict.fromkeys(name for record in batch for name in record)
            for record in batch if options.processor is not None else ():
                images.update(state_of_files(record, options.image_folders).encode())
            schemas.append(
                arrow.table({name: [one.get(name) for one in batch] for name in options.keep_columns}).schema
            )
        kept = datasets.Features.from_arrow_schema(arrow.unify_schemas(schemas, promote_options="permissive"))
    except (arrow.ArrowException, OverflowError) as error:
        reason = f"The values of keep_columns={list(options.keep_columns)} do not fit one type each ({error})."
        raise ValueError(f"{reason} Write them as text.") from None
    maker = _maker(options, names, map(Entry.record, entries_of(path)))
    with path.open("rb") as file:
        stamp = __version__ + hashlib.file_digest(file, "sha256").hexdigest() + images.hexdigest()
    entries = datasets.Dataset.from_generator(_entry_rows, gen_kwargs={"path": str(path), "stamp": stamp})
    return _mapped(entries, maker, kept, num_proc, holds_entries=True)


def _entry_rows(path: str, stamp: str) -> Iterator[dict[str, Any]]:
    """`stamp` only enters the fingerprint, so that the cache never returns an earlier state of the file."""
    for entry in entries_of(Path(path)):
        yield entry._asdict()


def _mapped(
    dataset: Any, maker: RowMaker, kept: Mapping[str, Any], num_proc: int | None, holds_entries: bool = False
) -> _Result:
    """The notes travel in a column, so they come back from other processes and from the cache alike."""
    datasets, options = importlib.import_module("datasets"), maker.options
    own = own_columns(options, maker.pairs)
    kind = datasets.Value("string") if options.is_for_trl else datasets.Sequence(datasets.Value("int32"))
    features = {**dict.fromkeys(own, kind), **kept}
    size = _RECORDS_IN_A_BATCH
    if options.processor is not None:
        features[IMAGES], size = datasets.Sequence(datasets.Image(decode=False)), _RECORDS_WITH_IMAGES
    if options.record_column is not None:
        features[options.record_column] = datasets.Value("int64")
    if not len(dataset):
        return datasets.Dataset.from_dict({name: [] for name in features}, datasets.Features(features)), Notes(), 0

    rows = dataset.map(
        functools.partial(_tokenize_batch, options, maker.pairs, holds_entries, __version__),
        batched=True,
        batch_size=size,
        writer_batch_size=size,
        with_indices=True,
        remove_columns=dataset.column_names,
        features=datasets.Features(features | {_NOTES_COLUMN: datasets.Value("string")}),
        num_proc=num_proc,
        desc=_TITLE,
    ).with_format(None)
    notes = Notes()
    for text in rows.data[_NOTES_COLUMN].drop_null().to_pylist():
        for fields in json.loads(text):
            notes.add(Note(**fields))
    rows = rows.remove_columns(_NOTES_COLUMN)
    if (first := rows.data[own[0]]).null_count:
        rows = rows.select(first.is_valid().to_numpy().nonzero()[0])
    return rows, notes, len(dataset)


def _tokenize_batch(
    options: Options, pairs: bool, holds_entries: bool, version: str, batch: Mapping[str, Any], numbers: list[int]
) -> dict[str, list[Any]]:
    """`version` only enters the fingerprint, so that the cache never returns the rows of another release."""
    maker = RowMaker(options, pairs)
    records = [Entry(**one).record() if holds_entries else one for one in _records_in(dict(batch))]
    columns = _as_columns(maker.rows(zip(numbers, records, strict=True)), maker)
    if not any(columns.values()):  # every record was skipped, and the notes need a row
        columns = {name: [records[0].get(name) if name in options.keep_columns else None] for name in columns}
    notes = json.dumps([dataclasses.asdict(note) for note in maker.notes.values()])
    return columns | {_NOTES_COLUMN: [notes] + [None] * (len(next(iter(columns.values()))) - 1)}

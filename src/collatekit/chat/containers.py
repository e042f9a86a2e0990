"""Takes the records out of a file, a list, a table or a `datasets.Dataset`, and puts the rows into a container."""

import copy
import functools
import hashlib
import importlib
import importlib.util
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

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
from .options import Options
from .refusal import warn_of_skips
from .row_maker import Row, RowMaker
from .stored import Record, is_blank, plain

_TITLE = "Tokenizing chats"
_SKIPS_COLUMN = "collatekit_skips"
_RECORDS_IN_A_BATCH, _RECORDS_WITH_IMAGES = 1000, 50


def rows_of(data: object, options: Options, num_proc: int | None) -> object:
    num_proc = None if num_proc in (None, 1) else check_count("num_proc", num_proc)
    path = Path(data).expanduser() if isinstance(data, (str, os.PathLike)) else None
    if options.processor is not None:
        beside_file = [] if path is None else [str(path.absolute().parent)]
        options.image_folders = tuple(dict.fromkeys([*beside_file, os.getcwd()]))
    if path is not None and importlib.util.find_spec("datasets"):
        return _from_file(path, options, num_proc)
    if hasattr(data, "flatten_indices") and not isinstance(data, Mapping):
        return _from_dataset(data, options, num_proc)
    if num_proc is not None:
        raise ValueError("num_proc works only for a datasets.Dataset. Convert the data to one, or remove num_proc.")
    if hasattr(data, "map_batches") or (hasattr(data, "column_names") and not hasattr(data, "__len__")):
        raise ValueError(
            "tokenize_chats takes a stream one batch at a time. Call it in the stream's map(..., batched=True, "
            "remove_columns=...), or in Ray Data's map_batches."
        )
    if TableRows.suits(data):
        return _from_table(data, options)
    if path is not None:
        records: list[Row] = list(map(Entry.record, entries_of(path)))
    elif isinstance(data, Iterable):
        records = [as_dict(number, record) for number, record in enumerate(data)]
    else:
        raise ValueError(f"The data is {data!r:.80}. Pass the path of a file, a list of records or a dataset.")
    names = dict.fromkeys(name for record in records for name in record) if records else options.keep_columns
    return _from_list(records, names, options)


def _from_list(records: list[Row], names: Collection[str], options: Options) -> list[Row]:
    _learn_columns(options, names, records or None)
    maker = RowMaker(options)
    rows = maker.rows(enumerate(with_progress(records, _TITLE)))
    warn_of_skips(maker.skips, len(records))
    return rows


def _from_table(table: object, options: Options) -> object:
    if isinstance(table, Mapping) and options.record_column is not None:
        raise ValueError(
            "record_column cannot number a dict of columns. That is what a batched map passes, and each batch would "
            "start at 0 again. Pass the whole dataset, a file or a list of records. On a stream, give the records a "
            "column of ids, and name it in keep_columns."
        )
    columns = columns_of_frame(table)
    for name, column in columns.items():
        first = column[0] if isinstance(column, list) and column and name in CONVERSATION_COLUMNS else None
        if isinstance(column, str) or (isinstance(first, Mapping) and ("role" in first or "from" in first)):
            raise ValueError(
                "The data looks like one record, and not like a dict of columns. Put the record in a list, or pass "
                "batched=True to map."
            )
    rows = _from_list(_records_in(columns), columns, options)
    return rows if options.is_for_trl else frame_like(table, _as_columns(rows, options))


def _records_in(columns: Mapping[str, object]) -> list[dict[str, Any]]:
    is_empty = all(isinstance(column, Sized) and len(column) == 0 for column in columns.values())
    return [] if is_empty else read_columns(columns).rows()


def _learn_columns(options: Options, names: Collection[str], records: Iterable[Record] | None) -> None:
    """The data holds pairs if any record has a side. Without records, the names of the columns decide."""
    sides = [name for name in names if is_side(name) and name not in options.ignore_keys]
    options.pairs = options.is_for_trl or bool(sides)
    if sides and records is not None and not options.is_for_trl:
        options.pairs = any(not is_blank(plain(record.get(side))) for record in records for side in sides)
    for name in options.other_columns():
        argument = "record_column" if name == options.record_column else "keep_columns"
        if name in options.keep_columns and name not in names:
            raise ValueError(f"keep_columns has {name!r}, but the data's columns are {list(names)}.")
        if name in options.own_columns():
            raise ValueError(f"{argument} has {name!r}, which tokenize_chats writes itself. Rename that column.")


def _as_columns(rows: list[Row], options: Options) -> dict[str, list[object]]:
    return {name: [row.get(name) for row in rows] for name in (*options.own_columns(), *options.other_columns())}


def _from_dataset(dataset: Any, options: Options, num_proc: int | None) -> object:
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    kept = {name: copy.deepcopy(dataset.features.get(name)) for name in options.keep_columns}
    dataset = copy.deepcopy(dataset)  # The table is shared.
    _keep_media_encoded(dataset.info.features)
    _learn_columns(options, dataset.column_names, dataset if len(dataset) else None)
    return _mapped(dataset, options, kept, num_proc)


def _keep_media_encoded(feature: object) -> None:
    """To decode an image, `datasets` would fetch its URL. And rows store the file, which is smaller than its pixels."""
    datasets = importlib.import_module("datasets")
    if isinstance(feature, (datasets.Image, datasets.Audio, datasets.Video)):
        feature.decode = False
    elif isinstance(feature, (dict, list)):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)


def _from_file(path: Path, options: Options, num_proc: int | None) -> object:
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
    _learn_columns(options, names, map(Entry.record, entries_of(path)))
    with path.open("rb") as file:
        stamp = __version__ + hashlib.file_digest(file, "sha256").hexdigest() + images.hexdigest()
    entries = datasets.Dataset.from_generator(_entry_rows, gen_kwargs={"path": str(path), "stamp": stamp})
    return _mapped(entries, options, kept, num_proc, holds_entries=True)


def _entry_rows(path: str, stamp: str) -> Iterator[dict[str, object]]:
    """`stamp` only enters the fingerprint, so that the cache never returns an earlier state of the file."""
    for entry in entries_of(Path(path)):
        yield entry._asdict()


def _mapped(
    dataset: Any, options: Options, kept: Mapping[str, object], num_proc: int | None, holds_entries: bool = False
) -> object:
    """The skips travel in a column, so they come back from other processes and from the cache alike."""
    datasets, own = importlib.import_module("datasets"), options.own_columns()
    kind = datasets.Value("string") if options.is_for_trl else datasets.Sequence(datasets.Value("int32"))
    features = {**dict.fromkeys(own, kind), **kept}
    size = _RECORDS_IN_A_BATCH
    if options.processor is not None:
        features[IMAGES], size = datasets.Sequence(datasets.Image(decode=False)), _RECORDS_WITH_IMAGES
    if options.record_column is not None:
        features[options.record_column] = datasets.Value("int64")
    if not len(dataset):
        return datasets.Dataset.from_dict({name: [] for name in features}, datasets.Features(features))

    rows = dataset.map(
        functools.partial(_tokenize_batch, options, holds_entries, __version__),
        batched=True,
        batch_size=size,
        writer_batch_size=size,
        with_indices=True,
        remove_columns=dataset.column_names,
        features=datasets.Features(features | {_SKIPS_COLUMN: datasets.Value("string")}),
        num_proc=num_proc,
        desc=_TITLE,
    ).with_format(None)
    texts = rows.data[_SKIPS_COLUMN].drop_null().to_pylist()
    warn_of_skips([skip for text in texts for skip in json.loads(text)], len(dataset))
    rows = rows.remove_columns(_SKIPS_COLUMN)
    if (first := rows.data[own[0]]).null_count:
        rows = rows.select(first.is_valid().to_numpy().nonzero()[0])
    return rows


def _tokenize_batch(
    options: Options, holds_entries: bool, version: str, batch: Mapping[str, object], numbers: list[int]
) -> dict[str, list[object]]:
    """`version` only enters the fingerprint, so that the cache never returns the rows of another release."""
    maker = RowMaker(options)
    records = [Entry(**one).record() if holds_entries else one for one in _records_in(dict(batch))]
    rows = maker.rows(zip(numbers, records, strict=True))
    # If every record was skipped, the skips still need a row.
    rows = rows or [{name: records[0].get(name) for name in options.keep_columns}]
    return _as_columns(rows, options) | {_SKIPS_COLUMN: [json.dumps(maker.skips), *[None] * (len(rows) - 1)]}

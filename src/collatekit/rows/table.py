"""From whatever a collator is given to a table: a dict of columns, each with one entry per row."""

import collections
import dataclasses
import inspect
import reprlib
import types
from collections.abc import Collection, Container, Iterable, Mapping, MutableMapping, Sequence, Sized
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from ..backends import Backend, backend_of, convert_arrays
from ..errors import TRAINER_DROPS_IT, MissingColumnError, UnevenColumnsError, warn_once
from .arrow import read_arrow_column
from .conventions import (
    LABEL_COLUMNS,
    POSITIONAL_FILLERS,
    TOKENIZER_MASKS,
    TOKENIZER_NOTES,
    PadValues,
    is_for_the_loss,
    marks_tokens,
    usual_filler,
)
from .data_frames import columns_of_frame, is_frame
from .values import Column, ListColumn, depth, is_opaque, is_sequence, leaves, to_python

_Batch = TypeVar("_Batch", bound=MutableMapping[str, Any])
_EMPTY = "The batch is empty: it has no rows. Pass at least one, and check any filter that runs before the collator."


# A list of rows, a mapping of columns, a data frame, an Arrow table or one example.
Features: TypeAlias = Sized | Iterable[object]


class Table(dict[str, Column]):
    """Columns by name. It shares the rows' values, which nobody may change, but never their containers.

    A key that only some rows have is no column. It is an error once somebody asks for it.
    """

    bare = False  # the rows were sequences of ids, not mappings
    single = False  # there was one example, not a batch
    source: Sequence[Mapping[str, object]] = ()  # the rows as they came
    gaps: Sequence[str] = ()  # the keys of row 0 that a later row lacks
    media: Mapping[str, list[object]] = types.MappingProxyType({})  # the columns to join; `None` in a row of text alone
    late: Collection[str] = ()  # the keys that row 0 lacks

    def copy(self) -> "Table":
        twin = Table(self)
        vars(twin).update(vars(self))
        return twin

    def mentions(self, name: str) -> bool:
        """Whether any row has this key."""
        return name in self or name in self.gaps or name in self.late

    def refuse_gaps(self, names: Container[str] | None = None) -> None:
        for name in self.gaps:
            if names is None or name in names:
                index, row = next((index, row) for index, row in enumerate(self.source) if name not in row)
                other = next(index for index, row in enumerate(self.source) if name in row)
                raise ValueError(
                    f"Row {index} has no {name!r}, but row {other} has it. Its keys are {reprlib.repr(list(row))}. "
                    "Give every row the same keys."
                )

    def require_all(self, owner: object) -> None:
        """A collator that passes every column on needs each column in every row."""
        self.refuse_gaps()
        if self.late:
            self.refuse_late()
            warn_dropped(owner, self.late)

    def refuse_late(self) -> None:
        for name in self.late:
            refuse_dropping(name, [row.get(name) for row in self.source])

    def refuse_partial(self, names: Iterable[str]) -> None:
        """Each of these columns has to be in all rows or in none. `None` counts as absent."""
        for name in names:
            rows = [row.get(name) for row in self.source] if name in (*self.gaps, *self.late) else self.get(name)
            if type(rows) is list and type(None) in map(type, rows) and not all_none(rows):
                raise _in_some_rows(name, rows)

    def require(self, name: str) -> Column:
        if name not in self:
            self.refuse_gaps([name])
            raise MissingColumnError(
                f"Column {name!r} is missing. The keys of row 0 are {list(self)}. {_how_to_get(name, self)}"
            )
        return self[name]

    def discard(self, name: str) -> Column | None:
        """Remove a key, whichever rows have it. Return its column if all do."""
        if self.gaps or self.late:
            self.gaps, self.late = ([other for other in names if other != name] for names in (self.gaps, self.late))
        return self.pop(name, None)

    def take(self, name: str) -> Column | None:
        """Remove a column and return it. One that is `None` in every row counts as absent."""
        if self.gaps:
            self.refuse_gaps([name])
        rows = self.pop(name, None)
        if type(rows) is ListColumn:
            return rows
        if rows is None or (rows[0] is None and all_none(rows)):
            return None
        # Targets are often tokenized by themselves, and so have a batch axis where the ids have none.
        return [row[0] for row in rows] if name in LABEL_COLUMNS and all_wrapped(rows, 2) else rows

    def take_optional(self, name: str, default: object) -> Column | None:
        """As `take`, for a key that any row may lack."""
        if name not in (*self.gaps, *self.late):
            return self.take(name)
        self.discard(name)
        rows = [row.get(name, default) for row in self.source]
        return None if all_none(rows) else rows

    def take_labels(self) -> tuple[str, Column | None]:
        """`take` for the column `label` or else `labels`, with its name."""
        name = "label" if "label" in self or "label" in self.gaps else "labels"
        return name, self.take(name)

    def rows(self) -> list[dict[str, object]]:
        """With the keys that only some rows have."""
        rows = [dict(zip(self, values, strict=True)) for values in zip(*self.values(), strict=True)]
        for name in (*self.gaps, *self.late):
            for row, given in zip(rows, self.source, strict=True):
                row.update({name: given[name]} if name in given else {})
        return rows


def _how_to_get(name: str, found: Collection[str]) -> str:
    texts = [other for other in map(str, found) if other.endswith("_ids") and not marks_tokens(other)]
    if name != "input_ids":
        return f"Add it. {TRAINER_DROPS_IT}"
    if "chosen_ids" in found:
        return "For pairs of answers, use DataCollatorForPreference."
    if texts := [other for other in texts if other not in (*POSITIONAL_FILLERS, *LABEL_COLUMNS)]:
        return f"For several texts a row, use DataCollatorForSequences(tokenizer, columns={texts})."
    return "Tokenize the rows first."


def all_none(rows: Column) -> bool:
    return type(rows) is list and rows[0] is None and all(row is None for row in rows)


def read_features(features: Any, main: str = "input_ids", row_depth: int = 1) -> Table:
    """Read a sequence of rows, a mapping of columns, or one example, whose `main` column has `row_depth` axes."""
    if type(features) is not list:
        if is_frame(features):
            return read_columns(columns_of_frame(features, as_lists=False))
        if isinstance(features, Mapping):
            return _read_mapping(features, main, row_depth)
        if not isinstance(features, Iterable) and not hasattr(features, "__getitem__"):
            raise ValueError(f"The batch is {features!r}. Pass a list of rows or a dict of columns.")
        if backend_of(features) is None or depth(features) < 2:  # An array of rows stays whole.
            features = list(features)
    if type(features) is not list:
        table = read_columns({main: features})
    elif features and type(features[0]) is not dict and is_bare(features[0], main):
        table = Table({main: features})
    else:
        return read_rows(features)
    table.bare = True
    return table


def _read_mapping(features: Mapping[str, object], main: str, row_depth: int) -> Table:
    columns = {name: sized(value) for name, value in features.items()}
    if main in columns:
        single = is_sequence(columns[main]) and len(columns[main]) > 0 and depth(columns[main]) <= row_depth
    else:
        single = not all(value is None or is_sequence(value) for value in columns.values())
    table = read_rows([columns]) if single else read_columns(columns)
    table.single = single
    return table


def is_bare(row: object, main: str) -> bool:
    return _attributes(row) is None and is_sequence(row) and main not in getattr(row, "keys", tuple)()


def _attributes(row: object) -> dict[str, object] | None:
    """The fields of a row that is an object, whatever else it can do. `None` for a container."""
    if isinstance(row, tuple) and hasattr(row, "_asdict"):
        return dict(row._asdict())
    if isinstance(row, (Sequence, Mapping)) or hasattr(row, "__array__") or backend_of(row) is not None:
        return None
    slots = (
        name for base in type(row).__mro__ for name, member in vars(base).items() if inspect.ismemberdescriptor(member)
    )
    fields = {name: getattr(row, name) for name in slots if name[0] != "_" and hasattr(row, name)}
    is_mapping_like = callable(getattr(row, "items", None)) and not dataclasses.is_dataclass(row)
    return None if is_mapping_like else (fields | getattr(row, "__dict__", {}) or None)


def sized(value: Any) -> Any:
    """Arrow's columns, and ragged tensors, which have rows but no length, in a form that reads as a list of rows."""
    if hasattr(value, "to_pylist"):
        return read_arrow_column(value)
    return list(value) if hasattr(value, "ragged_rank") else value


def read_rows(rows: Sequence[Any]) -> Table:
    if not len(rows):
        raise ValueError(_EMPTY)
    if set(map(type, rows)) != {dict}:
        rows = [as_dict(index, row) for index, row in enumerate(rows)]
    first = rows[0]
    try:
        table = Table({name: [row[name] for row in rows] for name in first})
    except KeyError:
        table = Table({name: [row[name] for row in rows] for name in first if all(name in row for row in rows)})
        table.gaps = [name for name in first if name not in table]
    if table.gaps or max(map(len, rows)) > len(first):
        table.late = list({name: None for row in rows for name in row if name not in first})
    table.source = rows
    return table


def refuse_dropping(name: str, rows: Column) -> None:
    """Refuse to leave out a column that row 0 lacks, unless it holds only notes, such as a number or a source."""
    given = [row for row in rows if row is not None]
    if not given or name in TOKENIZER_NOTES:
        return
    if name in TOKENIZER_MASKS and set(leaves(to_python(given))) <= {name == "attention_mask"}:
        return  # A model assumes these values.
    if is_for_the_loss(name) or (any(map(is_sequence, given)) and not is_opaque(given)):
        raise _in_some_rows(name, rows)


def _in_some_rows(name: str, rows: Column) -> ValueError:
    has = [row is not None for row in rows]
    return ValueError(
        f"Row {has.index(False)} has no {name!r}, but row {has.index(True)} has it. Without that column, the batch "
        "would be wrong. Give it to every row, or remove it from all."
    )


def warn_dropped(owner: object, names: Iterable[str]) -> None:
    listed = ", ".join(sorted(map(repr, names)))
    warn_once(owner, f"The batch leaves out {listed}, which row 0 lacks. Give every row the same keys.")


def as_dict(index: int, row: Any) -> dict[str, object]:
    if getattr(type(row), "__getitem__", None) is collections.UserDict.__getitem__:
        return cast(dict[str, object], row.data)
    if (fields := _attributes(row)) is not None:
        return fields
    if hasattr(row, "items"):  # a mapping, or a row of a data frame
        return dict(row.items())
    raise ValueError(f"Row {index} is {row!r:.80}, not a mapping of columns. Pass a list of dicts, one for each row.")


def read_columns(columns: Mapping[str, Any]) -> Table:
    columns = {name: sized(rows) for name, rows in columns.items()}
    size = next((len(rows) for rows in columns.values() if is_sequence(rows)), 0)
    if not size:
        raise ValueError(_EMPTY)
    table = Table()
    for name, rows in columns.items():
        if rows is None:
            rows = [None] * size
        if not is_sequence(rows) or len(rows) != size:
            found = f"{len(rows)} rows" if is_sequence(rows) else f"the single value {rows!r:.80}"
            raise UnevenColumnsError(
                f"Column {name!r} has {found}, but the batch has {size} rows. Give it one for each."
            )
        is_block = backend_of(rows) is not None and getattr(rows.dtype, "kind", "") != "O"
        table[name] = rows if is_block or type(rows) is ListColumn else list(rows)
    return table


def unwrap_single_texts(table: Table, main: str = "input_ids") -> None:
    """Take off the batch axis of size 1 that a tokenizer puts on the tensors of one text."""
    ids = table.require(main)
    if (type(ids[0]) is list and len(ids[0]) != 1) or not all_wrapped(ids, 2):
        return
    lengths = [len(row[0]) for row in ids]
    for name, rows in table.items():
        axes = 3 if name == "offset_mapping" else 2
        if not all_wrapped(rows, axes):
            continue
        unwrapped = [row[0] for row in rows]
        if name in LABEL_COLUMNS or usual_filler(name, 0) is not None or list(map(len, unwrapped)) == lengths:
            table[name] = unwrapped


def all_wrapped(rows: Column, axes: int) -> bool:
    return all((type(row) is list or is_sequence(row)) and len(row) == 1 and depth(row) == axes for row in rows)


def read_table(
    features: Features,
    main: str = "input_ids",
    concat_columns: Collection[str] | None = None,
    pad_values: PadValues | None = None,
) -> Table:
    table = read_features(features, main)
    if concat_columns:
        if isinstance(concat_columns, str):
            raise ValueError(f"concat_columns={concat_columns!r} must be a list of names. Pass [{concat_columns!r}].")
        taken = {name: table.take_optional(name, None) for name in concat_columns}
        table.media = {name: list(rows) for name, rows in taken.items() if rows is not None}
    if main == "input_ids" and main in table:
        unwrap_single_texts(table)
    for name, filler in pad_values.items() if pad_values and main in table else ():
        _fill_missing_rows(table, name, filler, table[main])
    return table


def _fill_missing_rows(table: Table, name: str, filler: object, ids: Column) -> None:
    """A row may lack a column that `pad_values` names, as a text lacks an image's token types. It gets the filler."""
    has_holes = type(table.get(name)) is list and any(row is None for row in table[name])
    if not (has_holes or name in table.gaps or name in table.late) or name in (*LABEL_COLUMNS, "attention_mask"):
        return
    rows: Column = table[name] if has_holes else [row.get(name) for row in table.source]
    given = [(row, own) for row, own in zip(rows, ids, strict=True) if row is not None]
    if all_wrapped([row for row, _ in given], 2) and not has_holes:  # as a processor gives them for one text
        rows, given = [None if row is None else row[0] for row in rows], [(row[0], own) for row, own in given]
    if given and all(depth(row) == 1 and is_sequence(own) and len(row) == len(own) for row, own in given):
        table.discard(name)
        table[name] = [[filler] * len(own) if row is None else row for row, own in zip(rows, ids, strict=True)]


def deliver(batch: _Batch, backend: Backend, table: Table) -> _Batch:
    """The batch in the backend's tensors. One example that came without a batch axis leaves without one."""
    if table.single:
        for name, value in batch.items():
            if name == "position_ids" and np.ndim(value) == 3 and len(value) > 1:  # (axes, batch, width)
                batch[name] = value[:, 0]
            else:
                batch[name] = value[0, ...] if isinstance(value, np.ndarray) else value[0]
    return convert_arrays(batch, backend)

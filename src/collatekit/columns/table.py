"""From whatever a collator is given to a table: a dict of columns, each with one entry per row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..backends import backend_of
from .conventions import LABEL_COLUMNS, usual_filler
from .errors import UnevenColumnsError, bad_value, warn_once
from .values import depth, is_sequence

_EMPTY = "The batch is empty: it has no rows. Pass at least one, and check any filter that runs before the collator."


class Table(dict[str, Any]):
    """Columns by name. It shares the rows' values, which nobody may change, but never their containers."""

    bare = False  # the rows were sequences of ids, not mappings
    single = False  # there was one example, not a batch

    def require(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"Column {name!r} is missing: row 0 has {list(self)}. Tokenize the rows first.")
        return self[name]

    def take(self, name: str) -> Any:
        """Remove a column and return it. One that is `None` in every row counts as absent."""
        rows = self.pop(name, None)
        if rows is None or all_none(rows):
            return None
        # Targets are often tokenized by themselves, and so have a batch axis where the ids have none.
        return [row[0] for row in rows] if name in LABEL_COLUMNS and _all_wrapped(rows, 2) else rows

    def take_labels(self) -> tuple[str, Any]:
        """`take` for the column `label` or else `labels`, with its name."""
        name = "label" if "label" in self else "labels"
        return name, self.take(name)

    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(self, values, strict=True)) for values in zip(*self.values(), strict=True)]


def all_none(rows: Any) -> bool:
    return type(rows) is list and rows[0] is None and all(row is None for row in rows)


def read_features(features: Any, owner: object = None, main: str = "input_ids", row_depth: int = 1) -> Table:
    """Read a sequence of rows, a mapping of columns, or one example, whose `main` column has `row_depth` axes."""
    if isinstance(features, Mapping):
        columns = {name: sized(value) for name, value in features.items()}
        if main in columns:
            single = is_sequence(columns[main]) and len(columns[main]) > 0 and depth(columns[main]) <= row_depth
        else:
            single = not all(value is None or is_sequence(value) for value in columns.values())
        table = read_rows([columns]) if single else read_columns(columns)
        table.single = single
        return table
    if backend_of(features) is not None and depth(features) > 1:
        table = read_columns({main: features})
    else:
        rows = features if type(features) is list else _listed(features)
        if not rows or not is_sequence(rows[0]) or main in getattr(rows[0], "keys", tuple)():
            return read_rows(rows, owner)
        table = Table({main: rows})
    table.bare = True
    return table


def sized(value: Any) -> Any:
    """A ragged tensor, which has rows but no length, as a list of its rows."""
    return list(value) if hasattr(value, "ragged_rank") else value


def _listed(features: Any) -> list[Any]:
    if not isinstance(features, Iterable) and not hasattr(features, "__getitem__"):
        raise ValueError(f"The batch is {features!r}. Pass a list of rows or a dict of columns.")
    return list(features)


def read_rows(rows: Sequence[Any], owner: object = None) -> Table:
    if not len(rows):
        raise ValueError(_EMPTY)
    if set(map(type, rows)) != {dict}:
        rows = [_as_dict(index, row) for index, row in enumerate(rows)]
    first = rows[0]
    try:
        table = Table({name: [row[name] for row in rows] for name in first})
    except KeyError as error:
        index = next(index for index, row in enumerate(rows) if error.args[0] not in row)
        problem = "are all the keys it has, though row 0 has this column"
        raise bad_value(error.args[0], index, list(rows[index]), problem, "Give every row the same keys.") from None
    if max(map(len, rows)) > len(first):
        warn_dropped(owner, {name for row in rows for name in row if name not in first})
    return table


def warn_dropped(owner: object, names: Iterable[str]) -> None:
    listed = ", ".join(sorted(map(repr, names)))
    warn_once(owner, f"Dropped from the batch: {listed}, which row 0 lacks. Give every row the same keys.")


def _as_dict(index: int, row: Any) -> dict[str, Any]:
    if hasattr(row, "items"):  # a mapping, or a row of a data frame
        return dict(row.items())
    if hasattr(row, "__dict__") and not is_sequence(row):
        return dict(vars(row))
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
            raise UnevenColumnsError(f"Column {name!r} has {found}, but the batch has {size} rows. Give it {size}.")
        is_block = backend_of(rows) is not None and getattr(rows.dtype, "kind", "") != "O"
        table[name] = rows if is_block else list(rows)
    return table


def unwrap_single_texts(table: Table, main: str = "input_ids") -> None:
    """Take off the batch axis of size 1 that a tokenizer puts on the tensors of one text."""
    ids = table.require(main)
    if not _all_wrapped(ids, 2):
        return
    lengths = [len(row[0]) for row in ids]
    for name, rows in table.items():
        axes = 3 if name == "offset_mapping" else 2
        if not _all_wrapped(rows, axes):
            continue
        unwrapped = [row[0] for row in rows]
        if name in LABEL_COLUMNS or usual_filler(name, 0) is not None or list(map(len, unwrapped)) == lengths:
            table[name] = unwrapped


def _all_wrapped(rows: Any, axes: int) -> bool:
    return all(is_sequence(row) and len(row) == 1 and depth(row) == axes for row in rows)

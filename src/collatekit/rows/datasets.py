"""Reading a dataset one example at a time."""

from collections.abc import Mapping
from typing import Any

from .arrow import ArrowColumn
from .data_frames import is_arrow_table, is_frame
from .table import Table, all_wrapped, as_dict, is_bare, read_features, unwrap_single_texts
from .values import Column, ListColumn


class TableRows:
    """A dict of columns, a data frame or an Arrow table, indexed as a dataset is."""

    def __init__(self, columns: Any) -> None:
        self._table: Mapping[str, Column | ArrowColumn]
        if is_arrow_table(columns):
            self._table = {name: ArrowColumn(columns[name], as_lists=True) for name in columns.column_names}
        else:
            self._table = read_features(columns)

    @staticmethod
    def suits(data: object) -> bool:
        if isinstance(data, Mapping) and any(hasattr(value, "column_names") for value in data.values()):
            raise ValueError(f"The data has the splits {list(data)}, but one dataset is needed. Pass one of them.")
        return isinstance(data, Mapping) or is_frame(data)

    def columns(self) -> dict[str, object]:
        """The table without any class of ours in it."""
        ours = {name: rows for name, rows in self._table.items() if isinstance(rows, (ArrowColumn, ListColumn))}
        return {**self._table, **{name: [rows[at] for at in range(len(rows))] for name, rows in ours.items()}}

    def __len__(self) -> int:
        return len(next(iter(self._table.values()), ()))

    def __getitem__(self, index: int) -> dict[str, object]:
        return {name: rows[index] for name, rows in self._table.items()}


def read_example(index: int, row: object) -> Mapping[str, Any]:
    """One row of a dataset as a mapping, without the batch axis that a tokenizer puts on the tensors of one text."""
    if type(row) is not dict:
        row = {"input_ids": row} if is_bare(row, "input_ids") else as_dict(index, row)
    if all_wrapped([row.get("input_ids")], 2):
        table = Table({name: [value] for name, value in row.items()})
        unwrap_single_texts(table)
        return {name: rows[0] for name, rows in table.items()}
    # Targets are often tokenized by themselves, so they can have that axis where the ids do not.
    labels: Any = row.get("labels")
    return row | {"labels": labels[0]} if labels is not None and all_wrapped([labels], 2) else row

"""Reading a dataset one example at a time."""

from collections.abc import Mapping
from typing import Any

from .table import Table, all_wrapped, as_dict, is_bare, read_features, unwrap_single_texts
from .values import is_sequence


class TableRows:
    """A dict of columns, a data frame or an Arrow table, indexed as a dataset is."""

    def __init__(self, columns: object) -> None:
        self._table = read_features(columns)

    @staticmethod
    def suits(data: object) -> bool:
        if isinstance(data, Mapping) and any(hasattr(value, "column_names") for value in data.values()):
            raise ValueError(f"The data has the splits {list(data)}. Pass one of them.")
        return isinstance(data, Mapping) or hasattr(data, "to_pydict") or hasattr(data, "iterrows")

    def __len__(self) -> int:
        return len(next(iter(self._table.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: rows[index] for name, rows in self._table.items()}


def read_example(index: int, row: object) -> Mapping[str, Any]:
    """One row of a dataset, in any form that a batch may hold."""
    if type(row) is not dict:
        row = {"input_ids": row} if is_bare(row, "input_ids") else as_dict(index, row)
    ids = row.get("input_ids")
    if not is_sequence(ids) or not all_wrapped([ids], 2):
        return row
    table = Table({name: [value] for name, value in row.items()})
    unwrap_single_texts(table)
    return {name: rows[0] for name, rows in table.items()}

"""Reading a dataset one example at a time."""

from collections.abc import Mapping
from typing import Any

from .data_frames import is_arrow_table, is_frame
from .table import Table, all_wrapped, as_dict, is_bare, read_features, unwrap_single_texts
from .values import ListColumn


class TableRows:
    """A dict of columns, a data frame or an Arrow table, indexed as a dataset is."""

    def __init__(self, columns: Any) -> None:
        # An Arrow table may be large, so it stays in its buffers.
        self._table = columns if is_arrow_table(columns) else read_features(columns)

    @staticmethod
    def suits(data: object) -> bool:
        if isinstance(data, Mapping) and any(hasattr(value, "column_names") for value in data.values()):
            raise ValueError(f"The data has the splits {list(data)}, but one dataset is needed. Pass one of them.")
        return isinstance(data, Mapping) or is_frame(data)

    def columns(self) -> dict[str, object]:
        """The columns without any class of ours in them."""
        return {name: rows.tolist() if type(rows) is ListColumn else rows for name, rows in self._table.items()}

    def __len__(self) -> int:
        return len(next(iter(self._table.values()), ()) if isinstance(self._table, dict) else self._table)

    def __getitem__(self, index: int) -> dict[str, object]:
        if isinstance(self._table, dict):
            return {name: rows[index] for name, rows in self._table.items()}
        return dict(self._table.slice(range(len(self))[index], 1).to_pylist()[0])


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

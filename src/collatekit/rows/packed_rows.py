"""What marks a row of a `PackedDataset`."""

from collections.abc import Mapping

from ..errors import FOR_PACKED_ROWS
from ..pickles import PickledAsData
from .table import Table


class SeqLengths(list[int], PickledAsData):
    """The lengths of a row's examples. It also knows how wide the row is meant to be."""

    width: int | None = None
    is_grouped = False  # Such a row has no fixed width, and needs a model that shares prefixes.


def is_grouped(row: Mapping[str, object]) -> bool:
    return type(lengths := row.get("seq_lengths")) is SeqLengths and lengths.is_grouped


def refuse_planned_rows(table: Table) -> None:
    """For a collator that would take a row of a `PackedDataset` for one example."""
    if "seq_lengths" in table and type(table["seq_lengths"][0]) is SeqLengths:
        raise ValueError(f"This collator cannot keep the examples of a PackedDataset apart. {FOR_PACKED_ROWS}")

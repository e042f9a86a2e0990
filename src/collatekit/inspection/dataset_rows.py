"""Reading a dataset's rows as they are stored, to compare them with what the collator made of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..layout.unpacking import unpack_batch
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, mask_name
from ..rows.datasets import read_example
from ..rows.values import depth, is_sequence
from ..trainer.copied_loader import ReadyBatch

Row = Mapping[str, Any]
_KEPT_AT_EACH_END = 6  # tokens of a shortened example


class Pair(NamedTuple):
    prompt: Array  # empty if the row has no column for it
    chosen: Array
    rejected: Array


def columns_of(row: object) -> Row:
    """The columns of a row. It has none if only its collator understands it, as with a text."""
    try:
        return {} if isinstance(row, ReadyBatch) else read_example(0, row)
    except ValueError:
        return {}


def length_of(row: Row, name: str) -> int | None:
    value = row.get(name)
    return len(value) if type(value) is list or (value is not None and is_sequence(value)) else None


def is_packed(row: Row) -> bool:
    """Whether the row has a column that can mark several examples."""
    return ("seq_lengths" in row or "position_ids" in row) and length_of(row, "input_ids") is not None


def example_lengths(row: Row) -> list[int]:
    """The lengths of a packed row's examples, without the empty ones."""
    try:
        return list(filter(None, unpack_batch(row).examples.sizes))
    except ValueError:  # The lengths do not add up. Whether that matters is the collator's decision.
        return [len(row["input_ids"])]


def without_padding(row: Row, name: str, values: Array) -> Array:
    """The `values` of those tokens of the column `name` that its attention mask keeps."""
    mask = row.get(mask_name(name))
    return values[to_numpy(mask) != 0] if mask is not None and depth(mask) == 1 and len(mask) == len(values) else values


def targets_of(row: Row) -> Array:
    """For each token without padding, whether the row's labels and loss masks leave it a target."""
    targets = np.ones(len(row["input_ids"]), bool)
    for name, ignored in (("labels", IGNORED_LABEL), *((name, 0) for name in LOSS_MASKS)):
        if length_of(row, name) == len(targets) and depth(row[name]) == 1:
            targets &= to_numpy(row[name]) != ignored
    return without_padding(row, "input_ids", targets)


def is_pair(row: Row) -> bool:
    return all(any(side in str(name) for name in row) for side in ("chosen", "rejected"))


def _ids_name(row: Row, part: str) -> str | None:
    names = (f"{part}_ids", f"{part}_input_ids", f"input_ids_{part}", part)
    return next((name for name in names if length_of(row, name) is not None and _holds_ids(row[name])), None)


def _holds_ids(value: Any) -> bool:
    return not len(value) or not isinstance(value[0], (str, Mapping))


def pair_of(row: Row) -> Pair | None:
    """`None` if the row's answers are not tokenized."""
    names = [_ids_name(row, part) for part in Pair._fields]
    if None in names[1:]:
        return None
    empty = np.zeros(0, np.int64)
    return Pair(*(empty if name is None else without_padding(row, name, to_numpy(row[name])) for name in names))


def shortened(row: object) -> object:
    """A row of the same kind that is cheap to run: at most two examples, and only both ends of each."""
    columns = columns_of(row)
    if not columns or any(depth(value) > 1 for name, value in columns.items() if name != "offset_mapping"):
        return row  # Its tokens belong to an image, or it has a mask or positions of its own.
    short = {name: _both_ends(value) if str(name).endswith("_ids") else value for name, value in columns.items()}
    if (width := length_of(columns, "input_ids")) is None:
        return short
    found = unpack_batch(columns)
    examples = np.flatnonzero(found.examples.lengths)[:2].tolist()
    cells = np.split(found.cells().values, found.examples.ends)
    kept = [_both_ends(cells[example]) for example in examples]
    for name, value in columns.items():
        if length_of(columns, name) == width and name != "seq_lengths":
            short[name] = [_plain(value[cell]) for part in kept for cell in part]
        elif is_packed(columns) and length_of(columns, name) == len(found.examples):
            short[name] = [value[example] for example in examples]
    if "seq_lengths" in columns:
        short["seq_lengths"] = list(map(len, kept))
    if length_of(columns, "position_ids") == width:
        short["position_ids"] = [short["position_ids"][0] + place for part in kept for place in range(len(part))]
    return short


def _both_ends(values: Any) -> Any:
    if not is_sequence(values):
        return values
    ends = (
        values if len(values) <= 2 * _KEPT_AT_EACH_END else [*values[:_KEPT_AT_EACH_END], *values[-_KEPT_AT_EACH_END:]]
    )
    return list(map(_plain, ends))


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else value

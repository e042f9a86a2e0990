"""Padding that stays in Python lists: one example, a batch without tensors, or a tokenizer with its own `_pad`."""

from collections.abc import MutableMapping, Sequence
from typing import Any

from ...errors import not_a_sequence
from ...layout.media import is_media
from ...layout.padded import check_size
from ...rows.table import Table
from ...rows.values import PYTHON_NUMBERS, is_sequence, to_python
from ..subclassing.overrides import accepted, is_stock
from .request import PaddingStrategy, PadRequest

Example = MutableMapping[str, Any]  # A column may hold anything.


def as_list(name: str, index: int, row: object) -> list[object]:
    if type(row) is list and (not row or type(row[0]) in PYTHON_NUMBERS):
        return row
    if not is_sequence(row):
        raise not_a_sequence(name, index, row)
    return list(to_python(row))


def _as_stored(name: str, index: int, row: object) -> Sequence[object]:
    """As `as_list`, but a tuple of integers stays a tuple, as upstream leaves it if it needs no padding."""
    return row if type(row) is tuple and row and type(row[0]) is int else as_list(name, index, row)


def extended(row: Sequence[object], filler: object, count: int, left: bool) -> Sequence[object]:
    if type(row) is not list:
        return row if count <= 0 else extended(list(row), filler, count, left)
    return [filler] * count + row if left else row + [filler] * count


def pad_example(request: PadRequest, example: Example) -> Example:
    """What the stock `_pad` does, in place."""
    length = len(example[request.main])
    width = request.width(length)
    padded: dict[str, Sequence[object]] = {}
    if "attention_mask" not in example and request.wants_mask():
        padded["attention_mask"] = [1] * length
    if width is not None and width > length:
        check_size(request.main, (width,), width * 8 * len(example))
        left = request.pads_left()
        for name, filler in request.fillers().items():
            if (row := padded.get(name, example.get(name))) is not None:
                padded[name] = extended(as_list(name, 0, row), filler, width - length, left)
    for name, row in padded.items():
        example[name] = row
    return example


def pad_with_override(request: PadRequest, example: Example) -> Example:
    tokenizer, strategy = request.tokenizer, request.strategy
    side = accepted(tokenizer._pad, padding_side=request.side)
    if not side and request.side not in (None, tokenizer.padding_side):
        raise ValueError(
            f"{type(tokenizer).__name__}._pad has no padding_side. Set tokenizer.padding_side = {request.side!r}."
        )
    if hasattr(tokenizer, "_get_padding_truncation_strategies"):
        # The override may compare with `is`, so it gets a member of transformers' own enum.
        strategy = type(tokenizer._get_padding_truncation_strategies()[0])(strategy.value)
    padded: Example = tokenizer._pad(
        example,
        padding_strategy=strategy,
        max_length=request.max_length,
        return_attention_mask=request.with_mask,
        pad_to_multiple_of=request.multiple,
        **side,
    )
    return padded


def pad_rows(request: PadRequest, table: Table) -> tuple[Table, list[int]]:
    """The padded table, and the lengths that the ids had."""
    table, fillers = table.copy(), request.fillers()
    present = [name for name in fillers if name == request.main or (name in table and table[name][0] is not None)]
    for name in present:
        table[name] = [_as_stored(name, index, row) for index, row in enumerate(table[name])]
    lengths = list(map(len, table[request.main]))
    width = request.width(max(lengths)) or 0
    columns = len({*present} | fillers.keys() & {"attention_mask"})
    check_size(request.main, (len(lengths), width), len(lengths) * width * 8 * columns)

    if not is_stock(request.tokenizer, "_pad"):
        if request.strategy is PaddingStrategy.LONGEST:
            request = request._replace(strategy=PaddingStrategy.MAX_LENGTH, max_length=max(lengths))
        table.update({name: [list(row) for row in table[name]] for name in present})  # `_pad` may change them.
        padded: dict[str, list[object]] = {}
        for row in table.rows():
            for name, value in pad_with_override(request, row).items():
                padded.setdefault(name, []).append(value)
        table = Table(padded)
    else:
        if "attention_mask" in fillers and "attention_mask" not in table:
            table["attention_mask"] = [[1] * length for length in lengths]
            present.append("attention_mask")
        for name in present if width > min(lengths) else ():
            rows, filler, left = zip(table[name], lengths, strict=True), fillers[name], request.pads_left()
            table[name] = [extended(row, filler, width - length, left) for row, length in rows]
    if request.pad_values:
        apply_pad_values(request, table, lengths)
    return table, lengths


def apply_pad_values(request: PadRequest, table: Table, id_lengths: list[int]) -> None:
    """Apply `pad_values` to a table whose ids are padded. Columns that were padded with them get the new filler.

    Other columns are padded as the ids were if they were as long, and otherwise to their own longest row.
    """
    padded, left, pad_values = request.fillers(), request.pads_left(), request.pad_values
    added = [len(row) - length for row, length in zip(table[request.main], id_lengths, strict=True)]
    for name in pad_values.keys() & table.keys():
        rows, filler = [as_list(name, index, row) for index, row in enumerate(table[name])], pad_values[name]
        if name in padded:
            rows = [row[count:] if left else row[: len(row) - count] for row, count in zip(rows, added, strict=True)]
        lengths = list(map(len, rows))
        follows_ids = name in padded or (lengths == id_lengths and not is_media(name))
        counts = added if follows_ids else [max(lengths) - length for length in lengths]
        if name == "offset_mapping" and not isinstance(filler, Sequence):
            filler = (filler, filler)
        table[name] = [extended(row, filler, count, left) for row, count in zip(rows, counts, strict=True)]

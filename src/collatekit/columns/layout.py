"""Where each row's values go in a padded array."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array
from .conventions import PadValues
from .errors import bad_length, check_count, check_size, nothing_to_pack, uneven
from .ragged import Rows
from .stacking import is_opaque, row_lengths
from .values import Column


def round_up(width: int, multiple: int | None) -> int:
    if multiple is None:
        return width
    multiple = check_count("pad_to_multiple_of", multiple)
    return -(-width // multiple) * multiple


def pads_left(side: object) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'padding_side={side!r} is not a side. Use "left" or "right".')
    return side == "left"


def fits_one_width(lengths: list[int], width: int | None) -> bool:
    """Whether padding to `width`, or not at all, leaves the rows equally long."""
    longest = max(lengths)
    return (width is not None and longest <= width) or min(lengths) == longest


class ExtraSize(NamedTuple):
    """What a batch will hold beside its ids, which counts towards the size limit."""

    columns: int = 0  # as wide as the ids
    bytes: int = 0


_IDS_ALONE = ExtraSize()
_LONG_ROW = 768  # from here on, copying row by row is quicker than a masked assignment


class Layout:
    """Rows of the given lengths in an array of one width. Equally long rows may be longer than the width asked for."""

    def __init__(
        self, name: str, lengths: list[int], width: int | None, left: bool, beside: ExtraSize = _IDS_ALONE
    ) -> None:
        longest, shortest = max(lengths), min(lengths)
        if shortest != longest and (width is None or longest > width):
            if width is None:
                raise uneven(name, lengths, 'Pass padding=True, or a max_length with padding="max_length".')
            fix = f"Tokenize with truncation=True, max_length={width}, or raise the collator's max_length."
            raise bad_length(name, lengths.index(longest), longest, f"over the max_length of {width}", fix)
        self.lengths = lengths
        self.width = max(width or 0, longest)
        self.left = left
        self.shape = (len(lengths), self.width)
        self.is_full = shortest == self.width
        check_size(name, self.shape, len(lengths) * self.width * 8 * (1 + beside.columns) + beside.bytes)
        self.filled: Array = _filled_by_length(self.width, left)[lengths]

    def attention_mask(self, dtype: type, fillers: PadValues) -> Array:
        mask: Array = self.filled.astype(dtype)
        return np.where(mask, mask, fillers["attention_mask"]) if "attention_mask" in fillers else mask

    def place(self, values: Array, filler: object) -> Array:
        """The padded array. It is a view of `values` only if they need no padding and may be written to."""
        shape = self.shape + values.shape[1:]
        if self.is_full:
            return (values if values.flags.writeable else values.copy()).reshape(shape)
        dtype = _dtype_holding(values.dtype, filler)
        if values.ndim > 1:
            check_size("a nested column", shape, int(np.prod(shape)) * dtype.itemsize)
        padded = np.empty(shape, dtype)
        if len(values) > _LONG_ROW * len(padded):
            start = 0
            for row, length in zip(padded, self.lengths, strict=True):
                cut = self.width - length if self.left else length
                tokens = values[start : start + length]
                row[:cut], row[cut:] = (filler, tokens) if self.left else (tokens, filler)
                start += length
            return padded
        padded[...] = filler
        if values.ndim == 1:
            padded[self.filled] = values
        elif values.size:  # NumPy's masked assignment is fast for single items only, so each entry becomes one
            entry = np.dtype((np.void, dtype.itemsize * (values.size // len(values))))
            entries = np.ascontiguousarray(values, dtype).reshape(-1).view(entry)
            padded.reshape(-1).view(entry)[self.filled.reshape(-1)] = entries
        return padded


@functools.lru_cache(maxsize=256)
def _filled_by_length(width: int, left: bool) -> Array:
    """Row n has n cells set. All rows are windows onto one line, so the table takes twice the width in bytes."""
    line = np.repeat([not left, left], width)
    windows = np.lib.stride_tricks.sliding_window_view(line, width)
    return windows if left else windows[::-1]


class PackedLayout(Layout):
    """Several examples in each row. What is left of a row is a filler, which counts as a segment of its own."""

    def __init__(
        self, name: str, examples: Rows, groups: list[int], least: int | None, multiple: int | None, beside: ExtraSize
    ) -> None:
        if not examples.total:
            raise nothing_to_pack(name)
        self.examples = examples
        remaining = iter(examples.sizes)
        rows = [list(itertools.islice(remaining, count)) for count in groups]
        lengths = list(map(sum, rows))
        if least is not None and max(lengths) > least:
            problem = f"over the width of {least} that its examples were packed for"
            fix = "If the objective adds tokens, pass reserve= to PackedDataset. Otherwise raise max_length."
            raise bad_length(name, lengths.index(max(lengths)), max(lengths), problem, fix)
        super().__init__(name, lengths, round_up(least or max(lengths), multiple), False, beside)
        sizes = []
        for row, length in zip(rows, lengths, strict=True):
            sizes += [*row, self.width - length]
        # The examples and fillers in the order of the cells. An empty example leaves no trace.
        self.segments = Rows(list(filter(None, sizes)))
        self._rows = rows

    def first_cells(self) -> list[int]:
        """Where each example that has tokens begins, counted over all rows."""
        cells: list[int] = []
        for number, row in enumerate(self._rows):
            cells += itertools.compress(itertools.accumulate(row, initial=number * self.width), row)
        return cells

    def positions(self, start: int = 0) -> Array:
        return self.segments.positions(start).reshape(self.shape)

    def segment_numbers(self) -> Array:
        """From 0 in each row, the filler included."""
        numbers = self.segments.spread(np.arange(len(self.segments), dtype=np.int32)).reshape(self.shape)
        return np.asarray(numbers - numbers[:, :1])

    def segment_ids(self) -> Array:
        """From 1 in each row, and 0 for the filler."""
        return np.asarray((self.segment_numbers() + 1).astype(np.int64) * self.filled)


def _dtype_holding(dtype: np.dtype[Any], filler: object) -> np.dtype[Any]:
    if dtype == np.int64 and type(filler) is int:
        return dtype
    wanted = np.asarray(filler)
    if dtype.kind == "f" or (np.isfinite(wanted).all() and (wanted.astype(dtype) == wanted).all()):
        return dtype
    return np.result_type(dtype, np.float32 if wanted.dtype.kind == "f" else np.int64)


def column_bytes(rows: Column, least_width: int = 0) -> int:
    """The size of a column once it is padded, at 8 bytes a number unless it has a dtype."""
    lengths = row_lengths(rows)
    if lengths is None or not any(lengths) or is_opaque(rows):
        return 8 * len(rows)
    longest = max(lengths)
    entry, cells = rows[lengths.index(longest)], 1
    while isinstance(entry, (list, tuple)) and entry:
        entry, cells = entry[0], cells * len(entry)
    size = cells * math.prod(getattr(entry, "shape", ())) * getattr(entry, "itemsize", 8)
    return int(len(lengths) * max(longest, least_width) * size // longest)

"""Layouts. A layout says where each token of each example goes in a batch, and what it may see."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..errors import bad_length, check_count, nothing_to_pack, uneven
from ..rows.conventions import PadValues
from ..rows.ragged import Rows
from ..rows.values import Column, is_opaque, row_lengths

MAX_BATCH_BYTES = 16 * 2**30


def check_size(column: str, shape: tuple[int, ...], size: int) -> None:
    """Refuse a batch of `size` bytes before it is allocated."""
    if size > MAX_BATCH_BYTES:
        raise ValueError(
            f"Column {column!r} would have the shape {shape}. The batch would take {size:,} bytes, but the limit is "
            f"{MAX_BATCH_BYTES:,} bytes. Lower max_length, pad_to_multiple_of or the batch size."
        )


def round_up(width: int, multiple: int | None) -> int:
    if multiple is None:
        return width
    multiple = check_count("pad_to_multiple_of", multiple)
    return -(-width // multiple) * multiple


def pads_left(side: object) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'padding_side={side!r} is unknown. Use "left" or "right".')
    return side == "left"


def fits_one_width(lengths: list[int], width: int | None) -> bool:
    """Whether padding to `width`, or not at all, leaves the rows equally long."""
    longest = max(lengths)
    return (width is not None and longest <= width) or min(lengths) == longest


class ExtraSize(NamedTuple):
    """What a batch will hold beside its ids, which counts towards the size limit."""

    columns: int = 0  # as wide as the ids
    bytes: int = 0


_LONG_ROW = 768  # from here on, copying row by row is quicker than a masked assignment


class Layout:
    """One example in each row, padded to one width. A token sees the cells of its row that `attention_mask` marks.

    Rows that are equally long may be longer than the width that was asked for.
    """

    def __init__(
        self, name: str, lengths: list[int], width: int | None, left: bool, beside: ExtraSize = ExtraSize()
    ) -> None:
        longest, shortest = max(lengths), min(lengths)
        if shortest != longest and (width is None or longest > width):
            if width is None:
                raise uneven(name, lengths, 'Pass padding=True, or a max_length with padding="max_length".')
            fix = f"Tokenize with truncation=True, max_length={width}, or raise the collator's max_length."
            raise bad_length(name, lengths.index(longest), longest, f"but max_length is {width}", fix)
        self.lengths = lengths
        self.width = max(width or 0, longest)
        self.left = left
        self.shape = (len(lengths), self.width)
        self.is_full = shortest == self.width
        check_size(name, self.shape, len(lengths) * self.width * 8 * (1 + beside.columns) + beside.bytes)
        self.filled: Array = _filled_by_length(self.width, left)[lengths]

    def attention_mask(self, dtype: type, fillers: PadValues, name: str = "attention_mask") -> Array:
        mask: Array = self.filled.astype(dtype)
        return np.where(mask, mask, fillers[name]) if name in fillers else mask

    def place(self, values: Array, filler: object) -> Array:
        """The padded array. It is a view of `values` only if they need no padding and may be written to."""
        shape = self.shape + values.shape[1:]
        if self.is_full:
            return (values if values.flags.writeable else values.copy()).reshape(shape)
        is_held = type(filler) is int and (filler == 0 or values.dtype == np.int64)
        dtype = values.dtype if is_held else _dtype_holding(values.dtype, filler)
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
    """Several examples in each row, as many as `counts` says. A token sees only its own segment.

    Each example is a segment. What is left of a row is the filler, which makes segments of its own.
    """

    def __init__(
        self,
        name: str,
        examples: Rows,
        counts: list[int],
        width: int | None = None,
        multiple: int | None = None,
        beside: ExtraSize = ExtraSize(),
    ) -> None:
        if not examples.total:
            raise nothing_to_pack(name)
        remaining = iter(examples.sizes)
        rows = [list(itertools.islice(remaining, count)) for count in counts]
        lengths = list(map(sum, rows))
        if width is not None and max(lengths) > width:
            problem = f"but its examples were packed for a width of {width}"
            fix = "If the objective adds tokens, pass reserve= to PackedDataset. Otherwise raise max_length."
            raise bad_length(name, lengths.index(max(lengths)), max(lengths), problem, fix)
        super().__init__(name, lengths, round_up(width or max(lengths), multiple), False, beside)
        self.examples, self._counts = examples, counts
        self.first_cells: list[int] = []  # where each example begins, counted through all rows
        # The filler has no later position than an example has. A model may lack that position, or rescale for it.
        longest, sizes = max(examples.sizes), []
        for number, row in enumerate(rows):
            self.first_cells += itertools.accumulate(row[:-1], initial=number * self.width) if row else ()
            whole, rest = divmod(self.width - lengths[number], longest)
            sizes += [*row, *[longest] * whole, rest]
        self.segments = Rows(list(filter(None, sizes)))

    def positions(self, start: int = 0) -> Array:
        return self.segments.positions(start).reshape(self.shape)

    def segment_numbers(self) -> Array:
        """They count from 0 in each row, and go on through the filler."""
        numbers = self.segments.spread(np.arange(len(self.segments), dtype=np.int32)).reshape(self.shape)
        return np.asarray(numbers - numbers[:, :1])

    def segment_ids(self) -> Array:
        """They count a row's examples from 1, the empty ones too. The filler gets 0."""
        return self.place(self.examples.spread(Rows(self._counts).positions(1)), 0)

    def visible(self, causal: bool, window: int | None) -> Array:
        """For each row, which cells each cell may see. An encoder's window reaches to both sides."""
        count, width = self.shape
        check_size("attention_mask", (count, width, width), count * width * width * 8)
        reach = width if window is None else window - causal
        near = np.tri(width, k=0 if causal else reach, dtype=bool) & ~np.tri(width, k=-reach - 1, dtype=bool)
        numbers = self.segment_numbers()
        return np.asarray((numbers[:, :, None] == numbers[:, None, :]) & near)


def _dtype_holding(dtype: np.dtype[np.generic], filler: object) -> np.dtype[np.generic]:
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

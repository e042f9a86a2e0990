"""Turns a batch's padded ids into examples that lie end to end, as the objectives need them, and back."""

import contextvars
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...backends import NUMPY_OPS, Array, Backend, Native, Tensor, to_numpy
from ...layout.padded import Layout
from ...objectives.masking import Rates, replace_tokens
from ...objectives.vocabulary import Vocabulary, is_special, special_runs
from ...randomness.draws import Draws, Runs
from ...rows.conventions import IGNORED_LABEL
from ...rows.ragged import Rows
from ...rows.values import to_integers
from ...tokenizer_protocol import Tokenizer
from ..subclassing.overrides import is_stock

# Upstream's `*_mask_tokens` methods take only the ids. When an override calls ours, this holds the rest.
in_progress: contextvars.ContextVar["Grid | None"] = contextvars.ContextVar("grid", default=None)

_ALL_SELECTED = np.array(True)


class Grid(NamedTuple):
    """The padded or packed ids of a batch, and what is known about them. All arrays have the shape of the ids.

    The ids are never the caller's own memory, so masking may change them.
    """

    ids: Array
    layout: Layout | None = None  # Where the rows' own values went, if they were padded and that is known.
    attention: Array | None = None
    packed_lengths: list[int] | None = None
    names: list[int | str] | None = None  # from `id_column`
    guides: Mapping[str, Array] = {}  # See `reading.py`. `offset_mapping` has a last axis of 2.

    def present(self) -> Array:
        """The cells that are not padding, by position or by attention mask."""
        filled = np.ones(self.ids.shape, bool) if self.layout is None else self.layout.filled
        if self.attention is None or self.attention.shape != self.ids.shape:
            return filled
        return np.asarray(filled & self.attention.astype(bool))

    @classmethod
    def of(cls, inputs: Tensor) -> "Grid":
        """The grid for a `*_mask_tokens` method. Inside an override, it includes what the collator knows."""
        ids = np.array(to_numpy(inputs), ndmin=2)
        ids = ids.reshape(int(np.prod(ids.shape[:-1])), ids.shape[-1])
        ids = ids if ids.dtype == np.int32 else to_integers("input_ids", ids)
        known = in_progress.get()
        return known._replace(ids=ids) if known is not None and known.ids.shape == ids.shape else cls(ids)


class Examples:
    """The tokens to draw for. These are all cells, as upstream has it, or with `tokens_only` all but the padding."""

    def __init__(self, grid: Grid, tokenizer: Tokenizer, tokens_only: bool) -> None:
        self.grid = grid
        self.tokens_only = tokens_only
        self._tokenizer = tokenizer
        count, width = grid.ids.shape
        self.ids = grid.ids.reshape(-1)
        self._real: Array | None = None  # The cells that hold tokens, or `None` if all do.
        self.rows = Rows([width] * count if grid.packed_lengths is None else grid.packed_lengths)
        if tokens_only:
            real = grid.present()
            if (pad_id := tokenizer.pad_token_id) is not None:
                real = real & (grid.ids != pad_id)
            self._real = real.reshape(-1).nonzero()[0]
            self.ids = self.ids.take(self._real)
            edges = self._real.searchsorted([0, *itertools.accumulate(self.rows.sizes)])
            self.rows = Rows(edges[1:] - edges[:-1])

    def gather(self, values: Array) -> Array:
        flat = values.reshape(self.grid.ids.size, *values.shape[2:])
        return flat if self._real is None else flat.take(self._real, 0)

    def scatter(self, values: Array, background: int) -> Array:
        """Back into the grid's shape, with `background` for padding."""
        if self._real is None:
            return values.reshape(self.grid.ids.shape)
        array = np.full(self.grid.ids.shape, background, values.dtype)
        array.reshape(-1)[self._real] = values
        return array

    def masked(self, draws: Draws, selected: Array, rates: Rates, vocabulary: Vocabulary) -> tuple[Array, Array]:
        """Replace the selected tokens in the grid's ids, in place. Return the ids and their labels."""
        cells = selected.nonzero()[0]
        replacements = replace_tokens(
            NUMPY_OPS, draws.narrowed(self.ids, cells), self.ids[cells], _ALL_SELECTED, rates, vocabulary
        )
        cells = cells if self._real is None else self._real.take(cells)
        inputs = self.grid.ids
        labels = np.full(inputs.shape, IGNORED_LABEL, inputs.dtype)
        labels.reshape(-1)[cells] = inputs.take(cells)
        inputs.put(cells, replacements)
        return inputs, labels

    def special(self, given: Tensor | None = None, runs: Runs | None = None) -> Array:
        """Mark the tokens that are never masked. With `tokens_only`, the ids decide and `given` is ignored."""
        tokenizer = self._tokenizer
        if given is not None and not self.tokens_only:
            return np.asarray(to_numpy(given).reshape(-1) != 0)
        if self.tokens_only or is_stock(tokenizer, "get_special_tokens_mask"):
            return np.asarray(is_special(self.ids, special_runs(tokenizer) if runs is None else runs))
        rows = self.grid.ids.tolist()
        marks = [tokenizer.get_special_tokens_mask(row, already_has_special_tokens=True) for row in rows]
        return np.array(marks, bool).reshape(-1)

    def special_or_padding(self) -> Array:
        pad_id = self._tokenizer.pad_token_id
        return self.special() if pad_id is None else self.special() | (self.ids == pad_id)


def write_back(backend: Backend[Native], inputs: Native, masked: Array, labels: Array) -> tuple[Native, Native]:
    """The results of a `*_mask_tokens` method. As upstream's, it changes `inputs` in place where that can be done."""
    if not backend.owns(inputs):
        return backend.from_numpy(masked), backend.from_numpy(labels)
    shape, dtype = tuple(inputs.shape), to_numpy(inputs[:0]).dtype
    masked, labels = masked.reshape(shape), labels.reshape(shape)
    if (masked.astype(dtype) != masked).any():
        return backend.beside(masked, inputs), backend.beside(labels, inputs)
    labels = labels.astype(dtype, copy=False) if dtype.kind == "i" else labels
    return backend.overwrite(inputs, masked.astype(dtype, copy=False)), backend.beside(labels, inputs)

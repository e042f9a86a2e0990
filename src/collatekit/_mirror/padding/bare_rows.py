"""Padding rows of ids alone, with no attention mask."""

from ...backends import NUMPY, Array, Backend, Tensor, get_backend, to_numpy
from ...layout.padded import ExtraSize, Layout, round_up
from ...rows.conventions import required_pad_id
from ...rows.reading import read_flat
from ...rows.stacking import fitted
from ...rows.table import Features, read_table
from ...rows.values import Column, to_integers
from ...tokenizer_protocol import Tokenizer
from ..dtypes import as_literal_integers, narrows_listed_integers
from ..subclassing.overrides import replacement
from .routes import pads_on_left


def pad_bare_rows(
    tokenizer: Tokenizer, rows: Column, multiple: int | None, backend: Backend, filler: object = None, columns: int = 2
) -> tuple[Array, Layout]:
    """As upstream, the backend's own arrays keep a signed or floating dtype, and all else becomes int64.

    `columns` is the number of arrays of that size in the batch, which the size limit counts.
    """
    values, lengths = read_flat("input_ids", rows)
    native = backend.owns(rows[0]) or (backend.name != "pt" and NUMPY.owns(rows[0]))
    keeps_dtype = native and values.dtype.kind in "if" and values.size > 0
    if not keeps_dtype:
        values = to_integers("input_ids", values, lengths)
    width = round_up(max(lengths), multiple)
    layout = Layout("input_ids", lengths, width, pads_on_left(tokenizer), ExtraSize(columns - 1))
    if filler is None and not layout.is_full:  # Rows that need no padding need no pad token.
        filler = required_pad_id(tokenizer)
    padded = layout.place(values, filler)
    # Upstream stacks rows that need no padding as they are, and TensorFlow then narrows NumPy's.
    if narrows_listed_integers(backend) and keeps_dtype and layout.is_full and NUMPY.owns(rows[0]):
        padded = as_literal_integers(padded, backend) if padded.dtype.kind == "i" else padded
    return fitted("input_ids", padded, backend), layout


def _collate_batch(examples: Features, tokenizer: Tokenizer, multiple: int | None, backend: Backend) -> Tensor:
    rows = read_table(examples).require("input_ids")
    padded, _ = pad_bare_rows(tokenizer, rows, multiple, backend)
    return backend.beside(padded, rows[0]) if backend.owns(rows[0]) else backend.from_numpy(padded)


def _torch_collate_batch(examples: Features, tokenizer: Tokenizer, pad_to_multiple_of: int | None = None) -> Tensor:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, get_backend("pt"))


def _tf_collate_batch(examples: Features, tokenizer: Tokenizer, pad_to_multiple_of: int | None = None) -> Tensor:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, get_backend("tf"))


def _numpy_collate_batch(examples: Features, tokenizer: Tokenizer, pad_to_multiple_of: int | None = None) -> Tensor:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, NUMPY)


def pad_by_patched_helper(tokenizer: Tokenizer, rows: Column, multiple: int | None, backend: Backend) -> Array | None:
    """The padded ids, if a program has put something else in the place of upstream's helper."""
    helper = {"pt": _torch_collate_batch, "tf": _tf_collate_batch}.get(backend.name, _numpy_collate_batch)
    patch = replacement(helper)
    return None if patch is None else to_numpy(patch(rows, tokenizer, pad_to_multiple_of=multiple)).copy()

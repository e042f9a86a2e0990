"""Padding rows of ids alone, with no attention mask."""

from typing import Any

from ..backends import NUMPY, Array, Backend, get_backend
from ..columns.layout import Layout, round_up
from ..columns.reading import read_integers, read_ragged
from ..columns.values import to_integers
from .calls import read_batch
from .dtypes import for_backend, narrows_listed_integers
from .pad_request import required_pad_id
from .tokenizer_padding import pads_on_left


def pad_ids(tokenizer: Any, rows: Any, multiple: int | None) -> tuple[Array, Layout]:
    """Padded int64 ids. Rows that need no padding need no pad token."""
    ids = read_integers("input_ids", rows)
    return _placed(tokenizer, ids.values, ids.lengths, multiple)


def _placed(tokenizer: Any, values: Array, lengths: list[int], multiple: int | None) -> tuple[Array, Layout]:
    layout = Layout("input_ids", lengths, round_up(max(lengths), multiple), pads_on_left(tokenizer))
    return layout.place(values, 0 if layout.is_full else required_pad_id(tokenizer)), layout


def pad_bare_rows(tokenizer: Any, rows: Any, multiple: int | None, backend: Backend) -> tuple[Array, Layout]:
    """As upstream, the backend's own arrays keep a signed or floating dtype, and all else becomes int64."""
    values, lengths, _ = read_ragged("input_ids", rows)
    native = backend.owns(rows[0]) or (backend.name != "pt" and NUMPY.owns(rows[0]))
    keeps_dtype = native and values.dtype.kind in "if" and values.size > 0
    if not keeps_dtype:
        values = to_integers("input_ids", values, lengths)
    padded, layout = _placed(tokenizer, values, lengths, multiple)
    # Upstream stacks rows that need no padding as they are, and TensorFlow then narrows NumPy's.
    narrowed = narrows_listed_integers(backend) and keeps_dtype and layout.is_full and NUMPY.owns(rows[0])
    return for_backend("input_ids", padded, backend, literal=narrowed and values.dtype.kind == "i"), layout


def _collate_batch(examples: Any, tokenizer: Any, multiple: int | None, backend: Backend) -> Any:
    rows = read_batch(examples, None).require("input_ids")
    padded, _ = pad_bare_rows(tokenizer, rows, multiple, backend)
    return backend.beside(padded, rows[0]) if backend.owns(rows[0]) else backend.from_numpy(padded)


def _torch_collate_batch(examples: Any, tokenizer: Any, pad_to_multiple_of: int | None = None) -> Any:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, get_backend("pt"))


def _tf_collate_batch(examples: Any, tokenizer: Any, pad_to_multiple_of: int | None = None) -> Any:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, get_backend("tf"))


def _numpy_collate_batch(examples: Any, tokenizer: Any, pad_to_multiple_of: int | None = None) -> Any:
    return _collate_batch(examples, tokenizer, pad_to_multiple_of, NUMPY)

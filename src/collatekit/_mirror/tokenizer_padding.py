"""Padding for collators: vectorised for a tokenizer with the stock `pad`, and through its own `pad` for any other."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

import numpy as np

from ..backends import NUMPY, Backend, get_backend, to_numpy
from ..columns.container import deliver, new_batch
from ..columns.conventions import TOKENIZER_MASKS, PadValues
from ..columns.errors import plain_number, unknown_filler
from ..columns.layout import ExtraSize, Layout
from ..columns.reading import read_flat
from ..columns.stacking import is_opaque, row_lengths
from ..columns.table import Features, Table, read_features
from ..columns.values import Column, depth
from ..tokenizer_protocol import CanPad, Tokenizer
from .calls import Batched, check_for_packed_rows, main_input
from .column_padding import Padder
from .dtypes import for_backend
from .options import settings_of
from .overrides import is_stock, replacement
from .pad_arrays import pad_to_arrays
from .pad_request import pad_request
from .pad_routes import pad_table
from .strategy import PaddingStrategy

_ADVICE = "Asking-to-pad-a-fast-tokenizer"


class Pads(Protocol):
    @property
    def tokenizer(self) -> CanPad: ...
    @property
    def pad_values(self) -> PadValues | None: ...


class PadsAsAsked(Pads, Protocol):
    padding: bool | str | PaddingStrategy
    max_length: int | None
    pad_to_multiple_of: int | None


def pad_without_fast_tokenizer_warning(tokenizer: CanPad, *pad_args: object, **pad_kwargs: object) -> Any:
    """`tokenizer.pad`, without the advice of 4.x to pad while tokenizing."""
    given = getattr(tokenizer, "deprecation_warnings", None)
    if not isinstance(given, dict):
        return tokenizer.pad(*pad_args, **pad_kwargs)
    before, given[_ADVICE] = given.get(_ADVICE, False), True
    try:
        return tokenizer.pad(*pad_args, **pad_kwargs)
    finally:
        given[_ADVICE] = before


def pads_as_stock(tokenizer: object) -> bool:
    return is_stock(tokenizer, "pad") and replacement(pad_without_fast_tokenizer_warning) is None


def call_own_pad(tokenizer: CanPad, rows: Features, **settings: object) -> Batched:
    patch = replacement(pad_without_fast_tokenizer_warning)
    try:
        return cast(Batched, (patch or pad_without_fast_tokenizer_warning)(tokenizer, rows, **settings))
    except ValueError:
        if (main := main_input(tokenizer)) != "input_ids" and settings["return_tensors"] is not None:
            # A feature extractor pads only its own inputs. For other columns it advises padding=True, which is no help.
            own = {main, "attention_mask", *getattr(tokenizer, "model_input_names", ())}
            _refuse_ragged({name: column for name, column in read_features(rows, main).items() if name not in own})
        raise


def _refuse_ragged(columns: Mapping[str, Column]) -> None:
    for name, rows in columns.items():
        if len(set(lengths := row_lengths(rows) or [])) > 1 and not is_opaque(rows):
            raise unknown_filler(name, lengths)


def pad_with(
    collator: Pads, table: Table, backend: Backend, extra: ExtraSize, **settings: Any
) -> tuple[Batched, Layout | None]:
    """The padded batch, of arrays or finished tensors, and where the ids went if that is known.

    `settings` are those of `padding`, `max_length` and `pad_to_multiple_of` that upstream's collator passes on.
    """
    check_for_packed_rows(collator, table)
    tokenizer, pad_values = cast(Tokenizer, collator.tokenizer), settings_of(collator).pad_values
    if not pads_as_stock(tokenizer):
        return _pad_with_own(tokenizer, table, backend, pad_values or {}, settings)
    table.require_all(collator)
    padding, max_length = settings.get("padding", True), settings.get("max_length")
    request = pad_request(tokenizer, padding, max_length, settings["pad_to_multiple_of"])
    columns, layout = pad_to_arrays(tokenizer, table, request, backend, pad_values, extra, collator)
    return new_batch(columns), layout


def _pad_with_own(
    tokenizer: Tokenizer, table: Table, backend: Backend, pad_values: PadValues, settings: Mapping[str, object]
) -> tuple[Batched, Layout | None]:
    table = table.copy()
    its_own = {main_input(tokenizer), "special_tokens_mask", *TOKENIZER_MASKS}
    named = {name: rows for name in pad_values if name not in its_own and (rows := table.take(name)) is not None}
    # Since 5.0, such a `pad` knows neither TensorFlow nor JAX.
    through = NUMPY if backend.name in ("tf", "jax") else backend
    batch = call_own_pad(tokenizer, table.rows(), **settings, return_tensors=through.name)
    for name, value in batch.items() if through is not backend else ():
        if isinstance(value, np.ndarray):
            _refuse_ragged({name: list(value)} if value.dtype == object else {})
            batch[name] = for_backend(name, value, backend, literal=value.dtype in (np.int64, np.float64))
    layout = None
    shape = getattr(batch.get("input_ids"), "shape", None)
    if isinstance(shape, tuple) and len(shape) == 2 and shape[0]:
        count, width = shape
        lengths = row_lengths(table.get("input_ids", [None])) or []
        lengths = [min(length, width) for length in lengths] if len(lengths) == count else [width] * count
        layout = Layout("input_ids", lengths, width, pads_on_left(tokenizer))
        for name in its_own & pad_values.keys() & batch.keys():
            batch[name] = np.where(layout.filled, to_numpy(batch[name]), pad_values[name])
    for name, rows in named.items():
        lengths = row_lengths(rows) or [0]
        fitting = layout or Layout(name, lengths, max(lengths), pads_on_left(tokenizer))
        padder = Padder(fitting, backend, None, pad_values)
        batch[name] = padder.padded(name, rows) if depth(rows[0]) == 1 else padder.other_column(name, rows)
    return batch, layout


def pads_on_left(tokenizer: object) -> bool:
    """Upstream's collators take whatever is not "right" for the left."""
    return getattr(tokenizer, "padding_side", "right") != "right"


def rectangular(layout: Layout | None, table: Table, name: str = "input_ids") -> Layout:
    """The layout, for a collator that cannot go on with ragged rows. Without one, this raises about the first."""
    return layout or Layout(name, read_flat(name, table.require(name))[1], None, False)


def padding_settings(collator: PadsAsAsked) -> dict[str, Any]:
    return {
        "padding": collator.padding,
        "max_length": collator.max_length,
        "pad_to_multiple_of": collator.pad_to_multiple_of,
    }


def pad_as_asked(collator: PadsAsAsked, table: Table, return_tensors: str | None, extra: ExtraSize) -> Batched:
    """The finished batch. With `return_tensors=None`, it holds lists."""
    tokenizer, settings = cast(Tokenizer, collator.tokenizer), padding_settings(collator)
    if return_tensors is not None:
        backend = get_backend(return_tensors)
        return deliver(pad_with(collator, table, backend, extra, **settings)[0], backend, table)
    if pads_as_stock(tokenizer):
        table.require_all(collator)
        request = pad_request(tokenizer, *settings.values())
        batch = pad_table(tokenizer, table, request, None, settings_of(collator).pad_values)
    else:
        batch = call_own_pad(tokenizer, table.rows(), **settings, return_tensors=None)
    return deliver(batch, NUMPY, table)


def label_filler(collator: Pads, name: str, usual: int) -> object:
    pad_values = settings_of(collator).pad_values or {}
    return pad_values.get(name, pad_values.get("labels", plain_number(usual)))

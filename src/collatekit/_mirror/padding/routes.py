"""Chooses how to pad, for `tokenizer.pad` and for the collators: in lists, in arrays, or by a tokenizer's own `pad`."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

import numpy as np

from ...backends import NUMPY, Backend, backend_of, convert_arrays, get_backend, new_batch, to_numpy
from ...errors import plain_number, unknown_filler
from ...layout.padded import ExtraSize, Layout
from ...rows.conventions import TOKENIZER_MASKS, PadValues, usual_filler
from ...rows.reading import read_flat
from ...rows.table import Features, Table, read_columns, read_features, sized, unwrap_single_texts
from ...rows.values import Column, ListColumn, depth, is_opaque, is_sequence, row_lengths, to_python
from ...tokenizer_protocol import CanPad, Tokenizer
from ..calls import Batched, main_input
from ..dtypes import for_backend
from ..refusals import refuse_packed_rows
from ..subclassing.options import settings_of
from ..subclassing.overrides import is_stock, replacement
from .columns import Padded, Padder, check_ids, follows_ids, pad_to_arrays, take_masks_to_stack
from .lists import Example, apply_pad_values, pad_example, pad_rows, pad_with_override
from .request import PadRequest, pad_request
from .unpadded_columns import to_tensor

PADDING_OPTIONS = ("padding", "max_length", "pad_to_multiple_of")
_FAST_TOKENIZER_WARNING = "Asking-to-pad-a-fast-tokenizer"


class PaddingCollator(Protocol):
    @property
    def tokenizer(self) -> CanPad: ...
    @property
    def pad_values(self) -> PadValues | None: ...


def pad_without_fast_tokenizer_warning(tokenizer: CanPad, *pad_args: object, **pad_kwargs: object) -> Any:
    """Call `tokenizer.pad`, without the advice that transformers 4.x logs about padding with a fast tokenizer.

    Args:
        tokenizer: Any object with a `pad` method.
        *pad_args: The positional arguments of `pad`.
        **pad_kwargs: The keyword arguments of `pad`.

    Example:
        >>> from collatekit import PreTrainedTokenizerFast, pad_without_fast_tokenizer_warning
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> pad_without_fast_tokenizer_warning(tokenizer, [{"input_ids": [5, 6]}, {"input_ids": [7]}])["input_ids"]
        [[5, 6], [7, 0]]
    """
    given = getattr(tokenizer, "deprecation_warnings", None)
    if not isinstance(given, dict):
        return tokenizer.pad(*pad_args, **pad_kwargs)
    before, given[_FAST_TOKENIZER_WARNING] = given.get(_FAST_TOKENIZER_WARNING, False), True
    try:
        return tokenizer.pad(*pad_args, **pad_kwargs)
    finally:
        given[_FAST_TOKENIZER_WARNING] = before


def has_stock_pad(tokenizer: object) -> bool:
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
    collator: PaddingCollator,
    table: Table,
    backend: Backend | None,
    extra: ExtraSize = ExtraSize(),
    options: tuple[str, ...] = PADDING_OPTIONS,
) -> Padded:
    """Pad into lists if there is no `backend`. `options` are the attributes that upstream's collator gives `pad`."""
    refuse_packed_rows(collator, table)
    tokenizer, pad_values = cast(Tokenizer, collator.tokenizer), settings_of(collator).pad_values
    settings = {name: getattr(collator, name) for name in options}
    if has_stock_pad(tokenizer):
        table.require_all(collator)
        request = pad_request(tokenizer, pad_values=pad_values, **settings)
        if backend is None:
            return Padded(_pad_table(request, table, None))
        return pad_to_arrays(request, table, backend, extra, collator)
    table.refuse_late()
    if backend is None:
        return Padded(call_own_pad(tokenizer, table.rows(), **settings, return_tensors=None))
    return _pad_with_own(tokenizer, table, backend, pad_values or {}, settings)


def _pad_with_own(
    tokenizer: Tokenizer, table: Table, backend: Backend, pad_values: PadValues, settings: Mapping[str, object]
) -> Padded:
    table = table.copy()
    own_columns = {main_input(tokenizer), "special_tokens_mask", *TOKENIZER_MASKS}
    named = {name: rows for name in pad_values if name not in own_columns and (rows := table.take(name)) is not None}
    # Since transformers 5.0, a tokenizer's own `pad` supports neither TensorFlow nor JAX.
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
        for name in own_columns & pad_values.keys() & batch.keys():
            batch[name] = np.where(layout.filled, to_numpy(batch[name]), pad_values[name])
    for name, rows in named.items():
        lengths = row_lengths(rows) or [0]
        column_layout = layout or Layout(name, lengths, max(lengths), pads_on_left(tokenizer))
        padder = Padder(column_layout, backend, None, pad_values)
        batch[name] = padder.padded(name, rows) if depth(rows[0]) == 1 else padder.other_column(name, rows)
    return Padded(batch, layout)


def pads_on_left(tokenizer: object) -> bool:
    """Upstream's collators pad on the left unless the side is exactly `right`."""
    return getattr(tokenizer, "padding_side", "right") != "right"


def required_layout(layout: Layout | None, table: Table) -> Layout:
    """Return the layout. There is none if NumPy rows stayed ragged, and then this raises an error that names one."""
    return layout or Layout("input_ids", read_flat("input_ids", table.require("input_ids"))[1], None, False)


def label_filler(collator: PaddingCollator, name: str, usual: int) -> object:
    pad_values = settings_of(collator).pad_values or {}
    return pad_values.get(name, pad_values.get("labels", plain_number(usual)))


def pad(request: PadRequest, inputs: Features, return_tensors: str | None) -> Batched:
    """The work of `tokenizer.pad`, on one example, a mapping of columns or a list of rows."""
    main, backend = request.main, None if return_tensors is None else get_backend(return_tensors)
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        table = read_features(inputs, main)
        table.require_all(None)
        return _pad_table(request, table, backend)
    inputs = cast(Example, inputs)
    ids = sized(inputs[main]) if main in inputs else Table(inputs).require(main)
    is_listed = is_sequence(ids)
    if ids is None or (is_listed and not len(ids)):
        # A slow tokenizer passes this for an empty text, and expects the same mapping back.
        if request.with_mask:
            inputs["attention_mask"] = []
        return inputs
    if is_listed and (type(ids[0]) is int or not is_sequence(ids[0])):
        return _pad_one(request, inputs, backend)
    return _pad_table(request, read_columns(inputs), backend)


def _pad_table(request: PadRequest, table: Table, backend: Backend | None) -> Batched:
    backend = backend or check_ids(request.main, table.require(request.main))
    if backend is not None:
        unwrap_single_texts(table, request.main)
        if request.wants_mask():  # Lists, and tensors without a mask, are for the caller's code to go on with.
            refuse_packed_rows(None, table)
        return convert_arrays(pad_to_arrays(request, table, backend, ExtraSize()).batch, backend)

    square_masks = take_masks_to_stack(table)
    table, _ = pad_rows(request, table)
    if square_masks is not None:
        table["attention_mask"] = to_tensor("attention_mask", square_masks, backend_of(square_masks[0]) or NUMPY)
    return new_batch({name: rows.tolist() if type(rows) is ListColumn else rows for name, rows in table.items()})


def _pad_one(request: PadRequest, example: Example, backend: Backend | None) -> Batched:
    """Pad one example in place. Slow tokenizers come here for every text."""
    ids = example[main := request.main]
    length = len(ids)
    if type(ids) is not list or type(ids[0]) is not int:
        stored_in = check_ids(main, ids)
        backend = backend or stored_in
        for name in list(example) if stored_in else [main]:
            example[name] = to_python(example[name])
    columns = dict((pad_example if is_stock(request.tokenizer, "_pad") else pad_with_override)(request, example))
    if backend is None and not request.pad_values:
        return new_batch(columns)

    fillers = dict(request.pad_values)
    if backend is not None and len(columns[main]) > length:
        others = columns.keys() - request.fillers().keys()
        following = (name for name in others if follows_ids(name, columns[name], columns))
        fillers = {name: usual_filler(name, None) or 0 for name in following if len(columns[name]) == length} | fillers
    if fillers:
        table = Table({name: [columns[name]] for name in (main, *fillers) if name in columns})
        apply_pad_values(request._replace(pad_values=fillers), table, [length])
        columns.update({name: rows[0] for name, rows in table.items()})
    if backend is not None:
        columns = {name: to_tensor(name, value, backend) for name, value in columns.items()}
    return new_batch(columns)

"""Chooses how to pad, for `tokenizer.pad` and for the collators: in lists, in arrays, or by a tokenizer's own `pad`."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

import numpy as np

from ...backends import NUMPY, Backend, backend_of, convert_arrays, get_backend, new_batch, to_numpy
from ...errors import plain_number, unknown_filler
from ...layout.padded import ExtraSize, Layout
from ...rows.conventions import TOKENIZER_MASKS, PadValues, usual_filler
from ...rows.reading import read_flat
from ...rows.table import Features, Table, deliver, read_columns, read_features, sized, unwrap_single_texts
from ...rows.values import Column, ListColumn, depth, is_opaque, is_sequence, row_lengths, to_python
from ...tokenizer_protocol import CanPad, Tokenizer
from ..calls import Batched, main_input
from ..dtypes import for_backend
from ..refusals import refuse_packed_rows
from ..subclassing.options import settings_of
from ..subclassing.overrides import is_stock, replacement
from .columns import Padder, check_ids, follows_ids, pad_to_arrays, take_masks_to_stack
from .lists import Example, apply_pad_values, pad_example, pad_rows, pad_with_override
from .request import PadRequest, pad_request
from .unpadded_columns import to_tensor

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
    collator: PaddingCollator, table: Table, backend: Backend, extra: ExtraSize, **settings: Any
) -> tuple[Batched, Layout | None]:
    """The padded batch, of arrays or finished tensors, and where the ids went if that is known.

    `settings` are those of `padding`, `max_length` and `pad_to_multiple_of` that upstream's collator passes on.
    """
    refuse_packed_rows(collator, table)
    tokenizer, pad_values = cast(Tokenizer, collator.tokenizer), settings_of(collator).pad_values
    if not has_stock_pad(tokenizer):
        table.refuse_late()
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
    return batch, layout


def pads_on_left(tokenizer: object) -> bool:
    """Upstream's collators pad on the left unless the side is exactly `right`."""
    return getattr(tokenizer, "padding_side", "right") != "right"


def required_layout(layout: Layout | None, table: Table, name: str = "input_ids") -> Layout:
    """Return the layout. There is none if NumPy rows stayed ragged, and then this raises an error that names one."""
    return layout or Layout(name, read_flat(name, table.require(name))[1], None, False)


def padding_settings(collator: PaddingCollator) -> dict[str, Any]:
    return {name: getattr(collator, name) for name in ("padding", "max_length", "pad_to_multiple_of")}


def pad_by_options(collator: PaddingCollator, table: Table, return_tensors: str | None, extra: ExtraSize) -> Batched:
    """The finished batch. With `return_tensors=None`, it holds lists."""
    tokenizer, settings = cast(Tokenizer, collator.tokenizer), padding_settings(collator)
    if return_tensors is not None:
        backend = get_backend(return_tensors)
        return deliver(pad_with(collator, table, backend, extra, **settings)[0], backend, table)
    refuse_packed_rows(collator, table)
    if has_stock_pad(tokenizer):
        table.require_all(collator)
        request = pad_request(tokenizer, *settings.values())
        batch = pad_table(tokenizer, table, request, None, settings_of(collator).pad_values)
    else:
        table.refuse_late()
        batch = call_own_pad(tokenizer, table.rows(), **settings, return_tensors=None)
    return deliver(batch, NUMPY, table)


def label_filler(collator: PaddingCollator, name: str, usual: int) -> object:
    pad_values = settings_of(collator).pad_values or {}
    return pad_values.get(name, pad_values.get("labels", plain_number(usual)))


def pad(
    tokenizer: Tokenizer,
    inputs: Features,
    request: PadRequest,
    return_tensors: str | None,
    pad_values: PadValues | None,
) -> Batched:
    """The work of `tokenizer.pad`, on one example, a mapping of columns or a list of rows."""
    main = tokenizer.model_input_names[0]
    backend = None if return_tensors is None else get_backend(return_tensors)
    if type(inputs) is dict or isinstance(inputs, Mapping):
        inputs = cast(Example, inputs)
        ids = sized(inputs[main]) if main in inputs else Table(inputs).require(main)
        if ids is None or (is_sequence(ids) and not len(ids)):
            # A slow tokenizer passes this for an empty text, and expects the same mapping back.
            if request.with_mask:
                inputs["attention_mask"] = []
            return inputs
        if is_sequence(ids) and (type(ids[0]) is int or not is_sequence(ids[0])):
            return _pad_one(tokenizer, inputs, request, backend, pad_values)
        table = read_columns(inputs)
    else:
        table = read_features(inputs, main)
        table.require_all(None)
    return pad_table(tokenizer, table, request, backend, pad_values)


def pad_table(
    tokenizer: Tokenizer, table: Table, request: PadRequest, backend: Backend | None, pad_values: PadValues | None
) -> Batched:
    main = tokenizer.model_input_names[0]
    backend = backend or check_ids(main, table.require(main))
    if backend is not None:
        unwrap_single_texts(table, main)
        if request.wants_mask(tokenizer):  # Lists, and tensors without a mask, are for the caller's code to go on with.
            refuse_packed_rows(None, table)
        columns, _ = pad_to_arrays(tokenizer, table, request, backend, pad_values, ExtraSize())
        return convert_arrays(new_batch(columns), backend)

    square_masks = take_masks_to_stack(table)
    table, lengths = pad_rows(tokenizer, table, request)
    if pad_values:
        apply_pad_values(tokenizer, table, request, pad_values, lengths)
    if square_masks is not None:
        table["attention_mask"] = to_tensor("attention_mask", square_masks, backend_of(square_masks[0]) or NUMPY)
    return new_batch({name: rows.tolist() if type(rows) is ListColumn else rows for name, rows in table.items()})


def _pad_one(
    tokenizer: Tokenizer, example: Example, request: PadRequest, backend: Backend | None, pad_values: PadValues | None
) -> Batched:
    """Pad one example in place. Slow tokenizers come here for every text."""
    main = tokenizer.model_input_names[0]
    ids = example[main]
    length = len(ids)
    if type(ids) is not list or type(ids[0]) is not int:
        stored_in = check_ids(main, ids)
        backend = backend or stored_in
        for name in list(example) if stored_in else [main]:
            example[name] = to_python(example[name])
    if is_stock(tokenizer, "_pad"):
        pad_example(tokenizer, example, request)
    else:
        example = pad_with_override(tokenizer, example, request)
    columns = dict(example)
    if backend is None and not pad_values:
        return new_batch(columns)

    fillers = dict(pad_values or {})
    if backend is not None and len(columns[main]) > length:
        others = columns.keys() - request.fillers(tokenizer).keys()
        following = (name for name in others if follows_ids(name, columns[name], columns))
        fillers = {name: usual_filler(name, None) or 0 for name in following if len(columns[name]) == length} | fillers
    if fillers:
        table = Table({name: [columns[name]] for name in (main, *fillers) if name in columns})
        apply_pad_values(tokenizer, table, request, fillers, [length])
        columns.update({name: rows[0] for name, rows in table.items()})
    if backend is not None:
        columns = {name: to_tensor(name, value, backend) for name, value in columns.items()}
    return new_batch(columns)

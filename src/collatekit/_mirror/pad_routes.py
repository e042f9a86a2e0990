"""`pad`: works out what it was given, and hands it to the list or the array path."""

from collections.abc import Mapping
from typing import Any

from ..backends import NUMPY, Backend, backend_of, get_backend
from ..columns.container import convert_arrays, new_batch
from ..columns.conventions import PadValues, usual_filler
from ..columns.layout import ExtraSize
from ..columns.table import Table, read_columns, read_features, sized, unwrap_single_texts
from ..columns.values import ListColumn, is_sequence, to_python
from ..tokenizer_protocol import Tokenizer
from .calls import Batched
from .column_padding import follows_ids
from .overrides import is_stock
from .pad_arrays import check_ids, pad_to_arrays, take_masks_to_stack
from .pad_lists import apply_pad_values, pad_example, pad_rows, pad_with_override
from .pad_request import PadRequest
from .unpadded_columns import to_tensor


def pad(
    tokenizer: Tokenizer, inputs: Any, request: PadRequest, return_tensors: Any, pad_values: PadValues | None
) -> Any:
    main = tokenizer.model_input_names[0]
    backend = None if return_tensors is None else get_backend(return_tensors)
    if type(inputs) is dict or isinstance(inputs, Mapping):
        ids = sized(inputs[main]) if main in inputs else Table(inputs).require(main)
        if ids is None or (is_sequence(ids) and not len(ids)):
            # The empty text of a slow tokenizer, which gets its own mapping back.
            if request.with_mask:
                inputs["attention_mask"] = []  # type: ignore[index]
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
        return convert_arrays(
            new_batch(pad_to_arrays(tokenizer, table, request, backend, pad_values, ExtraSize())[0]), backend
        )

    square_masks = take_masks_to_stack(table)
    table, lengths = pad_rows(tokenizer, table, request)
    if pad_values:
        left = request.pads_left(tokenizer)
        apply_pad_values(table, pad_values, request.fillers(tokenizer), lengths, list(map(len, table[main])), left)
    if square_masks is not None:
        table["attention_mask"] = to_tensor("attention_mask", square_masks, backend_of(square_masks[0]) or NUMPY)
    return new_batch({name: rows.tolist() if type(rows) is ListColumn else rows for name, rows in table.items()})


def _pad_one(
    tokenizer: Tokenizer, example: Any, request: PadRequest, backend: Backend | None, pad_values: PadValues | None
) -> Any:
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
        following = [
            name for name in others if follows_ids(name, columns[name], columns) and len(columns[name]) == length
        ]
        fillers = {name: usual_filler(name, None) or 0 for name in following} | fillers
    if fillers:
        table = Table({name: [columns[name]] for name in fillers if name in columns})
        left = request.pads_left(tokenizer)
        apply_pad_values(table, fillers, request.fillers(tokenizer), [length], [len(columns[main])], left)
        columns.update({name: rows[0] for name, rows in table.items()})
    if backend is not None:
        columns = {name: to_tensor(name, value, backend) for name, value in columns.items()}
    return new_batch(columns)

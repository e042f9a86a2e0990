import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..._mirror.calls import check_for_packed_rows
from ..._mirror.dtypes import for_backend
from ..._mirror.overrides import stock
from ...attention.forms import boundaries
from ...backends import Array, collator_framework, get_backend
from ...columns.container import convert_arrays
from ...columns.errors import nothing_to_pack, plain_number
from ...columns.ragged import Rows
from ...columns.reading import check_aligned, read_integers
from ...columns.stacking import stack_numbers
from ...columns.table import Features, read_table
from ...columns.values import Column, is_sequence
from .default import DefaultDataCollator


@stock
@dataclass
class DataCollatorWithFlattening(DefaultDataCollator):
    """Packs the rows into one, with no padding. Position ids start again at each example.

    The first label of each example becomes `separator_id`, so that none is predicted from the one before it.
    """

    _: KW_ONLY
    return_position_ids: bool = True
    separator_id: int = -100
    return_flash_attn_kwargs: bool = False
    return_seq_idx: bool = False
    position_ids_start: int = 0

    # Private in upstream's class, but subclasses that rewrite `__call__` read and extend them.
    _int_64_keys = functools.cached_property(lambda _: {"input_ids", "labels", "position_ids"})
    _batch_dim_keys = functools.cached_property(lambda _: {"input_ids", "labels", "position_ids", "seq_idx"})
    _py_int_keys = functools.cached_property(lambda _: {"max_length_q", "max_length_k"})

    def __call__(
        self, features: Features, return_tensors: str | None = None, separator_id: int | None = None
    ) -> dict[str, Any]:
        backend = get_backend(collator_framework(self.return_tensors if return_tensors is None else return_tensors))
        table = read_table(features)
        check_for_packed_rows(self, table)
        ids, lengths = read_integers("input_ids", table.require("input_ids"))
        if not len(ids):
            raise nothing_to_pack("input_ids")
        rows = Rows([length for length in lengths if length])
        if not all(lengths) and table.source:  # an empty example may have any labels, or none
            table = read_table([row for row, length in zip(table.source, lengths, strict=True) if length])
            ids, lengths = read_integers("input_ids", table["input_ids"])
        separator = plain_number(self.separator_id if separator_id is None else separator_id)
        batch = {"input_ids": ids[None], "labels": _labels(table.take("labels"), ids, lengths, rows, separator)}
        if self.return_position_ids:
            batch["position_ids"] = (rows.positions() + plain_number(self.position_ids_start))[None]
        if self.return_seq_idx:
            batch["seq_idx"] = rows.spread(np.arange(len(rows), dtype=np.int32))[None]
        batch = {name: for_backend(name, values, backend) for name, values in batch.items()}
        if self.return_flash_attn_kwargs:
            batch |= boundaries(rows)
        return convert_arrays(batch, backend)


def _labels(given: Column | None, ids: Array, lengths: list[int], rows: Rows, separator: int) -> Array:
    if given is None:
        labels = ids.copy()
    elif is_sequence(given[0]):
        labels, given_lengths = read_integers("labels", given)
        # An empty example is dropped with whatever labels it has.
        kept = [own if count else 0 for own, count in zip(given_lengths, lengths, strict=True)]
        check_aligned("labels", kept, lengths)
        if given_lengths != lengths:
            labels = labels[Rows(given_lengths).spread(np.array(lengths) > 0)]
    else:
        classes = stack_numbers("labels", given)[np.array(lengths) > 0]
        return classes.astype(np.float32 if classes.dtype.kind == "f" else np.int64)
    labels[rows.starts] = separator
    return labels[None]

import functools
import itertools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..._mirror.refusals import packed_examples, refuse_packed_rows, take_labels_of_all_rows
from ..._mirror.subclassing.overrides import stock
from ...backends import Array, collator_framework, convert_arrays, get_backend
from ...errors import nothing_to_pack, plain_number
from ...layout.forms import boundaries
from ...rows.ragged import Rows
from ...rows.reading import check_aligned, read_integers
from ...rows.stacking import fitted, stack_numbers
from ...rows.table import Features, Table, read_table
from ...rows.values import is_sequence
from .default import DefaultDataCollator


@stock
@dataclass
class DataCollatorWithFlattening(DefaultDataCollator):
    """Joins all rows into one row without padding. The position ids start again at each example, also in packed rows.

    It does not check that the model keeps the examples apart. `DataCollatorForCausalLM(tokenizer, model=model,
    padding_free=True)` does.

    Args:
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        return_position_ids: Add `position_ids`.
        separator_id: The label of each example's first token, so that it is not predicted from the example before it.
        return_flash_attn_kwargs: Add the boundaries that FlashAttention takes: `cu_seq_lens_*` and `max_length_*`.
        return_seq_idx: Add `seq_idx`, the number of each token's example, which state-space models take.
        position_ids_start: The first position of each example. RoBERTa needs 2.

    Example:
        >>> from collatekit import DataCollatorWithFlattening
        >>> batch = DataCollatorWithFlattening("np")([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
        >>> batch["input_ids"].tolist(), batch["position_ids"].tolist(), batch["labels"].tolist()
        ([[5, 6, 7, 8, 9]], [[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])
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
        """Make a batch of one row.

        Args:
            features: A list of rows, or a mapping of columns.
            return_tensors: The framework for this call. The default is the collator's own.
            separator_id: The separator for this call. The default is the collator's own.
        """
        backend = get_backend(collator_framework(self.return_tensors if return_tensors is None else return_tensors))
        table = read_table(features)
        ids, lengths = read_integers("input_ids", table.require("input_ids"))
        if not len(ids):
            raise nothing_to_pack("input_ids")
        if not all(lengths):  # An empty example is dropped. It may have any labels, or none.
            table = read_table(list(itertools.compress(table.rows(), lengths)))
            lengths = list(filter(None, lengths))
        rows = Rows(lengths)
        labels = _given_labels(table, ids, rows)
        if (packed := packed_examples(self, table)) is not None:
            if packed.present is not None or labels.ndim == 1:  # No example owns padding, or a class.
                refuse_packed_rows(self, table)
            rows = Rows(list(filter(None, packed.examples.sizes)))
        if labels.ndim > 1:
            labels[0, rows.starts] = plain_number(self.separator_id if separator_id is None else separator_id)
        batch = {"input_ids": ids[None], "labels": labels}
        if self.return_position_ids:
            batch["position_ids"] = (rows.positions() + plain_number(self.position_ids_start))[None]
        if self.return_seq_idx:
            batch["seq_idx"] = rows.spread(np.arange(len(rows), dtype=np.int32))[None]
        batch = {name: fitted(name, values, backend) for name, values in batch.items()}
        if self.return_flash_attn_kwargs:
            batch |= boundaries(rows)
        return convert_arrays(batch, backend)


def _given_labels(table: Table, ids: Array, rows: Rows) -> Array:
    """One row with a label for each token, or else the class of each row."""
    if (given := take_labels_of_all_rows(table)) is None:
        return ids[None].copy()
    if is_sequence(given[0]):
        labels, given_lengths = read_integers("labels", given)
        check_aligned("labels", given_lengths, rows.sizes)
        return labels[None]
    classes = stack_numbers("labels", given)
    return classes.astype(np.float32 if classes.dtype.kind == "f" else np.int64)

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._mirror.calls import Batched, OneAlgorithm
from ..._mirror.dtypes import for_backend
from ..._mirror.options import added, mirrored
from ..._mirror.tokenizer_padding import label_filler, pad_with, padding_settings, rectangular
from ...backends import Array, Backend
from ...columns.container import deliver
from ...columns.conventions import PadValues
from ...columns.errors import bad_length
from ...columns.layout import Layout, Room
from ...columns.reading import read_flat
from ...columns.table import Features, read_table
from ...columns.values import Column, to_integers
from ...tokenization_utils_base import PaddingStrategy
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import Tokenizer


@mirrored
@dataclass
class DataCollatorForTokenClassification(OneAlgorithm):
    """Pads the inputs, and one label for each token along with them."""

    tokenizer: Tokenizer
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)

    # Upstream calls the argument `features` here, and `examples` in the other collators.
    def torch_call(self, features: Features) -> Batched:
        return super().torch_call(features)

    def tf_call(self, features: Features) -> Batched:
        return super().tf_call(features)

    def numpy_call(self, features: Features) -> Batched:
        return super().numpy_call(features)

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> BatchEncoding[Any]: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        table = read_table(features)
        name, rows = table.take_labels()
        batch, layout = pad_with(self, table, backend, Room(columns=rows is not None), **padding_settings(self))
        if rows is not None:
            batch[name] = for_backend(
                name,
                _padded_labels(
                    name, rows, rectangular(layout, table), label_filler(self, name, self.label_pad_token_id)
                ),
                backend,
            )
            if backend.name == "tf":
                # Upstream's TensorFlow path returns a dict of int64, which always has `labels`.
                batch = {key: _widened(value) for key, value in batch.items()} | {"labels": batch[name]}
        return deliver(batch, backend, table)


def _widened(value: Any) -> Any:
    return value.astype(np.int64) if isinstance(value, np.ndarray) and value.dtype.kind in "biu" else value


def _padded_labels(name: str, rows: Column, ids: Layout, filler: object) -> Array:
    values, lengths = read_flat(name, rows)
    values = to_integers(name, values, lengths)
    if lengths == ids.lengths:
        return ids.place(values, filler)
    # Labels may stop early or come padded already, but none may land on padding.
    too_long = np.array(lengths) > ids.width
    if not too_long.any():
        labels = Layout(name, lengths, ids.width, ids.left).place(values, filler)
        scored = (labels != filler).any(axis=tuple(range(2, labels.ndim)))
        too_long = np.asarray((scored & ~ids.filled).any(axis=1))
        if not too_long.any():
            return labels
    row = int(too_long.argmax())
    fix = "Truncate the labels along with the ids."
    raise bad_length(name, row, lengths[row], f"but the row has {ids.lengths[row]} ids", fix)

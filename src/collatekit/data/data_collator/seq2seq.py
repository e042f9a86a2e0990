from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..._mirror.calls import deliver, main_input, read_batch
from ..._mirror.dtypes import for_backend
from ..._mirror.overrides import stock
from ..._mirror.pad_request import padding_strategy
from ..._mirror.tokenizer_padding import pad_as_asked, pads_on_left
from ...backends import Array, Backend, get_backend, imported_backend, to_numpy
from ...columns.layout import Layout, round_up
from ...columns.reading import read_ragged
from ...columns.values import to_integers
from ...tokenization_utils_base import PaddingStrategy


@stock
@dataclass
class DataCollatorForSeq2Seq:
    """Pads inputs and labels, each to their own width. Rows without labels give a batch without `labels`.

    A `model` with `prepare_decoder_input_ids_from_labels` adds `decoder_input_ids`.
    """

    tokenizer: Any
    model: Any | None = None
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    label_pad_token_id: int = -100
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: Mapping[str, Any] | None = None

    def __call__(self, features: Any, return_tensors: str | None = None) -> Any:
        return_tensors = self.return_tensors if return_tensors is None else return_tensors
        backend = get_backend("np" if return_tensors is None else return_tensors)
        table = read_batch(features, self, main_input(self.tokenizer))
        name, rows = table.take_labels()
        batch = pad_as_asked(self, table, return_tensors)
        if rows is not None:
            targets = {"labels": for_backend(name, self._padded_labels(name, rows), backend)}
            if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
                targets["decoder_input_ids"] = self._decoder_inputs(targets["labels"], backend)
            batch.update(deliver(targets, backend, table))
        return batch

    def _padded_labels(self, name: str, rows: Any) -> Array:
        values, lengths, _ = read_ragged(name, rows)
        strategy = padding_strategy(self.padding)
        width = None
        if strategy is not PaddingStrategy.DO_NOT_PAD:
            fixed = self.max_length if strategy is PaddingStrategy.MAX_LENGTH else None
            width = round_up(max(lengths) if fixed is None else fixed, self.pad_to_multiple_of)
        layout = Layout(name, lengths, width, pads_on_left(self.tokenizer))
        return layout.place(to_integers(name, values, lengths), self.label_pad_token_id)

    def _decoder_inputs(self, labels: Array, backend: Backend) -> Any:
        torch = imported_backend("pt")
        speaks = torch if torch is not None and torch.is_model(self.model) else backend
        shifted = self.model.prepare_decoder_input_ids_from_labels(labels=speaks.from_numpy(labels))  # type: ignore[union-attr]
        return shifted if speaks is backend else to_numpy(shifted)

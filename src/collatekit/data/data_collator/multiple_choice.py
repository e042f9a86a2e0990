import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from ..._mirror.calls import AnyFrameworkCollator, Batched
from ..._mirror.padding.routes import pad_with, required_layout
from ..._mirror.padding.unpadded_columns import single_values_as_numbers, stack_column
from ..._mirror.subclassing.options import added, mirrored
from ...backends import Backend, Tensor, to_numpy
from ...errors import bad_value
from ...rows.conventions import PadValues
from ...rows.stacking import fitted, stack_numbers
from ...rows.table import Features, Table, all_none, deliver, read_features
from ...rows.values import Column, depth, is_opaque, is_sequence, row_lengths, to_integers
from ...tokenization_utils_base import PaddingStrategy
from ...tokenizer_protocol import Tokenizer


@mirrored
@dataclass
class DataCollatorForMultipleChoice(AnyFrameworkCollator):
    """Pads rows that have one sequence for each choice into arrays of the shape (rows, choices, width).

    The column `label` or `labels` holds the number of the right choice.

    Args:
        tokenizer: The tokenizer that made the rows. It decides the pad token and the padding side.
        padding: True or "longest" pads to the longest row, "max_length" pads to `max_length`, and False does not pad.
        max_length: The width for padding="max_length". Longer rows are not truncated.
        pad_to_multiple_of: Round the width up to a multiple of this number.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        pad_values: The value to pad each further column with, such as `{"tags": -100}`.

    Example:
        >>> from collatekit import DataCollatorForMultipleChoice, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [{"input_ids": [[5, 6], [7]], "label": 1}]
        >>> batch = DataCollatorForMultipleChoice(tokenizer, return_tensors="np")(rows)
        >>> batch["input_ids"].tolist(), batch["labels"].tolist()
        ([[[5, 6], [7, 0]]], [1])
    """

    tokenizer: Tokenizer
    padding: bool | str | PaddingStrategy = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    _: KW_ONLY
    pad_values: PadValues | None = added(None)

    def tf_call(self, features: Features) -> Batched:  # Upstream names this argument `features`.
        """Make a batch of TensorFlow tensors from the rows in `features`."""
        return super().tf_call(features)

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> dict[str, Any]: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        table = read_features(features, row_depth=2)
        label_name, labels = table.take_labels()
        first = table.require("input_ids")[0]
        if depth(first) < 2:
            fix = "Give each row one list of ids for each choice."
            raise bad_value("input_ids", 0, first, "is not a list of choices", fix)
        count, choices = len(table["input_ids"]), len(first)
        table.require_all(self)
        per_choice = Table()
        per_row: dict[str, object] = {}
        for name, rows in table.items():
            if name == "input_ids" or (row_lengths(rows) is not None and not is_opaque(rows)):
                per_choice[name] = _one_row_for_each_choice(name, rows, choices)
            elif not all_none(rows):
                per_row[name] = stack_column(name, rows, backend)

        padded, layout, _ = pad_with(self, per_choice, backend)
        required_layout(layout, per_choice)
        batch = {name: _regrouped(value, count, choices) for name, value in padded.items()} | per_row
        if labels is not None:
            classes = stack_numbers(label_name, single_values_as_numbers(labels, backend))
            batch["labels"] = fitted(label_name, to_integers(label_name, classes), backend)
        return deliver(batch, backend, table)


def _one_row_for_each_choice(name: str, rows: Column, choices: int) -> list[object]:
    flat: list[object] = []
    for index, row in enumerate(rows):
        if not is_sequence(row) or len(row) != choices:
            problem = f"has {len(row) if is_sequence(row) else 'no'} choices, but row 0 has {choices}"
            raise bad_value(name, index, row, problem, "Give every row the same number of choices.")
        flat.extend(row if isinstance(row, (list, tuple)) else to_numpy(row))
    return flat


def _regrouped(flat: Tensor, count: int, choices: int) -> object:
    shape = count, choices, math.prod(flat.shape) // (count * choices)
    return flat.reshape(shape) if hasattr(flat, "reshape") else to_numpy(flat).reshape(shape)  # TensorFlow's have none.

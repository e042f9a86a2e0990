"""`mlm=False`: upstream's labels, which runs depend on, and a warning where they do harm."""

import numpy as np

from ..backends import Array
from ..columns.conventions import IGNORED_LABEL
from ..columns.errors import warn_once
from ..columns.reading import read_flat
from ..columns.table import all_none
from ..columns.values import Column
from .grid import Grid
from .seeded import SeededCollator

_ADVICE = "Use collatekit.DataCollatorForCausalLM, which"


def labels_by_pad_id(collator: SeededCollator, grid: Grid, id_rows: Column, supplied: Column | None) -> Array:
    pad_id, eos_id = collator.tokenizer.pad_token_id, getattr(collator.tokenizer, "eos_token_id", None)
    if supplied is not None and not all_none(supplied) and _differ(supplied, id_rows, pad_id):
        warn_once(collator, f"mlm=False replaces the labels in your rows with the ids. {_ADVICE} keeps them.")
    if pad_id is None:
        return grid.ids.copy()
    ignored = grid.ids == pad_id
    if pad_id == eos_id and (ignored & grid.present()).any():
        warn_once(
            collator,
            "The pad token is the EOS token, so mlm=False hides every real EOS from the loss, and the model will not "
            f"learn to stop. {_ADVICE} knows padding by its position.",
        )
    return np.where(ignored, grid.ids.dtype.type(IGNORED_LABEL), grid.ids)


def _differ(supplied: Column, id_rows: Column, pad_id: int | None) -> bool:
    try:
        (labels, lengths), (ids, id_lengths) = read_flat("labels", supplied), read_flat("input_ids", id_rows)
    except ValueError:  # whatever they are, they are replaced
        return True
    if lengths != id_lengths or labels.shape != ids.shape:
        return True
    ignored_anyway = (ids == pad_id) & (labels == IGNORED_LABEL)
    return bool(((labels != ids) & ~ignored_anyway).any())

"""The causal collator passes the rows' other columns on as the padding collator does, with upstream's dtypes."""

from collections.abc import Mapping

import numpy as np

from ...collators.placing import Arrays, PlacingSteps
from ...layout.padded import Layout
from ...rows.conventions import LABEL_COLUMNS, holds_ids, pad_or_eos_id
from ...rows.stacking import fitted
from ...rows.values import Column
from ..dtypes import for_backend, is_literal
from .columns import Padder
from .unpadded_columns import per_example_columns


def convert_stored(steps: PlacingSteps, placed: Arrays, others: Mapping[str, Column], layout: Layout) -> Arrays:
    """The columns in `placed` have their shape already. The `others` are as they were stored."""
    backend, table = steps.backend, steps.batch.table
    for name, value in placed.items():
        if not isinstance(value, np.ndarray):
            continue
        if steps.is_packed:
            placed[name] = fitted(name, value.astype(np.int64, copy=False) if holds_ids(name) else value, backend)
        else:
            placed[name] = for_backend(name, value, backend, is_literal(table[name]) or name in LABEL_COLUMNS)
    if steps.is_packed:
        return placed | per_example_columns(others, backend)
    padder = Padder(layout, backend, pad_or_eos_id(steps.tokenizer), steps.fillers)
    return placed | padder.pad_table(others, {})

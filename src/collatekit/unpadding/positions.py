"""The position ids that a model makes up when a call gives none."""

from typing import Literal, NamedTuple

import numpy as np

from ..backends import Array
from .model_call import ModelCall


class DefaultPositions(NamedTuple):
    """Llama and BERT count the columns, OPT counts the attention mask, and RoBERTa counts the ids that are not pad."""

    counts: Literal["columns", "mask", "ids"]
    start: int = 0

    def of(self, call: ModelCall) -> Array:
        """One position for each cell. In packed rows, each example gets the positions that it would get alone."""
        if call.is_packed:
            positions = np.zeros(call.size, np.int64)
            positions[call.cells.values] = call.cells.rows.positions(self.start)
            return positions
        if self.counts == "columns":
            return np.tile(np.arange(call.shape[1]) + self.start, call.shape[0])
        # RoBERTa starts just after its pad id, and gives padding the position before the start.
        counted = call.present if self.counts == "mask" else call.array("input_ids") != self.start - 1
        counts = counted.reshape(call.shape).cumsum(1).reshape(-1)
        return np.asarray(np.maximum(counts * counted + self.start - 1, 0))


def positions_of(call: ModelCall, default: DefaultPositions | None) -> Array | None:
    """The positions that the plain call would use, for each cell."""
    return call.positions if "position_ids" in call.arguments else None if default is None else default.of(call)


def likely_defaults(token_input: str, reserved_positions: int) -> list[DefaultPositions]:
    """No rule here leaves the model's table of positions. On a GPU, that error would end the process."""
    rules = [DefaultPositions("columns"), DefaultPositions("mask")]
    if reserved_positions:
        rules.append(DefaultPositions("ids" if token_input == "input_ids" else "columns", reserved_positions))
    return rules

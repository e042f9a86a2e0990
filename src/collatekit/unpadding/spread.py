"""Spreading one row into whole examples, and gathering it back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import Array
from ..layout.grouped import GroupedLayout, group_by_length
from ..layout.shared import SharedLayout
from . import device
from .device import Upload

# A further call costs as much as this many tokens. On an accelerator, a batch gets at most `_MOST_CALLS`.
_CALL_COST_ON_CPU, _CALL_COST_ON_ACCELERATOR, _MOST_CALLS = 16, 2048, 4


def groups_on(on: torch.device, lengths: Array, call_cost_on_cpu: int = _CALL_COST_ON_CPU) -> list[Array]:
    """The examples of each group of similar length, for calls on this device."""
    if device.is_accelerator(on):
        return group_by_length(lengths, _CALL_COST_ON_ACCELERATOR, _MOST_CALLS)
    return group_by_length(lengths, call_cost_on_cpu)


class Spread:
    """The examples of a row in groups that are padded on the right or, without `groups`, one after another.

    Each example gets a copy of its shared prefix. The row takes a shared token back from the first example that has it.
    """

    def __init__(self, layout: SharedLayout, groups: Sequence[Array] | None, upload: Upload) -> None:
        # For each group, the place in the row that each of its cells reads.
        self.places: list[Array] = [layout.places[None]]
        filled: list[Array] = [np.ones(self.places[0].shape, bool)]
        back = layout.tokens
        if groups is not None:
            grouped = GroupedLayout(layout.examples, groups)
            self.places = [layout.places[tokens] for tokens in grouped.tokens]
            filled, back = grouped.filled, grouped.places[back]
        self.shapes = [torch.Size(one.shape) for one in self.places]
        self.size = sum(one.size for one in self.places)
        self._places, self._back = upload.add(np.concatenate([one.ravel() for one in self.places])), upload.add(back)
        self.filled = list(map(upload.add, filled))  # for each group, its real cells
        self.is_padded = [not one.all() for one in filled]

    def of(self, row: Tensor, axis: int = 0) -> list[Tensor]:
        """One tensor for each group. The row's `axis` of tokens becomes two axes: examples and their tokens."""
        parts = row.index_select(axis, self._places.on(row.device)).split([one.numel() for one in self.shapes], axis)
        return [part.unflatten(axis, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def gather(self, groups: Sequence[Tensor]) -> Tensor:
        """The row, with its tokens on the first axis."""
        cells = joined([group.flatten(0, 1) for group in groups])
        return cells.index_select(0, self._back.on(cells.device))


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))

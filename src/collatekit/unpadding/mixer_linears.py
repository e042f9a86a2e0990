"""The linear layers inside a mixer hold most of its work. They compute each shared token only once.

A mixer runs on one group after another. A linear layer computes the tokens that no earlier group had, and carries the
outputs that later groups need. That is exact, because a causal mixer gives each copy of a prefix the same inputs.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from .device import Indices, Upload
from .switch import assigned


class NewTokens(NamedTuple):
    """Those of one group. `back` and `carried` point into a table: the outputs that were carried, then the new ones."""

    shape: tuple[int, ...]
    cells: Indices
    back: Indices  # the entry for each cell of the group
    carried: Indices  # the entries that later groups need


def new_tokens(groups: Sequence[Array], width: int, upload: Upload) -> list[NewTokens]:
    """`groups` holds, for each cell of each group, its place in a row of this width."""
    last_group, entries, found = np.zeros(width, int), np.full(width, -1), []
    for number, places in enumerate(groups):
        last_group[places] = number
    carried = np.empty(0, int)
    for number, places in enumerate(groups):
        distinct, cells = np.unique(places.ravel(), return_index=True)
        is_new = entries[distinct] < 0
        is_new[-1] = True  # Some kernels fail on no tokens.
        table = np.append(carried, distinct[is_new])
        entries[table] = np.arange(len(table))
        carried = np.unique(table[last_group[table] > number])
        found.append(NewTokens(places.shape, *map(upload.add, (cells[is_new], entries[places], entries[carried]))))
    return found


class LinearsOfCall:
    """Those of one mixer, while it runs on the groups of one row."""

    def __init__(self, linears: Collection[nn.Module], groups: Sequence[NewTokens]) -> None:
        self._linears, self._groups, self._number = linears, groups, 0
        self._carried: dict[tuple[nn.Module, int], tuple[int, Tensor]] = {}  # with the group that they are for

    def in_group(self, number: int) -> contextlib.AbstractContextManager[None]:
        self._number, self._calls = number, collections.Counter[nn.Module]()
        return assigned(_running, self if self._groups else None)

    def run(self, module: nn.Module, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        group, key = self._groups[self._number], (module, self._calls[module])
        self._calls[module] += 1
        number, carried = self._carried.pop(key, (0, None))
        # Under tensor parallelism, a layer gets a tensor of another class.
        takes_cells = module in self._linears and type(states) is Tensor and states.shape[:-1] == group.shape
        if not takes_cells or number != self._number:
            return forward(states)
        table = forward(states.flatten(0, 1).index_select(0, group.cells.on(states.device))[None])[0]
        table = table if carried is None else torch.cat([carried, table])
        if number + 1 < len(self._groups):
            self._carried[key] = number + 1, table.index_select(0, group.carried.on(table.device))
        return table.index_select(0, group.back.on(table.device).flatten()).view(*group.shape, -1)


_running = ContextVar[LinearsOfCall | None]("linears of a mixer", default=None)


def run_linear(module: nn.Module, forward: Callable[..., Tensor], /, *args: Tensor, **kwargs: object) -> Tensor:
    linears = None if torch.compiler.is_compiling() else _running.get()
    return (
        forward(*args, **kwargs) if linears is None or len(args) != 1 or kwargs else linears.run(module, forward, *args)
    )

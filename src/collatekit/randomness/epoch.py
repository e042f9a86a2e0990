"""The epoch, in memory that a collator shares with its copies in worker processes."""

import ctypes
import os
from multiprocessing import context, reduction, sharedctypes
from typing import Any

import numpy as np

from ..backends import Array
from ..columns.errors import check_count
from .process import process_rank
from .repeats import SLOTS, RepeatWatch

_EPOCH, _CHANGES, _RANK, _SILENT, _WORKER_STARTS, _HEADER = range(6)


def check_epoch(epoch: object) -> int:
    number = check_count("epoch", epoch, least=0)
    if number >= 2**32:
        raise ValueError(f"epoch={epoch!r} does not fit in 32 bits. Count epochs from 0.")
    return number


class SharedEpoch:
    """Child processes follow the process that owns it. A pickle or a copy is independent.

    Stored collators name this class and its constructor's argument, so both stay as they are.
    """

    def __init__(self, epoch: int | None = None) -> None:
        self._allocate()
        if epoch is not None:
            self.set(epoch)

    def _allocate(self) -> None:
        self._attach(sharedctypes.RawArray(ctypes.c_uint64, _HEADER + SLOTS), os.getpid())

    def _attach(self, cells: Any, owner: int) -> None:
        self._cells = cells
        self._owner = owner
        self._watch = RepeatWatch(np.frombuffer(cells, np.uint64)[_HEADER:])

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedEpoch, (self.value if self.changes else None,)

    @property
    def value(self) -> int:
        return int(self._cells[_EPOCH])

    @property
    def changes(self) -> int:
        """How often `set` was called."""
        return int(self._cells[_CHANGES])

    @property
    def rank(self) -> int:
        # A spawned worker has no process group, so its parent's rank is passed on.
        return process_rank() or int(self._cells[_RANK])

    def set(self, epoch: int) -> None:
        epoch, changes = check_epoch(epoch), self.changes
        if self._owner != os.getpid():
            self._allocate()  # a forked rank must not move the epoch of its parent and siblings
        self._cells[_EPOCH] = epoch
        self._cells[_RANK] = process_rank() or 0
        self._cells[_CHANGES] = changes + 1
        self.accept_repeats()

    def accept_repeats(self) -> None:
        self._cells[_SILENT] = 1

    def workers_restart_by_accident(self) -> bool:
        """Call when the first worker starts. True once, on a later start with no epoch ever set."""
        self._cells[_WORKER_STARTS] += 1
        return self._once(self._cells[_WORKER_STARTS] > 1)

    @property
    def watches_repeats(self) -> bool:
        return not self._cells[_SILENT]

    def examples_repeat_by_accident(self, fingerprints: Array) -> bool:
        return self._once(self._watch.comes_round(fingerprints))

    def _once(self, repeats: bool) -> bool:
        if not (repeats and self.watches_repeats):
            return False
        self.accept_repeats()
        return True


def _attached(cells: Any, owner: int) -> SharedEpoch:
    epoch = SharedEpoch.__new__(SharedEpoch)
    epoch._attach(cells, owner)
    return epoch


def _reduce_for_child(epoch: SharedEpoch) -> Any:
    # Shared memory can travel only with a process that is being started.
    return epoch.__reduce__() if context.get_spawning_popen() is None else (_attached, (epoch._cells, epoch._owner))


reduction.ForkingPickler.register(SharedEpoch, _reduce_for_child)

"""The epoch, which running worker processes follow. It takes shared memory only once a process is started."""

import mmap
import multiprocessing
import os
from collections.abc import Iterable
from multiprocessing import context, heap

import numpy as np

from ..errors import check_count, warn_once
from .process import process_rank
from .repeats import SLOTS, RepeatWatch

_EPOCH, _CHANGES, _RANK, _NO_WATCH, _HEADER = range(5)
_SHARED_BYTES = 8 * (_HEADER + SLOTS)

# What a spawned process gets: the epoch, the number of changes, the rank and the flag; then the memory to follow.
Inherited = tuple[list[int], list[heap.Arena]]


def check_epoch(epoch: object) -> int:
    number = check_count("epoch", epoch, least=0)
    if number >= 2**32:
        raise ValueError(f"epoch={epoch!r} does not fit in 32 bits. Count epochs from 0.")
    return number


class _Memory:
    def __init__(self, memory: bytearray | memoryview | mmap.mmap, arena: heap.Arena | None = None) -> None:
        self.cells = memoryview(memory).cast("Q")
        self.arena = arena

    @property
    def is_shared(self) -> bool:
        return len(self.cells) > _HEADER


class SharedEpoch:
    """A process follows the one that started it until it sets an epoch itself. Its own children follow it in turn."""

    def __init__(self, epoch: int | None = None) -> None:
        self._followed: list[_Memory] = []  # The memory of the ancestor processes, nearest last.
        self._own = [_Memory(bytearray(8 * _HEADER))]  # `set` writes to all of these.
        self._process = os.getpid()
        self._watch: RepeatWatch | None = None
        self._unreachable_workers = False
        if epoch is not None:
            self.set(epoch)

    def _current(self) -> memoryview:
        cells = self._own[-1].cells
        if not cells[_CHANGES]:
            for block in self._followed:
                cells = block.cells if block.cells[_CHANGES] else cells
        return cells

    @property
    def value(self) -> int:
        return self._current()[_EPOCH]

    @property
    def changes(self) -> int:
        """How often `set` was called."""
        return self._current()[_CHANGES]

    @property
    def rank(self) -> int:
        # A spawned worker has no process group, so its parent's rank is passed on.
        return process_rank() or self._current()[_RANK]

    def set(self, epoch: int) -> None:
        epoch, changes = check_epoch(epoch), self.changes
        self._own_in_this_process()
        for block in self._own:
            block.cells[_EPOCH] = epoch
            block.cells[_RANK] = process_rank() or 0
            block.cells[_CHANGES] = changes + 1
        if self._unreachable_workers and multiprocessing.active_children():
            warn_once(
                self,
                "set_epoch cannot reach running workers, because no shared memory is available on this machine. Pass "
                "persistent_workers=False to the DataLoader, so that it starts new workers for each epoch.",
            )

    def _own_in_this_process(self) -> None:
        """A child must not write to its parent's memory, which its siblings follow."""
        if self._process != os.getpid():
            self._followed = [*self._followed, self._own[-1]]
            self._own, self._process = [_Memory(bytearray(8 * _HEADER))], os.getpid()
            self._watch, self._unreachable_workers = None, False

    def _share(self, block: _Memory) -> None:
        last = self._own[-1].cells
        block.cells[: len(last)] = last
        self._own.append(block)
        self._watch = None

    @staticmethod
    def share_for_fork(epochs: Iterable["SharedEpoch"]) -> None:
        """One anonymous mapping serves them all. It needs no /dev/shm, and untouched pages cost nothing."""
        private = []
        for epoch in epochs:
            epoch._own_in_this_process()
            if not epoch._own[-1].is_shared:
                private.append(epoch)
        try:
            memory = memoryview(mmap.mmap(-1, len(private) * _SHARED_BYTES) if private else b"")
        except OSError:
            for epoch in private:
                epoch._unreachable_workers = True
        else:
            for index, epoch in enumerate(private):
                epoch._share(_Memory(memory[index * _SHARED_BYTES :][:_SHARED_BYTES]))

    def saved(self, may_share: bool) -> int | Inherited | None:
        """The epoch, if one was set. Only a process that is being spawned gets more, so that it can follow this one."""
        if not may_share or context.get_spawning_popen() is None:
            return self.value if self.changes else None
        header = [*self._current()[:_NO_WATCH], 0]
        self._own_in_this_process()
        if self._own[-1].arena is None:
            try:
                arena = heap.Arena(_SHARED_BYTES)
            except OSError:
                self._unreachable_workers = True
            else:
                arena.buffer[:] = bytes(_SHARED_BYTES)  # Touch it now: a full /dev/shm would kill the worker.
                self._share(_Memory(arena.buffer, arena))
        header[_NO_WATCH] = not self.watches_repeats
        return header, [block.arena for block in (*self._followed, self._own[-1]) if block.arena is not None]

    @classmethod
    def loaded(cls, saved: int | Inherited | None) -> "SharedEpoch":
        epoch = cls()
        if saved is not None:
            header, arenas = ([saved, 1, 0, 0], []) if isinstance(saved, int) else saved
            np.asarray(epoch._own[0].cells)[:] = header
            if arenas:  # as if forked: the last block is the parent's own
                *epoch._followed, parents = epoch._own[0], *(_Memory(arena.buffer, arena) for arena in arenas)
                epoch._own, epoch._process = [parents], -1
        return epoch

    def accept_repeats(self) -> None:
        for block in self._own:
            block.cells[_NO_WATCH] = 1

    @property
    def watches_repeats(self) -> bool:
        return not (self.changes or any(block.cells[_NO_WATCH] for block in (*self._followed, self._own[-1])))

    @property
    def watch(self) -> RepeatWatch:
        if self._watch is None:
            block = self._own[-1]
            slots = np.asarray(block.cells[_HEADER:]) if block.is_shared else np.zeros(SLOTS, np.uint64)
            self._watch = RepeatWatch(slots)
        return self._watch

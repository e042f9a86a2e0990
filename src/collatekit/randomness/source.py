"""The one mechanism behind `seed`, `rng`, `id_column` and `set_epoch`."""

import contextlib
import copy
import multiprocessing
import os
import threading
import weakref
from collections.abc import Iterator
from typing import ClassVar, Literal, Self, cast

import numpy as np

from ..backends import Array, Backend, get_backend
from ..errors import check_choice, plain_number, warn
from ..guesses import loader_pass
from ..pickles import PickledAsData, Values
from ..rehearsal import copies, is_rehearsal
from ..rows.ragged import Ragged, Rows
from ..tokenizer_protocol import Tokenizer
from .epoch import SharedEpoch
from .example import Names, RowDraws
from .murmur import INTEGERS, derive_key
from .process import MAIN_PROCESS, worker_id
from .repeats import rough_fingerprints

_ADVICE = (
    "so the same masks repeat. Call collator.set_epoch(epoch) before each epoch or, with Trainer, pass "
    "callbacks=[collatekit.EpochCallback()]. If you want fixed masks, call collator.set_epoch(0)."
)

Rng = Literal["stream", "example"]


def check_seeding(seed: int | None, rng: str, id_column: str | None) -> tuple[int | None, bool]:
    """The seed, and whether draws go by example. They are checked on every use, since programs reassign attributes."""
    seed = plain_number(seed)
    check_choice("rng", rng, ("stream", "example"))
    if rng == "example":
        if not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
            raise ValueError(f'rng="example" needs a seed of at most 64 bits, not seed={seed!r}. Pass seed=0.')
    elif isinstance(seed, (float, str)):
        raise ValueError(f"seed={seed!r} is not a whole number. Pass an integer, or None.")
    elif id_column is not None:
        raise ValueError(f'id_column={id_column!r} has no effect with rng="stream". Pass rng="example".')
    return seed, rng == "example"


class Source:
    """A collator's epoch, and its place in its stream."""

    # Held while a batch draws from a seeded stream, so that threads take whole batches from it in turn.
    lock = threading.RLock()

    def __init__(self) -> None:
        self.epoch = SharedEpoch()
        self.generator: object = None
        self._framework = ""
        self._place: tuple[int, int | None, int] | None = None  # the process, the worker and the epoch's changes
        self._pass: object = None
        self._began_within_pass = False

    def saved(self, may_share: bool = False) -> Values:
        """Free of process ids and memory addresses, since `datasets` hashes a pickle to find its cache."""
        stream = None
        if self._place is not None and self._place[2] == self.epoch.changes:
            kind = get_backend(self._framework).stream
            if isinstance(self.generator, kind.generator_type):
                stream = {"framework": self._framework, "worker": self._place[1], "state": kind.save(self.generator)}
        return {"epoch": self.epoch.saved(may_share), "stream": stream}

    def load(self, saved: Values) -> Self:
        self.epoch = SharedEpoch.loaded(saved["epoch"])
        if (stream := saved["stream"]) is not None:
            self._framework = stream["framework"]
            self.generator = get_backend(self._framework).stream.load(stream["state"])
            self._place = os.getpid(), stream["worker"], self.epoch.changes
        return self

    def current(self) -> "Source":
        """This source or, in a rehearsal, a copy of it."""
        if (known := copies.get()) is None:
            return self
        if self not in known:
            known[self] = Source().load(copy.deepcopy(self.saved()))
        return cast(Source, known[self])

    def stream_seed(self, seed: int) -> int:
        if (worker := worker_id()) is None:
            raise ValueError(
                f"A seeded collator is running in the child process {multiprocessing.current_process().name!r}, which "
                "is not a PyTorch DataLoader worker. Without worker information, all such processes draw the same "
                'masks. Pass rng="example", which works in any process, or use a DataLoader, or leave seed out.'
            )
        if (epoch := self.epoch.value) == 0:  # Epoch 0 keeps the seeds that existing runs have.
            return seed if worker == MAIN_PROCESS else seed + worker
        low, high = derive_key(INTEGERS, int(seed), epoch, max(worker, 0), self.epoch.rank)
        return int(high >> 1 << 32 | low)

    def start(self, backend: Backend, generator: object) -> None:
        """Take the generator for the stream of this epoch, worker and rank."""
        self.generator, self._framework = generator, backend.name
        self._place = os.getpid(), worker_id(), self.epoch.changes

    def needs_start(self, backend: Backend) -> bool:
        worker = worker_id()
        stale = self._place != (os.getpid(), worker, self.epoch.changes)
        if worker != MAIN_PROCESS and (current := loader_pass()) is not None:
            # After a loop that was cut short, batches that it had asked for are made under the next epoch.
            # They are thrown away, so the pass that follows gets that epoch's stream from its start.
            if stale:
                self._began_within_pass = current is self._pass
            elif self._began_within_pass and current is not self._pass:
                stale, self._began_within_pass = True, False
            self._pass = current
        return stale or not isinstance(self.generator, backend.stream.generator_type)

    @contextlib.contextmanager
    def stream(self, backend: Backend, seed: int | None) -> Iterator[object]:
        """The generator to draw from, or `None` for the global one."""
        if seed is None and is_rehearsal():
            seed = 0  # A rehearsal must leave no trace, and some global generators cannot be restored.
        if seed is None:
            yield None
            return
        with Source.lock:
            if self.needs_start(backend):
                self.start(backend, backend.stream.new_generator(self.stream_seed(seed)))
            yield self.generator

    def row_draws(self, seed: int | None, ids: Ragged, names: Names | None, watch: bool = True) -> RowDraws:
        draws = RowDraws(seed or 0, self.epoch.value, ids, names)
        if watch:
            self.watch_examples(draws.keys, ids.rows)
        return draws

    def watch_examples(self, keys: Array, rows: Rows) -> None:
        if self.epoch.watches_repeats and not is_rehearsal():
            fingerprints = keys[0].astype(np.uint64) << np.uint64(32) | keys[1]
            if self.epoch.watch.sees_second_pass(fingerprints[rows.lengths > 0]):
                self._warn("The collator saw the same examples again, but no epoch was set")

    def watch_stream(self, ids: Ragged, tokenizer: Tokenizer) -> None:
        """Warn if workers were restarted with the same seed and see the same examples, so that the masks repeat."""
        if worker_id() != MAIN_PROCESS and self.epoch.watches_repeats:
            watch = self.epoch.watch
            if watch.sees_second_pass(rough_fingerprints(ids, tokenizer.pad_token_id or 0)) and not watch.saw_new:
                self._warn("DataLoader workers started again with the same seed")

    def _warn(self, cause: str) -> None:
        if self.epoch.watches_repeats:  # another worker may have been quicker
            self.epoch.accept_repeats()
            warn(f"{cause}, {_ADVICE}")


class FollowsEpochs(PickledAsData):
    _collatekit_source: Source
    _collatekit_private: ClassVar[tuple[str, ...]] = ("_collatekit_source",)

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Here, because subclasses skip `__init__` and `__post_init__`.
        owner = super().__new__(cls)
        give_source(owner)
        return owner

    def _collatekit_save(self) -> Values:
        return super()._collatekit_save() | {"random": self._collatekit_source.saved(may_share=_is_seeded(self))}

    def _collatekit_load(self, values: Values) -> None:
        super()._collatekit_load(values)
        if "random" in values:
            self._collatekit_source.load(values["random"])

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch, here and in running DataLoader workers. Call it before you iterate.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self._collatekit_source.epoch.set(epoch)


# A fork hook gets no arguments, so it finds the collators whose epoch has to be shared in this table.
_alive: weakref.WeakValueDictionary[int, FollowsEpochs] = weakref.WeakValueDictionary()


def give_source(owner: FollowsEpochs) -> None:
    if not hasattr(owner, "_collatekit_source"):
        object.__setattr__(owner, "_collatekit_source", Source())
    _alive[id(owner)] = owner


def _is_seeded(owner: object) -> bool:
    return getattr(owner, "seed", None) is not None


def _share_epochs() -> None:
    SharedEpoch.share_for_fork([owner._collatekit_source.epoch for owner in list(_alive.values()) if _is_seeded(owner)])


def _renew_lock() -> None:
    Source.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_epochs, after_in_child=_renew_lock)

"""The one mechanism behind `seed`, `rng`, `id_column` and `set_epoch`."""

import contextlib
import copy
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from ..backends import Array, Backend, get_backend
from ..columns.segments import Segments
from ..randomness.draws import Draws
from ..randomness.epoch import SharedEpoch
from ..randomness.example import RowDraws
from ..randomness.process import stream_seed, worker_id
from .calls import METHOD_PREFIXES, OneAlgorithm, collator_framework
from .grid import Examples, Grid
from .overrides import accepted, is_stock
from .stream_draws import StreamDraws

_ADVICE = (
    "so the same masks repeat. Call collator.set_epoch(epoch) before each epoch or, with Trainer, pass "
    "callbacks=[collatekit.EpochCallback()]. If fixed masks are what you want, call collator.set_epoch(0)."
)

# Held while a batch draws from a seeded stream, so that threads take whole batches from it in turn.
_stream_lock = threading.RLock()


def _renew_lock() -> None:
    global _stream_lock
    _stream_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class SeededCollator(OneAlgorithm):
    tokenizer: Any
    seed: int | None = None
    rng: str = "stream"
    id_column: str | None = None
    generator: Any = None

    _stream_draws: ClassVar[type[StreamDraws]] = StreamDraws
    _epoch: SharedEpoch
    # The framework, process, worker and number of epoch changes that `generator` was made for.
    _made_for: tuple[str, int, int | None, int] | None = None
    _generator_pid: int | None = None  # read by subclasses that copy upstream's `torch_call`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, because subclasses skip `__post_init__`, and the memory has to exist before any worker is forked.
        collator = super().__new__(cls)
        collator._epoch = SharedEpoch()
        return collator

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch, here and in running DataLoader workers. Call it before iterating."""
        self._epoch.set(epoch)

    def get_generator(self, seed: int, return_tensors: str | None = None) -> Any:
        """A new generator of the framework. JAX uses NumPy's."""
        stream = get_backend(collator_framework(return_tensors or self.return_tensors)).stream
        return stream.new_generator(int(seed) if isinstance(seed, numbers.Integral) else seed)

    def create_rng(self, return_tensors: str | None = None) -> None:
        """Set `generator` to the start of the stream of this epoch, worker and rank."""
        if self.seed is None:
            return
        state = self._state(collator_framework(return_tensors or self.return_tensors))
        seed = stream_seed(self.seed, self._epoch.value, state[2], self._epoch.rank)
        self.generator = self.get_generator(seed, **accepted(self.get_generator, return_tensors=state[0]))
        self._made_for = state
        self._generator_pid = state[1]

    def _state(self, framework: str) -> tuple[str, int, int | None, int]:
        return framework, os.getpid(), worker_id(), self._epoch.changes

    def _by_example(self) -> bool:
        """Whether `rng` is `"example"`. Checked on every use, since programs reassign attributes."""
        if self.rng not in ("stream", "example"):
            raise ValueError(f'rng={self.rng!r} is unknown. Use "stream" or "example".')
        if self.rng == "stream":
            if isinstance(self.seed, (float, str)):
                raise ValueError(f"seed={self.seed!r} is not a whole number. Pass an integer, or None.")
            if self.id_column is not None:
                raise ValueError(f'id_column={self.id_column!r} has no effect on a stream. Pass rng="example" too.')
            return False
        if not isinstance(self.seed, numbers.Integral) or not -(2**63) <= int(self.seed) < 2**64:
            raise ValueError(f'rng="example" needs a seed of at most 64 bits, not seed={self.seed!r}. Pass seed=0.')
        return True

    @contextlib.contextmanager
    def _generator_for(self, backend: Backend) -> Iterator[Any]:
        """The generator to draw from, or `None` for the global one."""
        if self.seed is None or self._by_example():
            yield self.generator if self.rng == "stream" else None
            return
        with _stream_lock:
            state = self._state(backend.name)
            stale = self._made_for is None or self._made_for[1:] != state[1:]
            if stale or not isinstance(self.generator, backend.stream.generator_type):
                if stale and state[2] == 0 and self._epoch.workers_restart_by_accident():
                    warnings.warn(f"DataLoader workers started again with the same seed, {_ADVICE}", stacklevel=1)
                self.create_rng(**accepted(self.create_rng, return_tensors=backend.name))
                self._made_for = state
            yield self.generator

    @contextlib.contextmanager
    def _draws(
        self, backend: Backend, ids: Array, rows: Segments, names: list[Any] | None, watch: bool = True
    ) -> Iterator[Draws]:
        """`watch` is false for a second use within one batch, which would look like a repeat."""
        if self._by_example():
            draws = RowDraws(int(self.seed or 0), self._epoch.value, ids, rows, names)
            watching = watch and self._epoch.watches_repeats
            if watching and self._epoch.examples_repeat_by_accident(draws.fingerprints()):
                warnings.warn(f"The same examples came round again with no epoch set, {_ADVICE}", stacklevel=1)
            yield draws
        else:
            with self._generator_for(backend) as generator:
                yield self._stream_draws_for(backend, generator)

    def _stream_draws_for(self, backend: Backend, generator: Any) -> Draws:
        return self._stream_draws(backend.stream(generator))

    def _examples(self, grid: Grid) -> Examples:
        return Examples(grid, self.tokenizer, tokens_only=self._by_example())

    def _override(self, backend: Backend) -> tuple[Callable[..., Any], Backend] | None:
        """A subclass's own `*_mask_tokens` for this framework, and the backend whose tensors it takes."""
        speaks = get_backend("np") if backend.name == "jax" else backend
        name = METHOD_PREFIXES[speaks.name] + "_mask_tokens"
        return None if is_stock(self, name) else (getattr(self, name), speaks)

    def __getstate__(self) -> dict[str, Any]:
        """Free of process ids and memory addresses, since `datasets` hashes the pickle to find its cache."""
        state = self.__dict__.copy()
        state.pop("_generator_pid", None)
        made_for = state.pop("_made_for", None)
        if made_for is not None and self.seed is not None:
            framework, _, worker, changes = made_for
            stream = get_backend(framework).stream
            generator = state.pop("generator", None)
            if changes == self._epoch.changes and isinstance(generator, stream.generator_type):
                state["_stream"] = framework, worker, stream.save(generator)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        stored = state.pop("_stream", None)
        self.__dict__.update(state)
        if "_epoch" not in self.__dict__:  # upstream's pickle, in a protocol that skips `__new__`
            self._epoch = SharedEpoch()
        if stored is not None:
            framework, worker, saved = stored
            self.generator = get_backend(framework).stream.load(saved)
            self._made_for = framework, os.getpid(), worker, self._epoch.changes

    def __copy__(self) -> Self:
        """Shares the tokenizer, but neither the epoch nor the stream."""
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__() | {"_epoch": copy.copy(self._epoch)})
        return twin

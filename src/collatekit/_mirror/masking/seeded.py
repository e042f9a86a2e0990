"""Upstream's `generator`, `get_generator` and `create_rng`, and upstream's order of random draws."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

import numpy as np

from ...backends import (
    METHOD_PREFIXES,
    NUMPY,
    Array,
    Backend,
    Native,
    Stream,
    Tensor,
    collator_framework,
    convert_arrays,
    get_backend,
)
from ...errors import plain_number
from ...pickles import Values
from ...randomness.draws import Draws, Runs, TokenDraws
from ...randomness.source import FollowsEpochs, Rng, Source, check_seeding
from ...rehearsal import is_rehearsal
from ...rows.ragged import Ragged
from ...tokenizer_protocol import Tokenizer
from ..calls import AnyFrameworkCollator
from ..subclassing.options import settings_of
from ..subclassing.overrides import accepted, is_stock
from ..subclassing.side_table import hidden
from .grid import Examples, Grid, in_progress

MaskTokens = Callable[..., tuple[Tensor, ...]]
_Collator = TypeVar("_Collator", bound="SeededCollator", covariant=True)
_Number = TypeVar("_Number", bound=float)


class SeededCollator(AnyFrameworkCollator, FollowsEpochs):
    tokenizer: Tokenizer
    seed: int | None = None
    rng: Rng = "stream"
    id_column: str | None = None
    generator: Any = None  # It may belong to any framework.
    _generator_pid: int | None = None  # Subclasses that copy upstream's `torch_call` read this.

    def get_generator(self, seed: int, return_tensors: str | None = None) -> Any:
        """Return a new generator with this `seed`, for the framework `return_tensors`. JAX uses NumPy's generator."""
        stream = get_backend(collator_framework(return_tensors or self.return_tensors)).stream
        return stream.new_generator(plain_number(seed))

    def create_rng(self, return_tensors: str | None = None) -> None:
        """Start the random stream of this epoch, worker and rank in `generator`, for the framework `return_tensors`."""
        seed, source = settings_of(self).seed, self._collatekit_source
        if seed is not None:
            backend = get_backend(collator_framework(return_tensors or self.return_tensors))
            keywords = accepted(self.get_generator, return_tensors=backend.name)
            self.generator = self.get_generator(source.stream_seed(plain_number(seed)), **keywords)
            self._generator_pid = os.getpid()
            source.start(backend, self.generator)

    @property
    def _collatekit_source(self) -> Source:  # type: ignore[override]
        return hidden(self, Source)

    def __getstate__(self) -> Values | tuple[Values, Values]:
        """Without the seed's generator, which the random source stores in a form that is the same in every run."""
        state, usual = vars(self).copy(), super().__getstate__()
        if self._generator_pid is not None and settings_of(self).seed is not None:
            state.update(generator=None, _generator_pid=None)
        return (state, usual[1]) if isinstance(usual, tuple) else state  # A subclass may have slots.

    def _collatekit_save(self) -> Values:
        self._collatekit_source.generator = getattr(self, "generator", None)  # The program may have replaced it.
        return super()._collatekit_save()

    def __setstate__(self, state: Values | tuple[Values | None, Values]) -> None:
        super().__setstate__(state)
        if (generator := self._collatekit_source.generator) is not None:
            self.generator, self._generator_pid = generator, os.getpid()


class StreamDraws:
    """The draws of `rng="stream"`. They come from a framework's generator, in upstream's order."""

    def __init__(self, stream: Stream, narrowed_to: tuple[Array, Array] | None = None) -> None:
        self.stream = stream
        self._narrowed_to = narrowed_to

    def narrowed(self, like: Array, indices: Array) -> TokenDraws[Array]:
        return type(self)(self.stream, (like, indices))

    def _for_every_token(self, draw: Callable[[Array, _Number], Array], like: Array, parameter: _Number) -> Array:
        """The stream has to move as upstream's does, also past the tokens that are not asked for."""
        if self._narrowed_to is None:
            return draw(like, parameter)
        return draw(self._narrowed_to[0], parameter)[self._narrowed_to[1]]

    def select(self, candidates: Array, probability: float) -> Array:
        return self.stream.bernoulli_among(candidates, probability)

    def actions(self, like: Array, hide: float, swap: float) -> tuple[Array, Array | None]:
        hidden = self._for_every_token(self.stream.bernoulli, like, hide)
        if hide == 1 or swap == 0:
            return hidden, None
        # Rounding puts this just above 0.5 for the defaults, which changes NumPy's draws, and above 1 for 0.8 and 0.2.
        of_the_rest = min(swap / (1 - hide), 1.0)
        return hidden, self._for_every_token(self.stream.bernoulli, like, of_the_rest) & ~hidden

    def random_ids(self, ids: Array, chosen: Array, size: int, special: Runs) -> Array:
        if not isinstance(self.stream, NUMPY.stream):  # With NumPy, upstream draws only for replaced cells.
            return self._for_every_token(self.stream.integers, ids, size)
        drawn = ids.copy()
        drawn[chosen] = self.stream.integers(ids[chosen], size)
        return drawn

    def priorities(self, like: Array) -> Array:
        return np.asarray(self.stream.integers(like, 2**32))

    def permutation(self, row: int, size: int) -> Array:
        return self.stream.permutation(size)

    def row_integers(self, row: int) -> Callable[[int], int]:
        return self.stream.below


class Drawing(Generic[_Collator]):
    """The random draws of one call. It is a separate object because a collator's private names belong to subclasses."""

    stream_draws = StreamDraws

    def __init__(self, collator: _Collator, backend: Backend = NUMPY) -> None:
        self.collator, self.settings, self.backend = collator, settings_of(collator), backend
        self.tokenizer: Tokenizer = collator.tokenizer
        self.id_column: str | None = self.settings.id_column
        self.seed, self.by_example = check_seeding(self.settings.seed, self.settings.rng, self.id_column)

    @contextlib.contextmanager
    def generator(self) -> Iterator[object]:
        """The generator to draw from, or `None` for the global one."""
        collator, backend, source = self.collator, self.backend, self.collator._collatekit_source
        if self.by_example:
            yield None
        elif is_rehearsal():
            with source.current().stream(backend, self.seed) as generator:
                yield generator
        elif self.seed is None:
            yield self.settings.generator
        else:
            with Source.lock:
                source.generator = collator.generator
                if source.needs_start(backend):
                    collator.create_rng(**accepted(collator.create_rng, return_tensors=backend.name))
                    source.start(backend, collator.generator)
                yield collator.generator

    @contextlib.contextmanager
    def draws(self, examples: Examples, watch: bool = True) -> Iterator[Draws]:
        """The draws for these examples. Pass `watch=False` for a batch's second use, which would look like a repeat."""
        ids = Ragged(examples.ids, examples.rows)
        source = self.collator._collatekit_source.current()
        if self.by_example:
            yield source.row_draws(self.seed, ids, examples.grid.names, watch)
        else:
            if watch and self.seed is not None:
                source.watch_stream(ids, self.tokenizer)
            with self.generator() as generator:
                yield self.stream_draws(self.backend.stream(generator))

    def backend_for(self, inputs: Native) -> Backend[Native]:
        """The backend, for a `*_mask_tokens` method. Its name says the framework, which mypy cannot read there."""
        return cast("Backend[Native]", self.backend)

    def examples(self, grid: Grid) -> Examples:
        return Examples(grid, self.tokenizer, tokens_only=self.by_example)

    def own_mask_tokens(self) -> MaskTokens | None:
        """A subclass's own `*_mask_tokens` for this framework. JAX uses the one for NumPy."""
        name = METHOD_PREFIXES["np" if self.backend.name == "jax" else self.backend.name] + "_mask_tokens"
        return None if is_stock(self.collator, name) else getattr(self.collator, name)

    def call_own(self, method: MaskTokens, grid: Grid, *arrays: Array, **optional: object) -> tuple[Tensor, ...]:
        """Call it as upstream does: with tensors of the ids and the `arrays`, and with the keywords that it takes."""
        backend = NUMPY if self.backend.name == "jax" else self.backend
        keywords = convert_arrays(accepted(method, **optional), backend)
        token = in_progress.set(grid)
        try:
            with self.generator():
                return method(*map(backend.from_numpy, (grid.ids, *arrays)), **keywords)
        finally:
            in_progress.reset(token)

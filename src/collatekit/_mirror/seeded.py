"""Upstream's `generator`, `get_generator` and `create_rng`, on top of a collator's random source."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, SupportsIndex, TypeVar

from ..backends import NUMPY, Backend, collator_framework, get_backend
from ..columns.errors import plain_number
from ..columns.ragged import Ragged
from ..hidden_state import current_state, hidden, is_rehearsal
from ..randomness.draws import Draws
from ..randomness.epoch import SharedEpoch
from ..randomness.example import Names, RowDraws
from ..randomness.source import FollowsEpochs, Rng, Seeding, Source
from ..tokenizer_protocol import Tokenizer
from .calls import METHOD_PREFIXES, OneAlgorithm
from .grid import Examples, Grid
from .options import settings_of
from .overrides import accepted, is_stock
from .stream_draws import StreamDraws


class SeededCollator(OneAlgorithm, FollowsEpochs):
    tokenizer: Tokenizer
    seed: int | None = None
    rng: Rng = "stream"
    id_column: str | None = None
    generator: Any = None  # of any framework
    _generator_pid: int | None = None  # read by subclasses that copy upstream's `torch_call`

    def get_generator(self, seed: int, return_tensors: str | None = None) -> Any:
        """A new generator of the framework. JAX uses NumPy's."""
        stream = get_backend(collator_framework(return_tensors or self.return_tensors)).stream
        return stream.new_generator(plain_number(seed))

    def create_rng(self, return_tensors: str | None = None) -> None:
        """Set `generator` to the start of the stream of this epoch, worker and rank."""
        seed, source = settings_of(self).seed, hidden(self, Source)
        if seed is not None:
            backend = get_backend(collator_framework(return_tensors or self.return_tensors))
            keywords = accepted(self.get_generator, return_tensors=backend.name)
            self.generator = self.get_generator(source.stream_seed(plain_number(seed)), **keywords)
            self._generator_pid = os.getpid()
            source.start(backend, self.generator)

    def __getstate__(self) -> dict[str, object]:
        """Without the seed's generator, which the random source stores in a form that is the same in every run."""
        state = vars(self).copy()
        if self._generator_pid is not None and settings_of(self).seed is not None:
            state.update(generator=None, _generator_pid=None)
        return state

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        hidden(self, Source).generator = getattr(self, "generator", None)  # the program may have replaced it
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: Any) -> None:
        source = hidden(self, Source)
        if isinstance(state, dict) and isinstance(state.get("_epoch"), SharedEpoch):  # as 0.1.0 stored them
            state = dict(state)
            source.epoch = state.pop("_epoch")
            if "_stream" in state:
                source.go_on_from(state.pop("_stream"))
        super().__setstate__(state)
        if source.generator is not None:
            self.generator, self._generator_pid = source.generator, os.getpid()


Override = tuple[Callable[..., Any], Backend]
_Collator = TypeVar("_Collator", bound=SeededCollator)


class Drawing(Generic[_Collator]):
    """How a collator draws in one call. It is no part of the collator, whose private names belong to its subclasses."""

    def __init__(self, collator: _Collator) -> None:
        self.collator, self.settings = collator, settings_of(collator)
        self.tokenizer: Tokenizer = collator.tokenizer
        self.seed, self.by_example, self.id_column = Seeding.checked(
            self.settings.seed, self.settings.rng, self.settings.id_column
        )

    @contextlib.contextmanager
    def generator(self, backend: Backend) -> Iterator[object]:
        """The generator to draw from, or `None` for the global one."""
        collator = self.collator
        if self.by_example:
            yield None
        elif is_rehearsal():
            with current_state(collator, Source).stream(backend, self.seed) as generator:
                yield generator
        elif self.seed is None:
            yield self.settings.generator
        else:
            source = hidden(collator, Source)
            with Source.lock:
                source.generator = collator.generator
                if source.needs_start(backend):
                    collator.create_rng(**accepted(collator.create_rng, return_tensors=backend.name))
                    source.start(backend, collator.generator)
                yield collator.generator

    @contextlib.contextmanager
    def draws(self, backend: Backend, ids: Ragged, names: Names | None, watch: bool = True) -> Iterator[Draws]:
        """`watch` is false for a second use within one batch, which would look like a repeat."""
        if self.by_example:
            source = current_state(self.collator, Source)
            draws = RowDraws(self.seed or 0, source.epoch.value, ids, names)
            if watch:
                source.watch_examples(draws.keys, ids.rows)
            yield draws
        else:
            if watch and self.seed is not None:
                current_state(self.collator, Source).watch_stream(ids, self.tokenizer)
            with self.generator(backend) as generator:
                yield self.stream_draws(backend, generator)

    def stream_draws(self, backend: Backend, generator: object) -> Draws:
        return StreamDraws(backend.stream(generator))

    def examples(self, grid: Grid) -> Examples:
        return Examples(grid, self.tokenizer, tokens_only=self.by_example)

    def override(self, backend: Backend) -> Override | None:
        """A subclass's own `*_mask_tokens` for this framework, and the backend whose tensors it takes."""
        speaks = NUMPY if backend.name == "jax" else backend
        name = METHOD_PREFIXES[speaks.name] + "_mask_tokens"
        return None if is_stock(self.collator, name) else (getattr(self.collator, name), speaks)

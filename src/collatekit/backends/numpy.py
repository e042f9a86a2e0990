import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np

from .interface import WORD_MASK, Array, ArrayOps, Backend, Stream


class NumpyStream(Stream):
    generator_type = np.random.Generator
    new_generator = staticmethod(np.random.default_rng)
    save = load = staticmethod(copy.deepcopy)  # NumPy's generator pickles to the same bytes in every run.

    def __init__(self, generator: np.random.Generator | np.random.RandomState | None) -> None:
        super().__init__(generator)
        self._source = np.random if generator is None else generator
        name = "integers" if hasattr(self._source, "integers") else "randint"
        self._integers: Callable[..., Array] = getattr(self._source, name)

    def checkpoint(self) -> Callable[[], object] | None:
        if isinstance(self._source, np.random.Generator):
            bits = self._source.bit_generator
            return functools.partial(setattr, bits, "state", bits.state)
        return functools.partial(self._source.set_state, self._source.get_state())

    def bernoulli(self, like: Array, probability: float) -> Array:
        return self._source.binomial(1, probability, like.shape).astype(bool)

    def bernoulli_among(self, allowed: Array, probability: float) -> Array:
        # A `Generator` draws nothing where the probability is zero, so the stream's bits depend on the zeros.
        return self._source.binomial(1, allowed * probability).astype(bool)

    def integers(self, like: Array, high: int) -> Array:
        return self._integers(0, high, like.shape, dtype=np.int64)

    def below(self, high: int) -> int:
        return int(self._integers(0, high))

    def permutation(self, size: int) -> Array:
        return np.asarray(self._source.permutation(size))


@functools.lru_cache(maxsize=256)
def _constant(value: int) -> Array:
    """NumPy combines an array with one of no axes faster than with a Python integer."""
    return np.array(value & WORD_MASK, np.uint32)


class NumpyLikeOps(ArrayOps[Array]):
    """For any array that has NumPy's methods and its uint32."""

    def __init__(self, where: Callable[..., Array], as_array: Callable[..., Array], wide_integer: type) -> None:
        self.where, self.as_array, self.wide_integer = where, as_array, wide_integer

    def wrap(self, words: Array) -> Array:
        return words

    def token_ids(self, ids: Array) -> Array:
        return ids if ids.dtype == np.int32 else self.as_array(ids, self.wide_integer)

    def cast_like(self, values: int | Array, like: Array) -> Array:
        return self.as_array(values, like.dtype)

    def row_cumsum(self, words: Array) -> Array:
        return words.cumsum(-1, dtype=np.uint32)

    def row_sum(self, words: Array) -> Array:
        sums: Array = words.sum(-1, dtype=np.uint32, keepdims=True)
        return sums


class NumpyOps(NumpyLikeOps):
    def word(self, value: int | Array, like: Array | None = None) -> Array:
        return _constant(value) if isinstance(value, int) else value.astype(np.uint32)

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def words(*values: int) -> tuple[Array, ...]:
        return tuple(map(_constant, values))


NUMPY_OPS = NumpyOps(np.where, np.asarray, np.int64)


class NumpyBackend(Backend[Array]):
    name = "np"
    tensor_types = (np.ndarray,)
    default_float = np.float64
    stream = NumpyStream
    ops = NUMPY_OPS
    holds_text = True
    to_numpy = staticmethod(np.asarray)

    def from_numpy(self, array: Array) -> Array:
        return array

    def stack(self, rows: Sequence[Array]) -> Array | None:
        try:
            stacked = np.array(rows)
        except ValueError:
            return None
        dtype = stacked.dtype
        return stacked if dtype == rows[0].dtype and dtype.isnative and dtype.kind in "biuf" else None

    def concatenate(self, rows: Sequence[Array]) -> tuple[Array, list[int]] | None:
        try:
            return np.concatenate(rows, casting="no"), list(map(len, rows))
        except (TypeError, ValueError):
            return None

    def overwrite(self, tensor: Array, array: Array) -> Array:
        if not tensor.flags.writeable:
            return array
        tensor[...] = array
        return tensor


BACKEND = NumpyBackend()

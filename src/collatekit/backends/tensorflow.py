import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from .interface import WORD_MASK, Array, ArrayOps, Backend, Stream

TfTensor: TypeAlias = Tensor  # for annotations in code that must not import TensorFlow


class TensorFlowStream(Stream):
    """Answers an array with an array and a tensor with a tensor, so that it also draws inside a graph."""

    generator: tf.random.Generator | None
    generator_type = tf.random.Generator
    new_generator = staticmethod(tf.random.Generator.from_seed)

    @staticmethod
    def save(generator: tf.random.Generator) -> tuple[list[int], int]:
        return generator.state.numpy().tolist(), int(generator.algorithm)

    @staticmethod
    def load(state: tuple[list[int], int]) -> tf.random.Generator:
        return tf.random.Generator.from_state(*state)

    def checkpoint(self) -> Callable[[], object] | None:
        """TensorFlow's global generator cannot be put back."""
        generator = self.generator
        return None if generator is None else functools.partial(generator.reset, tf.identity(generator.state))

    def _uniform(self, shape: Sequence[int] | Tensor, high: int, dtype: object) -> Tensor:
        source = tf.random if self.generator is None else self.generator
        return source.uniform(shape, 0, high, dtype)

    def coins(self, shape: Sequence[int] | Tensor, probability: float) -> Tensor:
        return self._uniform(shape, 1, tf.float32) <= probability

    def bernoulli(self, like: Array | Tensor, probability: float) -> Array | Tensor:
        if isinstance(like, np.ndarray):
            return np.asarray(self._uniform(like.shape, 1, tf.float32)) <= np.float32(probability)
        return self.coins(tf.shape(like), probability)

    def integers(self, like: Array | Tensor, high: int) -> Array | Tensor:
        if isinstance(like, np.ndarray):
            return np.asarray(self._uniform(like.shape, high, tf.int64))
        return self._uniform(tf.shape(like), high, like.dtype)

    def below(self, high: int) -> int:
        return int(self._uniform((), high, tf.int64))

    def permutation(self, size: int) -> Array:
        order = tf.range(size)
        if self.generator is None:
            return np.asarray(tf.random.shuffle(order))
        return np.asarray(tf.random.experimental.stateless_shuffle(order, self.generator.make_seeds(2)[0]))


class TensorFlowOps(ArrayOps[Tensor]):
    where = staticmethod(tf.where)
    shift_left, shift_right = staticmethod(tf.bitwise.left_shift), staticmethod(tf.bitwise.right_shift)

    def word(self, value: int | Tensor, like: Tensor | None = None) -> Tensor:
        return tf.constant(value & WORD_MASK, tf.uint32) if isinstance(value, int) else tf.cast(value, tf.uint32)

    def wrap(self, words: Tensor) -> Tensor:
        return words

    def token_ids(self, ids: Tensor) -> Tensor:
        return tf.cast(ids, tf.int32 if ids.dtype == tf.int32 else tf.int64)

    def cast_like(self, values: int | Tensor, like: Tensor) -> Tensor:
        return tf.cast(values, like.dtype)

    def row_cumsum(self, words: Tensor) -> Tensor:
        return tf.cast(tf.cumsum(tf.cast(words, tf.int32), axis=-1), tf.uint32)

    def row_sum(self, words: Tensor) -> Tensor:
        return tf.reduce_sum(words, axis=-1, keepdims=True)


class TensorFlowBackend(Backend[Tensor]):
    name = "tf"
    tensor_types = (tf.Tensor, tf.Variable)
    stream = TensorFlowStream
    ops = TensorFlowOps()
    holds_text = True
    from_numpy = staticmethod(tf.constant)

    def to_numpy(self, tensor: Tensor) -> Array:
        if tensor.dtype is tf.string:
            return np.asarray(np.char.decode(np.asarray(tensor.numpy(), bytes), "utf-8", "surrogateescape"))
        return super().to_numpy(tensor)

    def stack(self, rows: Sequence[Tensor]) -> Tensor | None:
        try:
            return tf.stack(rows)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):
            return None


BACKEND = TensorFlowBackend()

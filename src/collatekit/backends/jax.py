from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import WORD_MASK, Array, ArrayOps, Backend, Tensor
from .jax_trees import register_tree
from .numpy import NumpyStream


class JaxOps(ArrayOps):
    def word(self, value: Any, like: Tensor = None) -> Tensor:
        return jnp.uint32(value & WORD_MASK) if isinstance(value, int) else jnp.asarray(value).astype(jnp.uint32)

    def wrap(self, words: Tensor) -> Tensor:
        return words

    def token_ids(self, ids: Tensor) -> Tensor:
        return ids if ids.dtype == jnp.int32 else ids.astype(int)

    def cast_like(self, values: Any, like: Tensor) -> Tensor:
        return jnp.asarray(values).astype(like.dtype)

    def where(self, condition: Tensor, chosen: Any, other: Any) -> Tensor:
        return jnp.where(condition, chosen, other)

    def row_cumsum(self, words: Tensor) -> Tensor:
        return jnp.cumsum(words, -1, dtype=jnp.uint32)

    def row_sum(self, words: Tensor) -> Tensor:
        return jnp.sum(words, -1, dtype=jnp.uint32, keepdims=True)


class JaxBackend(Backend):
    name = "jax"
    tensor_types = (jax.Array,)
    default_float = np.float64  # `from_numpy` narrows outside 64-bit mode
    stream = NumpyStream
    ops = JaxOps()

    def from_numpy(self, array: Array) -> Tensor:
        return jax.device_put(array)

    def integer_limits(self) -> tuple[int, int] | None:
        return None if jax.config.jax_enable_x64 else (-(2**31), 2**31 - 1)

    def register_container(self, container: Callable[[dict[str, Any]], Any]) -> None:
        register_tree(container)


BACKEND = JaxBackend()

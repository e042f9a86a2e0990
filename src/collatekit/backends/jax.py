import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .interface import WORD_MASK, Backend, Container
from .numpy import NumpyLikeOps, NumpyStream


class _Registry:
    """Stands before each of JAX's registries, and lets a second registration of one class pass."""

    def __init__(self, registry: Any, container: object) -> None:
        self._registry, self._container = registry, container

    def register_node(self, kind: type, *functions: object) -> None:
        if kind is not self._container:
            self._registry.register_node(kind, *functions)

    def __getattr__(self, name: str) -> object:
        return getattr(self._registry, name)


def _allow_registering_again(container: object) -> None:
    # JAX has no public way to do this. If its private list is gone, a second registration raises as usual.
    module: Any = sys.modules.get("jax._src.tree_util")
    if hasattr(module, "_all_registries"):
        module._all_registries = tuple(_Registry(registry, container) for registry in module._all_registries)


class JaxOps(NumpyLikeOps):
    def word(self, value: int | jax.Array, like: jax.Array | None = None) -> jax.Array:
        return jnp.uint32(value & WORD_MASK) if isinstance(value, int) else jnp.asarray(value).astype(jnp.uint32)


class JaxBackend(Backend[jax.Array]):
    name = "jax"
    narrows_integers = True
    tensor_types = (jax.Array,)
    default_float = np.float64  # `from_numpy` narrows outside 64-bit mode
    stream = NumpyStream
    ops = JaxOps(jnp.where, jnp.asarray, int)  # `int` has 32 bits outside 64-bit mode.
    from_numpy = staticmethod(jax.device_put)

    def integer_limits(self) -> tuple[int, int] | None:
        return None if jax.config.jax_enable_x64 else (-(2**31), 2**31 - 1)

    def register_container(self, container: Container) -> None:
        def flatten(batch: Mapping[str, object]) -> tuple[list[tuple[object, object]], tuple[str, ...]]:
            names = tuple(sorted(batch))  # as for a dict, the order of the keys is no part of the structure
            return [(jax.tree_util.DictKey(name), batch[name]) for name in names], names

        def unflatten(names: tuple[str, ...], values: Iterable[object]) -> object:
            return container(dict(zip(names, values, strict=True)))

        # A program may have registered the class itself, or do so later. JAX refuses a second time.
        if jax.tree_util.all_leaves([container({})]):
            jax.tree_util.register_pytree_with_keys(container, flatten, unflatten)
            _allow_registering_again(container)


BACKEND = JaxBackend()

"""What takes the place of the cache that the plain call returns only because the config says so."""

import functools
from typing import NoReturn

from torch import Tensor

from ..models.facts import text_config
from .body_call import BodyCall
from .lazy import Snapshot
from .model_call import CACHES, RunPlain
from .switch import switched_off
from .verdict import CacheKind, Verdict

_NO_CACHE = (
    "This call returned no cache, because collatekit.unpad took it for a training step. Pass use_cache=True to get one."
)


def default_cache(call: BodyCall, verdict: Verdict) -> object:
    by_default = getattr(text_config(call.config), "use_cache", False) and "use_cache" not in call.arguments
    if not by_default or not verdict.causal:
        return None
    if call.is_packed or (call.has_labels and call.module.training):
        return MissingCache()
    if verdict.cache is None or call.noise or call.inventory.is_sharded():
        if call.has_labels or call.is_training_step():
            return MissingCache()
        raise RunPlain("config.use_cache asks for a cache, and the call does not pass use_cache=False")
    if call.history.cache_was_used and not call.has_labels:
        raise RunPlain("the program uses the cache that config.use_cache asks for")

    kind, history, handle = verdict.cache, call.history, call.handle
    plain, given = call.patch.plain, {**call.arguments, **call.media}  # `plain` keeps the body alive.
    arguments = {name: one.clone() if isinstance(one, Tensor) else one for name, one in given.items()}
    snapshot = Snapshot(call.inventory.weights, call.inventory.state, call.device.type)

    def compute() -> object:
        snapshot.require_no_change("cache", "Pass use_cache=True to get it at once.")
        history.cache_was_used = True
        with snapshot.as_in_the_call(), switched_off(handle):
            return plain(**arguments | {"use_cache": True, "return_dict": True})[kind.field]

    cache: object = object.__new__(_lazy_class(kind))
    vars(cache)["_collatekit_compute"] = compute
    return cache


@functools.cache
def _lazy_class(kind: CacheKind) -> type:
    """The cache's class without its attributes. When one is asked for, the object turns into the real cache."""

    def fill(self: object) -> object:
        real, assigned = vars(self)["_collatekit_compute"](), vars(self)
        del assigned["_collatekit_compute"]
        self.__dict__, self.__class__ = vars(real) | assigned, type(real)
        return self

    def get_missing(self: object, name: str) -> object:
        if name not in kind.attributes:  # accelerate asks each output whether it is a tensor.
            raise AttributeError(f"{kind.type.__name__!r} object has no attribute {name!r}")
        return getattr(fill(self), name)

    methods = {"__getattr__": get_missing, "__reduce_ex__": lambda self, protocol: fill(self).__reduce_ex__(protocol)}
    return type(kind.type.__name__, (kind.type,), methods)


class MissingCache:
    """Takes the place of the cache in a training step, so that nobody decodes with `None`."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_CACHE)

    def __getitem__(self, layer: object) -> NoReturn:
        raise ValueError(_NO_CACHE)

    def __repr__(self) -> str:
        return f"<{_NO_CACHE}>"


def refuse_missing_cache(call: BodyCall) -> None:
    if any(isinstance(call.arguments.get(name), MissingCache) for name in CACHES):
        raise ValueError(_NO_CACHE)

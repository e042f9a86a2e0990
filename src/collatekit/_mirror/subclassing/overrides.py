"""Tells stock methods from overridden ones. A stock method is ours or upstream's own, and has a fast equivalent."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")
_UPSTREAM = "transformers.tokenization_utils_base"
_cached_signature = functools.lru_cache(maxsize=64)(inspect.signature)

# These are tables because a mark on a class is inherited, and `functools.wraps` copies a mark on a function.
_stock_classes: set[type] = set()
_stock_functions: set[object] = set()


def stock(cls: _Class) -> _Class:
    """Record a class and its current functions as ours. Only identity tells a function from a wrapper around it."""
    _stock_classes.add(cls)
    functions = (getattr(member, "__func__", member) for member in vars(cls).values())
    _stock_functions.update(filter(inspect.isfunction, functions))
    return cls


def is_stock_class(cls: type) -> bool:
    return cls in _stock_classes


def is_stock(owner: object, name: str) -> bool:
    """Whether the method is one of ours or, for a tokenizer, the one that upstream's base class defines."""
    function = getattr(owner, name, None)
    # This checks the exact type, because a proxy passes `isinstance` and compares equal to what it wraps.
    if type(function) is types.MethodType:
        if function.__self__ is not owner:
            return False
        function = function.__func__
    if type(function) is not types.FunctionType:
        return False
    if function in _stock_functions:
        return True
    upstream = getattr(sys.modules.get(_UPSTREAM), "__dict__", None)
    return function.__globals__ is upstream and function is getattr(upstream["PreTrainedTokenizerBase"], name, None)


def has_own_call(collator: object) -> bool:
    """Whether a subclass's own code sees the rows and the batch."""
    names = ("__call__", "torch_call", "tf_call", "numpy_call", "jax_call")
    return any(hasattr(collator, name) and not is_stock(collator, name) for name in names)


def accepted(method: Callable[..., object], **optional: _Result) -> dict[str, _Result]:
    """Those keywords that the method takes. Overrides written for older releases lack the newer ones."""
    function = getattr(method, "__func__", method)
    parameters = (_cached_signature if inspect.isfunction(function) else inspect.signature)(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in optional.items() if takes_any or name in parameters}


# The modules in which a program may patch our helper functions. We never import transformers, so the overlay adds its.
helper_modules: list[types.ModuleType] = []


def replacement(helper: Callable[..., _Result]) -> Callable[..., _Result] | None:
    """What a program has put in the helper's place. Upstream's collators look their helpers up on every call."""
    for module in helper_modules:
        found: Callable[..., _Result] = getattr(module, helper.__name__, helper)
        if found is not helper:
            return found
    return None

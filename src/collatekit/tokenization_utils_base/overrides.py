"""Telling stock methods, which have a fast equivalent, from those that somebody has overridden."""

import functools
import inspect
from typing import Any


def is_stock(tokenizer: Any, name: str) -> bool:
    """Whether the bound method is that of `PreTrainedTokenizerBase`, ours or upstream's."""
    method = getattr(tokenizer, name, None)
    # The code object tells the truth even after `functools.wraps`.
    code = getattr(method, "__code__", None)
    return (
        code is not None
        and getattr(method, "__self__", None) is tokenizer
        and code.co_qualname == "PreTrainedTokenizerBase." + name
        and "tokenization_utils_base" in code.co_filename
    )


def accepted(method: Any, **optional: Any) -> dict[str, Any]:
    """Those keywords that the method takes. Overrides written for older releases lack the newer ones."""
    function = getattr(method, "__func__", method)
    names = _cached_keywords(function) if inspect.isfunction(function) else _keywords(function)
    return optional if names is None else {name: value for name, value in optional.items() if name in names}


def _keywords(function: Any) -> frozenset[str] | None:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return frozenset(parameters)


_cached_keywords = functools.lru_cache(maxsize=64)(_keywords)

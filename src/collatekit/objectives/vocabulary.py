"""The facts about a tokenizer that objectives need. Users change tokenizers, so nothing here may go stale."""

import functools
import operator
import weakref
from collections.abc import Sized
from typing import NamedTuple

from ..backends import Native
from ..randomness.draws import Runs
from ..tokenizer_protocol import Tokenizer

# This cache is a table because an attribute on the user's tokenizer would change its pickle and its hash in `datasets`.
_sizes: weakref.WeakKeyDictionary[Tokenizer, tuple[int, int]] = weakref.WeakKeyDictionary()


class Vocabulary(NamedTuple):
    size: int
    mask_id: int
    special: Runs

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        return cls(vocabulary_size(tokenizer), required_mask_id(tokenizer), special_runs(tokenizer))


def required_mask_token(tokenizer: Tokenizer) -> object:
    token = tokenizer.mask_token
    if token is None:
        raise ValueError(
            f"Masking needs a mask token, and this {type(tokenizer).__name__} has none. Add one with "
            'tokenizer.add_special_tokens({"mask_token": "[MASK]"}) and resize the model\'s embeddings. For a '
            "causal model, use DataCollatorForCausalLM."
        )
    return token


def required_mask_id(tokenizer: Tokenizer) -> int:
    token = required_mask_token(tokenizer)
    # A mock of a tokenizer may have only one of these two attributes.
    index = tokenizer.convert_tokens_to_ids(token) if hasattr(tokenizer, "convert_tokens_to_ids") else None
    return index if type(index) is int else int(tokenizer.mask_token_id or 0)


def vocabulary_size(tokenizer: Tokenizer) -> int:
    """`len(tokenizer)`, which before tokenizers 0.23 builds the whole vocabulary."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(tokenizer, Sized):  # A mock, which works as long as no random token is drawn.
        return 0
    if backend is None or tokenizer.__hash__ is None:
        return len(tokenizer)
    owner, size = _sizes.get(tokenizer, (0, 0))
    # Added tokens take the next free id.
    if owner != id(backend) or backend.id_to_token(size) is not None:
        size = len(tokenizer)
        _sizes[tokenizer] = id(backend), size
    return size


def special_runs(tokenizer: Tokenizer) -> Runs:
    ids = getattr(tokenizer, "all_special_ids", ())
    return _runs(tuple(ids) if hasattr(ids, "__iter__") else ())


@functools.lru_cache(maxsize=64)
def _runs(ids: tuple[int | None, ...]) -> Runs:
    known = {index for index in ids if index is not None}
    starts = sorted(index for index in known if index - 1 not in known)
    ends = sorted(index + 1 for index in known if index + 1 not in known)
    return tuple(zip(starts, ends, strict=True))


def is_special(ids: Native, special: Runs) -> Native:
    """Special ids come in a few runs, so comparing is as fast as a table and works in any framework."""
    in_runs = [operator.eq(ids, start) if end == start + 1 else (ids >= start) & (ids < end) for start, end in special]
    return functools.reduce(operator.or_, in_runs) if in_runs else ids != ids

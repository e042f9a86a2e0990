"""Users' tokens as text that is safe to print."""

import itertools

from ..backends import Array
from ..objectives.vocabulary import vocabulary_size
from ..tokenizer_protocol import Tokenizer


def visible(text: str, also: str = "") -> str:
    """Replace control characters, and the characters in `also`, with escapes."""
    return "".join(c if c.isprintable() and c not in also else ascii(c)[1:-1] for c in text)


def decoded(tokenizer: Tokenizer, ids: Array) -> str:
    """An id that the tokenizer does not have is shown as its number."""
    size, parts = vocabulary_size(tokenizer), []
    for known, run in itertools.groupby(ids.tolist(), lambda index: 0 <= index < size):
        if known:
            parts.append(tokenizer.decode(list(run), skip_special_tokens=False, clean_up_tokenization_spaces=False))
        else:
            parts += [f"<id {index}>" for index in run]
    return " ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"

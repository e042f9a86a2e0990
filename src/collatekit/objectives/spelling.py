"""Finding words from token ids alone, by how the vocabulary spells its tokens.

These rules are part of the format of `rng="example"`: see docs/reference/mask-format.md.
"""

import re
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..rows.ragged import Rows
from ..tokenizer_protocol import Tokenizer
from .vocabulary import vocabulary_size
from .words import previous

# What a token's first character is, and its last.
_ALONE, _LETTER, _DIGIT, _SYMBOL, _IDEOGRAPH, _SPACE, _BLANK, _INSIDE = range(8)
_OPENS = _ALONE  # as a first character: a space and then text

_IDEOGRAPHS = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# Byte-level BPE writes the printable bytes as themselves, and the others as the characters from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte == 0xAD or byte <= 0x20 or 0x7F <= byte <= 0xA0]
_TO_BYTES = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}

Edges = tuple[int, int]


class Spelling(NamedTuple):
    scheme: str  # the mark that the vocabulary uses
    first: Array  # by token id
    last: Array
    hashed: Array  # starts with "##", whatever the scheme: all that the whole-word class of 4.x looks at

    def joined(self, ids: Array, rows: Rows, ordinary: Array) -> Array:
        """The tokens that go on with the word before them."""
        first, last = self.first.take(ids, mode="clip"), self.last.take(ids, mode="clip")
        first[~ordinary] = last[~ordinary] = _ALONE
        inside = last == _INSIDE
        inside[rows.firsts()] = False  # no rule may look into another row
        if inside.any():  # the rest of a character that an earlier token began
            last = last[np.maximum.accumulate(np.where(inside, 0, np.arange(len(ids))))]
        before = previous(last)
        alike = (first == before) & (first != _IDEOGRAPH)
        # A lone space belongs to the text after it, and other white space to the white space before it.
        blank = (first == _BLANK) | (first == _SPACE)
        text = ~blank & (first != _OPENS)
        text_follows = text.copy()
        text_follows[rows.firsts()] = False
        text_follows = np.roll(text_follows, -1)
        white_run = blank & ((before == _BLANK) | (before == _SPACE)) & ~text_follows
        return np.asarray(white_run | (text & (alike | (before == _SPACE) | (first == _INSIDE))))


# This cache is a table because an attribute on the user's tokenizer would change its pickle.
_spellings: weakref.WeakKeyDictionary[Tokenizer, tuple[tuple[int, int], Spelling]] = weakref.WeakKeyDictionary()


def spelling_of(tokenizer: Tokenizer) -> Spelling:
    size = vocabulary_size(tokenizer), len(added_tokens(tokenizer))  # A known word adds only to the second.
    known = _spellings.get(tokenizer)
    if known is None or known[0] != size:
        known = _spellings[tokenizer] = size, _read_spelling(tokenizer)
    return known[1]


def added_tokens(tokenizer: Tokenizer) -> Mapping[str, int]:
    return tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}


def _read_spelling(tokenizer: Tokenizer) -> Spelling:
    vocabulary = tokenizer.get_vocab()
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    prefix = getattr(model, "continuing_subword_prefix", None) or "##"
    readers: dict[str, Callable[[str], Edges]] = {
        prefix: lambda token: (_LETTER if token.startswith(prefix) else _OPENS, _LETTER),
        "</w>": lambda token: (_LETTER, _ALONE if token.endswith("</w>") else _LETTER),
        "@@": lambda token: (_LETTER, _LETTER if token.endswith("@@") else _ALONE),
        "\u0120": _byte_level_edges,
        "\u2581": _sentencepiece_edges,
    }
    everything = "\n".join(vocabulary)
    scheme = max(readers, key=everything.count)
    added = added_tokens(tokenizer)
    edges = np.zeros((max(vocabulary.values()) + 2, 2), np.uint8)  # the last row is for unknown ids
    spelled = {index: readers[scheme](token) for token, index in vocabulary.items() if token and token not in added}
    edges[list(spelled)] = np.array(list(spelled.values()), np.uint8).reshape(-1, 2)
    hashed = np.zeros(len(edges), bool)
    hashed[[index for token, index in vocabulary.items() if token.startswith("##")]] = True
    return Spelling(scheme, edges[:, 0].copy(), edges[:, 1].copy(), hashed)


def _kind(character: str) -> int:
    if character.isspace():
        return _BLANK
    if _IDEOGRAPHS.match(character):
        return _IDEOGRAPH
    if character.isnumeric():
        return _DIGIT
    return _LETTER if character.isalpha() or character == "\ufffd" else _SYMBOL


def _byte_edges(spelled: bytes, kind: Callable[[str], int]) -> Edges:
    if spelled == b" ":
        return _SPACE, _SPACE
    whole = spelled.lstrip(_CONTINUATION_BYTES)
    if not whole:
        return _INSIDE, _INSIDE
    # A character that the token cuts off is completed with a byte from the middle of the range, as a guess at its kind.
    lead = whole.rstrip(_CONTINUATION_BYTES)[-1]
    have = len(whole) - len(whole.rstrip(_CONTINUATION_BYTES))
    need = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
    text = (whole + b"\xa0" * (need - have)).decode("utf-8", "replace")
    if whole != spelled:
        return _INSIDE, kind(text[-1])
    return _OPENS if text[0] == " " and not text.isspace() else kind(text[0]), kind(text[-1])


def _byte_level_edges(token: str) -> Edges:
    return _byte_edges(token.translate(_TO_BYTES).encode("latin-1", "replace"), _kind)


def _sentencepiece_edges(token: str) -> Edges:
    byte = _BYTE_TOKEN.fullmatch(token)
    spelled = bytes.fromhex(byte[1]) if byte else token.replace("\u2581", " ").encode()
    return _byte_edges(spelled, _sentencepiece_kind)


def _sentencepiece_kind(character: str) -> int:
    """SentencePiece ends words at spaces alone."""
    kind = _kind(character)
    return _LETTER if kind in (_DIGIT, _SYMBOL) else kind

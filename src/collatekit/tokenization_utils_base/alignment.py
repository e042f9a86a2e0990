"""Lookups between the characters, words and tokens of a fast tokenizer's output."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple


class CharSpan(NamedTuple):
    """A range of characters in the text; `end` is exclusive."""

    start: int
    end: int


class TokenSpan(NamedTuple):
    """A range of tokens in a row; `end` is exclusive."""

    start: int
    end: int


class Alignment:
    """Each lookup takes an index into row 0, or a row and an index.

    Negative indices count from the end, and what is not there gives `None`.
    """

    _encodings: Sequence[Any] | None

    def tokens(self, batch_index: int = 0) -> list[str]:
        return list(self._encoding(batch_index).tokens)

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        """For each token, which text of a pair it is from; `None` for special tokens."""
        return list(self._encoding(batch_index).sequence_ids)

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """For each token, the number of its word; `None` for special tokens."""
        return list(self._encoding(batch_index).word_ids)

    def words(self, batch_index: int = 0) -> list[int | None]:
        """The name that `word_ids` has in 4.x as well."""
        warnings.warn("Call word_ids() in place of words(), which transformers 5 lacks.", FutureWarning, stacklevel=2)
        return self.word_ids(batch_index)

    def token_to_sequence(self, batch_or_token_index: int, token_index: int | None = None) -> int | None:
        return self._from_token("token_to_sequence", batch_or_token_index, token_index)  # type: ignore[no-any-return]

    def token_to_word(self, batch_or_token_index: int, token_index: int | None = None) -> int | None:
        return self._from_token("token_to_word", batch_or_token_index, token_index)  # type: ignore[no-any-return]

    def token_to_chars(self, batch_or_token_index: int, token_index: int | None = None) -> CharSpan | None:
        span = self._from_token("token_to_chars", batch_or_token_index, token_index)
        return span and CharSpan(*span)

    def word_to_tokens(
        self, batch_or_word_index: int, word_index: int | None = None, sequence_index: int = 0
    ) -> TokenSpan | None:
        span = self._from_text("word_to_tokens", batch_or_word_index, word_index, sequence_index)
        return span and TokenSpan(*span)

    def word_to_chars(
        self, batch_or_word_index: int, word_index: int | None = None, sequence_index: int = 0
    ) -> CharSpan | None:
        span = self._from_text("word_to_chars", batch_or_word_index, word_index, sequence_index)
        return span and CharSpan(*span)

    def char_to_token(
        self, batch_or_char_index: int, char_index: int | None = None, sequence_index: int = 0
    ) -> int | None:
        token: int | None = self._from_text("char_to_token", batch_or_char_index, char_index, sequence_index)
        return token

    def char_to_word(
        self, batch_or_char_index: int, char_index: int | None = None, sequence_index: int = 0
    ) -> int | None:
        word: int | None = self._from_text("char_to_word", batch_or_char_index, char_index, sequence_index)
        return word

    def _encoding(self, row: int) -> Any:
        if not self._encodings:
            raise ValueError(
                "This batch does not know its texts. Only the direct output of a fast tokenizer does: "
                "look tokens up there, before padding or collating."
            )
        return self._encodings[row]

    def _locate(self, first: int, second: int | None) -> tuple[Any, int]:
        return (self._encoding(0), first) if second is None else (self._encoding(first), second)

    def _from_token(self, lookup: str, first: int, second: int | None) -> Any:
        encoding, index = self._locate(first, second)
        size = len(encoding)
        return getattr(encoding, lookup)(index % size) if -size <= index < size else None

    def _from_text(self, lookup: str, first: int, second: int | None, sequence: int) -> Any:
        encoding, index = self._locate(first, second)
        if sequence < 0:
            sequence += encoding.n_sequences
        if not 0 <= sequence < encoding.n_sequences:
            return None
        if index < 0:
            index += _count(encoding, sequence, words=lookup.startswith("word"))
        return getattr(encoding, lookup)(index, sequence) if index >= 0 else None


def _count(encoding: Any, sequence: int, words: bool) -> int:
    """The words or characters of a text, up to its last token."""
    tokens = zip(encoding.sequence_ids, encoding.word_ids, encoding.offsets, strict=True)
    ends = [word + 1 if words else end for owner, word, (_, end) in tokens if owner == sequence and word is not None]
    return int(max(ends, default=0))

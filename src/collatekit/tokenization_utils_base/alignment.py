"""Lookups between the characters, words and tokens of a fast tokenizer's output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from tokenizers import Encoding

from ..errors import warn


class CharSpan(NamedTuple):
    """A range of characters in a text.

    Args:
        start: The index of the first character.
        end: The index after the last character.

    Example:
        >>> from collatekit import PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> tokenizer("hello world").token_to_chars(2)
        CharSpan(start=6, end=11)
    """

    start: int
    end: int


class TokenSpan(NamedTuple):
    """A range of tokens in a row.

    Args:
        start: The index of the first token.
        end: The index after the last token.

    Example:
        >>> from collatekit import PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> tokenizer("tokenization works").word_to_tokens(0)
        TokenSpan(start=1, end=3)
    """

    start: int
    end: int


class Alignment:
    """The lookups of `BatchEncoding`. A negative index counts from the end, and an index out of range gives `None`."""

    _encodings: Sequence[Encoding] | None

    def tokens(self, batch_index: int = 0) -> list[str]:
        """Return the tokens of the row `batch_index` as strings."""
        return list(self._encoding(batch_index).tokens)

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        """Return which text of a pair each token of the row `batch_index` is from. Special tokens get `None`."""
        return list(self._encoding(batch_index).sequence_ids)

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """Return the number of the word for each token of the row `batch_index`. Special tokens get `None`."""
        return list(self._encoding(batch_index).word_ids)

    def words(self, batch_index: int = 0) -> list[int | None]:
        """Return `word_ids` for the row `batch_index`. This is that method's older name."""
        warn("words() was removed in transformers 5. Call word_ids() instead.", FutureWarning)
        return self.word_ids(batch_index)

    def token_to_sequence(self, batch_or_token_index: int, token_index: int | None = None) -> int | None:
        """Return which text of a pair a token is from: 0 or 1.

        Args:
            batch_or_token_index: The row. Without `token_index`, it is the index of the token in row 0.
            token_index: The index of the token.
        """
        return cast(int | None, self._from_token("token_to_sequence", batch_or_token_index, token_index))

    def token_to_word(self, batch_or_token_index: int, token_index: int | None = None) -> int | None:
        """Return the number of a token's word, or `None` for a special token.

        Args:
            batch_or_token_index: The row. Without `token_index`, it is the index of the token in row 0.
            token_index: The index of the token.
        """
        return cast(int | None, self._from_token("token_to_word", batch_or_token_index, token_index))

    def token_to_chars(self, batch_or_token_index: int, token_index: int | None = None) -> CharSpan | None:
        """Return the characters that a token covers, or `None` for a special token.

        Args:
            batch_or_token_index: The row. Without `token_index`, it is the index of the token in row 0.
            token_index: The index of the token.
        """
        span = self._from_token("token_to_chars", batch_or_token_index, token_index)
        return span and CharSpan(*span)

    def word_to_tokens(
        self, batch_or_word_index: int, word_index: int | None = None, sequence_index: int = 0
    ) -> TokenSpan | None:
        """Return the tokens of a word, or `None` if it has none.

        Args:
            batch_or_word_index: The row. Without `word_index`, it is the index of the word in row 0.
            word_index: The index of the word.
            sequence_index: Which text of a pair to look in: 0 or 1.
        """
        span = self._from_text("word_to_tokens", batch_or_word_index, word_index, sequence_index)
        return span and TokenSpan(*span)

    def word_to_chars(
        self, batch_or_word_index: int, word_index: int | None = None, sequence_index: int = 0
    ) -> CharSpan | None:
        """Return the characters that a word covers, or `None` if there is no such word.

        Args:
            batch_or_word_index: The row. Without `word_index`, it is the index of the word in row 0.
            word_index: The index of the word.
            sequence_index: Which text of a pair to look in: 0 or 1.
        """
        span = self._from_text("word_to_chars", batch_or_word_index, word_index, sequence_index)
        return span and CharSpan(*span)

    def char_to_token(
        self, batch_or_char_index: int, char_index: int | None = None, sequence_index: int = 0
    ) -> int | None:
        """Return the index of the token that covers a character, or `None` if none does.

        Args:
            batch_or_char_index: The row. Without `char_index`, it is the index of the character in row 0.
            char_index: The index of the character.
            sequence_index: Which text of a pair to look in: 0 or 1.
        """
        return cast(int | None, self._from_text("char_to_token", batch_or_char_index, char_index, sequence_index))

    def char_to_word(
        self, batch_or_char_index: int, char_index: int | None = None, sequence_index: int = 0
    ) -> int | None:
        """Return the number of the word that covers a character, or `None` if none does.

        Args:
            batch_or_char_index: The row. Without `char_index`, it is the index of the character in row 0.
            char_index: The index of the character.
            sequence_index: Which text of a pair to look in: 0 or 1.
        """
        return cast(int | None, self._from_text("char_to_word", batch_or_char_index, char_index, sequence_index))

    def _encoding(self, row: int) -> Encoding:
        if not self._encodings:
            raise ValueError(
                "This batch cannot map tokens to words or characters, because it is not the direct output of a fast "
                "tokenizer. Call this method on the tokenizer's output, before you pad or collate it."
            )
        return self._encodings[row]

    def _locate(self, first: int, second: int | None) -> tuple[Encoding, int]:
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


def _count(encoding: Encoding, sequence: int, words: bool) -> int:
    """The words or characters of a text, up to its last token."""
    tokens = zip(encoding.sequence_ids, encoding.word_ids, encoding.offsets, strict=True)
    ends = [word + 1 if words else end for owner, word, (_, end) in tokens if owner == sequence and word is not None]
    return int(max(ends, default=0))

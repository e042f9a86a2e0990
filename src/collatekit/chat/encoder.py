"""Tokenizes prompts and answers, so that a prompt's ids never depend on its answer."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .refusal import Cause, Refusal, quoted
from .spelled_tokens import JOINT, cannot_stay_text, has_joint, joint_remover
from .template import ChatTokenizer
from .text import any_of

# SentencePiece puts a space before a text. One of these goes first and takes that space, and is then cut off.
_GUARDS = ("", "\n", "0", "☃")


@dataclass
class Exchange:
    """The text that the model is given for one turn, and the text that it should write, which ends with `stop`."""

    prompt: str
    answer: str
    stop: str
    place: str
    repeats: int = 0  # If set, the prompt goes on from the last exchange, and repeats only this much of its end.
    images: Sequence[object] = ()  # those in the whole prompt

    def __post_init__(self) -> None:
        try:
            (self.prompt + self.answer).encode()
        except UnicodeEncodeError as error:
            nearby = error.object[max(0, error.start - 20) : error.end]
            reason = f"The text {nearby!a} ends with half of a character (a lone surrogate). Remove it."
            raise Refusal(Cause.BAD_VALUE, reason, self.place) from None


class Encoder:
    """Tokenizes each piece of text once, however many prompts repeat it.

    A tokenizer cuts a text at its added tokens first, and treats the rest separately. So we can cut at the added
    tokens of the template `source` too. Each of them ends one piece and starts the next, which lets us check the cut.
    """

    def __init__(self, tokenizer: ChatTokenizer, source: str = "") -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.added_ids = {token.content: index for index, token in added if token.content.strip()}
        self.added = any_of(self.added_ids)
        self.in_template = {token for token in self.added_ids if token in source or token == tokenizer.eos_token}
        # Other added tokens are ordinary words.
        self.control_tokens = self.in_template | {token.content for _, token in added if token.special}
        self._sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))

        all_added = "\0".join(self.added_ids)
        separators = [token for token in self.in_template if all_added.count(token) == 1]  # no part of a longer token
        self._separator = re.compile(f"({any_of(separators).pattern})")
        self._separator_ids = {self.added_ids[token] for token in separators}
        self._pieces: dict[str, list[str]] = {}
        self._piece_ids: dict[str, list[int]] = {}

    def prepare(self, exchanges: Iterable[Exchange]) -> None:
        """Tokenizes all that `encode` will need in one call, which is faster, and forgets the earlier texts."""
        self._pieces, self._piece_ids = {}, {}
        for exchange in exchanges:
            tail = self._split(exchange.prompt)[-1]
            self._split(tail + exchange.answer)
        self._tokenize(piece for pieces in self._pieces.values() for piece in pieces)

    def encode(self, exchange: Exchange) -> tuple[list[int], list[int]]:
        """The ids of the prompt and of the answer."""
        prompt, tail = self.ids(exchange.prompt), self._split(exchange.prompt)[-1]
        tail_ids = self._piece_ids[tail]
        is_cut_safe = prompt[-len(tail_ids) :] == tail_ids
        return prompt, self._answer_ids(tail if is_cut_safe else exchange.prompt, exchange)

    def last_piece(self, text: str) -> str:
        """The text from its last separator on. What is added to the text changes no token before that."""
        return "".join(self._separator.split(text)[-2:])

    def ids(self, text: str) -> list[int]:
        pieces = self._split(text)
        self._tokenize(pieces)
        ids = list(self._piece_ids[pieces[0]])
        for piece in pieces[1:]:
            more = self._piece_ids[piece]
            if ids[-1] != more[0] or more[0] not in self._separator_ids:  # this token depends on its neighbours
                self._tokenize([text])
                return list(self._piece_ids[text])
            ids[-1:] = more
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a plain text, such as BOS."""
        bare, full = self.ids("a"), self.tokenizer("a")["input_ids"]
        return list(full[: full.index(bare[0])])

    def check_stays_text(self, token: str) -> None:
        """Some vocabularies have the token as an ordinary piece too."""
        is_fast = hasattr(self.tokenizer, "backend_tokenizer")
        if not is_fast or self.added_ids[token] in self._without_joints(token[0] + JOINT + token[1:]):
            raise cannot_stay_text(token)

    @functools.cached_property
    def _without_joints(self) -> Callable[[str], list[int]]:
        return joint_remover(self.tokenizer, self.control_tokens)

    def _split(self, text: str) -> list[str]:
        if text not in self._pieces:
            parts = ["", *self._separator.split(text), ""]  # texts, each between two separators
            self._pieces[text] = list(map("".join, zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True)))
        return self._pieces[text]

    def _tokenize(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._piece_ids]
        self._piece_ids.update({text: self._without_joints(text) for text in new if has_joint(text)})
        if new := [text for text in new if text not in self._piece_ids]:
            options = {"sanitize_control_tokens": False} if self._sanitizes else {}
            batch = self.tokenizer(new, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)
            self._piece_ids.update(zip(new, batch["input_ids"], strict=True))

    def _answer_ids(self, before: str, exchange: Exchange) -> list[int]:
        if exchange.stop not in self.added_ids:  # an ordinary token, which could merge with the text before it
            ids = self._ids_after(before, exchange.answer.removesuffix(exchange.stop), exchange.place)
            return [*ids, self.ids(exchange.stop)[-1]]
        ids = self._ids_after(before, exchange.answer, exchange.place)
        if ids[-1:] != [self.added_ids[exchange.stop]]:
            reason = (
                f"The tokenizer splits the stop token {exchange.stop!r} into pieces. Load it with "
                "split_special_tokens=False, and add that token as a special token."
            )
            raise Refusal(Cause.TOKENIZER, reason, exchange.place)
        return ids

    def _ids_after(self, before: str, text: str, place: str) -> list[int]:
        context, joined = self.ids(before), self.ids(before + text)
        if joined[: len(context)] == context:
            return joined[len(context) :]
        # One token would span the boundary. The model is given the prompt alone, so it never sees that token.
        expected = self.decode(joined)
        for guard in _GUARDS:
            lead, ids = self.ids(guard), self.ids(guard + text)
            if ids[: len(lead)] == lead and self.decode(context + ids[len(lead) :]) == expected:
                return ids[len(lead) :]
        reason = (
            f"The answer {quoted(text)} cannot be tokenized apart from its prompt, which ends with {before[-20:]!r}. "
            "Remove the whitespace between them, or move it to the start of the answer."
        )
        raise Refusal(Cause.TOKENIZER, reason, place)

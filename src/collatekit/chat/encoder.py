"""Tokenizes prompts and answers, so that a prompt's ids never depend on its answer."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .refusal import Cause, Refusal, quoted
from .template import ChatTokenizer
from .text import any_of

_LONGEST_GENERATION_PROMPT = 200  # characters; a longer one costs only time
# SentencePiece puts a space before a text. One of these goes first and takes that space, and is then cut off.
_GUARDS = ("", "\n", "0", "☃")


@dataclass
class Exchange:
    """The text that the model is given for one turn, and the text that it should write, which ends with `stop`."""

    prompt: str
    answer: str
    stop: str
    place: str


class Encoder:
    """A tokenizer cuts text at its added tokens first, so a text that starts with one can be tokenized alone."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.added_ids = {token.content: index for index, token in added if token.content.strip()}
        self.special = {token.content for _, token in added if token.special}
        self.added = any_of(self.added_ids)
        self.sanitizes = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        self._options = {"sanitize_control_tokens": False} if self.sanitizes else {}
        self._known: dict[str, list[int]] = {}

    def ids(self, text: str) -> list[int]:
        return self._known[text] if text in self._known else self._tokenize([text])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before a plain text, such as BOS."""
        bare, full = self.ids("a"), self.tokenizer("a")["input_ids"]
        return list(full[: full.index(bare[0])])

    def encode(self, exchanges: Sequence[Exchange]) -> list[tuple[list[int], list[int]]]:
        """The ids of each prompt and its answer. What a prompt repeats of the last exchange is not tokenized again."""
        earlier = [None, *exchanges[:-1]]
        news = [self._new_text(*pair) for pair in zip(earlier, exchanges, strict=True)]
        tails = [self._from_last_added_token(text) for text in news]
        joined = [tail + exchange.answer for tail, exchange in zip(tails, exchanges, strict=True)]
        self._remember([*news, *tails, *joined])

        encoded: list[tuple[list[int], list[int]]] = []
        history: list[int] = []  # the last exchange, if its ids are those of its whole text
        for exchange, new, tail in zip(exchanges, news, tails, strict=True):
            if new is not exchange.prompt and history and self.ids(new)[:1] == history[-1:]:
                prompt = history + self.ids(new)[1:]
            else:
                prompt = self.ids(exchange.prompt)
            if prompt[-len(self.ids(tail)) :] != self.ids(tail):
                tail = exchange.prompt
            answer, is_natural = self._answer_ids(tail, exchange)
            encoded.append((prompt, answer))
            history = prompt + answer if is_natural else []
        return encoded

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        try:
            batch = self.tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **self._options
            )
        except TypeError:
            _refuse_broken_unicode(texts)
            raise
        ids: list[list[int]] = batch["input_ids"]
        return ids

    def _remember(self, texts: Iterable[str]) -> None:
        """One call of the tokenizer is much cheaper than one for each text."""
        distinct = list(dict.fromkeys(texts))
        self._known = dict(zip(distinct, self._tokenize(distinct), strict=True))

    def _new_text(self, last: Exchange | None, exchange: Exchange) -> str:
        """The prompt from the last exchange's stop token on, or all of it if it does not repeat that exchange."""
        if last is not None and last.stop in self.added_ids and exchange.prompt.startswith(last.prompt + last.answer):
            return exchange.prompt[len(last.prompt) + len(last.answer) - len(last.stop) :]
        return exchange.prompt

    def _from_last_added_token(self, text: str) -> str:
        found = list(self.added.finditer(text, max(0, len(text) - _LONGEST_GENERATION_PROMPT)))
        return text[found[-1].start() :] if found else text

    def _answer_ids(self, before: str, exchange: Exchange) -> tuple[list[int], bool]:
        """Also says whether the prompt and the answer have these same ids when they are tokenized as one text."""
        if exchange.stop not in self.added_ids:  # an ordinary token, which could merge with the text before it
            ids, _ = self._ids_after(before, exchange.answer.removesuffix(exchange.stop), exchange.place)
            return [*ids, self.ids(exchange.stop)[-1]], False
        ids, is_natural = self._ids_after(before, exchange.answer, exchange.place)
        if ids[-1:] != [self.added_ids[exchange.stop]]:
            reason = (
                f"The tokenizer splits the stop token {exchange.stop!r} into pieces. Load it with "
                "split_special_tokens=False, and add that token as a special token."
            )
            raise Refusal(Cause.TOKENIZER, reason, exchange.place)
        return ids, is_natural

    def _ids_after(self, before: str, text: str, place: str) -> tuple[list[int], bool]:
        context, joined = self.ids(before), self.ids(before + text)
        if joined[: len(context)] == context:
            return joined[len(context) :], True
        # One token would span the boundary. The model is given the prompt alone, so it never sees that token.
        expected = self.decode(joined)
        for guard in _GUARDS:
            lead, ids = self.ids(guard), self.ids(guard + text)
            if ids[: len(lead)] == lead and self.decode(context + ids[len(lead) :]) == expected:
                return ids[len(lead) :], False
        reason = (
            f"The answer {quoted(text)} cannot be tokenized apart from its prompt, which ends with {before[-20:]!r}. "
            "Remove the whitespace between them, or move it to the start of the answer."
        )
        raise Refusal(Cause.TOKENIZER, reason, place)


def _refuse_broken_unicode(texts: list[str]) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        nearby = error.object[max(0, error.start - 20) : error.end]
        reason = f"The text {nearby!a} ends with half of a character (a lone surrogate). Remove it."
        raise Refusal(Cause.BAD_VALUE, reason) from None

"""Turns records into rows."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..columns.conventions import IGNORED_LABEL
from .encoder import Encoder, Exchange
from .exchanges import ExchangeWriter
from .messages import THINK_END, THINK_START, Message
from .notes import CONTROL_TOKEN, DROPPED_NULL, Note, Notes
from .options import Options, no_template
from .probe import Probe
from .records import Chat, PlainText, read_record
from .refusal import Cause, Refusal
from .stored import strings_in
from .template import Sources, Template, keywords_of
from .text import any_of

Row: TypeAlias = dict[str, Any]

CHAT_COLUMNS = ("input_ids", "labels")
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_MOST_PROBES = 64  # each record may have keywords of its own
_CAUSES_THAT_A_SWITCH_MAY_MEND = (Cause.NOT_CONTINUED, Cause.DROPPED, Cause.TEMPLATE_RAISES, Cause.NO_STOP)


class RowMaker:
    def __init__(self, options: Options, pairs: bool) -> None:
        self.options, self.pairs = options, pairs
        self.notes = Notes()
        self._encoder = Encoder(options.tokenizer)
        self._writers: dict[tuple[bool, str], ExchangeWriter] = {}

    def rows(self, numbered_records: Iterable[tuple[int, Mapping[str, Any]]]) -> list[Row]:
        rows = []
        for number, record in numbered_records:
            try:
                made = self._rows_of(number, record)
            except Refusal as refusal:
                if not self.options.skip_errors:
                    skip = "To leave out such records, pass on_error='skip'."
                    raise ValueError(f"{refusal.for_record(number)} {skip}") from refusal.__cause__
                self.notes.add(Note(refusal.cause, refusal.for_record(number), first_records=[number]))
                continue
            kept = {name: record.get(name) for name in self.options.keep_columns}
            rows += [row | kept for row in made]
        return rows

    def _rows_of(self, number: int, record: Mapping[str, Any]) -> list[Row]:
        content = read_record(record, self.pairs, self.options.tools)
        if isinstance(content, PlainText):
            start = self._encoder.start_ids
            exchanges = self._plain_exchanges(content)
            encoded = [(start + prompt, answer) for prompt, answer in self._encoder.encode(exchanges)]
            texts = [content.prompt, *(exchange.answer.removesuffix(exchange.stop) for exchange in exchanges)]
        else:
            encoded = self._encoder.encode(self._chat_exchanges(content))
            texts = [text for message in content.messages + content.sides for text in message.texts()]
            texts += strings_in(content.tools)
            if content.dropped_nulls:
                self.notes.add(Note(DROPPED_NULL, "", first_records=[number]))
        if not encoded[0][0]:
            raise Refusal(Cause.BAD_VALUE, "The prompt is empty, so the answer's first token cannot be scored.")
        self._note_control_tokens(number, texts)
        if self.pairs:
            (prompt, chosen), (_, rejected) = encoded
            return [dict(zip(PAIR_COLUMNS, (prompt, chosen, rejected), strict=True))]
        return _merged(encoded)

    def _plain_exchanges(self, text: PlainText) -> list[Exchange]:
        eos = self.options.tokenizer.eos_token
        if eos is None:
            raise ValueError("A plain-text completion ends in EOS, but the tokenizer has none. Set its eos_token.")
        exchanges = []
        for column, answer in text.answers.items():
            words = answer.rstrip().removesuffix(eos) if answer.rstrip().endswith(eos) else answer
            if not words.strip():
                raise _empty_answer(column)
            if eos in words:
                reason = f"The answer contains the stop token {eos!r}, so the model would stop there. Remove it."
                raise Refusal(Cause.EARLY_STOP, reason, column)
            exchanges.append(Exchange(text.prompt, words + eos, eos, column))
        return exchanges

    def _chat_exchanges(self, chat: Chat) -> list[Exchange]:
        sources = self.options.sources
        if sources is None:
            raise no_template()
        scored = [len(chat.messages)] if self.pairs else self._scored_turns(chat.messages)
        for message in chat.sides or [chat.messages[index] for index in scored]:
            if not message.content.strip() and not message.calls:
                raise _empty_answer(message.place)
        # A dataset may carry keywords for other models' templates.
        own = {name: value for name, value in chat.template_kwargs.items() if name in sources.keywords()}
        kwargs = self.options.template_kwargs | own
        try:
            return self._write(chat, scored, sources, kwargs)
        except Refusal as refusal:
            if refusal.cause in _CAUSES_THAT_A_SWITCH_MAY_MEND and refusal.cause not in self.notes:
                refusal.reason += self._advice(chat, scored, sources, kwargs)
            raise

    def _scored_turns(self, messages: list[Message]) -> list[int]:
        """A greeting that opens the conversation has no prompt, so it is context."""
        answers = [index for index, message in enumerate(messages) if index and message.role == "assistant"]
        scored = [index for index in answers if not messages[index].is_context]
        if not scored:
            why = "all of them are context" if answers else f"the roles are {[one.role for one in messages][:8]}"
            raise Refusal(Cause.NO_ANSWER, f"There is no assistant turn to score: {why}.")
        return scored[-1:] if self.options.only_last_turn else scored

    def _write(self, chat: Chat, scored: list[int], sources: Sources, kwargs: dict[str, Any]) -> list[Exchange]:
        key = bool(chat.tools), repr(kwargs)
        if key not in self._writers:
            if len(self._writers) >= _MOST_PROBES:
                self._writers.clear()
            template = Template(self.options.tokenizer, sources.with_tools if chat.tools else sources.plain, kwargs)
            probe = Probe(template, self._encoder, bool(chat.tools))
            self._writers[key] = ExchangeWriter(probe, self.options.stop_tokens)
        conversations = [[*chat.messages, side] for side in chat.sides] or [chat.messages]
        return [one for messages in conversations for one in self._writers[key].write(messages, scored, chat.tools)]

    def _advice(self, chat: Chat, scored: list[int], sources: Sources, kwargs: dict[str, Any]) -> str:
        """Names a switch with which the record works. The user has to choose it, since it must match inference."""
        for name, value in _thinking_switches(sources.with_tools if chat.tools else sources.plain):
            try:
                self._write(chat, scored, sources, kwargs | {name: value})
            except Refusal:
                continue
            where = " in its chat_template_kwargs" if name in chat.template_kwargs else ""
            return f" This record works with {name}={value!r}{where}. Use that if you will run the model with it."
        return ""

    @functools.cached_property
    def _control_token(self) -> re.Pattern[str]:
        """Other added tokens are ordinary words. Think tags are expected in text."""
        sources = self.options.sources
        source = sources.plain + sources.with_tools if sources else ""
        tokens = {token for token in self._encoder.added_ids if token in self._encoder.special or token in source}
        return any_of(tokens - {THINK_START, THINK_END})

    def _note_control_tokens(self, number: int, texts: list[str]) -> None:
        found = self._control_token.search("\n".join(texts))
        if found is None:
            return
        if self._encoder.sanitizes:
            reason = (
                f"The text spells the control token {found[0]!r}. This tokenizer escapes such text at inference, "
                "which tokenize_chats cannot repeat. Remove that text."
            )
            raise Refusal(Cause.TOKENIZER, reason)
        self.notes.add(Note(CONTROL_TOKEN, found[0], first_records=[number]))


def _empty_answer(place: str) -> Refusal:
    return Refusal(Cause.EMPTY_ANSWER, "The answer is empty, so the model would learn to say nothing.", place)


def _thinking_switches(source: str) -> Iterable[tuple[str, object]]:
    """The template's keywords about reasoning, each with the values that it may take. The main switch comes first."""
    names = sorted(name for name in keywords_of(source) if re.search("think|reason", name))
    for name in sorted(names, key=lambda name: not re.fullmatch("(enable_)?(thinking|reasoning)", name)):
        words = dict.fromkeys(re.findall(rf"""\b{name}\s*[=!]=\s*['"](\w+)['"]""", source))
        yield from zip(itertools.repeat(name), words or (False, True))


def _merged(encoded: list[tuple[list[int], list[int]]]) -> list[Row]:
    """A turn joins the last row if its prompt starts with that row. Otherwise the template has rewritten history."""
    rows: list[Row] = []
    for prompt, answer in encoded:
        if not rows or prompt[: len(rows[-1]["input_ids"])] != rows[-1]["input_ids"]:
            rows.append({"input_ids": [], "labels": []})
        row = rows[-1]
        row["labels"] += [IGNORED_LABEL] * (len(prompt) - len(row["labels"])) + answer
        row["input_ids"] = prompt + answer
    return rows

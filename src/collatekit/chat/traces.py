"""Keeps the memory, and where it can the time, of a long conversation in line with its length.

Each prompt repeats all turns before it. Where it only adds to them, just the new text is kept. That text is found by
rendering a window of a few turns, and each run of such turns is then checked against the whole conversation.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace

from .encoder import Exchange
from .exchanges import ExchangeWriter
from .messages import Message
from .refusal import Cause, Refusal

TURNS_AT_ONCE = 8
MOST_CHARACTERS_IN_ROWS = 500_000_000


class Trace:
    """The exchanges of one conversation, for the assistant's messages at the indices `scored`."""

    def __init__(self, writer: ExchangeWriter, messages: list[Message], scored: list[int], tools: list[object]) -> None:
        self._writer, self._messages, self._scored, self._tools = writer, messages, scored, tools
        self._exchanges: list[Exchange] = []
        self._text = ""  # the last prompt and its answer
        self._size = 0

    def exchanges(self) -> list[Exchange]:
        self._writer.check_record(self._messages[: self._scored[-1] + 1], self._tools)
        self._add_in_full()
        run = 2 * TURNS_AT_ONCE
        while (left := len(self._scored) - len(self._exchanges)) > 0:
            may_use_windows = left > TURNS_AT_ONCE and not self._writer.probe.template.may_count()
            if may_use_windows and self._add_by_windows(min(run, left)):
                run *= 2
            else:
                run = 2 * TURNS_AT_ONCE
                self._add_in_full()
        return self._exchanges

    def _in_full(self, first: int, count: int) -> list[Exchange]:
        start = self._scored[first - 1] + 1 if first else 0
        return self._writer.write(self._messages, self._scored[first : first + count], self._tools, start)

    def _add_in_full(self) -> None:
        starts_rows = True
        for exchange in self._in_full(len(self._exchanges), TURNS_AT_ONCE):
            if self._exchanges and exchange.prompt.startswith(self._text):
                self._add_continuation(exchange.prompt[len(self._text) :], exchange)
                starts_rows = False
            else:
                self._exchanges.append(exchange)
                self._size += len(exchange.prompt)
            self._text = exchange.prompt + exchange.answer
        rows_to_come = len(self._scored) - len(self._exchanges) if starts_rows else 0
        if self._size + rows_to_come * len(self._text) > MOST_CHARACTERS_IN_ROWS:
            reason = (
                "The chat template rewrites earlier turns, so each answer needs a row of its own, and those rows would "
                f"have more than {MOST_CHARACTERS_IN_ROWS:,} characters. Split the conversation, or pass turns='last'."
            )
            raise Refusal(Cause.TOO_LARGE, reason)

    def _add_continuation(self, news: str, exchange: Exchange) -> None:
        repeated = "".join(self._ending(self._exchanges[-1]))
        self._exchanges.append(replace(exchange, prompt=repeated + news, repeats=len(repeated)))

    def _ending(self, exchange: Exchange) -> tuple[str, str]:
        return self._writer.probe.encoder.last_piece(exchange.prompt), exchange.answer

    def _add_by_windows(self, count: int) -> bool:
        """Adds up to `count` turns, if the template prints them in the whole conversation as it does in windows."""
        first = len(self._exchanges)
        found = list(self._in_windows(first, first + count))
        if not found:
            return False
        try:
            (last,) = self._in_full(first + len(found) - 1, 1)
        except Refusal:  # An earlier turn may be the one to name.
            return False
        text = "".join([self._text, *(news + exchange.answer for news, exchange in found)])
        if text != last.prompt + last.answer or found[-1][1].answer != last.answer:
            return False
        for news, exchange in found:
            self._add_continuation(news, exchange)
        self._text = text
        return len(found) == count

    def _in_windows(self, first: int, end: int) -> Iterator[tuple[str, Exchange]]:
        """What each prompt adds to the turn before it, until one does more than add."""
        ending = self._ending(self._exchanges[-1])
        systems = [index for index, message in enumerate(self._messages) if message.role == "system"]
        users = [index for index, message in enumerate(self._messages) if message.role == "user"]
        for at in range(first, end, TURNS_AT_ONCE):
            turns = self._scored[at - 1 : min(at + TURNS_AT_ONCE, end)]
            # Templates look at the system prompt and at the user's last message, however far back those are.
            start = self._scored[at - 2] + 1
            start = start if self._messages[start].role != "tool" else start - 1
            last_user = users[: bisect.bisect(users, start)][-1:]
            head = sorted(index for index in systems + last_user if index < start)
            window = [*(self._messages[index] for index in head), *self._messages[start : turns[-1] + 1]]
            scored = [index - start + len(head) for index in turns]
            try:
                exchanges = self._writer.write(window, scored, self._tools, scored[0])
            except Refusal:
                return
            if self._ending(exchanges[0]) != ending:  # The template remembers something from before this window.
                return
            for before, exchange in itertools.pairwise(exchanges):
                if not exchange.prompt.startswith(known := before.prompt + before.answer):
                    return
                news = exchange.prompt[len(known) :]
                yield news, replace(exchange, prompt="")
            ending = self._ending(exchanges[-1])

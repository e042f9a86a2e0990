"""Finds the turns in a row of token ids that somebody else made. It is internal, and the audit uses it."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends import Array
from .encoder import Encoder
from .exchanges import ExchangeWriter
from .messages import Message, Role
from .options import Options
from .refusal import Refusal
from .template import Template
from .template_probe import (
    ANSWER,
    ARGUMENT,
    ASKS,
    ASKS_AGAIN,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    SYSTEM,
    TOOL,
    TOOL_RETURNS,
    Probe,
)
from .text import common_prefix

_LONGEST_SYSTEM_HEADER = 40  # characters; the rest may be a date or other text that changes
_HEADER_WINDOW, _ROLE_WINDOW = 32, 12  # tokens


@dataclass(frozen=True)
class Turn:
    """The tokens `start:end` of a row, from the turn's header on.

    In an assistant's turn, `first:end` is what the model writes, and what `tokenize_chats` scores. `first:words` is
    text that the template adds, such as an empty think block. Other keywords may move that text into the prompt, so a
    correct mask starts anywhere from `first` to `words`. If `stopped`, the token at `end - 1` is a stop token.
    Otherwise the turn runs to the next header or to the row's end. That happens when it was cut, and also in the
    earlier turns of templates that print the stop token only for the last turn.

    In other turns, `first` and `words` equal `start`, and `stopped` is false.
    """

    role: Role
    start: int
    first: int
    words: int
    end: int
    stopped: bool


def stop_token_ids(tokenizer: object) -> frozenset[int] | None:
    """The tokens that end an answer or a turn with tool calls. `None` if there is no template, or it shows none."""
    return _stop_ids(probes) if (probes := _probes(tokenizer)) else None


def turn_reader(tokenizer: object) -> "TurnReader | None":
    """Makes a reader for the tokenizer's template. That renders a few dozen short chats, so keep the reader.

    It returns `None` if the tokenizer has no template or no stop token, if the headers of the roles do not start with
    added tokens (as with a plain "User:"), or if the reader misreads a trial conversation. `stop_token_ids` may still
    work then.
    """
    probes = _probes(tokenizer)
    return reader if probes and (reader := TurnReader(probes)).reads_plain_chat else None


class TurnReader:
    """Finds turns by the headers that the template prints before each role's text."""

    def __init__(self, probes: list[Probe]) -> None:
        probe = probes[0]
        self._encoder, self._source = probe.encoder, probe.template.source
        self.stop_ids, self._all_added = _stop_ids(probes), frozenset(probe.encoder.added_ids.values())
        self._headers: dict[str, Role] = {}
        self._generation_prompts: list[str] = []
        self._before_words: list[str] = []
        self._unreadable_text = ""
        self._answer_stop = None if probe.answer_ending.missing else probe.answer_ending.stop

        self._learn_headers(probe)
        chat = [ASKS, probe.answers, ASKS_AGAIN, probe.answers]
        self.reads_plain_chat = self._reads(probe, chat, [QUESTION, ANSWER, FOLLOW_UP, ANSWER])
        if self.reads_plain_chat:
            self._learn_tool_headers(probes[-1])

    def turns(self, ids: Sequence[int] | Array) -> list[Turn] | None:
        """The turns of one example without its padding, in order.

        Tokens before the first header, and between an answer's stop token and the next header, are in no turn. A
        template that prints the system prompt or a tool's result as a user's message makes it a user's turn. Where
        the stop token is the next role's header, it belongs to the answer. Text that spells a header cannot be told
        from a real one.

        It returns `None` if the row has no header, or if it has a tool's result that this template does not mark
        clearly enough.
        """
        row = np.asarray(ids)
        anchors = [self._encoder.added_ids[self._first_token(header)] for header in self._headers]
        found: list[tuple[Role, int, int, int]] = []
        for start in np.flatnonzero(np.isin(row, anchors)).tolist():
            is_in_last_header = bool(found) and start < found[-1][2]
            if not is_in_last_header and (match := self._match(tuple(row[start : start + _HEADER_WINDOW].tolist()))):
                found.append((match[0], start, start + match[1], start + match[2]))
        if not found or (self._unreadable_text and self._unreadable_text in _dense(self._encoder.decode(row.tolist()))):
            return None

        stops = np.flatnonzero(np.isin(row, list(self.stop_ids)))
        turns: list[Turn] = []
        for (role, start, first, words), limit in zip(found, [*(one[1] for one in found[1:]), len(row)], strict=True):
            if role != "assistant":
                start = max(start, turns[-1].end if turns else 0)
                turns += [Turn(role, start, start, start, limit, False)] if start < limit else []
            elif first < limit or limit == len(row):  # otherwise the header stands between two results of tools
                stop = stops[np.searchsorted(stops, first) :][:1].tolist()
                stopped = bool(stop) and stop[0] <= limit
                turns.append(Turn(role, start, first, words, stop[0] + 1 if stopped else limit, stopped))
        return _joined(turns)

    def misplaced_header(self, ids: Array) -> tuple[int, str | None] | None:
        """The place of the first header that this template would not print, or `None` if there is none.

        It comes with its role if the template does not know that. Otherwise it stands inside the turn before it.
        """
        added = self._encoder.added_ids
        roles = [header for header, role in self._headers.items() if role in ("user", "assistant")]
        openers = {added[self._first_token(header)] for header in roles}
        headers = "".join([*self._headers, *self._generation_prompts])
        in_headers = {added[token[0]] for token in self._encoder.added.finditer(headers)}
        spells_roles = len(openers) == 1  # as ChatML does. Other templates have a token for each role.
        starts = np.flatnonzero(np.isin(ids, list(openers))).tolist()
        if starts == [0] and ids[0] == added.get(self._encoder.tokenizer.bos_token or ""):  # as in a plain text
            return None
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False):
            turn = [token for token in ids[start + 1 : end].tolist() if token not in in_headers]
            if spells_roles:
                role = re.match(r"\s*(\w+)\W", self._encoder.decode(ids[start + 1 : start + _ROLE_WINDOW].tolist()))
                if role and role[1] not in self._role_names:
                    return start, role[1]
            is_open = end < len(ids) and ids[end] == ids[start] and self._all_added.isdisjoint(turn)
            if is_open and (spells_roles or not self._encoder.decode(turn).strip()):
                return end, None
        return None

    @functools.cached_property
    def _role_names(self) -> set[str]:
        """Many templates print any role that they get, so the usual roles for context count as known."""
        named = set(re.findall(r"\w+", self._source)) - {"user", "assistant"}
        return named | {"system", "developer", "tool", *re.findall(r"\w+", " ".join(self._headers))}

    def _first_token(self, text: str) -> str:
        found = self._encoder.added.match(text)
        return found[0] if found else ""

    def _add(self, role: Role, header: str) -> None:
        header = header.strip()
        if self._first_token(header):
            self._headers.setdefault(header, role)

    def _learn_headers(self, probe: Probe) -> None:
        prompt, bare = (_between(probe.render(ASKS, as_prompt=flag), QUESTION) for flag in (True, False))
        chat = probe.render(ASKS, probe.answers, ASKS_AGAIN, probe.answers)
        in_history, in_last_turn = _between(chat, QUESTION, ANSWER), _between(chat, FOLLOW_UP, ANSWER)
        before_call = _between(probe.render(ASKS, probe.calls), QUESTION, TOOL) or prompt
        shared = self._shared_start(prompt, in_history, in_last_turn, before_call)
        # The token that ends the user's turn is no part of the assistant's header, unless it is the only one.
        tokens = list(self._encoder.added.finditer(shared))
        ends_question = len(tokens) > 1 and tokens[0][0] in bare and (bare != prompt or tokens[0][0] in self._stops())
        skip = tokens[ends_question].start() if tokens else 0
        self._add("assistant", shared[skip:])
        bare_header, _, opened = shared[skip:].partition("\n")
        if self._encoder.added.search(opened):  # An answer with reasoning lacks the empty think block.
            self._add("assistant", bare_header)
        self._generation_prompts = [shared[skip:], prompt[skip:]]
        self._before_words = [in_history[skip:], in_last_turn[skip:]]

        user = self._after_stop(_between(chat, ANSWER, FOLLOW_UP), probe.answer_ending.missing)
        self._add("user", user)
        opening = probe.render(Message("system", SYSTEM), ASKS, as_prompt=True).partition(SYSTEM)
        if opening[1]:
            without_bos = opening[0].removeprefix(self._encoder.tokenizer.bos_token or "").strip()
            header = without_bos if self._first_token(without_bos) else opening[0]
            if user.strip() not in header:
                self._add("system", header.partition("\n")[0][:_LONGEST_SYSTEM_HEADER])

    def _learn_tool_headers(self, probe: Probe) -> None:
        chat = [ASKS, probe.calls, TOOL_RETURNS, probe.answers]
        text = probe.render(*chat)
        if RESULT not in text or ARGUMENT not in text:
            return
        plain_headers = dict(self._headers)
        before_result = self._after_stop(_between(text, ARGUMENT, RESULT), probe.call_ending.missing)
        header = re.split(f"{TOOL}|{TOOL_RETURNS.other_keys['tool_call_id']}", before_result)[0].rstrip('"')
        self._add("tool", header)
        # Some templates go on with the answer after a result, without the usual header.
        resumption = _between(probe.render(*chat[:-1], as_prompt=True), RESULT)
        if _dense(self._generation_prompts[0]) not in _dense(resumption):
            shared = self._shared_start(resumption, _between(text, RESULT, ANSWER))
            tokens = list(self._encoder.added.finditer(shared))
            self._add("assistant", shared[tokens[-1].start() :] if tokens else "")
        if not self._reads(probe, chat, [QUESTION, ARGUMENT, RESULT, ANSWER]):
            self._headers, self._unreadable_text = plain_headers, _dense(header)

    def _stops(self) -> list[str]:
        return [token for token, index in self._encoder.added_ids.items() if index in self.stop_ids]

    def _shared_start(self, *texts: str) -> str:
        """The common prefix, without a part of an added token."""
        length = len(common_prefix(texts))
        tokens = (token for text in texts for token in self._encoder.added.finditer(text))
        return texts[0][: min([length, *(token.start() for token in tokens if token.start() < length < token.end())])]

    def _after_stop(self, text: str, stop_is_header: str) -> str:
        """The header in the text between an assistant's last word and the next message's first."""
        tokens = list(self._encoder.added.finditer(text))
        stops = [token for token in tokens if token[0] in self._stops()]
        if not stops:  # the history has another token in place of the stop token
            return text[tokens[0].end() :] if len(tokens) > 1 else text
        is_header = stop_is_header or not self._first_token(text[stops[0].end() :].lstrip())
        return text[stops[0].start() if is_header and stops[0][0] != self._answer_stop else stops[0].end() :]

    def _match(self, window: tuple[int, ...]) -> tuple[Role, int, int] | None:
        """The role whose header starts the window, and the numbers of tokens before `first` and before `words`."""
        text = _dense(self._encoder.decode(window))
        header = _longest_start(text, list(self._headers))
        if not header:
            return None
        prompt = _longest_start(text, [header, *self._generation_prompts])
        if self._headers[header] != "assistant":
            return self._headers[header], self._length(window, header), 0
        first = self._length(window, prompt)
        return "assistant", first, max(first, self._length(window, _longest_start(text, self._before_words)))

    def _length(self, window: tuple[int, ...], text: str) -> int:
        """How many of the window's first tokens spell the text."""
        ids = self._encoder.ids(text)
        if list(window[: len(ids)]) == ids:
            return len(ids)
        # The whitespace at the text's end is tokenized differently when more text follows.
        counts = range(1, len(window) + 1)
        count = next((n for n in counts if len(_dense(self._encoder.decode(window[:n]))) >= len(_dense(text))), 0)
        spacing = text[len(text.rstrip()) :]
        fitting = (n for n in counts[count:] if spacing.startswith(self._encoder.decode(window[count:n])))
        return max(fitting, default=count)

    def _reads(self, probe: Probe, chat: list[Message], markers: list[str]) -> bool:
        """Whether each message of a trial conversation is found in a turn of its own role, at the right place."""
        ids = self._encoder.ids(probe.render(*chat))
        turns = self.turns(ids) or []
        texts = [(turn.role, self._encoder.decode(ids[turn.first : turn.end])) for turn in turns]
        found = [(role, marker) for role, text in texts for marker in dict.fromkeys(markers) if marker in text]
        expected = [(message.role, marker) for message, marker in zip(chat, markers, strict=True)]
        if found not in (expected, [("user" if role == "tool" else role, marker) for role, marker in expected]):
            return False
        prompt = self._encoder.ids(probe.render(*chat[:-1], as_prompt=True))
        return ids[: len(prompt)] != prompt or turns[-1].first == len(prompt)


def _probes(tokenizer: object) -> list[Probe]:
    """The template without tools, and then with them, as far as it works and shows a stop token."""
    try:
        options = Options(tokenizer, {})
    except ValueError:  # It renders no templates, or it has several named ones without a default.
        return []
    if options.sources is None:
        return []
    encoder, probes = Encoder(options.tokenizer), []
    with contextlib.suppress(Refusal):
        for source, has_tools in (options.sources.plain, False), (options.sources.with_tools, True):
            template = Template(options.tokenizer, source, {})
            probes.append(ExchangeWriter(Probe(template, encoder, has_tools)).probe)
    return probes


def _stop_ids(probes: list[Probe]) -> frozenset[int]:
    endings = [ending for probe in probes for ending in (probe.answer_ending, probe.call_ending)]
    return frozenset(probes[0].encoder.added_ids[ending.stop] for ending in endings if ending.stop)


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest if second is None else rest.partition(second)[0] if second in rest else ""


def _dense(text: str) -> str:
    """Without whitespace, which decoding does not always give back."""
    return "".join(text.split())


def _longest_start(dense_text: str, candidates: list[str]) -> str:
    return max((text for text in candidates if dense_text.startswith(_dense(text))), key=len, default="")


def _joined(turns: list[Turn]) -> list[Turn]:
    """Some templates repeat the assistant's header within one turn, as between its reasoning and its answer."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and turn.role == joined[-1].role == "assistant" and not joined[-1].stopped:
            last = joined.pop()
            turn = Turn("assistant", last.start, last.first, last.words, turn.end, turn.stopped)
        joined.append(turn)
    return joined

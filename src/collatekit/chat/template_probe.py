"""Learns how a template works by rendering short conversations of markers. No template is known by name."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .encoder import Encoder
from .message_forms import IN_A_PART, Forms
from .messages import REASONING_KEYS, THINK_END, Message
from .refusal import Cause, Refusal
from .template import Template
from .text import after
from .tools import ToolCall

# Letters and digits only, so that `trim`, `tojson` and escaping leave them as they are.
SYSTEM, QUESTION, ANSWER, FOLLOW_UP, REASONING, TOOL, ARGUMENT, SECOND_ARGUMENT, RESULT, MARKER = (
    f"Probe{letter}7qz" for letter in "ABCDEFGHIJ"
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "Any.", "parameters": _PARAMETERS}}]
_CALL = ToolCall(TOOL, {"key": ARGUMENT}, "probe0001")  # some templates require ids of nine characters
_SECOND_CALL = ToolCall(TOOL, {"key": SECOND_ARGUMENT}, "probe0002")

ASKS = Message("user", QUESTION)
ASKS_AGAIN = Message("user", FOLLOW_UP)
TOOL_RETURNS = Message("tool", RESULT, other_keys={"name": TOOL, "tool_call_id": _CALL.id})


@dataclass(frozen=True)
class Ending:
    """How a template ends an answer, or a turn with tool calls, when that is the last message."""

    text: str = ""  # all that it prints after the last word
    stop: str | None = None
    missing: str = ""  # ends with the stop token, if the template prints that only when another message follows


class Probe:
    """What is known about one template, with one set of keywords, and with or without tools."""

    def __init__(self, template: Template, encoder: Encoder, has_tools: bool) -> None:
        self.template, self.encoder = template, encoder
        self._tools: list[object] = [*_TOOLS] if has_tools else []
        self._last_error: Refusal | None = None
        self.answers = Message("assistant", ANSWER)
        self.forms = Forms()
        self._learn_content_form()
        self.calls = replace(self.answers, content="", calls=[_CALL])
        self._learn_call_form()
        self._learn_reasoning_form()

    def text_of(self, messages: Sequence[Message], tools: list[object], as_prompt: bool = False) -> str:
        return self.template.render([list(map(self.forms.write, messages))], tools, as_prompt)[0]

    def render(self, *messages: Message, as_prompt: bool = False) -> str:
        """The text of a trial conversation, which is empty if the template raises."""
        try:
            return self.text_of(messages, self._tools, as_prompt)
        except Refusal as error:
            self._last_error = error
            return ""

    def _learn_content_form(self) -> None:
        # Some templates raise for an answer that has no reasoning at all.
        for reasoning, as_parts in itertools.product((None, ""), (False, True)):
            self.forms = Forms(content_as_parts=as_parts, reasoning_key=REASONING_KEYS[0])
            self.answers = Message("assistant", ANSWER, reasoning)
            text = self.render(ASKS, self.answers)
            if QUESTION in text and ANSWER in text and not re.search(rf"""['"]text['"]: ?['"]{ANSWER}""", text):
                return
        raise self._last_error or Refusal(Cause.DROPPED, "The chat template drops the user's message or the answer.")

    def _learn_call_form(self) -> None:
        usual = self.forms
        for no_content, as_text in itertools.product((False, True), repeat=2):
            self.forms = replace(usual, arguments_as_text=as_text, no_content_beside_calls=no_content)
            text = self.render(ASKS, self.calls)
            is_python_dict, is_encoded_twice = f"'{ARGUMENT}'}}" in text, f'\\"{ARGUMENT}' in text
            if ARGUMENT in text and not is_python_dict and not is_encoded_twice:
                return
        self.forms = usual

    def _learn_reasoning_form(self) -> None:
        self.think_ends = {THINK_END}
        for key in (*REASONING_KEYS, IN_A_PART):
            self.forms = replace(self.forms, reasoning_key=key)
            turns = [self.answers] if key == IN_A_PART else [self.answers, self.calls]
            texts = [self.render(ASKS, replace(turn, reasoning=REASONING)) for turn in turns]
            rests = [re.split(f"{ANSWER}|{TOOL}", after(text, REASONING))[0] for text in texts if REASONING in text]
            ends = {token[0] for rest in rests if (token := self.encoder.added.search(rest))}
            # A template that does not know the part may print it as a dict, with no token after it.
            if ends or (rests and key != IN_A_PART):
                self.think_ends |= ends
                return
        self.forms = replace(self.forms, reasoning_key=None)

    @functools.cached_property
    def shows_tools(self) -> bool:
        return TOOL in self.render(ASKS, as_prompt=True)

    @functools.cached_property
    def answer_ending(self) -> Ending:
        return self._ending(self.answers, ANSWER, ASKS_AGAIN)

    @functools.cached_property
    def call_ending(self) -> Ending:
        ending = self._ending(self.calls, ARGUMENT, TOOL_RETURNS)
        if ending.stop is None or ending.stop == self.answer_ending.stop:
            return ending
        two_calls = self.render(ASKS, replace(self.calls, calls=[_CALL, _SECOND_CALL]))
        between, second, _ = two_calls.partition(ARGUMENT)[2].partition(SECOND_ARGUMENT)
        ends_only_one_call = bool(second) and ending.stop in between
        return Ending(ending.text) if ends_only_one_call else ending

    def _ending(self, message: Message, marker: str, following: Message) -> Ending:
        text = self.render(ASKS, message)
        if marker not in text:
            return Ending()
        text = after(text, marker)
        own = text.removesuffix(self._closing_text)
        eos = self.encoder.tokenizer.eos_token
        if eos and eos in own and eos in self.encoder.added_ids:
            return Ending(text, eos)
        is_open = self.answer_ending.missing if message.calls else not self.encoder.added.search(own)
        if is_open:  # the mark of the next role is the stop token
            history = after(self.render(ASKS, message, following, as_prompt=True), marker)
            rest = history[len(own) :] if history.startswith(own) else ""
            if (token := self.encoder.added.search(rest)) and not rest[: token.start()].strip():
                return Ending(text, token[0], rest[: token.end()])
        tokens = self.encoder.added.findall(own)
        return Ending(text, tokens[-1] if tokens and own.rstrip().endswith(tokens[-1]) else None)

    @functools.cached_property
    def _closing_text(self) -> str:
        """What ends every chat, whoever spoke last: an EOS, or a generation prompt that is always printed."""
        prompt, bare = (after(self.render(ASKS, as_prompt=flag), QUESTION) for flag in (True, False))
        tokens = list(self.encoder.added.finditer(bare))
        if len(tokens) < 2 or (prompt != bare and prompt.startswith(bare)):
            return ""
        return bare[tokens[0].end() :]

"""Renders each scored turn as a prompt and an answer.

The prompt is always `apply_chat_template(messages[:i], add_generation_prompt=True)`. The answer is what the template
prints after that for message i, through the first stop token.
"""

from collections.abc import Sequence

from .alignment import OPEN_THINK_BLOCK, aligned_answer, answer_with_think_block, needs_reasoning, opening_prompt
from .dropped import check_answer, check_context, check_key_is_read, check_with_markers
from .encoder import Exchange
from .keys import unknown_keys
from .messages import THINK_END, THINK_START, Message
from .refusal import Cause, Refusal
from .template_probe import Probe
from .text import any_of


class ExchangeWriter:
    def __init__(self, probe: Probe, stop_tokens: Sequence[str] = ()) -> None:
        self.probe, self._given_stops = probe, stop_tokens
        self.stops = list(stop_tokens) or [end.stop for end in (probe.answer_ending, probe.call_ending) if end.stop]
        if not stop_tokens and probe.answer_ending.stop is None:
            raise _no_stop(f"The chat template ends an answer with {probe.answer_ending.text!r}", probe)
        eos = probe.encoder.tokenizer.eos_token
        self._ends_generation = any_of([*self.stops, eos] if eos and not stop_tokens else self.stops)
        self._knows_think_tags = THINK_START in probe.template.source or THINK_END in probe.template.source
        self._checked_shapes: set[object] = set()
        self._read_keys: set[tuple[str, str]] = set()

    def check_record(self, messages: list[Message], tools: list[object]) -> None:
        if tools and not self.probe.shows_tools:
            reason = (
                "The chat template drops the definitions of tools. Set tokenizer.chat_template to one that prints them."
            )
            raise Refusal(Cause.DROPPED, reason, "tools")
        for index, message in enumerate(messages):
            for key in unknown_keys(message.other_keys):
                if (message.role, key) not in self._read_keys:
                    check_key_is_read(self.probe, messages[: index + 1], key, tools)
                    self._read_keys.add((message.role, key))

    def write(self, messages: list[Message], scored: list[int], tools: list[object], start: int) -> list[Exchange]:
        """An exchange for each answer at the indices `scored`. The messages before `start` were checked already."""
        written = [self.probe.forms.write(message) for message in messages[: scored[-1] + 1]]
        exchanges = []
        for index, (prompt, chat) in zip(scored, self._render(messages, written, scored, tools), strict=True):
            message = messages[index]
            try:
                self._check_shape(messages, start, index, tools)
                check_context(messages[start:index], prompt, self.probe.template.source)
                answer = self._answer(messages[:index], message, tools, prompt, chat)
                check_answer(message, answer)
                self._check_think_blocks(message, prompt, answer)
                exchanges.append(Exchange(prompt, *self._through_stop(message, answer), message.place))
            except Refusal as refusal:
                refusal.at(message.place)
                raise
            start = index + 1
        return exchanges

    def _render(
        self, messages: list[Message], written: list[dict[str, object]], scored: list[int], tools: list[object]
    ) -> list[tuple[str, str]]:
        """The prompt of each turn, and the chat through that turn."""
        try:
            prompts = [] if scored[0] else [opening_prompt(self.probe, tools)]
            if histories := [written[:index] for index in scored if index]:
                prompts += self.probe.template.render(histories, tools, as_prompt=True)
            chats = self.probe.template.render([written[: index + 1] for index in scored], tools, as_prompt=False)
        except Refusal as refusal:
            for index in scored[:-1]:  # an earlier turn that raises is the one to name
                self._render(messages, written, [index], tools)
            refusal.at(messages[scored[-1]].place)
            raise
        return list(zip(prompts, chats, strict=True))

    def _check_shape(self, messages: list[Message], start: int, index: int, tools: list[object]) -> None:
        """The shape of a turn decides whether a template prints it, so each shape is checked once."""
        turn = messages[max(start - 1, 0) : index + 1]
        shape = start == 0, *((one.role, bool(one.content), bool(one.reasoning), len(one.calls)) for one in turn)
        if shape not in self._checked_shapes:
            check_with_markers(self.probe, messages[: index + 1], start, tools)
            self._checked_shapes.add(shape)

    def _answer(self, history: list[Message], message: Message, tools: list[object], prompt: str, chat: str) -> str:
        answer = chat[len(prompt) :] if chat.startswith(prompt) else None
        has_think_block = bool(message.reasoning or message.think_block)
        if has_think_block and self.probe.forms.reasoning_key is None:
            is_printed = message.think_block and answer is not None and message.think_block.strip() in answer
            if is_printed and not OPEN_THINK_BLOCK.search(prompt[-20:]):
                return str(answer)
            if self._knows_think_tags:
                return answer_with_think_block(self.probe, history, message, tools, prompt)
            if not message.think_block:
                reason = (
                    "The chat template drops this message's reasoning. Remove it, or write it at the start of the "
                    f"content between {THINK_START} and {THINK_END}."
                )
                raise Refusal(Cause.DROPPED, reason)
        return aligned_answer(self.probe, history, message, tools, prompt) if answer is None else answer

    def _check_think_blocks(self, message: Message, prompt: str, answer: str) -> None:
        if not self._knows_think_tags:
            return
        if OPEN_THINK_BLOCK.search(prompt[-20:]) and THINK_END not in answer:
            raise needs_reasoning()
        if message.think_block and self.probe.forms.reasoning_key is None:
            is_closed = prompt.rstrip().endswith(THINK_END)
            if is_closed or answer.count(THINK_END) > 1 + message.content.count(THINK_END):
                reason = "The turn would have two think blocks: one from the chat template, and one from the message."
                raise Refusal(Cause.NOT_CONTINUED, reason)

    def _through_stop(self, message: Message, answer: str) -> tuple[str, str]:
        """The answer up to and including its stop token, and that token."""
        for text in message.texts():
            if early := self._ends_generation.search(text):
                reason = f"The answer contains the stop token {early[0]!r}, so the model would stop there. Remove it."
                raise Refusal(Cause.EARLY_STOP, reason)
        ending = self.probe.call_ending if message.calls else self.probe.answer_ending
        found = self._ends_generation.search(answer)
        if found is None:
            if ending.missing and ending.stop in self.stops:
                return answer + ending.missing, str(ending.stop)
            if not self._given_stops:
                raise _no_stop(f"The chat template ends this turn with {answer[-40:]!r}", self.probe)
            spacing = ending.text[len(ending.text.rstrip()) :]
            return answer.removesuffix(spacing) + self.stops[0], self.stops[0]
        rest = answer[found.end() :].strip()
        usual_endings = (self.probe.answer_ending.text, ending.text)
        if found[0] not in self.stops or not any(text.rstrip().endswith(rest) for text in usual_endings):
            reason = (
                f"The chat template prints the stop token {found[0]!r} in the middle of this turn, so the model would "
                f"stop before {rest[:60]!r}. If that token does not end a turn, pass those that do as stop_tokens."
            )
            raise Refusal(Cause.EARLY_STOP, reason)
        return answer[: found.end()], found[0]


def _no_stop(problem: str, probe: Probe) -> Refusal:
    example = probe.encoder.tokenizer.eos_token or "</s>"
    reason = f"{problem}, which is no stop token. Name the token that ends a turn, as in stop_tokens=[{example!r}]."
    return Refusal(Cause.NO_STOP, reason)

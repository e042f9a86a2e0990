"""Checks that a template prints all that it is given. Templates drop what they do not know, without an error."""

import html
import json
import re
from dataclasses import replace

from .keys import unread
from .messages import THINK_END, THINK_START, Message
from .refusal import Cause, Refusal, quoted
from .template_probe import MARKER, Probe

_THINK_TAG = re.compile(f"{THINK_START}|{THINK_END}")


def check_answer(message: Message, answer: str) -> None:
    for text in message.texts():
        if not _is_shown(text, answer):
            what = {message.reasoning: "reasoning", message.content: "content"}.get(text, "tool call")
            raise _dropped(f"this message's {what} ({quoted(text)})", message)


def check_context(messages: list[Message], prompt: str, source: str) -> None:
    """Templates may leave out the reasoning of earlier turns, and switches such as `/no_think` in their `source`."""
    for message in messages:
        texts = message.texts() if message.role != "assistant" else [call.name for call in message.calls]
        for text in texts:
            if not _is_shown(text, prompt, source):
                raise _dropped(f"this {message.role} message ({quoted(text)})", message)


def check_key_is_read(probe: Probe, messages: list[Message], key: str, tools: list[object]) -> None:
    """The last message has a key that we do not know. The template may know it, and then the text depends on it."""
    *before, written = map(probe.forms.write, messages)
    without = {name: value for name, value in written.items() if name != key}
    if len(set(probe.template.render([[*before, written], [*before, without]], tools, as_prompt=False))) == 1:
        raise unread("message", key, written[key], messages[-1].place)


def check_with_markers(probe: Probe, messages: list[Message], start: int, tools: list[object]) -> None:
    """Puts a marker into each message from `start` on, since a short text such as "4" may be found by chance."""
    *context, answer = messages
    in_prompt: dict[str, tuple[str, Message]] = {}
    for index, message in enumerate(context[start:], start):
        if not message.calls:
            marker = f"{MARKER}{index}x"
            in_prompt[marker] = f"this {message.role} message", message
            context[index] = replace(message, content=message.content + marker, result=None)

    calls = [replace(call, name=f"{call.name}{MARKER}call{index}x") for index, call in enumerate(answer.calls)]
    in_answer = {call.name: (f"tool call {index} of this message", answer) for index, call in enumerate(calls)}
    marked = replace(answer, calls=calls)
    if answer.content.strip():
        marked.content += f"{MARKER}content"
        in_answer[f"{MARKER}content"] = "this message's content", answer
    if answer.reasoning and probe.forms.reasoning_key:
        marked.reasoning = f"{answer.reasoning}{MARKER}reasoning"
        in_answer[f"{MARKER}reasoning"] = "this message's reasoning", answer

    for chat, expected, as_prompt in ((context, in_prompt, True), ([*context, marked], in_answer, False)):
        text = probe.text_of(chat, tools, as_prompt) if chat else ""
        for marker, (what, message) in expected.items():
            if marker not in text:
                raise _dropped(what, message)


def _dropped(what: str, message: Message) -> Refusal:
    reason = f"The chat template drops {what}. Remove it, or set tokenizer.chat_template to one that prints it."
    return Refusal(Cause.DROPPED, reason, message.place)


def _is_shown(text: str, rendered: str, switches: str = "") -> bool:
    if text in rendered:
        return True
    # A template may trim, indent or escape the text.
    return all(
        any(form in rendered for form in _spellings(word)) or word in switches
        for word in _THINK_TAG.sub(" ", text).split()
    )


def _spellings(word: str) -> tuple[str, ...]:
    as_json = (json.dumps(word, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
    as_python = word.replace("\\", "\\\\").replace("'", "\\'")
    return word, *as_json, as_python, html.escape(word), html.escape(word, quote=False)

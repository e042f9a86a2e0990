"""Writes messages in the form that one template reads."""

import json
from dataclasses import dataclass

from .messages import IMAGE, Message
from .tools import ToolCall

IN_A_PART = "part"


@dataclass(frozen=True)
class Forms:
    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_content_beside_calls: bool = False  # the template takes an empty string for an answer, and skips the calls
    reasoning_key: str | None = None  # a key of the message, or IN_A_PART. Without one, think tags stay in the text.

    def write(self, message: Message) -> dict[str, object]:
        written: dict[str, object] = {"role": message.role, "content": self._content(message), **message.other_keys}
        if message.reasoning is not None and self.reasoning_key not in (None, IN_A_PART):
            written[str(self.reasoning_key)] = message.reasoning
        if message.calls:
            written["tool_calls"] = [self._call(call) for call in message.calls]
        return written

    def _content(self, message: Message) -> object:
        if message.result is not None and not self.content_as_parts:
            return message.result
        if (parts := message.parts()) != [message.content] or message.images:
            return [{"type": "image"} if part == IMAGE else {"type": "text", "text": part} for part in parts]
        text = message.content if message.result is None else json.dumps(message.result, ensure_ascii=False)
        if self.reasoning_key is None:
            text = message.think_block + text
        if self.reasoning_key == IN_A_PART and message.reasoning:
            reasoning = {"type": "thinking", "thinking": message.reasoning}
            return [reasoning, {"type": "text", "text": text}]
        if message.calls and not text and self.no_content_beside_calls:
            return None
        return [{"type": "text", "text": text}] if self.content_as_parts else text

    def _call(self, call: ToolCall) -> dict[str, object]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        written: dict[str, object] = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return written if call.id is None else {"id": call.id, **written}

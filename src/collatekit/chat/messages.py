"""Reads messages, in OpenAI's or ShareGPT's spelling, into one form."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .refusal import Cause, Refusal, quoted
from .stored import from_json, is_blank, strings_in, without_nulls
from .tools import ToolCall, ToolReader

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

THINK_START, THINK_END = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_READ_KEYS = {"role", "from", "content", "value", "weight", "tool_calls", "function_call", *REASONING_KEYS}
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_THINK_BLOCK = re.compile(rf"\s*{THINK_START}(.*?){THINK_END}\n*", re.DOTALL)


@dataclass
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    result: object = None  # a tool's result, if it is a dict or a list instead of text
    other_keys: dict[str, Any] = field(default_factory=dict)  # such as `name`, which go to the template as they are
    think_block: str = field(default="", compare=False)  # the reasoning with its tags, if the content began so
    is_context: bool = field(default=False, compare=False)  # an assistant message that is not scored
    place: str = field(default="", compare=False)  # where it is in the record, for errors

    def texts(self) -> list[str]:
        """All the text that a template should print for this message."""
        texts = [self.content, self.reasoning or "", *strings_in(self.result)]
        for call in self.calls:
            texts += [call.name, *strings_in(call.arguments)]
        return texts


def read_messages(stored: Any, column: str, tools: ToolReader) -> list[Message]:
    """Reads a list of messages or a single message, either of which may be JSON text."""
    stored = from_json(stored, column)
    if not isinstance(stored, list):
        return [_read_message(stored, column, tools, None)]
    messages: list[Message] = []
    for index, item in enumerate(stored):
        messages.append(_read_message(item, f"{column}[{index}]", tools, messages[-1] if messages else None))
    return messages


def text_message(role: Role, text: object, place: str) -> Message:
    """A message for a column that holds only its content."""
    message = Message(role, place=place)
    _read_content(message, text)
    return message


def as_text(value: object, place: str) -> str:
    """pandas reads a cell such as 42 as a number. A float cannot be turned back, since 42.0 may have been 42."""
    if value is None:
        return ""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    reason = f"The value {quoted(value)} is not text. Store it as a string. With pandas.read_csv, pass dtype=str."
    raise Refusal(Cause.BAD_VALUE, reason, place)


def refuse_media(keys: dict[str, Any], place: str = "") -> None:
    for key in _MEDIA_KEYS:
        if not is_blank(keys.get(key)):
            raise _not_text(f"The key {key!r} holds an image or other media", place)


def _not_text(problem: str, place: str) -> Refusal:
    return Refusal(Cause.NOT_TEXT, f"{problem}, and only text can be tokenized. Use the model's processor.", place)


def _read_message(stored: Any, place: str, tools: ToolReader, previous: Message | None) -> Message:
    if isinstance(stored, str) and stored.lstrip().startswith("{"):
        stored = from_json(stored, place)
    keys = {key: value for key, value in stored.items() if value is not None} if isinstance(stored, dict) else {}
    if "role" not in keys and "from" not in keys:
        reason = f"A message needs 'role' and 'content', or 'from' and 'value', but this one is {quoted(stored)}."
        raise Refusal(Cause.UNKNOWN_FORMAT, reason, place)
    given_role = keys.get("role", keys.get("from"))
    role = str(given_role).strip().lower()
    if role not in _ROLES:
        reason = f"The role {given_role!r} is unknown. Rename it to 'system', 'user', 'assistant' or 'tool'."
        raise Refusal(Cause.UNKNOWN_ROLE, reason, place)
    refuse_media(keys, place)

    message = Message(_ROLES[role], is_context=_is_context(keys.get("weight", 1), place), place=place)
    message.other_keys = {key: without_nulls(value) for key, value in keys.items() if key not in _READ_KEYS}
    if message.role != "assistant" and "content" not in keys and "value" not in keys:
        raise Refusal(Cause.BAD_VALUE, f"The message has no 'content' or 'value'. Its keys are {list(keys)}.", place)
    content = keys.get("content", keys.get("value"))
    if role == "function_call" and not isinstance(content, str):
        message.calls = tools.calls(content, place)
    else:
        _read_content(message, content)

    if role == "function_call" and message.content:
        message.calls, message.content = tools.calls_in_text(message.content, place), ""
    elif not message.calls:
        message.calls = tools.calls(keys.get("tool_calls") or keys.get("function_call"), place)
    if role == "observation" and previous is not None and len(previous.calls) == 1:
        message.other_keys.setdefault("name", previous.calls[0].name)  # ShareGPT has no key for it
    for key in REASONING_KEYS:
        if not is_blank(keys.get(key)):
            _set_reasoning(message, as_text(keys[key], place))
    if message.role != "assistant" and (message.calls or message.reasoning):
        reason = f"Only the assistant can have tool calls or reasoning, but the role is {given_role!r}."
        raise Refusal(Cause.BAD_VALUE, reason, place)
    return message


def _is_context(weight: object, place: str) -> bool:
    if weight not in (0, 1, "0", "1"):
        reason = f"The weight is {quoted(weight)}. Use 1 to score a message, or 0 to keep it as context."
        raise Refusal(Cause.BAD_VALUE, reason, place)
    return weight in (0, "0")


def _read_content(message: Message, content: Any) -> None:
    if message.role == "tool" and not isinstance(content, str) and not _is_list_of_parts(content):
        if isinstance(content, (dict, list)):
            message.result = without_nulls(content)
        else:
            message.content = str(content)
        return
    if isinstance(content, (dict, list)):
        parts = content if isinstance(content, list) else [content]
        content = "".join(_read_part(message, part) for part in parts)
    message.content = as_text(content, message.place)
    if message.role == "assistant" and (block := _THINK_BLOCK.match(message.content)):
        message.think_block, message.content = block[0], message.content[block.end() :]
        _set_reasoning(message, block[1])


def _is_list_of_parts(content: object) -> bool:
    kinds = (*_TEXT_PARTS, *_MEDIA_KEYS, "input_image")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _read_part(message: Message, part: Any) -> str:
    """Returns the part's text, or gives the message its reasoning."""
    if not isinstance(part, dict):
        return as_text(part, message.place)
    kind = part.get("type") or "text"
    if kind in _REASONING_PARTS:
        reasoning = next((part[key] for key in (*REASONING_KEYS, "text", "content") if part.get(key) is not None), None)
        message.reasoning = (message.reasoning or "") + as_text(reasoning, message.place).strip("\n")
        return ""
    if kind not in _TEXT_PARTS:
        raise _not_text(f"The content has a part of type {kind!r}", message.place)
    refuse_media(part, message.place)
    if part.get("text") is None:
        raise Refusal(Cause.BAD_VALUE, f"The part {quoted(part)} has no 'text'.", message.place)
    return as_text(part["text"], message.place)


def _set_reasoning(message: Message, text: str) -> None:
    text = text.strip("\n")
    if message.reasoning and message.reasoning.strip() != text.strip():
        raise Refusal(Cause.BAD_VALUE, "The message has two different reasoning texts. Keep one.", message.place)
    message.reasoning = text

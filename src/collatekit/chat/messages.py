"""Reads messages, in any of the spellings that we know, into one form."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .agent_logs import CALL_PIECE, REASONING_PIECE, as_chat_messages
from .keys import MARKS, UnreadKeys, how_to_ignore, yes_or_no
from .refusal import Cause, Refusal, quoted
from .stored import WrittenNumber, as_list, from_json, is_blank, strings_in, without_nulls
from .tools import ToolCall, ToolReader

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

THINK_START, THINK_END = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MOST_MESSAGES = 20_000
# In a message's content, these stand for an image and for the border between two parts. No real text has them.
IMAGE, _NEXT_PART = "\U0001d0c5\U0001d0c8\U0001d0c6", "\U0001d0c5\U0001d0c9\U0001d0c6"
_BETWEEN_TEXTS = re.compile(f"({IMAGE})|{_NEXT_PART}")

_CALL_ROLES = ("function_call", CALL_PIECE)  # their content is the call
_NAMELESS_RESULT_ROLES = ("observation", "tool_response")
_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", REASONING_PIECE, *_CALL_ROLES),
    "tool": ("tool", "function", "ipython", *_NAMELESS_RESULT_ROLES),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_IMAGE_KEYS = ("image", "images", "image_url")
_MEDIA_KEYS = (*_IMAGE_KEYS, "audio", "audios", "video", "videos")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_CALL_PARTS = ("tool_use", "tool_call")
_THINK_BLOCK = re.compile(rf"\s*{THINK_START}(.*?){THINK_END}\n*", re.DOTALL)
_CLOSED_THINK_BLOCK = re.compile(rf"(.*?){THINK_END}\n*", re.DOTALL)


@dataclass
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    result: object = None  # a tool's result, if it is a dict or a list instead of text
    other_keys: dict[str, Any] = field(default_factory=dict)  # such as `name`, which go to the template as they are
    images: list[Any] = field(default_factory=list)  # one for each IMAGE in the content
    think_block: str = field(default="", compare=False)  # the reasoning with its tags, if the content began so
    is_scored: bool | None = field(default=None, compare=False)  # `None` if the data does not say
    spelling: str = field(default="", compare=False)  # of the role
    place: str = field(default="", compare=False)  # where it is in the record, for errors

    def parts(self) -> list[str]:
        """The texts of the content, and IMAGE for each image."""
        return list(filter(None, _BETWEEN_TEXTS.split(self.content))) or [""]

    def texts(self) -> list[str]:
        """All the text that a template should print for this message."""
        texts = [*(part for part in self.parts() if part != IMAGE), self.reasoning or "", *strings_in(self.result)]
        for call in self.calls:
            texts += [call.name, *strings_in(call.arguments)]
        return texts

    def take_think_block(self, is_opened: bool = False) -> None:
        """If the prompt opens the block, a sampled answer has only the closing tag."""
        if block := (_CLOSED_THINK_BLOCK if is_opened else _THINK_BLOCK).match(self.content):
            self.think_block, self.content = block[0], self.content[block.end() :]
            _set_reasoning(self, block[1])


def read_messages(stored: object, column: str, tools: ToolReader) -> list[Message]:
    """Reads a list of messages or a single message, either of which may be JSON text."""
    stored = from_json(stored, column)
    if isinstance(stored, list) and len(stored) > MOST_MESSAGES:
        reason = f"There are {len(stored):,} messages, and the limit is {MOST_MESSAGES:,}. Split the conversation."
        raise Refusal(Cause.TOO_LARGE, reason, column)
    messages: list[Message] = []
    for index, item in enumerate(stored if isinstance(stored, list) else [stored]):
        place = f"{column}[{index}]" if isinstance(stored, list) else column
        if isinstance(item, str) and item.lstrip().startswith("{"):
            item = from_json(item, place)
        if not isinstance(item, dict):
            raise _no_message(item, place)
        for spelled in as_chat_messages(UnreadKeys(item, tools.ignored, place)):
            _append(messages, _read_message(UnreadKeys(spelled, tools.ignored, place), tools))
    return _with_results_in_order(messages)


def text_message(role: Role, text: object, place: str, tools: ToolReader) -> Message:
    """A message for a column that holds only its content."""
    message = Message(role, place=place)
    message.is_scored = _one_mark(_read_content(message, text, tools), place)
    return message


def as_text(value: object, place: str) -> str:
    """pandas reads a cell such as 42 as a number. A float cannot be turned back, since 42.0 may have been 42."""
    if value is None:
        return ""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if isinstance(value, WrittenNumber):
        return value.text
    fix = "If it is data, write it with json.dumps." if isinstance(value, (dict, list)) else "Store it as a string."
    fix += " With pandas.read_csv, pass dtype=str." * isinstance(value, (float, bool))
    raise Refusal(Cause.BAD_VALUE, f"The value {quoted(value)} is not text. {fix}", place)


def refuse_media(keys: dict[str, object], place: str = "") -> None:
    for key in _MEDIA_KEYS:
        if key in keys and not is_blank(keys[key]):
            raise _not_text(f"The key {key!r} holds", key, place)


def _not_text(subject: str, kind: str, place: str) -> Refusal:
    if "image" in kind:
        fix = "Pass the model's processor in place of its tokenizer, and give the image a part of its own."
        return Refusal(Cause.NOT_TEXT, f"{subject} an image. {fix}", place)
    what = "video" if "video" in kind else "sound" if "audio" in kind else "a file"
    return Refusal(Cause.NOT_TEXT, f"{subject} {what}, but tokenize_chats takes only text and images.", place)


def _no_message(item: object, place: str) -> Refusal:
    reason = f"A message needs 'role' and 'content', or 'from' and 'value', but this one is {quoted(item)}."
    return Refusal(Cause.UNKNOWN_FORMAT, reason, place)


def _read_message(keys: UnreadKeys, tools: ToolReader) -> Message:
    given_role, place = keys.take("role", "from"), keys.place
    if given_role is None:
        raise _no_message(keys, place)
    spelling = str(given_role).strip().lower()
    if spelling not in _ROLES:
        reason = f"The role {given_role!r} is unknown. Rename it to 'system', 'user', 'assistant' or 'tool'."
        raise Refusal(Cause.UNKNOWN_ROLE, reason, place)
    message = Message(_ROLES[spelling], spelling=spelling, place=place)
    beside = keys.take(*_IMAGE_KEYS) if tools.takes_images else None  # as Ollama has them
    refuse_media(keys, place)
    if message.role != "assistant" and "content" not in keys and "value" not in keys:
        reason = f"The message has no 'content' or 'value'. Its other keys are {list(keys)}."
        raise Refusal(Cause.BAD_VALUE, reason, place)

    content, marks = keys.take("content", "value", "refusal"), []
    if spelling in _CALL_ROLES and not isinstance(content, str):
        message.calls = tools.calls(content, place)
    else:
        marks = _read_content(message, content, tools)
        if spelling in _CALL_ROLES and message.content:
            message.calls, message.content = tools.calls(message.content, place), ""
        elif spelling == REASONING_PIECE and message.content:
            message.reasoning, message.content = message.content, ""
    if not is_blank(beside):
        beside = as_list(beside)
        message.content, message.images = IMAGE * len(beside) + message.content, beside + message.images
    # LangChain lists the calls among the parts, and once more here.
    calls = [call for call in tools.calls(keys.take("tool_calls", "function_call"), place) if call not in message.calls]
    message.calls += calls
    own = _take_mark(keys, message.role)
    marks += [None] * len(calls)
    message.is_scored = _one_mark(
        [own, *(own if mark is None else mark for mark in marks)] if own is not None else marks, place
    )
    for key in REASONING_KEYS:
        if key in keys and not is_blank(reasoning := keys.pop(key)):
            _set_reasoning(message, as_text(reasoning, place))
    if message.role != "assistant" and (message.calls or message.reasoning):
        reason = f"Only the assistant can have tool calls or reasoning, but the role is {given_role!r}."
        raise Refusal(Cause.BAD_VALUE, reason, place)
    message.other_keys = without_nulls(keys)
    return message


def _take_mark(keys: UnreadKeys, role: Role) -> bool | None:
    if role == "assistant":
        return keys.take_mark()
    for key in keys.keys() & MARKS:
        if key != "weight" and yes_or_no(keys[key]):  # Data often gives every message a weight of 1.
            reason = f"The key {key!r} asks to score a message of {role!r}, but only the assistant's can be scored."
            raise Refusal(Cause.BAD_VALUE, f"{reason} {how_to_ignore([key])}", keys.place)
    keys.take_mark()
    return None


def _one_mark(marks: list[bool | None], place: str) -> bool | None:
    if False in marks and len(set(marks)) > 1:
        reason = (
            "Only a part of this turn is marked as not to be trained, by 'weight', 'loss', 'train' or a similar key. A "
            "turn is scored as a whole, so give all of its parts and calls the same mark."
        )
        raise Refusal(Cause.BAD_VALUE, reason, place)
    return next((mark for mark in marks if mark is not None), None)


def _read_content(message: Message, content: object, tools: ToolReader) -> list[bool | None]:
    """Returns the mark of each part."""
    marks: list[bool | None] = []
    parts = content if isinstance(content, list) else [content]
    kinds = [part["type"] for part in parts if isinstance(part, dict) and isinstance(part.get("type"), str)]
    if message.role == "tool" and not (parts is content and {*_TEXT_PARTS, *_MEDIA_KEYS, "input_image"} & {*kinds}):
        if isinstance(content, (dict, list)):
            message.result = content if tools.nulls_are_real else without_nulls(content)
        else:
            message.content = str(content)
    elif kinds or content == []:
        for part in parts:
            keys = UnreadKeys(part if isinstance(part, dict) else {"text": part}, tools.ignored, message.place)
            marks.append(_take_mark(keys, message.role))
            _read_part(message, keys, tools)
    else:
        message.content = as_text(content, message.place)
    if message.role == "assistant":
        message.take_think_block()
    return marks


def _read_part(message: Message, keys: UnreadKeys, tools: ToolReader) -> None:
    kind, place = keys.take("type") or "text", message.place
    if kind in _CALL_PARTS:
        message.calls += tools.calls(keys.take("value") if "value" in keys else dict(keys), place)
        if "name" in keys or "function" in keys:
            return
    elif kind in _REASONING_PARTS:
        text = as_text(keys.take(*REASONING_KEYS, "text", "content", "value"), place).strip("\n")
        before = message.reasoning or ""
        message.reasoning = before + "\n\n" * bool(before and kind == "summary_text") + text
    elif kind == "redacted_thinking":  # It is encrypted, so there is no text to lose.
        keys.take("data")
    elif kind in _IMAGE_PARTS and tools.takes_images:
        encoded = keys.take("base64")
        source = {"data": encoded} if encoded else keys.take("image", "image_url", "path", "url", "source", "value")
        message.images.append(keys.take("index") if is_blank(source) else source)
        message.content += IMAGE
        keys.take("detail")  # It tells OpenAI's own models how to scale the image.
    elif re.search("image|audio|video|file|document", str(kind)):
        raise _not_text(f"The content has a part of type {kind!r}, which is", str(kind), place)
    elif kind not in _TEXT_PARTS:
        reason = (
            f"Nothing reads a part of type {kind!r}. Remove it, or write it as text. If it is data, use json.dumps."
        )
        raise Refusal(Cause.UNREAD, reason, place)
    else:
        refuse_media(keys, place)
        if (text := keys.take("text", "value", "content", "refusal")) is None:
            raise Refusal(Cause.BAD_VALUE, f"The part {quoted(keys)} has no 'text'.", place)
        # The templates of processors may trim each part, or print something after it.
        stays_apart = tools.takes_images and message.content and message.role != "assistant"
        message.content += _NEXT_PART * bool(stays_apart) + as_text(text, place)
    keys.refuse_the_rest("part")


def _set_reasoning(message: Message, text: str) -> None:
    text = text.strip("\n")
    if message.reasoning and message.reasoning.strip() != text.strip():
        raise Refusal(Cause.BAD_VALUE, "The message has two different reasoning texts. Keep one.", message.place)
    message.reasoning = text


def _append(messages: list[Message], new: Message) -> None:
    """Logs write the reasoning, the text and each call of one turn as pieces. Those become one message."""
    last = messages[-1] if messages and messages[-1].role == new.role == "assistant" else None
    if last is None or not {last.spelling, new.spelling} & {CALL_PIECE, REASONING_PIECE}:
        messages.append(new)
        return
    marks = [one.is_scored for one in (last, new) if any(one.texts())]
    last.is_scored, last.spelling = _one_mark(marks, new.place), CALL_PIECE
    last.reasoning = "\n\n".join(filter(None, [last.reasoning, new.reasoning])) or None
    last.think_block = "" if new.reasoning else last.think_block
    last.content += new.content
    last.calls += new.calls
    last.images += new.images
    last.other_keys |= new.other_keys


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Many templates print no ids, so only its position says which call a result answers."""
    ordered: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run, calls = list(group), ordered[-1].calls if are_results and ordered else []
        for key, known in (("tool_call_id", [call.id for call in calls]), ("name", [call.name for call in calls])):
            given = [one.other_keys.get(key) for one in run]
            if all(value is not None and known.count(value) == 1 for value in given):
                run = [one for value in known for one in run if one.other_keys[key] == value]
                break
        for result, call in zip(run, calls, strict=True) if len(run) == len(calls) else ():
            if result.spelling in _NAMELESS_RESULT_ROLES:
                result.other_keys.setdefault("name", call.name)
        ordered += run
    return ordered

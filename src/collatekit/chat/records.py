"""Recognizes the format of a record, and reads its prompt and answers."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .messages import Message, as_text, read_messages, refuse_media, text_message
from .refusal import Cause, Refusal, quoted
from .stored import column_key, from_json, is_blank, plain, without_nulls
from .text import common_prefix
from .tools import ToolReader

SIDES = ("chosen", "rejected")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_UNKNOWN_PROMPT_COLUMNS = ("question", "query", "input")
# An answer may itself be JSON, so a message is told by two of its keys.
_JSON_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value|tool_calls)["']\s*:)""", re.DOTALL
)
# pandas reads an empty cell as a gap. Such a column counts as empty text if the record has its partner.
_PARTNERS = {"completion": "prompt", "output": "instruction", "instruction": "input"}


@dataclass
class Chat:
    """A conversation. In a pair, `messages` is the prompt, and `sides` has the chosen and the rejected answer."""

    messages: list[Message]
    sides: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class PlainText:
    """A prompt that gets no template. `answers` has the completion or the two sides, by the name of the column."""

    prompt: str
    answers: dict[str, str]


def read_record(stored: Mapping[str, Any], is_pair: bool, default_tools: object) -> Chat | PlainText:
    # Where two columns differ only in spelling, the exact name counts.
    stored = {column_key(name): item for name, item in stored.items()} | dict(stored)
    record = {name: value for name, item in stored.items() if (value := plain(item)) is not None}
    record = {name: "" for name, partner in _PARTNERS.items() if name in stored and partner in record} | record
    refuse_media(record)
    answer_columns = SIDES if is_pair else ("completion",)
    if is_pair and not all(side in record for side in SIDES):
        reason = f"The data holds pairs, so each record needs 'chosen' and 'rejected'. This one has {list(record)}."
        raise Refusal(Cause.BAD_PAIR, reason)
    if _is_plain_text(record, answer_columns):
        return _read_plain_text(record, answer_columns)

    kwargs = _read_template_kwargs(record.get("chat_template_kwargs"))
    candidates = (record.get("tools"), record.get("functions"), kwargs.pop("tools", None), default_tools)
    tools = ToolReader(next((given for given in candidates if not is_blank(given)), None))
    messages, sides = _read_pair(record, tools) if is_pair else (_read_conversation(record, tools), [])
    return Chat(_with_system(messages, record), sides, tools.tools, kwargs)


def _first_filled(record: dict[str, Any], columns: tuple[str, ...]) -> str | None:
    return next((name for name in columns if not is_blank(record.get(name))), None)


def _holds_messages(value: object) -> bool:
    return _JSON_MESSAGES.match(value) is not None if isinstance(value, str) else isinstance(value, (list, dict))


def _read_template_kwargs(stored: Any) -> dict[str, Any]:
    kwargs = {} if is_blank(stored) else from_json(stored, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise Refusal(Cause.BAD_VALUE, f"The value {quoted(kwargs)} is not a dict.", "chat_template_kwargs")
    return dict(without_nulls(kwargs))


def _with_system(messages: list[Message], record: dict[str, Any]) -> list[Message]:
    if is_blank(record.get("system")):
        return messages
    system = text_message("system", record["system"], "system")
    if not messages or messages[0].role != "system":
        return [system, *messages]
    if messages[0].content != system.content:
        reason = "The column 'system' and the first message hold different system prompts. Keep one."
        raise Refusal(Cause.BAD_VALUE, reason, messages[0].place)
    return messages


def _read_conversation(record: dict[str, Any], tools: ToolReader) -> list[Message]:
    if column := _first_filled(record, CONVERSATION_COLUMNS):
        return read_messages(record[column], column, tools)
    if "prompt" in record and "completion" in record:
        prompt = _read_column(record, "prompt", tools)
        completion = _read_column(record, "completion", tools)
        for message in prompt:
            message.is_context = True
        return prompt + (completion[len(prompt) :] if completion[: len(prompt)] == prompt else completion)
    if "instruction" in record and "output" in record:
        return [*_read_alpaca_prompt(record), text_message("assistant", record["output"], "output")]
    if any(name in record for name in CONVERSATION_COLUMNS):
        raise Refusal(Cause.NO_ANSWER, "The conversation is empty, so it has no assistant turn to score.")
    reason = (
        f"The format is unknown. The record has values for {list(record)}, but it needs 'messages', 'conversations', "
        "'prompt' with 'completion', 'chosen' with 'rejected', or 'instruction' with 'output'. Rename its columns."
    )
    raise Refusal(Cause.UNKNOWN_FORMAT, reason)


def _read_column(record: dict[str, Any], column: str, tools: ToolReader) -> list[Message]:
    """Where another column holds messages, plain text is one message."""
    if _holds_messages(record[column]):
        return read_messages(record[column], column, tools)
    return [text_message("user" if column == "prompt" else "assistant", record[column], column)]


def _read_alpaca_prompt(record: dict[str, Any]) -> list[Message]:
    messages = []
    history = [] if is_blank(record.get("history")) else from_json(record["history"], "history") or []
    for index, exchange in enumerate(history if isinstance(history, list) else [history]):
        place = f"history[{index}]"
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise Refusal(Cause.BAD_VALUE, f"The entry {quoted(exchange)} is not a [question, answer] pair.", place)
        messages += [text_message("user", exchange[0], place), text_message("assistant", exchange[1], place)]
    texts = [as_text(record.get(name), name) for name in ("instruction", "input")]
    return [*messages, text_message("user", "\n".join(text for text in texts if text.strip()), "instruction")]


def _read_pair(record: dict[str, Any], tools: ToolReader) -> tuple[list[Message], list[Message]]:
    chosen, rejected = (_read_column(record, side, tools) for side in SIDES)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    repeated = chosen[:shared]
    for side, messages in zip(SIDES, (chosen[shared:], rejected[shared:]), strict=True):
        if [message.role for message in messages] != ["assistant"]:
            reason = (
                "Each side of a pair must be one assistant message after the prompt that both sides share, but this "
                f"side has the roles {[message.role for message in messages]} there."
            )
            raise Refusal(Cause.BAD_PAIR, reason, side)

    given = _read_pair_prompt(record, tools)
    if repeated and repeated[0].role != "assistant" and any(message.role != "system" for message in given):
        # The sides are whole conversations, and the other column is a copy or a summary of them.
        has_own_system = given[0].role == "system" and repeated[0].role != "system"
        ends_where_sides_begin = given[-1].role == "assistant" and repeated[0] not in given
        given = given if ends_where_sides_begin else given[:1] if has_own_system else []
    elif repeated[: len(given)] == given:
        given = []
    if not given and not repeated:
        raise _no_prompt()
    return given + repeated, [chosen[-1], rejected[-1]]


def _read_pair_prompt(record: dict[str, Any], tools: ToolReader) -> list[Message]:
    column = _first_filled(record, CONVERSATION_COLUMNS)
    conversation = read_messages(record[column], column, tools) if column else []
    if conversation and conversation[-1].role != "assistant":
        return conversation
    if not is_blank(record.get("prompt")):
        return _read_column(record, "prompt", tools)
    return _read_alpaca_prompt(record) if "instruction" in record else conversation


def _no_prompt() -> Refusal:
    return Refusal(Cause.BAD_PAIR, "The pair has no prompt. Put it in a column named 'prompt'.")


def _is_plain_text(record: dict[str, Any], answer_columns: tuple[str, ...]) -> bool:
    if _first_filled(record, CONVERSATION_COLUMNS) or not all(name in record for name in answer_columns):
        return False
    if "prompt" not in record and (answer_columns != SIDES or "instruction" in record):
        return False
    return not any(_holds_messages(record.get(name)) for name in ("prompt", *answer_columns))


def _read_plain_text(record: dict[str, Any], answer_columns: tuple[str, ...]) -> PlainText:
    if column := _first_filled(record, ("system", "tools")):
        reason = "Plain text gets no template, so this column would be dropped. Give the prompt as a list of messages."
        raise Refusal(Cause.DROPPED, reason, column)
    answers = {name: as_text(record[name], name) for name in answer_columns}
    prompt = as_text(record.get("prompt"), "prompt")
    if answer_columns != SIDES:
        return PlainText(prompt, answers)

    shared = common_prefix(list(answers.values()))
    if not prompt:
        if _first_filled(record, _UNKNOWN_PROMPT_COLUMNS) or not (prompt := _whole_words(shared)):
            raise _no_prompt()
    elif not shared.startswith(prompt) or any(_splits_a_word(text, len(prompt)) for text in answers.values()):
        return PlainText(prompt, answers)
    return PlainText(prompt, {name: text[len(prompt) :] for name, text in answers.items()})


def _whole_words(text: str) -> str:
    """The text without its last word, which may be cut. The space stays with that word, as it does in tokens."""
    last_space = max(text.rfind(" "), text.rfind("\n"))
    if last_space < 0:  # a language without spaces, or a part of one word
        return text.rstrip(string.ascii_letters + string.digits)
    return text[:last_space].rstrip()


def _splits_a_word(text: str, position: int) -> bool:
    around = text[position - 1 : position + 1]
    return around.isascii() and around.isalnum()

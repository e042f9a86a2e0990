"""Recognizes the format of a record, and reads its prompt and answers."""

import re
import string
from dataclasses import dataclass, field

from .columns import CONVERSATION_COLUMNS, SIDES, by_usual_names, column_of_tools, refuse_unread, refuse_unwanted
from .image_parts import place_images, refuse_unread_images, take_image_column
from .messages import Message, as_text, read_messages, refuse_media, text_message
from .options import Options
from .refusal import Cause, Refusal, quoted
from .stored import FileRecord, Record, as_list, column_key, from_json, is_blank, plain, without_nulls
from .text import common_prefix
from .tools import ToolReader

MOST_CHARACTERS = 50_000_000
_FIRST_COLUMNS = (*CONVERSATION_COLUMNS, "prompt", "instruction", "output", "chosen")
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
    tools: list[object] = field(default_factory=list)
    template_kwargs: dict[str, object] = field(default_factory=dict)


@dataclass
class PlainText:
    """A prompt that gets no template. `answers` has the completion or the two sides, by the name of the column."""

    prompt: str
    answers: dict[str, str]


def read_record(stored: Record, options: Options) -> Chat | PlainText:
    """Each column is taken out of `record` when it is read, so that the rest can be checked."""
    if isinstance(stored, FileRecord) and stored.problem:
        raise stored.problem
    is_pair, ignored = options.pairs, set(map(column_key, options.ignore_keys))
    named = by_usual_names({name: plain(item) for name, item in stored.items() if column_key(name) not in ignored})
    record = {name: value for name, value in named.items() if value is not None and name not in ignored}
    record = {name: "" for name, partner in _PARTNERS.items() if name in named and partner in record} | record
    if {"query", "response"} <= record.keys() and not _first_filled(record, _FIRST_COLUMNS):  # as ms-swift has them
        names = {"query": "instruction", "response": "chosen" if is_pair else "output", "rejected_response": "rejected"}
        record |= {new: record.pop(old) for old, new in names.items() if old in record}
    images = [] if options.processor is None else take_image_column(record)
    refuse_media(record)
    refuse_unwanted(record)
    if is_pair:
        _check_sides(record)
    answer_columns = SIDES if is_pair else ("completion",)
    if _is_plain_text(record, answer_columns):
        if images:
            reason = (
                "Plain text gets no template, so it has no place for images. Give the prompt as a list of messages."
            )
            raise Refusal(Cause.DROPPED, reason, "images")
        text = _read_plain_text(record, answer_columns)
        refuse_unread(record, [text.prompt, *text.answers.values()], [], lacks_answer=False)
        return text

    kwargs = _read_template_kwargs(record.pop("chat_template_kwargs", None))
    column = column_of_tools(record)
    candidates = (record.pop(column) if column else None, kwargs.pop("tools", None), options.tools)
    given = next((one for one in candidates if not is_blank(one)), None)
    tools = ToolReader(given, column or "tools", options.ignore_keys, isinstance(stored, FileRecord))
    tools.takes_images = options.processor is not None
    messages, sides = _read_pair(record, tools) if is_pair else (_read_conversation(record, tools), [])
    messages = _with_system(messages, record, tools)
    if tools.takes_images:
        place_images(messages + sides, images, options.image_folders)
        if not any(message.images for message in messages):
            refuse_unread_images(record)
    texts = [text for message in messages + sides for text in message.texts()]
    if (size := sum(map(len, texts))) > MOST_CHARACTERS:
        reason = f"The messages have {size:,} characters, and the limit is {MOST_CHARACTERS:,}. Split the conversation."
        raise Refusal(Cause.TOO_LARGE, reason)
    lacks_answer = not is_pair and bool(messages) and messages[-1].role != "assistant"
    refuse_unread(record, texts, tools.tools, lacks_answer)
    return Chat(messages, sides, tools.tools, kwargs)


def _check_sides(record: dict[str, object]) -> None:
    """ms-swift has no column for the chosen side, which ends the conversation."""
    column = _first_filled(record, CONVERSATION_COLUMNS)
    if column and "chosen" not in record and isinstance(messages := from_json(record[column], column), list):
        if "rejected_response" in record:
            record |= {column: messages[:-1], "chosen": messages[-1:], "rejected": record.pop("rejected_response")}
        elif "rejected" in record:
            record["chosen"] = record.pop(column)
    if not all(side in record for side in SIDES):
        reason = f"The data holds pairs, so each record needs 'chosen' and 'rejected'. This one has {list(record)}."
        raise Refusal(Cause.BAD_PAIR, reason)


def _first_filled(record: dict[str, object], columns: tuple[str, ...]) -> str | None:
    return next((name for name in columns if not is_blank(record.get(name))), None)


def _holds_messages(value: object) -> bool:
    return _JSON_MESSAGES.match(value) is not None if isinstance(value, str) else isinstance(value, (list, dict))


def _read_template_kwargs(stored: object) -> dict[str, object]:
    kwargs = {} if is_blank(stored) else from_json(stored, "chat_template_kwargs") or {}
    if not isinstance(kwargs, dict):
        raise Refusal(Cause.BAD_VALUE, f"The value {quoted(kwargs)} is not a dict.", "chat_template_kwargs")
    return dict(without_nulls(kwargs))


def _with_system(messages: list[Message], record: dict[str, object], tools: ToolReader) -> list[Message]:
    if is_blank(record.get("system")):
        return messages
    system = text_message("system", record.pop("system"), "system", tools)
    if not messages or messages[0].role != "system":
        return [system, *messages]
    if messages[0].content != system.content:
        reason = "The column 'system' and the first message hold different system prompts. Keep one."
        raise Refusal(Cause.BAD_VALUE, reason, messages[0].place)
    return messages


def _read_conversation(record: dict[str, object], tools: ToolReader) -> list[Message]:
    if column := _first_filled(record, CONVERSATION_COLUMNS):
        return read_messages(record.pop(column), column, tools)
    is_response = any(isinstance(record.get(name), list) for name in ("input", "output")) and not record.get(
        "instruction"
    )
    columns = ("input", "output") if is_response and "prompt" not in record else ("prompt", "completion")
    if all(name in record for name in columns):
        prompt, completion = (_read_column(record, name, tools) for name in columns)
        for message in prompt:
            message.is_scored = False
        return prompt + (completion[len(prompt) :] if completion[: len(prompt)] == prompt else completion)
    if "instruction" in record and "output" in record:
        return [*_read_alpaca_prompt(record, tools), text_message("assistant", record.pop("output"), "output", tools)]
    if any(name in record for name in CONVERSATION_COLUMNS):
        raise Refusal(Cause.NO_ANSWER, "The conversation is empty, so it has no assistant turn to score.")
    reason = (
        f"The format is unknown. The record has values for {list(record)}, but it needs 'messages', 'conversations', "
        "'prompt' with 'completion', 'chosen' with 'rejected', or 'instruction' with 'output'. Rename its columns."
    )
    raise Refusal(Cause.UNKNOWN_FORMAT, reason)


def _read_column(record: dict[str, object], column: str, tools: ToolReader) -> list[Message]:
    """Where another column holds messages, plain text is one message."""
    if _holds_messages(value := record.pop(column)):
        return read_messages(value, column, tools)
    return [text_message("user" if column in ("prompt", "input") else "assistant", value, column, tools)]


def _read_alpaca_prompt(record: dict[str, object], tools: ToolReader) -> list[Message]:
    messages = []
    history = [] if is_blank(record.get("history")) else from_json(record.pop("history"), "history") or []
    for index, exchange in enumerate(as_list(history)):
        place = f"history[{index}]"
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise Refusal(Cause.BAD_VALUE, f"The entry {quoted(exchange)} is not a [question, answer] pair.", place)
        messages += [
            text_message("user", exchange[0], place, tools),
            text_message("assistant", exchange[1], place, tools),
        ]
    texts = [as_text(record.pop(name, None), name) for name in ("instruction", "input")]
    return [*messages, text_message("user", "\n".join(text for text in texts if text.strip()), "instruction", tools)]


def _read_pair(record: dict[str, object], tools: ToolReader) -> tuple[list[Message], list[Message]]:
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
        if messages[0].is_scored is False:
            reason = "The answer is marked as not to be trained, but both sides of a pair are scored. Remove the mark."
            raise Refusal(Cause.BAD_PAIR, reason, messages[0].place)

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


def _read_pair_prompt(record: dict[str, object], tools: ToolReader) -> list[Message]:
    column = _first_filled(record, CONVERSATION_COLUMNS)
    conversation = read_messages(record.pop(column), column, tools) if column else []
    if conversation and conversation[-1].role != "assistant":
        return conversation
    if not is_blank(record.get("prompt")):
        return _read_column(record, "prompt", tools)
    return _read_alpaca_prompt(record, tools) if "instruction" in record else conversation


def _no_prompt() -> Refusal:
    return Refusal(Cause.BAD_PAIR, "The pair has no prompt. Put it in a column named 'prompt'.")


def _is_plain_text(record: dict[str, object], answer_columns: tuple[str, ...]) -> bool:
    if _first_filled(record, CONVERSATION_COLUMNS) or not all(name in record for name in answer_columns):
        return False
    if "prompt" not in record and (answer_columns != SIDES or "instruction" in record):
        return False
    return not any(_holds_messages(record.get(name)) for name in ("prompt", *answer_columns))


def _read_plain_text(record: dict[str, object], answer_columns: tuple[str, ...]) -> PlainText:
    if column := _first_filled(record, ("system",)) or column_of_tools(record):
        reason = "Plain text gets no template, so this column would be dropped. Give the prompt as a list of messages."
        raise Refusal(Cause.DROPPED, reason, column)
    answers = {name: as_text(record.pop(name), name) for name in answer_columns}
    prompt = as_text(record.pop("prompt", None), "prompt")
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

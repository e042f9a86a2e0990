"""Knows the names of columns, and refuses a column that belongs in the conversation but was not read."""

import json
import re
from collections.abc import Iterator

from .keys import MARKS, how_to_ignore, yes_or_no
from .refusal import Cause, Refusal, quoted
from .stored import as_list, column_key, is_blank, strings_in
from .tools import SCHEMA_KEYS

SIDES = ("chosen", "rejected")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
# The spellings of the Responses API, of ms-swift and of LlamaFactory.
_OTHER_SPELLINGS = {
    **dict.fromkeys(
        ("system_prompt", "systemprompt", "system_message", "system_instruction", "instructions"), "system"
    ),
    "functions": "tools",
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
}
_FORMAT_COLUMNS = {*SIDES, *CONVERSATION_COLUMNS, "prompt", "completion", "instruction", "input", "output", "history"}
_BELONGS_IN_THE_PROMPT = re.compile(
    r"((user|sys|system|chat|conversation|retrieved|input|additional|extra)_)?"
    r"(prompt|instruction|input|question|query|context|passage|document|background|history|preamble|system)s?"
    r"|(system|user)_(message|msg)|systemprompt|choices|options|messages|conversations?"
)
_ANSWER_COLUMNS = ("completion", "output", "response", "answer")
_SCHEMA_AS_TEXT = re.compile(r"""\s*[\[{](?=.*["']name["'])(?=.*["'](description|properties)["'])""", re.DOTALL)


def by_usual_names(stored: dict[str, object]) -> dict[str, object]:
    """Where two filled columns differ only in spelling, the usual one counts, and the other is left to be checked."""
    record = dict(stored)
    for name, value in stored.items():
        key = _OTHER_SPELLINGS.get(column_key(name), column_key(name))
        if key != name and is_blank(record.get(key)):
            record[key] = record.pop(name) if value is not None else record.get(key)
    return record


def is_side(name: object) -> bool:
    return _OTHER_SPELLINGS.get(column_key(name), column_key(name)) in (*SIDES, "rejected_response")


def column_of_tools(record: dict[str, object]) -> str | None:
    """The column that holds the schemas of tools, whatever its name."""
    if not is_blank(record.get("tools")):
        return "tools"
    others = (name for name in record if name not in _FORMAT_COLUMNS and name != "system")
    return next((name for name in others if any(_tools_in(record[name]))), None)


def _tools_in(value: object) -> Iterator[str]:
    """The names of the tools that a value describes, at any depth."""
    if isinstance(value, str) and _SCHEMA_AS_TEXT.match(value):
        try:
            yield from _tools_in(json.loads(value, strict=False))
        except ValueError:  # as Python prints it
            yield from re.findall(r"'name': '(\w+)'", value) if "'parameters'" in value else ()
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        schema = next((value[key] for key in SCHEMA_KEYS if value.get(key) is not None), None)
        is_described = value.get("description") or (isinstance(schema, dict) and "properties" in schema)
        yield from [value["name"]] if schema is not None and is_described else ()
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tools_in(item)


def refuse_unwanted(record: dict[str, object]) -> None:
    for name in ("label", "kto_tag", *MARKS):
        is_a_class = name == "label" and str(record.get(name)).strip().lower() != "false"
        if name in record and yes_or_no(record[name]) is False and not is_a_class:
            reason = (
                f"The value is {record[name]!r}, so this answer is not to be learned, but it would be scored. Filter "
                f"such records out. {how_to_ignore([name])}"
            )
            raise Refusal(Cause.UNWANTED, reason, name)


def refuse_unread(rest: dict[str, object], texts: list[str], tools: list[object], lacks_answer: bool) -> None:
    """`rest` has the columns that were not read. One that only repeats the conversation's `texts` is harmless."""
    for name, value in rest.items():
        key = column_key(name)
        if (found := set(_tools_in(value))) and not found <= set(_tools_in(tools)):
            problem = "The column holds tools that would not reach the prompt. Put all tools into a column 'tools'."
        elif _BELONGS_IN_THE_PROMPT.fullmatch(key) or (lacks_answer and key in _ANSWER_COLUMNS):
            known = _squeezed("".join(texts))
            lost = next((text for text in _texts_in(value) if _squeezed(text) not in known), None)
            if lost is None:
                continue
            problem = f"The text {quoted(lost)} would not reach the conversation. Put it into a message or the prompt."
        else:
            continue
        raise Refusal(Cause.UNREAD, f"{problem} {how_to_ignore([name])}", name)


def _texts_in(value: object) -> Iterator[str]:
    """Of a column of messages, only the content."""
    if isinstance(value, str) and value.strip() in ("[]", "{}", "null"):
        return
    for item in as_list(value):
        if isinstance(item, dict) and ("role" in item or "from" in item):
            item = [item.get("content"), item.get("value")]
        yield from strings_in(item)


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())

"""Keeps text as text where it spells a control token, so that a message can never open or end a turn.

A joint goes into each such spelling before the template sees it. The tokenizer then finds no token there, and a copy
of it takes the joints out again before it tokenizes the text.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from .messages import Message
from .refusal import Cause, Refusal
from .template import ChatTokenizer

JOINT = "\U0001d0c5\U0001d0c7\U0001d0c6"  # No real text has these three, and templates print them as they are.
_JOINTS = (JOINT, json.dumps(JOINT)[1:-1])


def has_joint(text: str) -> bool:
    return _JOINTS[0] in text or _JOINTS[1] in text


def with_joints(value: Any, tokens: re.Pattern[str]) -> Any:
    """A copy of the text, or of the dicts and lists that hold text, in which none of the tokens is spelled."""
    if isinstance(value, dict):
        return {with_joints(key, tokens): with_joints(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [with_joints(item, tokens) for item in value]
    while isinstance(value, str) and (found := tokens.search(value)):  # A token may hold another one.
        if len(found[0]) == 1:
            raise cannot_stay_text(found[0])
        value = tokens.sub(lambda token: token[0][0] + JOINT + token[0][1:], value)
    return value


def message_with_joints(message: Message, tokens: re.Pattern[str], in_answers: re.Pattern[str]) -> Message:
    """An answer may spell the tags of reasoning and of calls, so only the tokens `in_answers` count in its text."""
    in_text = in_answers if message.role == "assistant" else tokens
    texts = {name: with_joints(getattr(message, name), in_text) for name in ("content", "reasoning", "think_block")}
    data = {name: with_joints(getattr(message, name), tokens) for name in ("result", "other_keys")}
    calls = [replace(call, **with_joints(vars(call), tokens)) for call in message.calls]
    return replace(message, **texts, **data, calls=calls)


def joint_remover(tokenizer: ChatTokenizer, tokens: Collection[str]) -> Callable[[str], list[int]]:
    """Tokenizes a text as the tokenizer does, but takes out the joints once it has looked for the tokens."""
    backend = tokenizer.backend_tokenizer  # type: ignore[attr-defined]
    settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    removers = [{"type": "Replace", "pattern": {"String": joint}, "content": ""} for joint in _JOINTS]
    settings["normalizer"] = {"type": "Sequence", "normalizers": [*removers, *filter(None, [settings["normalizer"]])]}
    for added in settings["added_tokens"]:
        added["normalized"] &= added["content"] not in tokens
    copy = type(backend).from_str(json.dumps(settings))
    return lambda text: list(copy.encode(text, add_special_tokens=False).ids)


def cannot_stay_text(token: str) -> Refusal:
    reason = (
        f"The text spells the control token {token!r}, and this tokenizer cannot write that as ordinary text. Remove "
        "it or, if you mean the token, pass allow_control_tokens=True."
    )
    return Refusal(Cause.TOKENIZER, reason)

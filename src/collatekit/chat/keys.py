"""Accounts for each key of a message, a part or a call: it is read, it is known to be harmless, or it is refused."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .refusal import Cause, Refusal, quoted
from .stored import is_blank

MARKS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight")
_YES_OR_NO = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_HARMLESS = re.compile(
    r"(.*_)?(id|uuid|index|signature)|.*[a-z]Id|name|object|model|provider|lang|language|status|phase|caller"
    r"|(.*_)?(timestamp|time|date)|created|.*_at|.*[a-z]At|(latency|duration)(_\w+)?"
    r"|usage|(num|n|input|output|prompt|completion|total)_tokens|token_count|cost|logprobs|(.*_)?metadata"
    r"|(finish|stop)_reason|stop_sequence|cache_control|annotations|citations|encrypted_content|parsed(_arguments)?"
)


class UnreadKeys(dict[str, Any]):
    """The keys that have not been read yet."""

    def __init__(self, stored: Mapping[str, object], ignored: Collection[str], place: str) -> None:
        super().__init__((key, value) for key, value in stored.items() if value is not None and key not in ignored)
        self.place = place

    def take(self, *spellings: str) -> Any:
        """The value under one of the spellings. A second spelling that holds something else stays unread."""
        present = [key for key in spellings if key in self]
        value = next((self[key] for key in present if not is_blank(self[key])), self[present[0]] if present else None)
        for key in present:
            if self[key] == value or is_blank(self[key]):
                del self[key]
        return value

    def take_mark(self) -> bool | None:
        """Whether the data asks to score this, or `None` if it does not say."""
        given = {key: value for key in MARKS if key in self and not is_blank(value := self.pop(key))}
        marks = set(map(yes_or_no, given.values()))
        if None in marks or len(marks) > 1:
            listed = " and the ".join(f"{key} is {quoted(value)}" for key, value in given.items())
            reason = f"The {listed}. Use 1 to score a message, or 0 to keep it as context. {how_to_ignore(given)}"
            raise Refusal(Cause.BAD_VALUE, reason, self.place)
        return marks.pop() if marks else None

    def refuse_the_rest(self, owner: str) -> None:
        if unknown := unknown_keys(self):
            raise unread(owner, unknown[0], self[unknown[0]], self.place)


def yes_or_no(value: object) -> bool | None:
    return _YES_OR_NO.get(str(value).strip().lower())


def unknown_keys(keys: Mapping[str, object]) -> list[str]:
    return [key for key, value in keys.items() if not is_blank(value) and not _HARMLESS.fullmatch(str(key))]


def unread(owner: str, key: str, value: object, place: str) -> Refusal:
    fix = "Put it under 'arguments'." if owner == "call" else "Put its text into the content, or a mark into 'weight'."
    reason = f"Nothing reads the key {key!r} of this {owner}, so {quoted(value)} would be lost. {fix}"
    return Refusal(Cause.UNREAD, f"{reason} {how_to_ignore([key])}", place)


def how_to_ignore(keys: Iterable[str]) -> str:
    return f"If it does not matter, pass ignore_keys={list(keys)}."

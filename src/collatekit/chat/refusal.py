"""The error for one record that cannot be tokenized as promised."""

from enum import StrEnum


class Cause(StrEnum):
    """What `on_error="skip"` counts records by."""

    UNKNOWN_FORMAT = "unknown format"
    UNKNOWN_ROLE = "unknown role"
    BAD_VALUE = "bad value"
    UNREAD = "unread key or column"
    UNWANTED = "marked as not to be learned"
    TOO_LARGE = "too large"
    NOT_TEXT = "image or other media"
    BAD_IMAGE = "bad or missing image"
    NO_ANSWER = "no assistant turn"
    EMPTY_ANSWER = "empty answer"
    BAD_PAIR = "bad pair"
    TEMPLATE_RAISES = "the template raises an error"
    DROPPED = "the template drops input"
    NOT_CONTINUED = "the answer does not continue the prompt"
    NO_STOP = "no stop token"
    EARLY_STOP = "stop token inside the answer"
    TOKENIZER = "the tokenizer cannot encode it"


class Refusal(ValueError):
    """`place` names the message or the column, as in `messages[3]`. It is empty for the record as a whole."""

    def __init__(self, cause: Cause, reason: str, place: str = "") -> None:
        super().__init__(cause, reason, place)
        self.cause, self.reason, self.place = cause, reason, place

    def at(self, place: str) -> "Refusal":
        self.place = self.place or place
        return self

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}" if self.place else self.reason

    def for_record(self, number: int, line: int | None = None) -> str:
        where = f"Record {number}" if line is None else f"Record {number} in line {line}"
        return f"{where}{', ' if self.place else ': '}{self}"


def quoted(value: object, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."

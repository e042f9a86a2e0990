"""The error for one record that cannot be tokenized as promised, and the warning for those that were skipped."""

from enum import StrEnum

from ..errors import warn

Skip = tuple[int, str, str]  # the number of a record that was left out, the cause, and the whole error
_NUMBERS_SHOWN = 5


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


def warn_of_skips(skips: list[Skip], total: int) -> None:
    """One warning for a whole call, with the first error of each cause."""
    lines = [f"tokenize_chats skipped {len(skips)} of {total} records:"]
    for cause in dict.fromkeys(cause for _, cause, _ in skips):
        numbers, _, errors = zip(*(skip for skip in skips if skip[1] == cause), strict=True)
        shown = ", ".join(map(str, numbers[:_NUMBERS_SHOWN])) + ", ..." * (len(numbers) > _NUMBERS_SHOWN)
        lines.append(f"- {cause}: {len(numbers)} (record{'s' * (len(numbers) > 1)} {shown}). {errors[0]}")
    if skips:
        warn("\n".join(lines))


def quoted(value: object, length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= length else f"{text[:length]}..."

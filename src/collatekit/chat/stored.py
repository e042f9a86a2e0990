"""Undoes what Arrow, pandas and CSV files do to nested values."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .refusal import Cause, Refusal, quoted

Record = Mapping[str, object]  # one conversation or pair, with its columns as they are stored


class WrittenNumber(float):
    """A number of a JSON file that remembers its spelling, in case it is the text of a message."""

    def __init__(self, text: str) -> None:
        self.text = text


class FileRecord(dict[str, object]):
    """A record as a file has it, so that no `None` in it comes from Arrow."""

    def __init__(self, columns: dict[str, object], line: int, problem: Refusal | None = None) -> None:
        super().__init__(columns)
        self.line, self.problem = line, problem


def plain(value: object) -> object:
    """A copy that is made of dicts, lists and Python's scalars, with `None` for each kind of gap."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if hasattr(value, "model_dump"):  # a message from OpenAI's client
        return plain(value.model_dump())
    is_gap = (isinstance(value, float) and value != value) or value is getattr(sys.modules.get("pandas"), "NA", None)
    return None if is_gap else value


def column_key(name: object) -> str:
    """Spreadsheets give headers capitals, spaces and a byte order mark. A missed "System" would be lost silently."""
    return str(name).strip(" \ufeff").lower()


def is_blank(value: object) -> bool:
    """Whether a plain value is absent. An empty cell of a CSV file is an empty string."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def as_list(value: object) -> list[object]:
    """Where a list is expected, a single item may stand by itself."""
    return value if isinstance(value, list) else [] if value is None else [value]


def from_json(value: object, place: str) -> Any:
    """Parses a value that is stored as JSON text, and returns any other as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except ValueError as error:
        reason = f"The text {quoted(value)} is not valid JSON ({error}). Write lists and dicts with json.dumps."
        raise Refusal(Cause.BAD_VALUE, reason, place) from None


def without_nulls(value: object) -> Any:
    """Leaves out the keys whose value is `None`, at any depth. Arrow adds no items to lists, so those stay."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def check_json(value: object, place: str) -> None:
    try:
        json.dumps(value)
    except TypeError as error:
        reason = (
            f"A value is not JSON data ({error}). Arrow reads text that looks like a date as a timestamp. "
            "Store arguments and tools as JSON text to keep them as they are."
        )
        raise Refusal(Cause.BAD_VALUE, reason, place) from None


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)

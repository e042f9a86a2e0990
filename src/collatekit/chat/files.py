"""Reads the records of JSON Lines, JSON and CSV files, with each value as it was written.

Arrow and pandas guess types, and so turn `02134` into 2134. A record therefore stays text until it is tokenized.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from .columns import CONVERSATION_COLUMNS, by_usual_names
from .refusal import Cause, Refusal, quoted
from .stored import FileRecord, WrittenNumber

_DELIMITERS = ",;\t|"
_HEADERS = (*CONVERSATION_COLUMNS, "completion", "chosen", "output", "response")  # Each format has one of these.
_MOST_TITLE_LINES = 20
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


class Entry(NamedTuple):
    """One record as JSON text, or the reason why its line is no record."""

    line: int
    text: str
    problem: str = ""

    def record(self) -> FileRecord:
        problem = self.problem
        try:
            value = _DECODER.decode(self.text)
        except json.JSONDecodeError as error:
            fix = "Write one record in each line, or end the file's name in .json."
            problem = problem or f"The line is not valid JSON ({error.msg}: column {error.colno}). {fix}"
        else:
            if isinstance(value, dict):
                return FileRecord(value, self.line)
            problem = f'A record must be a JSON object, as in {{"messages": [...]}}, but this is {quoted(value)}.'
        return FileRecord({}, self.line, Refusal(Cause.UNKNOWN_FORMAT, problem))


def entries_of(path: Path) -> Iterator[Entry]:
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _csv, ".tsv": _csv}
    if path.suffix.lower() not in readers:
        raise ValueError(
            f"The data is {str(path)!r:.80}, but the name of a file must end in one of {list(readers)}. Load any other "
            "data first, and pass a list of records or a dataset."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            entries = readers[path.suffix.lower()](file)
            if (first := next(entries, None)) is None:
                raise ValueError(f"The file {path} holds no records.")
            yield first
            yield from entries
    except UnicodeDecodeError:
        with path.open("rb") as binary:
            line = next(at for at, raw in enumerate(binary, 1) if raw.decode(errors="ignore").encode() != raw)
        raise ValueError(f"{path}, line {line}: The text is not UTF-8. Save the file as UTF-8.") from None


def _error(file: TextIO, line: int, reason: str) -> ValueError:
    return ValueError(f"{file.name}, line {line}: {reason}")


def _json_lines(file: TextIO) -> Iterator[Entry]:
    # Files that were joined have a byte order mark in the middle.
    return (Entry(line, text) for line, raw in enumerate(file, 1) if (text := raw.lstrip("\ufeff").rstrip()))


def _json(file: TextIO) -> Iterator[Entry]:
    """A list of records, or one record after another. Only a few of them are in memory at a time."""
    text = file.read(1 << 20)
    opening = re.match(r"\s*\[", text)
    start = opening.end() if opening else 0
    line, is_open = 1 + text.count("\n", 0, start), bool(opening)
    while True:
        first = _BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, first), first
        if is_open and text.startswith("]", start):
            start, is_open = start + 1, False
            continue
        try:
            _, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if more := file.read(max(len(text) - start, 1 << 20)):
                text, start = text[start:] + more, 0
                continue
            if start == len(text) and not is_open:
                return
            reason = "The file ends before its list does" if start == len(text) else error.msg.removesuffix(" at")
            raise _error(
                file, line + text.count("\n", start, error.pos), f"This is not valid JSON. {reason}."
            ) from None
        yield Entry(line, text[start:end])
        line, start = line + text.count("\n", start, end), end


def _csv(file: TextIO) -> Iterator[Entry]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield from _csv_entries(file)
    finally:
        csv.field_size_limit(limit)


def _csv_entries(file: TextIO) -> Iterator[Entry]:
    header_line, delimiter, cells = _header(file)
    names = [cell.strip(' "') for cell in cells]
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])  # as in a file that was typed
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise _error(file, header_line, f"The column {repeated[0]!r} is there twice. Rename one.")
    reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True), header_line + 1
    try:
        for cells in reader:
            if not "".join(cells).strip() or cells == names:
                pass
            elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                advice = f"Put a cell between double quotes if it holds {delimiter!r} or a line break."
                yield Entry(line, "", f"The row has {len(cells)} cells, but the header has {len(names)}. {advice}")
            else:
                yield Entry(line, json.dumps(dict(zip(names, cells, strict=False))))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        reason = f"This is not valid CSV ({error}). Close each quoted cell, and write a double quote inside it twice."
        raise _error(file, line, reason) from None


def _header(file: TextIO) -> tuple[int, str, list[str]]:
    """The first line that names a column of one of our formats. That also shows what stands between the cells."""
    seen: list[str] = []
    for line, text in enumerate(itertools.islice(file, _MOST_TITLE_LINES), 1):
        seen += [text.strip()] * bool(text.strip())
        for delimiter in _DELIMITERS:
            (names,) = csv.reader([text], delimiter=delimiter)
            if by_usual_names({name.strip(' "'): "" for name in names}).keys() & _HEADERS:
                return line, delimiter, names
    reason = (
        f"The file starts with {quoted(''.join(seen[:1]), 100)}, but it needs a header with 'messages', "
        "'conversations', 'prompt' and 'completion', 'chosen' and 'rejected', or 'instruction' and 'output'. Add one, "
        "or rename the columns."
    )
    raise _error(file, 1, reason)

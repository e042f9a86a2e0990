"""Turns records into rows, and skips or reports the bad ones."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..rows.conventions import IGNORED_LABEL
from .drafts import Draft, DraftWriter
from .encoder import Encoder
from .notes import Note, Notes
from .options import Options
from .refusal import Cause, Refusal
from .stored import FileRecord
from .trl_pairs import TRL_COLUMNS

Row: TypeAlias = dict[str, Any]

CHAT_COLUMNS = ("input_ids", "labels")
PAIR_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_CHARACTERS_IN_A_GROUP = 500_000


def own_columns(options: Options, pairs: bool) -> tuple[str, ...]:
    return TRL_COLUMNS if options.is_for_trl else PAIR_COLUMNS if pairs else CHAT_COLUMNS


class _Drafted(NamedTuple):
    number: int
    record: Mapping[str, Any]
    draft: Draft


class RowMaker:
    def __init__(self, options: Options, pairs: bool) -> None:
        self.options, self.pairs = options, pairs
        self.notes = Notes()
        self._encoder = Encoder(options.tokenizer, options.sources.both() if options.sources else "")
        self._writer = DraftWriter(options, pairs, self._encoder)

    def rows(self, numbered_records: Iterable[tuple[int, Mapping[str, Any]]]) -> list[Row]:
        rows = []
        for group in self._groups(numbered_records):
            self._encoder.prepare(exchange for one in group for exchange in one.draft.exchanges)
            for number, record, draft in group:
                try:
                    made = self._rows_of(draft)
                except Refusal as refusal:
                    self._refuse(number, record, refusal)
                    continue
                kept = {name: record.get(name) for name in self.options.keep_columns}
                if self.options.record_column is not None:
                    kept[self.options.record_column] = number
                rows += [row | kept for row in made]
        return rows

    def _groups(self, numbered_records: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[list[_Drafted]]:
        """The drafts that are tokenized together."""
        group, size = [], 0
        for number, record in numbered_records:
            try:
                draft = self._writer.draft(record)
            except Refusal as refusal:
                self._refuse(number, record, refusal)
                continue
            group.append(_Drafted(number, record, draft))
            size += sum(len(exchange.prompt) + len(exchange.answer) for exchange in draft.exchanges)
            if size >= _CHARACTERS_IN_A_GROUP:
                yield group
                group, size = [], 0
        yield group

    def _refuse(self, number: int, record: Mapping[str, Any], refusal: Refusal) -> None:
        text = refusal.for_record(number, record.line if isinstance(record, FileRecord) else None)
        if not self.options.skip_errors:
            skip = "To leave out such records, pass on_error='skip'."
            raise ValueError(f"{text} {skip}") from refusal.__cause__
        self.notes.add(Note(refusal.cause, text, first_records=[number]))

    def _rows_of(self, draft: Draft) -> list[Row]:
        if draft.for_trl is not None:
            return [draft.for_trl]
        encoded = list(map(self._encoder.encode, draft.exchanges))
        if draft.is_plain_text and encoded[0][0][: len(start := self._encoder.start_ids)] != start:
            encoded = [(start + prompt, answer) for prompt, answer in encoded]
        if not encoded[0][0]:
            raise Refusal(Cause.BAD_VALUE, "The prompt is empty, so the answer's first token cannot be scored.")
        if self.pairs:
            (prompt, chosen), (_, rejected) = encoded
            return [dict(zip(PAIR_COLUMNS, (prompt, chosen, rejected), strict=True))]
        return _merged(encoded)


def _merged(encoded: list[tuple[list[int], list[int]]]) -> list[Row]:
    """A turn joins the last row if its prompt starts with that row. Otherwise the template has rewritten history."""
    rows: list[Row] = []
    for prompt, answer in encoded:
        if not rows or prompt[: len(rows[-1]["input_ids"])] != rows[-1]["input_ids"]:
            rows.append({"input_ids": [], "labels": []})
        row = rows[-1]
        row["labels"] += [IGNORED_LABEL] * (len(prompt) - len(row["labels"])) + answer
        row["input_ids"] = prompt + answer
    return rows

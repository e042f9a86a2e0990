"""Turns records into rows, and skips or reports the bad ones."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from ..rows.conventions import IGNORED_LABEL
from ..rows.image_files import IMAGES
from .drafts import Draft, DraftWriter
from .encoder import Encoder, Exchange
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
    columns = TRL_COLUMNS if options.is_for_trl else PAIR_COLUMNS if pairs else CHAT_COLUMNS
    return columns if options.processor is None else (*columns, IMAGES)


class _Drafted(NamedTuple):
    number: int
    record: Mapping[str, object]
    draft: Draft


class RowMaker:
    def __init__(self, options: Options, pairs: bool) -> None:
        self.options, self.pairs = options, pairs
        self.notes = Notes()
        self._encoder = Encoder(options.tokenizer, options.sources.both() if options.sources else "")
        self._writer = DraftWriter(options, pairs, self._encoder)

    def rows(self, numbered_records: Iterable[tuple[int, Mapping[str, object]]]) -> list[Row]:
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

    def _groups(self, numbered_records: Iterable[tuple[int, Mapping[str, object]]]) -> Iterator[list[_Drafted]]:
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

    def _refuse(self, number: int, record: Mapping[str, object], refusal: Refusal) -> None:
        text = refusal.for_record(number, record.line if isinstance(record, FileRecord) else None)
        if not self.options.skip_errors:
            skip = "To leave out such records, pass on_error='skip'."
            raise ValueError(f"{text} {skip}") from refusal.__cause__
        self.notes.add(Note(refusal.cause, text, first_records=[number]))

    def _rows_of(self, draft: Draft) -> list[Row]:
        if draft.for_trl is not None:
            return [draft.for_trl]
        if not self.pairs and not draft.is_plain_text:
            return self._merged(draft.exchanges, draft.start)
        start = self._encoder.start_ids if draft.is_plain_text else []
        (prompt, answer), *other = (self._encode(exchange, start) for exchange in draft.exchanges)
        images = self._images(draft.exchanges[0])
        if self.pairs:
            return [dict(zip(PAIR_COLUMNS, (draft.start + prompt, answer, other[0][1]), strict=True)) | images]
        return [{"input_ids": prompt + answer, "labels": [IGNORED_LABEL] * len(prompt) + answer} | images]

    def _images(self, exchange: Exchange) -> Row:
        return {} if self.options.processor is None else {IMAGES: list(exchange.images)}

    def _encode(self, exchange: Exchange, start: list[int]) -> tuple[list[int], list[int]]:
        prompt, answer = self._encoder.encode(exchange)
        prompt = prompt if prompt[: len(start)] == start else start + prompt
        if not prompt:
            raise Refusal(Cause.BAD_VALUE, "The prompt is empty, so the answer's first token cannot be scored.")
        return prompt, answer

    def _merged(self, exchanges: list[Exchange], start: list[int]) -> list[Row]:
        """A turn joins the last row if its prompt starts with that row. If not, the template has rewritten history."""
        rows: list[Row] = []
        ids: list[int] = []
        texts: list[str] = []  # Together they are the whole prompt.
        for exchange in exchanges:
            texts = texts if exchange.repeats else []
            texts.append(exchange.prompt[exchange.repeats :])
            prompt, answer = self._encode(exchange, [])
            known = self._encoder.ids(exchange.prompt[: exchange.repeats]) if exchange.repeats else ids
            if exchange.repeats and not (known and prompt[: len(known)] == known == ids[-len(known) :]):
                # The tokens differ where the text does not, so the whole prompt has to decide.
                (prompt, answer), known = self._encode(replace(exchange, prompt="".join(texts)), []), ids
            if not rows or prompt[: len(known)] != known:
                ids, known = [], []
                rows.append({"input_ids": ids, "labels": []})
            rows[-1]["labels"] += [IGNORED_LABEL] * (len(prompt) - len(known)) + answer
            ids += prompt[len(known) :] + answer
            rows[-1] |= self._images(exchange)
            texts.append(exchange.answer)
        for row in rows if start else ():
            row["input_ids"][:0], row["labels"][:0] = start, [IGNORED_LABEL] * len(start)
        return rows

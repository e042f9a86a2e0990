"""Turns records into rows, and skips or reports the bad ones."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from ..rows.conventions import IGNORED_LABEL
from ..rows.image_files import IMAGES
from .drafts import Draft, DraftWriter
from .encoder import Encoder, Exchange
from .options import PAIR_COLUMNS, Options
from .refusal import Cause, Refusal, Skip
from .stored import FileRecord, Record

Row: TypeAlias = dict[str, object]

_CHARACTERS_IN_A_GROUP = 500_000


class RowMaker:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.skips: list[Skip] = []
        self._encoder = Encoder(options.tokenizer, options.sources.both() if options.sources else "")
        self._writer = DraftWriter(options, self._encoder)

    def rows(self, numbered_records: Iterable[tuple[int, Record]]) -> list[Row]:
        rows = []
        for group in self._groups(numbered_records):
            self._encoder.prepare(exchange for _, _, draft in group for exchange in draft.exchanges)
            for number, record, draft in group:
                kept = {name: record.get(name) for name in self.options.keep_columns}
                if self.options.record_column is not None:
                    kept[self.options.record_column] = number
                with self._reporting(number, record):
                    rows += [row | kept for row in self._rows_of(draft)]
        return rows

    def _groups(self, numbered_records: Iterable[tuple[int, Record]]) -> Iterator[list[tuple[int, Record, Draft]]]:
        """The drafts that are tokenized together."""
        group, size = [], 0
        for number, record in numbered_records:
            with self._reporting(number, record):
                draft = self._writer.draft(record)
                group.append((number, record, draft))
                size += sum(len(exchange.prompt) + len(exchange.answer) for exchange in draft.exchanges)
            if size >= _CHARACTERS_IN_A_GROUP:
                yield group
                group, size = [], 0
        yield group

    @contextlib.contextmanager
    def _reporting(self, number: int, record: Record) -> Iterator[None]:
        """Within this, a refusal skips the record, or becomes an error that names it."""
        try:
            yield
        except Refusal as refusal:
            line = f" in line {record.line}" if isinstance(record, FileRecord) else ""
            text = f"Record {number}{line}{', ' if refusal.place else ': '}{refusal}"
            if self.options.on_error == "raise":
                raise ValueError(f"{text} To leave out such records, pass on_error='skip'.") from refusal.__cause__
            self.skips.append((number, refusal.cause, text))

    def _rows_of(self, draft: Draft) -> list[Row]:
        if draft.for_trl is not None:
            return [draft.for_trl]
        if not self.options.pairs:
            return self._merged(draft)
        (prompt, chosen), (_, rejected) = (self._encode(exchange, draft) for exchange in draft.exchanges)
        return [dict(zip(PAIR_COLUMNS, (prompt, chosen, rejected), strict=True)) | self._images(draft.exchanges[0])]

    def _images(self, exchange: Exchange) -> Row:
        return {} if self.options.processor is None else {IMAGES: list(exchange.images)}

    def _encode(self, exchange: Exchange, draft: Draft) -> tuple[list[int], list[int]]:
        prompt, answer = self._encoder.encode(exchange)
        is_started = exchange.repeats or (draft.is_plain_text and prompt[: len(draft.start)] == draft.start)
        prompt = prompt if is_started else draft.start + prompt
        if not prompt:
            raise Refusal(Cause.BAD_VALUE, "The prompt is empty, so the answer's first token cannot be scored.")
        return prompt, answer

    def _merged(self, draft: Draft) -> list[Row]:
        """A turn joins the last row if its prompt starts with that row. If not, the template has rewritten history."""
        rows: list[Row] = []
        ids: list[int] = []
        labels: list[int] = []
        texts: list[str] = []  # Together they are the whole prompt.
        for exchange in draft.exchanges:
            texts = texts if exchange.repeats else []
            texts.append(exchange.prompt[exchange.repeats :])
            prompt, answer = self._encode(exchange, draft)
            known = self._encoder.ids(exchange.prompt[: exchange.repeats]) if exchange.repeats else ids
            if exchange.repeats and not (known and prompt[: len(known)] == known == ids[-len(known) :]):
                # The tokens differ where the text does not, so the whole prompt has to decide.
                (prompt, answer), known = self._encode(replace(exchange, prompt="".join(texts), repeats=0), draft), ids
            if not rows or prompt[: len(known)] != known:
                ids, labels, known = [], [], []
                rows.append({"input_ids": ids, "labels": labels})
            labels += [IGNORED_LABEL] * (len(prompt) - len(known)) + answer
            ids += prompt[len(known) :] + answer
            rows[-1] |= self._images(exchange)
            texts.append(exchange.answer)
        return rows

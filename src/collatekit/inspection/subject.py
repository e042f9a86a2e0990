"""What is audited: the rows, the collator, and what is known of the tokenizer and the model."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from ..columns.datasets import TableRows
from ..columns.errors import check_count
from ..models import runner_for
from ..models.config import text_config
from ..objectives.spelling import added_tokens
from ..objectives.vocabulary import vocabulary_size

_END_OF_TURN = re.compile("end|eot|eom|return", re.IGNORECASE)
_ANSWER = "collatekit"


class Subject:
    def __init__(
        self, dataset: Any, collator: Callable[..., Any], tokenizer: Any, model: object, batch_size: int
    ) -> None:
        self.dataset: Any = TableRows(dataset) if TableRows.suits(dataset) else dataset
        self.collator, self.batch_size = collator, check_count("batch_size", batch_size)
        self.kept_columns: set[str] | None = None  # what `Trainer` leaves of a dict
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor has one
        if self.tokenizer is None:
            raise ValueError(f"{collator!r:.60} has no tokenizer. Pass one, as in audit(..., tokenizer=tokenizer).")
        self.runner = runner_for(model)
        self.config = getattr(model, "config", None) if self.runner is None else self.runner.config

    @classmethod
    def of_trainer(cls, trainer: Any, tokenizer: object, batch_size: int | None) -> "Subject":
        collator, dataset = trainer.data_collator, trainer.train_dataset
        if dataset is None:
            raise ValueError("The trainer has no train_dataset. Pass audit(dataset, trainer.data_collator).")
        found = (tokenizer, getattr(collator, "tokenizer", None), getattr(trainer, "processing_class", None))
        tokenizer = next((one for one in (*found, vars(trainer).get("tokenizer")) if one is not None), None)
        subject = cls(dataset, collator, tokenizer, trainer.model, batch_size or trainer.args.train_batch_size)
        if trainer.args.remove_unused_columns:
            twin = copy.copy(trainer)  # which remembers the columns
            twin._set_signature_columns_if_needed()
            subject.kept_columns = set(twin._signature_columns)
            if getattr(dataset, "format", {}).get("type") == "custom":  # its transform sees only what is left
                subject.dataset = twin._remove_unused_columns(dataset)
        return subject

    def batches(self, limit: int | None) -> Iterator[list[Any]]:
        data, size = self.dataset, self.batch_size
        if (count := self.count(limit)) is not None and hasattr(data, "__getitem__"):
            fetch = getattr(data, "__getitems__", None) or (lambda indices: [data[index] for index in indices])
            for start in range(0, count, size):
                yield fetch(list(range(start, min(start + size, count))))
        else:
            rows = itertools.islice(data, limit)
            while batch := list(itertools.islice(rows, size)):
                yield batch

    def count(self, limit: int | None) -> int | None:
        """The rows that will be audited, if the data can be counted and indexed."""
        is_stream = any(base.__name__ == "IterableDataset" for base in type(self.dataset).__mro__)
        if is_stream or not isinstance(self.dataset, Sized):
            return None
        return len(self.dataset) if limit is None else min(len(self.dataset), limit)

    def as_trainer_passes(self, rows: list[Any]) -> list[Any]:
        kept = self.kept_columns
        if (
            kept is None
            or not isinstance(rows[0], dict)
            or all(row.keys() <= kept for row in rows if isinstance(row, dict))
        ):
            return rows
        return [{name: row[name] for name in row if name in kept} if isinstance(row, dict) else row for row in rows]

    def stand_in(self) -> Callable[..., Any]:
        """A copy of the collator that shares its tokenizer and model, and none of its generators and counters."""
        attributes = getattr(self.collator, "__dict__", {}).values()
        heavy = [
            self.tokenizer,
            *(value for value in attributes if hasattr(value, "pad") or hasattr(value, "parameters")),
        ]
        try:
            twin = copy.deepcopy(self.collator, {id(value): value for value in heavy})
        except Exception:  # it holds something that cannot be copied
            return self.collator
        return twin

    def token(self, role: str) -> int | None:
        index = getattr(self.tokenizer, f"{role}_token_id", None)
        return index if isinstance(index, int) else None

    @functools.cached_property
    def special_ids(self) -> list[int]:
        return list(getattr(self.tokenizer, "all_special_ids", ()))

    @functools.cached_property
    def start_ids(self) -> list[int]:
        return [index for index in map(self.token, ("bos", "cls")) if index is not None]

    @functools.cached_property
    def decoder_start(self) -> int | None:
        """The token that the model puts before the labels by itself."""
        stated = getattr(self.config, "decoder_start_token_id", None)
        return self._added.get("<|startoftranscript|>") if stated is None else int(stated)

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """EOS, and what the chat template ends an answer with."""
        ends = [] if (eos := self.token("eos")) is None else [eos]
        if not (template := getattr(self.tokenizer, "chat_template", None)):
            return ends
        try:
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
            after = self.tokenizer.apply_chat_template(turns, tokenize=False).partition(_ANSWER)[2]
            marks = sorted(
                (after.index(token), index) for token, index in self._added.items() if token.strip() and token in after
            )
            return ends + [index for _, index in marks[:1]]
        except Exception:  # our thin tokenizer renders no template, and some templates refuse these turns
            return ends + [
                index for token, index in self._added.items() if _END_OF_TURN.search(token) and token in str(template)
            ]

    @functools.cached_property
    def _added(self) -> Mapping[str, int]:
        return added_tokens(self.tokenizer)

    @functools.cached_property
    def id_limit(self) -> float:
        sizes = (vocabulary_size(self.tokenizer), self.runner and self.runner.vocabulary_size)
        return min((size for size in sizes if size), default=math.inf)

    @functools.cached_property
    def position_limit(self) -> float:
        limit = getattr(text_config(self.config), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit <= 0:
            return math.inf
        return limit if self.runner is None else limit - self.runner.reserved_positions

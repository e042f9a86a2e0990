"""`audit`: what is wrong with a dataset's batches, before a model is trained on them."""

import collections
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..backends import preserving_generators
from ..columns.errors import check_count
from ..columns.progress import with_progress
from ..hidden_state import rehearsal
from .block import Block, Collated, Objective, columns_of, objective_of
from .checks import check, count_targets
from .probes import DroppedColumns, collate_or_find, fresh, leaks, shares_rows
from .report import KINDS, Report
from .subject import Subject
from .text import decoded

_BLOCK_ROWS, _BLOCK_CELLS = 512, 2**17  # enough to make the calls cheap, and few enough to stay in the cache
_SHOWN_TOKENS = 24


def audit(
    dataset: object,
    collator: Callable[..., Any] | None = None,
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    tokenizer: object = None,
    model: object = None,
) -> Report:
    """Run the rows through the collator, and report what would go wrong in training without raising an error.

    The audit changes nothing: not the collator, the model, the trainer or the global random generators.

    Args:
        dataset: The rows, as a list, a dataset, a stream or a table. Or a `Trainer`, which gives all other arguments.
        collator: Any function that makes a batch from a list of rows.
        batch_size: The number of rows in a batch. The default is the trainer's, or 8.
        limit: The largest number of rows to look at. The default is all rows.
        tokenizer: The tokenizer that made the ids. The default is the collator's or the trainer's.
        model: The torch model that will be trained. Some checks need it.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> rows = [tokenizer("This one ends.<|endoftext|>"), tokenizer("This one does not")]
        >>> collatekit.audit(rows, collatekit.DataCollatorForCausalLM(tokenizer)).rows
        {'eos_not_learned': [1]}
    """
    if collator is None and hasattr(dataset, "data_collator"):
        subject = Subject.of_trainer(dataset, tokenizer, batch_size)
    elif not callable(collator):
        raise ValueError(f"The collator is {collator!r:.60}. Call audit(dataset, collator), or audit(trainer).")
    else:
        tokenizer = getattr(collator, "tokenizer", None) if tokenizer is None else tokenizer
        model = getattr(collator, "model", None) if model is None else model
        subject = Subject(dataset, collator, tokenizer, model, 8 if batch_size is None else batch_size)
    limit = None if limit is None else check_count("limit", limit)
    with rehearsal(), preserving_generators(), warnings.catch_warnings(action="ignore"):
        return _Audit(subject).run(limit)


class _Audit:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._collate = subject, subject.stand_in()
        self._dropped = DroppedColumns(subject)
        self._objective: Objective | None = None
        self._leaks: bool | None = None
        self._found: dict[str, set[int]] = collections.defaultdict(set)
        self._examples: dict[str, tuple[int, str]] = {}
        self._notes: list[str] = []
        self._lengths: collections.Counter[int] = collections.Counter()
        self._cells = self._targets = 0

    def run(self, limit: int | None) -> Report:
        subject, count = self._subject, 0
        waiting: list[Collated] = []
        cells, total = 0, subject.count(limit)
        for rows in with_progress(subject.batches(limit), "Auditing", total and -(-total // subject.batch_size)):
            for one in self._collated(rows, count):
                waiting.append(one)
                cells += math.prod(getattr(one.batch.get("input_ids"), "shape", ()))
            count += len(rows)
            # The first block tells the objective, for which it needs rows.
            if len(waiting) * subject.batch_size >= _BLOCK_ROWS or (cells >= _BLOCK_CELLS and self._objective):
                self._check(waiting)
                waiting, cells = [], 0
        self._check(waiting)
        if not count:
            raise ValueError("The dataset has no rows, so there is nothing to audit. Check its filters.")
        rows_found = {kind: sorted(self._found[kind]) for kind in KINDS if self._found[kind]}
        return Report(rows_found, self._examples, count, self._lengths, self._cells, self._targets, self._notes)

    def _collated(self, rows: list[Any], first: int) -> list[Collated]:
        passed = self._subject.as_trainer_passes(rows)
        for name, places in self._dropped.places(rows, passed) if passed is not rows else ():
            self._note("dropped_column", [first + place for place in places], f"Trainer removes {name!r}")
        try:
            batches = [Collated(range(first, first + len(rows)), passed, self._collate(fresh(passed)))]
        except Exception:  # whatever a collator raises
            parts, errors = collate_or_find(self._collate, passed)
            for place, error in sorted(errors.items()):
                self._note("refused", [first + place], error)
            batches = [
                Collated([first + at for at in places], [passed[at] for at in places], batch) for places, batch in parts
            ]
        for one in batches:
            if not isinstance(one.batch, Mapping):
                raise ValueError(f"The collator returned {one.batch!r:.60}. An audit needs a mapping with input_ids.")
            if self._subject.runner is not None and self._leaks is not False and (places := shares_rows(one)):
                self._note("leak", [one.numbers[place] for place in places] * self._has_leak(one, places[0]), "")
        return batches

    def _has_leak(self, one: Collated, place: int) -> bool:
        if self._leaks is None and (runner := self._subject.runner) is not None:
            try:
                self._leaks = leaks(self._subject, runner, columns_of(one.rows[place]))
            except Exception as error:  # whatever a model raises
                self._leaks = False
                self._notes.append(f"Leaks were not checked: {type(error).__name__}: {error!s:.200}")
        return bool(self._leaks)

    def _check(self, batches: list[Collated]) -> None:
        if not batches:
            return
        self._objective = objective = self._objective or objective_of(self._subject, batches)
        block = Block(self._subject, objective, batches)
        for kind, places in check(self._subject, objective, block):
            if len(places):
                is_new = kind not in self._examples
                self._note(kind, block.numbers[places].tolist(), self._text(block, int(places.min())) if is_new else "")
        self._lengths.update(block.ids.lengths[block.ids.lengths > 0].tolist())
        self._cells += block.cells
        self._targets += count_targets(objective, block)
        if objective == "none":  # as with pairs of answers, whose trainer makes the labels
            masks = (one.array("completion_mask") for one in batches)
            self._targets += sum(int(mask.sum()) for mask in masks if mask is not None)

    def _note(self, kind: str, rows: list[int], example: str) -> None:
        if rows:
            self._found[kind].update(rows)
            self._examples.setdefault(kind, (min(rows), example))

    def _text(self, block: Block, place: int) -> str:
        """Both ends of the row, as the model gets it."""
        ids = block.ids.values[block.ids.spread(block.owners == place)]
        ends = [ids] if len(ids) <= _SHOWN_TOKENS else [ids[: _SHOWN_TOKENS // 2], ids[-_SHOWN_TOKENS // 2 :]]
        text = " ... ".join(decoded(self._subject.tokenizer, part) for part in ends)
        return f"{len(ids):,} tokens: {text}"

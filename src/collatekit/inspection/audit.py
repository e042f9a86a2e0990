"""`audit`: what is wrong with a dataset's batches, before a model is trained on them."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from ..backends import preserving_generators
from ..errors import check_count
from ..rehearsal import rehearsal
from ..rows.datasets import TableRows
from ..rows.progress import with_progress
from ..trainer.copied_loader import LoaderCopy
from ..trainer.copied_state import deep_copy, preserving_settings
from .batch_group import BatchGroup
from .checks import CHECKS, Check
from .checks.counts import Tally
from .checks.loading import UNREADABLE, collate_what_works, dropped_columns
from .collated_batch import CollatedBatch
from .faults import NO_ROW, CannotCheck, Crash, Fault
from .figures import Figures
from .model_questions import ModelQuestions
from .report import NO_ROW_JUDGED, Findings, Report
from .scoring import Scoring, scoring_by_gradient, scoring_by_labels, scoring_of_padding
from .training_setup import TrainingSetup

# A group has enough rows to make the calls cheap, and few enough cells to stay in the cache.
_GROUP_ROWS, _GROUP_CELLS = 512, 2**17
_FIRST_GROUP_CELLS = 2**19  # The first group tells what kind of data it is, so it is larger.
_MADE_WHILE_TRAINING = "The trainer generates its batches while it trains. To see one, call show in its compute_loss."


def audit(
    dataset: object,
    collator: Callable[..., Any] | None = None,
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    tokenizer: object = None,
    model: object = None,
    ignore: Iterable[str] = (),
    original: object = None,
) -> Report:
    """Run the rows through the collator, and report what would go wrong in training.

    `audit(trainer)` uses the trainer's own loaders for training and evaluation, its model and its loss. The audit
    changes nothing: not the collator, the model, the trainer or the global random generators.

    Args:
        dataset: The rows, as a list, a dataset, a stream or a table. Or a `Trainer`, which gives the other arguments.
        collator: Any function that makes a batch from a list of rows.
        batch_size: The number of rows in a batch. The default is the trainer's, or 8.
        limit: The largest number of rows to look at, in each dataset. The default is all rows.
        tokenizer: The tokenizer that made the ids. The default is the collator's or the trainer's.
        model: The torch model that will be trained. Some checks need it, and run it on a few short rows.
        ignore: The codes of findings that you accept. The report still shows them, but they do not count for `ok`.
        original: The training set as it was before you or the trainer prepared it, to compare each row with its record.
            It shows cut and dropped rows, lost texts and changed labels.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> rows = [tokenizer("This one ends.<|endoftext|>"), tokenizer("This one does not")]
        >>> collatekit.audit(rows, collatekit.DataCollatorForCausalLM(tokenizer)).rows
        {'eos_not_learned': [1]}
    """
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    if unknown := [code for code in ignored if code not in CHECKS]:
        raise ValueError(f"ignore has the unknown code {unknown[0]!r}. The codes are: {', '.join(sorted(CHECKS))}.")
    limit = None if limit is None else check_count("limit", limit)
    batch_size = None if batch_size is None else check_count("batch_size", batch_size)
    if TableRows.suits(original):
        original = list(map((table := TableRows(original)).__getitem__, range(len(table))))
    held_by = getattr(dataset, "data_collator", None) if collator is None else collator
    tokenizers = [tokenizer, getattr(held_by, "tokenizer", None), getattr(held_by, "processor", None)]
    settings = preserving_settings([*tokenizers, getattr(dataset, "processing_class", None)])
    with rehearsal(), preserving_generators(), settings, warnings.catch_warnings(action="ignore"):
        if collator is None and hasattr(dataset, "data_collator"):
            from ..trainer.copied_trainer import TrainerCopy

            trainer = TrainerCopy(dataset)
            setup = TrainingSetup([*tokenizers, trainer.processor], trainer.model, trainer)
            loaders = list(trainer.loaders(setup.tokenizer, batch_size, in_order=limit is not None))
        elif callable(collator):
            model = getattr(collator, "model", None) if model is None else model
            setup = TrainingSetup(tokenizers, model)
            shared = (setup.tokenizer, model)
            loaders = [LoaderCopy(dataset, deep_copy(collator, shared), batch_size or 8, shared)]
        else:
            raise ValueError(f"The collator is {collator!r:.60}. Call audit(dataset, collator), or audit(trainer).")
        training = _DatasetAudit(questions := ModelQuestions(setup, loaders[0], original), limit, ignored, None)
        if not training.figures.row_count:
            raise ValueError("The dataset has no rows, so there is nothing to audit. Check its filters.")
        others = (ModelQuestions(setup, loader, training=questions) for loader in loaders[1:])
        evaluations = (_DatasetAudit(one, limit, ignored, training) for one in others)
        evaluated = {str(one.loader.evaluation_name): one.findings for one in evaluations}
        return Report(training.findings, evaluated, training.figures, ignored)


class _DatasetAudit:
    """Collates one dataset, and runs the checks on one group of batches at a time."""

    def __init__(self, questions: ModelQuestions, limit: int | None, ignored: list[str], training: Self | None) -> None:
        self._questions, self._setup, self.loader = questions, questions.setup, questions.loader
        self.findings, self.figures, self._training = Findings(), Figures(questions), training
        self._scoring: Scoring | None = None
        self._tally: Tally = questions.once("tally", Tally)
        self._keys: set[object] = set()
        loader, waiting, rows, cells = self.loader, list[CollatedBatch](), 0, 0
        for numbers, stored in with_progress(loader.batches(limit), "Auditing", loader.count_batches(limit)):
            self.figures.row_count += len(stored)
            if (collated := self._collate(numbers, stored)) is not None:
                if rows >= _GROUP_ROWS or cells >= (_GROUP_CELLS if self._scoring else _FIRST_GROUP_CELLS):
                    self._check(waiting, is_last=False)
                    waiting, rows, cells = [], 0, 0
                waiting, rows, cells = [*waiting, collated], rows + len(stored), cells + collated.size
        self._tally.is_partial = self.figures.row_count == limit != loader.count(None)
        if waiting:
            self._check(waiting, is_last=True)
        self.findings.finish(bool(waiting), ignored)

    def _collate(self, numbers: Sequence[int], stored: list[Any]) -> CollatedBatch | None:
        loader, findings, trainer = self.loader, self.findings, self._setup.trainer
        if loader.table_format is not None and trainer is not None:
            advice = f"A DataLoader cannot read the format {loader.table_format!r}. Call dataset.with_format(None)."
            findings.add("refused", numbers, advice)
        rows = loader.as_passed(stored)
        for name, indices in dropped_columns(self._questions, stored, rows) if rows is not stored else ():
            findings.add("dropped_column", [numbers[index] for index in indices], f"Trainer removes {name!r}.")
        try:
            batch, errors = collate_what_works(loader, rows)
        except Crash as error:
            findings.cannot_check("refused", error)
            return None
        if trainer is not None and trainer.generates(batch):
            findings.unchecked |= dict.fromkeys(CHECKS, _MADE_WHILE_TRAINING)
            return None
        findings.judged.update(dict.fromkeys(["refused", *["dropped_column"] * bool(trainer)], len(rows)))
        for index, message in errors.items():
            findings.add("refused", [numbers[index]], message)
        if errors:
            rest = [index for index in range(len(rows)) if index not in errors]
            numbers, stored, rows = ([values[index] for index in rest] for values in (numbers, stored, rows))
        return CollatedBatch(numbers, stored, rows, batch, self._questions) if rows else None

    def _find_scoring(self, batches: list[CollatedBatch]) -> Scoring:
        """The labels give a guess, and the gradient of the real loss corrects it."""
        questions, setup, self._keys = self._questions, self._setup, set(batches[0].keys)
        if self._training is not None and self._training._scoring and self._training._keys == self._keys:
            return self._training._scoring
        guess = scoring_by_labels(setup, self.loader.collator, batches)
        may_score_tokens = setup.generates or (setup.head is None and not setup.is_encoder_decoder)
        may_score_tokens &= guess.objective not in ("masked", "seq2seq", "tokens") and "input_ids" in self._keys
        may_skip_padding = guess.objective in ("masked", "seq2seq", "tokens") and (setup.has_own_loss or not setup.head)
        with contextlib.suppress(CannotCheck):  # The check of the step reports this.
            if may_score_tokens or may_skip_padding:
                batch = BatchGroup(batches, guess, questions).usual_step().batch
                arrays = CollatedBatch([], [], [], batch, questions).arrays
                with questions.running(batch) as step:
                    trace = step.trace(arrays["input_ids"].shape) if may_score_tokens else None
                    gradient = step.gradient_at_equal_logits(arrays["labels"].shape) if may_skip_padding else None
                if gradient is not None:
                    return scoring_of_padding(guess, np.abs(gradient).sum(-1) > 0, arrays, setup.pad_id)
                return guess if trace is None else scoring_by_gradient(guess, trace, arrays, setup.pad_id)
        return guess

    def _check(self, batches: list[CollatedBatch], is_last: bool) -> None:
        is_first, self._scoring = self._scoring is None, self._scoring or self._find_scoring(batches)
        group, findings = BatchGroup(batches, self._scoring, self._questions), self.findings
        group.is_first = is_first
        self._tally.add(group)
        self.figures.add(group)
        found = {code: self._find(check, group, is_last) for code, check in CHECKS.items()}
        places = dict(zip(group.numbers.tolist(), group.places.tolist(), strict=True))
        for code, faults in found.items():
            numbers = set(faults)
            for other in CHECKS[code].unless if numbers else ():
                numbers -= numbers & found[other].keys() | numbers & findings.rows.get(other, set())
            if numbers:
                fault, index = faults[first := min(numbers & places.keys() or numbers)]
                text = fault.text or (group.outputs if len(group.outputs.owners) else group.inputs)
                token = None if fault.tokens is None else int(fault.tokens[index])
                excerpt = text.excerpt(self._setup.tokenizer, places.get(first, -1), token)
                shown = f"{fault.cause.rstrip('.')}. " * bool(fault.cause) + excerpt
                fix = (fault.fix or CHECKS[code].fix).replace("{remake}", self._setup.how_to_remake)
                findings.add(code, numbers, shown.rstrip(), fix, first)

    def _find(self, check: Check, group: BatchGroup, is_last: bool) -> dict[int, tuple[Fault, int]]:
        """For the number of each faulty row, its fault and its index in that fault's places."""
        faults, findings, code = dict[int, tuple[Fault, int]](), self.findings, check.code
        if check.find is None or code in findings.stopped or (check.training_only and not self.loader.is_training):
            return faults
        if check.sampled and not group.is_first:
            return faults
        try:
            readable = check.reads(group) if not check.objectives or group.objective in check.objectives else None
            if readable is None and UNREADABLE not in findings.stopped:
                return faults
            if readable is None or not len(readable):
                raise CannotCheck(findings.unchecked.get(UNREADABLE, NO_ROW_JUDGED))
            found = list(check.find(group) if is_last or not check.is_last else ())
            by_place = np.append(group.numbers, NO_ROW)  # `NO_ROW` is -1, so it stays what it is.
            for fault in found:
                numbers = np.asarray(fault.places, np.int64)
                for index, number in enumerate((numbers if check.is_last else by_place[numbers]).tolist()):
                    faults.setdefault(number, (fault, index))
            if judged := {at for fault in found for at in fault.compared} if check.compares else set(readable.tolist()):
                findings.judged[code] += len(judged)
            elif found:
                raise CannotCheck(NO_ROW_JUDGED)
        except CannotCheck as reason:  # The other checks go on.
            findings.cannot_check(code, reason)
        return faults

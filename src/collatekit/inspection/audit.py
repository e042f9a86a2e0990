"""`audit`: what is wrong with a dataset's batches, before a model is trained on them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..backends import preserving_generators
from ..errors import check_count
from ..rehearsal import rehearsal
from ..rows.progress import with_progress
from ..trainer.copied_loader import LoaderCopy
from ..trainer.copied_state import deep_copy
from .batch_group import BatchGroup
from .checks import CHECKS, Check
from .checks.loading import DroppedColumns, collate_what_works
from .checks.registry import Detail
from .collated_batch import CollatedBatch
from .failures import CannotCheck, Crash
from .figures import Figures
from .model_questions import ModelQuestions
from .objective import Objective, objective_of
from .printing import decoded
from .report import Findings, Report
from .training_setup import TrainingSetup

# A group has enough rows to make the calls cheap, and few enough cells to stay in the cache.
_GROUP_ROWS, _GROUP_CELLS = 512, 2**17
_FIRST_GROUP_CELLS = 2**19  # The first group tells what kind of data it is, so it is larger.
_SHOWN_TOKENS = 24
_MADE_WHILE_TRAINING = (
    "The trainer makes its batches while it trains, as GRPO does. To see one, call show in its compute_loss."
)


def audit(
    dataset: object,
    collator: Callable[..., Any] | None = None,
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    tokenizer: object = None,
    model: object = None,
    ignore: Iterable[str] = (),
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
    with rehearsal(), preserving_generators(), warnings.catch_warnings(action="ignore"):
        if collator is None and hasattr(dataset, "data_collator"):
            from ..trainer.copied_trainer import TrainerCopy

            trainer = TrainerCopy(dataset)
            tokenizers = [tokenizer, *_tokenizers_of(dataset.data_collator), trainer.processor]
            setup = TrainingSetup(tokenizers, trainer.model, trainer)
            loaders = list(trainer.loaders(setup.tokenizer, batch_size, in_order=limit is not None))
        elif callable(collator):
            model = getattr(collator, "model", None) if model is None else model
            setup = TrainingSetup([tokenizer, *_tokenizers_of(collator)], model)
            shared = (setup.tokenizer, model)
            loaders = [LoaderCopy(dataset, deep_copy(collator, shared), batch_size or 8, shared)]
        else:
            raise ValueError(f"The collator is {collator!r:.60}. Call audit(dataset, collator), or audit(trainer).")
        training, *evaluations = audits = [_DatasetAudit(setup, loader) for loader in loaders]
        for one in audits:
            one.run(limit)
        if not training.figures.row_count:
            raise ValueError("The dataset has no rows, so there is nothing to audit. Check its filters.")
        evaluated = {str(one.loader.evaluation_name): one.findings for one in evaluations}
        return Report(training.findings, evaluated, training.figures, ignored)


def _tokenizers_of(collator: object) -> list[object]:
    return [getattr(collator, name, None) for name in ("tokenizer", "processor")]


class _DatasetAudit:
    """Collates one dataset, and runs the checks on one group of batches at a time."""

    def __init__(self, setup: TrainingSetup, loader: LoaderCopy) -> None:
        self._setup, self.loader = setup, loader
        self._questions, self._dropped = ModelQuestions(setup, loader), DroppedColumns(loader)
        self._objective: Objective | None = None
        self.findings, self.figures = Findings(), Figures(setup, loader)

    def run(self, limit: int | None) -> None:
        loader, waiting, rows, cells = self.loader, list[CollatedBatch](), 0, 0
        for numbers, stored in with_progress(loader.batches(limit), "Auditing", loader.count_batches(limit)):
            self.figures.row_count += len(stored)
            if (collated := self._collate(numbers, stored)) is not None:
                waiting.append(collated)
                rows, cells = rows + len(stored), cells + collated.size
            if rows >= _GROUP_ROWS or cells >= (_GROUP_CELLS if self._objective else _FIRST_GROUP_CELLS):
                self._check(waiting)
                waiting, rows, cells = [], 0, 0
        if waiting:
            self._check(waiting)

    def _collate(self, numbers: Sequence[int], stored: list[Any]) -> CollatedBatch | None:
        loader, findings = self.loader, self.findings
        if loader.table_format is not None and self._setup.trainer is not None:
            advice = f"A DataLoader cannot read the format {loader.table_format!r}. Call dataset.with_format(None)."
            findings.add("refused", numbers, advice)
        rows = loader.as_passed(stored)
        for name, indices in self._dropped.find(stored, rows) if rows is not stored else ():
            findings.add("dropped_column", [numbers[index] for index in indices], f"Trainer removes {name!r}")
        try:
            batch, errors = collate_what_works(loader, rows)
        except Crash as error:  # There is no memory for the batch, which is not the fault of its rows.
            findings.add_crash("refused", error)
            return None
        if isinstance(batch, list) and self._setup.trainer is not None and self._setup.trainer.prepares_batches:
            findings.unchecked |= dict.fromkeys(CHECKS, _MADE_WHILE_TRAINING)
            return None
        for index, message in errors.items():
            findings.add("refused", [numbers[index]], message)
        if errors:
            rest = [index for index in range(len(rows)) if index not in errors]
            numbers, stored, rows = ([values[index] for index in rest] for values in (numbers, stored, rows))
        return CollatedBatch(numbers, stored, rows, batch, self._setup.tokenizer) if rows else None

    def _check(self, batches: list[CollatedBatch]) -> None:
        self._objective = self._objective or objective_of(self._setup, self.loader.collator, batches)
        group = BatchGroup(batches, self._objective, self._questions)
        if not group.parts and group.objective != "seq2seq":
            reason = f"The batch has no token ids. Its keys are {list(group.keys)}. Name the ids 'input_ids'."
            self.findings.unchecked.setdefault("bad_id", reason)
        found = {check.code: self._find(check, group) for check in CHECKS.values()}
        for code, details in found.items():
            for other in CHECKS[code].unless if details else ():
                earlier = self.findings.rows.get(other, ())
                explained = [at for at in details if at in found[other] or group.numbers[at] in earlier]
                details = {place: details[place] for place in details.keys() - explained}
            if details:
                first = min(details, key=group.numbers.__getitem__)
                text = ". ".join(filter(None, [details[first].rstrip("."), _both_ends(group, first)]))
                self.findings.add(code, group.numbers[list(details)].tolist(), text)
        self.figures.add(group)

    def _find(self, check: Check, group: BatchGroup) -> dict[int, str]:
        """The places of the rows that have this fault, each with what the check says about it."""
        details: dict[int, str] = {}
        applies = group.objective in check.objectives and (self.loader.is_training or not check.training_only)
        if check.find is None or not applies or check.code in self.findings.crashed:
            return details
        try:
            for found in check.find(group):
                places, text = found if isinstance(found, Detail) else (found, "")
                for place in np.asarray(places).tolist():
                    details.setdefault(place, text)
        except CannotCheck as reason:
            self.findings.unchecked.setdefault(check.code, str(reason))
        except Crash as error:  # The other checks go on.
            self.findings.add_crash(check.code, error)
        return details


def _both_ends(group: BatchGroup, place: int) -> str:
    """The start and the end of a row, as the model gets it."""
    column, owners = (group.ids, group.owners) if group.parts else (group.decoder_targets, group.own_labels.owners)
    ids = column.values[column.spread(owners == place)]
    if not group.parts and group.objective != "seq2seq":
        return ""
    ends = [ids] if len(ids) <= _SHOWN_TOKENS else [ids[: _SHOWN_TOKENS // 2], ids[-_SHOWN_TOKENS // 2 :]]
    return f"{len(ids):,} tokens: {' ... '.join(decoded(group.setup.tokenizer, part) for part in ends)}"

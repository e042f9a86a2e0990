"""Questions that only the model can answer. Each one runs it on a few short rows, and leaves no trace on it."""

import contextlib
import copy
import functools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from ..backends import Array, to_numpy
from ..models import runner_for
from ..models.facts import body_of, models_in
from ..models.probe import PROBE, ModelProbe, ordinary_tokens
from ..rows.conventions import IGNORED_LABEL
from ..trainer.copied_loader import LoaderCopy
from ..trainer.copied_state import fresh
from ..unpadding import unpad_module
from .dataset_rows import Row, columns_of, length_of, shortened
from .faults import CannotCheck, described, running_users_code
from .training_setup import TrainingSetup

if TYPE_CHECKING:
    from ..models.loss_watch import Misuse
    from ..models.runner import ModelRunner
    from ..models.training_step import TrainingStep

_Answer = TypeVar("_Answer")
# The model runs on no batch with more cells or logits than this, so that the audit needs little memory and time.
_MOST_CELLS, _MOST_CELLS_WITH_MEDIA, _MOST_LOGITS = 2048, 4096, 2**25
_SHORT_WIDTH = 64


class Attempt(NamedTuple):
    """A training step on some rows."""

    rows: list[Any]
    batch: Mapping[str, Any]
    loss: float | None
    error: str | None  # what the model or the loss raised, or that the loss is not finite
    error_type: type[Exception] = Exception
    misuse: "Misuse | None" = None  # of one of torch's loss functions


class ModelQuestions:
    def __init__(
        self, setup: TrainingSetup, loader: LoaderCopy, original: Any = None, training: Self | None = None
    ) -> None:
        self.setup, self.loader, self.original = setup, loader, original
        is_indexed = isinstance(original, Sized) and hasattr(original, "__getitem__")
        self.record_count = len(original) if is_indexed else 0  # of the original, if its records can be looked up
        self.training = training or self  # those about the training set
        self.notes: list[str] = []  # what the checks have seen, but do not take for a fault
        self._answers: dict[object, Any] = {}

    def record(self, number: int) -> Row:
        with running_users_code():
            return columns_of(self.original[number]) if number < self.record_count else {}

    def some_records(self, count: int) -> list[Row]:
        """They are drawn at random, since a fixed step would meet only one of the sources that take turns."""
        numbers = random.Random(0).sample(range(self.record_count), min(count, self.record_count))
        return list(map(self.record, sorted(numbers)))

    @property
    def has_one_row_a_record(self) -> bool:
        return self.record_count == self.loader.count(None)

    def once(self, question: object, answer: Callable[[], _Answer]) -> _Answer:
        """The first answer serves for the whole dataset. So does an error."""
        if question not in self._answers:
            try:
                self._answers[question] = answer()
            except CannotCheck as error:  # A copy has no traceback, which would keep a whole group in memory.
                self._answers[question] = copy.copy(error)
        if isinstance(known := self._answers[question], CannotCheck):
            raise copy.copy(known)
        return cast(_Answer, known)

    @property
    def runner(self) -> "ModelRunner":
        if (runner := self.setup.runner) is None and self.setup.model is not None:
            raise CannotCheck("The audit can only run torch models. Try the model on one batch yourself.")
        if runner is None:
            raise CannotCheck("There is no model. Pass model=model to audit, or call audit(trainer).")
        if runner.is_sharded:
            raise CannotCheck("The model is sharded between the ranks. Run the audit before it is sharded.")
        return runner

    @contextlib.contextmanager
    def running(self, batch: Mapping[str, Any] | None = None) -> Iterator["TrainingStep"]:
        runner, trainer, given = self.runner, self.setup.trainer, dict(batch or {})
        from ..models.training_step import TrainingStep

        foreign = [name for name, value in given.items() if hasattr(value, "shape") and not hasattr(value, "detach")]
        given |= {name: np.array(to_numpy(given[name])) for name in foreign}
        loss = None if trainer is None else functools.partial(trainer.loss, is_training=self.loader.is_training)
        with runner.borrowed(), runner.autocast(trainer.autocast_dtype if trainer else None), running_users_code():
            yield TrainingStep(runner, loss, given)

    def ask(self, question: Callable[..., _Answer], *values: int) -> _Answer:
        """Call a method of the probe, once for each value."""

        def answer() -> _Answer:
            with self.running() as step:
                return question(ModelProbe(step.runner, self.setup.tokenizer), *values)

        return self.once((question, values), answer)

    def is_causal(self) -> bool:
        """Whether no token of the input affects an earlier one."""

        def answer() -> bool:
            with self.running() as step:
                # A classifier has no output for each token, but its body has.
                pools = self.setup.head in ("sequence", "token", "choice", "answer")
                body = runner_for(body_of(*models_in(step.runner.model))) if pools else None
                if (probe := ModelProbe(body or step.runner, self.setup.tokenizer)).alone.shape[:2] == (1, PROBE):
                    return not probe.looks_ahead()
            if self.setup.generates and probe.alone.ndim == 3:  # Prompt tuning puts tokens before the input.
                return True
            raise CannotCheck("The model gives no output for each token. Try it on a padded batch yourself.")

        return not self.setup.is_encoder_decoder and self.once("causal", answer)

    def unpad_mode(self) -> str | None:
        """What the trial of `unpad` finds on a twin of the model. `None` if it cannot be tried."""
        with (
            contextlib.suppress(Exception),
            type(self.runner)(body_of(*models_in(self.runner.model))).on_twin() as twin,
        ):
            handle, ids = unpad_module(twin.model), ordinary_tokens(twin, self.setup.tokenizer).reshape(2, -1)
            twin.outputs({"input_ids": ids, "attention_mask": np.tri(2, 32, 20, np.int64)})
            return handle.mode
        return None

    def small_batch(self, rows: list[Any], always_shorten: bool = False) -> tuple[list[Any], Mapping[str, Any]] | None:
        """The rows and their batch, shortened if it is too large to run. `None` if they cannot be made small enough."""
        logits = self.setup.label_limit if self.setup.head in ("causal", "masked", "seq2seq") else 1
        most_cells = min(_MOST_CELLS, max(_MOST_LOGITS / logits, 2 * _SHORT_WIDTH))
        # A row with an image cannot be shortened, so in the end a larger batch will do.
        plans = [(False, most_cells), (True, most_cells)][:: -1 if always_shorten else 1]
        for shorten, limit in [*plans, (True, _MOST_CELLS_WITH_MEDIA)]:
            collator: Any = self.loader.spare_collator()
            if shorten and collator is not self.loader.collator and getattr(collator, "padding", None) == "max_length":
                collator.max_length = min(collator.max_length or _SHORT_WIDTH, _SHORT_WIDTH)
            with contextlib.suppress(Exception):  # The collator may refuse these rows together, or shortened.
                # Rows of different lengths show what the loss does with padding.
                given = [shortened(row, place % 2) for place, row in enumerate(rows)] if shorten else rows
                if sum(length_of(columns_of(row), "input_ids") or 0 for row in given) <= 2 * _MOST_CELLS_WITH_MEDIA:
                    batch = collator(fresh(given))
                    names = [name for name in batch if str(name).endswith(("input_ids", "labels"))]
                    if max((math.prod(np.shape(batch[name])) for name in names), default=0) <= limit:
                        return given, batch
        return None

    def attempt(self, rows: list[Any], **labels: tuple[float, ...]) -> Attempt | None:
        """Compute the loss of these rows. `labels` has values that replace those of a column, in turn."""
        if (small := self.small_batch(rows)) is None:
            return None
        given, batch, ids = small[0], dict(small[1]), to_numpy(small[1].get("input_ids", 0))
        if np.setdiff1d(ids[ids >= self.setup.id_limit], self.setup.placeholder_ids).size:
            return None  # Random masking has drawn a token that the model lacks, which `bad_id` reports.
        for name, values in labels.items():
            old = to_numpy(batch[name])
            new = np.take(values, np.indices(old.shape).sum(0), mode="wrap").astype(old.dtype)
            batch[name] = np.where(old == IGNORED_LABEL, old, new)
        with self.running(batch) as step:
            try:
                loss, misuse = step.loss()
            except Exception as error:  # A model or a loss may raise anything.
                return Attempt(rows, batch, None, described(error), type(error))
        # Random masking and shortening can leave a batch without targets, and its loss is then NaN.
        has_targets = all(map(operator.is_, given, rows)) and (to_numpy(batch.get("labels", 0)) != IGNORED_LABEL).any()
        is_bad = loss is not None and not math.isfinite(loss) and has_targets
        return Attempt(rows, batch, loss, f"The loss is {loss}." if is_bad else None, misuse=misuse)

    def label_gradient(self, rows: list[Any], name: str, classes: int, *values: int) -> tuple[Array, Array] | None:
        """With these values in a column of labels: the gradient in the logits of each labelled cell, and its label."""
        if (attempt := self.attempt(rows * 3, **{name: values})) is None or attempt.loss is None:
            return None
        with self.running(attempt.batch) as step:
            found = step.gradient_at_equal_logits((own := to_numpy(attempt.batch[name])).shape)
        return None if found is None or found.shape[-1] != classes else (found[own >= 0], own[own >= 0])

    def first_step_that_works(self, candidates: Iterable[list[Any]]) -> Attempt:
        """A step on one of these lists of rows. It has an error only if all of them fail."""
        runner, trainer, failed = self.runner, self.setup.trainer, None
        for attempt in filter(None, map(self.attempt, candidates)):
            if attempt.error is None:
                return attempt
            failed = failed or attempt
        if failed is None:
            raise CannotCheck(f"No row is short and valid enough to try on {runner.name}. Audit a few short rows.")
        with self.running():  # This raises if the model fails on plain input too, as on `meta`.
            to_numpy(next(runner.model.parameters()).flatten()[:1])
            if getattr(runner.model, "main_input_name", None) == "input_ids":
                ModelProbe(runner, self.setup.tokenizer)
        if trainer is not None and trainer.may_need_training(failed.error_type):
            raise CannotCheck(f"The trainer's loss does not run outside training ({failed.error}). Train one step.")
        return failed

    def tokens_of_loss(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The ids and the mask that the trainer's loss passes to the model, for a batch that does not show them."""
        if self.setup.trainer is not None:
            with contextlib.suppress(CannotCheck), self.running(batch) as step:
                return step.tokens()
        return {}

"""Questions that only the model can answer. Each one runs it on a few short rows, and leaves no trace on it."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ..backends import Array, Tensor, to_numpy
from ..models import runner_for
from ..models.facts import body_of, models_in
from ..models.probe import PROBE, ModelProbe, ordinary_tokens
from ..rows.conventions import IGNORED_LABEL
from ..trainer.copied_loader import LoaderCopy
from ..trainer.copied_state import fresh
from .dataset_rows import columns_of, length_of, shortened
from .failures import CannotCheck, Crash, crash_if_out_of_memory, described, running_users_code
from .training_setup import TrainingSetup

if TYPE_CHECKING:
    from ..models.runner import ModelRunner
    from ..models.training_step import Step

_Answer = TypeVar("_Answer")
# The model runs on no batch with more cells or logits than this, so that the audit needs little memory and time.
_MOST_CELLS, _MOST_LOGITS = 2048, 2**25
_MOST_CELLS_WITH_MEDIA = 4096
_SHORT_WIDTH = 64


class Attempt(NamedTuple):
    """A training step on some rows."""

    rows: list[Any]
    batch: Mapping[str, Any]
    step: "Step | None"
    error: str | None  # what the model or the loss raised, or that the loss is not finite
    error_type: type[Exception] = Exception
    missing_key: object = None  # of a `KeyError`

    def loss_shift(self) -> int:
        """How far each label stands behind the logits that the loss compares it with. It is 1 if that is not known."""
        trained, labels = self.step and self.step.trained_ids, to_numpy(self.batch["labels"])
        if trained is None or trained.shape != labels.shape:
            return 1
        is_trained, width = trained != IGNORED_LABEL, labels.shape[-1]
        matches = {
            n: (is_trained[..., : width - n] & (trained[..., : width - n] == labels[..., n:])).sum() for n in (1, 0, 2)
        }
        best = max(matches, key=matches.__getitem__)
        return best if matches[best] > 0.8 * is_trained.sum() else 1


class ModelQuestions:
    def __init__(self, setup: TrainingSetup, loader: LoaderCopy) -> None:
        self.setup, self.loader = setup, loader
        self._answers: dict[object, Any] = {}
        self._failures: dict[object, tuple[type[Exception], str]] = {}

    def once(self, question: object, answer: Callable[[], _Answer]) -> _Answer:
        """The first answer serves for the whole dataset. So does an error."""
        # Only the text of an error is kept, because its traceback would keep a whole group in memory.
        if question not in self._answers and question not in self._failures:
            try:
                self._answers[question] = answer()
            except (CannotCheck, Crash) as error:
                self._failures[question] = type(error), str(error)
        if question in self._failures:
            kind, text = self._failures[question]
            raise kind(text)
        known: _Answer = self._answers[question]
        return known

    @property
    def runner(self) -> "ModelRunner":
        runner = self.setup.runner
        if runner is None and self.setup.model is not None:
            raise CannotCheck("The audit can only run torch models. Try the model on one batch yourself.")
        if runner is None:
            was_given = hasattr(getattr(self.loader.collator, "attention", None), "facts")
            reason = "The collator does not keep the model that it was given" if was_given else "There is no model"
            raise CannotCheck(f"{reason}. Pass model=model to audit, or call audit(trainer).")
        if runner.is_sharded:
            raise CannotCheck("The model is sharded between the ranks. Run the audit before it is sharded.")
        return runner

    @contextlib.contextmanager
    def running(self) -> Iterator["ModelRunner"]:
        runner, trainer = self.runner, self.setup.trainer
        dtype = None if trainer is None else trainer.autocast_dtype
        with runner.borrowed(), runner.autocast(dtype), running_users_code():
            yield runner

    # Questions about the model alone.

    @functools.cached_property
    def tokens(self) -> Array:
        return ordinary_tokens(self.runner, self.setup.tokenizer)

    def require_a_model_that_runs(self) -> None:
        """Raise the model's own error if it fails on plain input too, as on `meta`. Then the data is not the cause."""
        with self.running() as runner:
            if getattr(runner.model, "main_input_name", None) == "input_ids":
                ModelProbe(runner, self.setup.tokenizer)
            else:
                to_numpy(next(runner.model.parameters()).flatten()[:1])

    def is_causal(self) -> bool:
        """Whether no token of the input affects an earlier one."""

        def answer() -> bool:
            with self.running() as runner:
                # A classifier has no output for each token, but its body has.
                pools = self.setup.classifies or self.setup.head in ("choice", "answer")
                body = runner_for(body_of(*models_in(runner.model))) if pools else None
                probe = ModelProbe(body or runner, self.setup.tokenizer)
                if probe.alone.shape[:2] == (1, PROBE):
                    return not probe.looks_ahead()
            if self.setup.generates and probe.alone.ndim == 3:  # Prompt tuning puts tokens before the input.
                return True
            raise CannotCheck("The model gives no output for each token. Try it on a padded batch yourself.")

        return not self.setup.is_encoder_decoder and self.once("causal", answer)

    def ask(self, question: Callable[[ModelProbe, int], bool], value: int) -> bool:
        """Call a method of the probe, once for each value."""

        def answer() -> bool:
            with self.running() as runner:
                return question(ModelProbe(runner, self.setup.tokenizer), value)

        return self.once((question, value), answer)

    # Questions about a training step.

    def loss(self, batch: Mapping[str, Any]) -> Tensor | None:
        from ..models.training_step import model_loss

        trainer = self.setup.trainer
        return model_loss(self.runner, batch) if trainer is None else trainer.loss(batch, self.loader.is_training)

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
                given = list(map(shortened, rows)) if shorten else rows
                if sum(length_of(columns_of(row), "input_ids") or 0 for row in given) > 2 * _MOST_CELLS_WITH_MEDIA:
                    continue
                batch = collator(fresh(given))
                names = [name for name in batch if str(name).endswith(("input_ids", "labels"))]
                if max((math.prod(np.shape(batch[name])) for name in names), default=0) <= limit:
                    return given, batch
        return None

    def attempt(
        self, rows: list[Any], changes: Mapping[str, Callable[[Any], Array]] | None = None, trace_targets: bool = False
    ) -> Attempt | None:
        """Compute the loss of these rows. `changes` has a function for each column of the batch to change first."""
        if (small := self.small_batch(rows)) is None:
            return None
        given, batch = small
        ids = to_numpy(batch.get("input_ids", 0))
        if np.setdiff1d(ids[ids >= self.setup.id_limit], self.setup.placeholder_ids).size:
            return None  # Random masking has drawn a token that the model lacks, which `bad_id` reports.
        batch = {**batch, **{name: change(batch[name]) for name, change in (changes or {}).items()}}
        with self.running() as runner:
            from ..models.training_step import run_step

            try:
                step = run_step(runner, self.loss, _for_torch(batch), trace_targets)
            except Exception as error:  # A model or a loss may raise anything.
                crash_if_out_of_memory(error)
                key = error.args[0] if isinstance(error, KeyError) and error.args else None
                return Attempt(rows, batch, None, described(error), type(error), key)
        # Random masking and shortening can leave a batch without targets, and its loss is then NaN.
        is_whole = all(map(operator.is_, given, rows))
        has_targets = is_whole and bool((to_numpy(batch.get("labels", 0)) != IGNORED_LABEL).any())
        is_bad = step.loss is not None and not math.isfinite(step.loss) and has_targets
        return Attempt(rows, batch, step, f"The loss is {step.loss}." if is_bad else None)

    def first_step_that_works(self, candidates: Iterable[list[Any]], trace_targets: bool) -> Attempt:
        """A step on one of these lists of rows. It has an error only if all of them fail."""
        name, trainer, failed = self.runner.name, self.setup.trainer, None
        for rows in candidates:
            attempt = self.attempt(rows, trace_targets=trace_targets)
            if attempt is not None and attempt.error is None:
                return attempt
            failed = failed or attempt
        if failed is None:
            raise CannotCheck(f"No row is short and valid enough to try on {name}. Audit a few short rows.")
        self.require_a_model_that_runs()
        if trainer is not None and trainer.may_need_training(failed.error_type):
            raise CannotCheck(f"The trainer's loss does not run outside training ({failed.error}). Train one step.")
        return failed

    def gives_a_loss(self, batch: Mapping[str, Any]) -> bool:
        """Whether the model by itself gives a loss for this batch. If it raises, that is another fault."""
        from ..models.training_step import model_loss, run_step

        with contextlib.suppress(Crash), self.running() as runner:
            return run_step(runner, functools.partial(model_loss, runner), _for_torch(batch), False).loss is not None
        return True

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What the model gets for this batch in training, without the labels. Call it inside `running`."""
        from ..models.training_step import model_inputs

        inputs = model_inputs(self.runner, self.loss, _for_torch(batch))
        kept = {
            name: value
            for name, value in inputs.items()
            if name == "use_cache" or ((name in batch or hasattr(value, "shape")) and not _is_for_the_loss(name))
        }
        # With gradient checkpointing, a model in training mode makes no cache.
        trainer, model = self.setup.trainer, self.runner.model
        checkpoints = (trainer and trainer.checkpoints) or getattr(model, "is_gradient_checkpointing", False)
        return kept | ({"use_cache": False} if checkpoints and self.loader.is_training else {})


def _is_for_the_loss(name: str) -> bool:
    return "label" in name or name in ("num_items_in_batch", "p_mask", "logits_to_keep")


def _for_torch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors of other frameworks as arrays, which the runner converts."""
    is_foreign = {name: hasattr(value, "shape") and not hasattr(value, "detach") for name, value in batch.items()}
    return {name: np.array(to_numpy(value)) if is_foreign[name] else value for name, value in batch.items()}

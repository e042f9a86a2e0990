"""Whether the model can learn what is scored."""

import contextlib

import numpy as np

from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..faults import CannotCheck, Fault, described
from .registry import Found, check, rows


def label_columns(group: BatchGroup) -> list[str]:
    has_token_labels = group.objective in ("tokens", "seq2seq") and "labels" in group.batches[0].arrays
    return [*group.class_columns[:1], *["labels"] * has_token_labels]


@check(lambda group: rows(group) if label_columns(group) and group.setup.trainer else None, training_only=True)
def unused_label(group: BatchGroup) -> Found:
    """The labels of these rows do not change the loss, or their class has no weight in it.
    Fix: Use a loss that reads the labels. If it takes each pair for a positive, remove the negatives and the column."""
    for name in label_columns(group):
        if (changes := changes_the_loss(group, name)) is None:
            raise CannotCheck("The loss does not run on these rows with other labels. Mend any other finding first.")
        if not changes and len(values := np.setdiff1d(group.class_column(name), IGNORED_LABEL)) > 1:
            is_cast = group.objective == "causal" and values.all()  # KTO takes any number but 0 for True.
            fix = "Make the labels True and False. The loss takes each number but 0 for True." * bool(is_cast)
            yield Fault(group.places, f"The loss is the same if {name!r} is {values[0]} or {values[-1]}", fix)


def changes_the_loss(group: BatchGroup, name: str) -> bool | None:
    """Whether other values in this column give another loss or another gradient. `None` if that cannot be tried."""

    def outcome(*values: float) -> object:
        given = group.usual_step().rows  # A loss on triplets needs two rows of one class.
        if name in group.class_columns and IGNORED_LABEL in (labels := group.class_column(name)):
            is_labelled = (labels != IGNORED_LABEL).reshape(len(group.rows), -1).any(1)  # as with several tasks
            given = [group.passed[at] for at in np.flatnonzero(is_labelled)[:2]]
        if (attempt := group.questions.attempt(given * len(given), **{name: values})) is None or attempt.error:
            return None
        # Before training, KTO's loss is the same for both labels, and only its gradient differs.
        with group.questions.running(attempt.batch) as step:
            trace = step.trace(np.shape(attempt.batch["input_ids"])) if group.objective == "causal" else None
        return attempt.loss, trace and trace.size

    def answer() -> bool | None:
        values = np.setdiff1d(group.class_column(name), IGNORED_LABEL).astype(float)
        if len(group.out_of_range) or not len(values := values[np.isfinite(values)]):
            return None
        low, high = values[0], values[-1] if len(values) > 1 else float(values[0] == 0)
        outcomes = {outcome(low), outcome(high), outcome(low, high), outcome(high, low)}
        return None if outcomes == {None} else len(outcomes) > 1

    with contextlib.suppress(CannotCheck):  # The check of the step reports this.
        return group.questions.once(("changes the loss", name), answer)
    return None


@check(rows, training_only=True)
def frozen_weights(group: BatchGroup) -> Found:
    """The targets of these rows need weights that are frozen, such as a new head or new embeddings.
    Fix: Set requires_grad on the weights that should learn. Load an adapter with is_trainable=True."""
    runner, setup, outputs = group.questions.runner, group.setup, group.outputs
    from ...models import frozen

    if setup.trainer is not None and (name := setup.trainer.missing_weight()):
        fix = "Make it from model.parameters(), once the model is complete."
        yield Fault(group.places, f"The optimizer lacks {name}", fix)
    elif frozen.is_frozen(runner.model):
        if setup.trainer is not None and not setup.has_own_loss:  # That loss may have weights of its own.
            yield Fault(group.places, "No weight of the model is trained")
    elif setup.head in ("sequence", "token", "choice", "answer"):
        if names := frozen.frozen_new_head(runner):
            yield Fault(group.places, "The checkpoint has no such head, and it is frozen", _unfreeze(names))
    elif group.objective != "tokens" and (names := frozen.frozen_embeddings(runner)):
        added, loaded = setup.added_tokens.values(), getattr(setup.tokenizer, "init_kwargs", {})
        new = group.questions.once("untrained tokens", lambda: frozen.untrained_tokens(runner, added))
        since_loading = [index for index in added if index not in loaded.get("added_tokens_decoder", added)]
        cause = "A token that was added to the vocabulary is scored, and its embedding is frozen"
        yield outputs.at(np.isin(outputs.labels, [*new, *since_loading]), cause, _unfreeze(names))


def _unfreeze(names: list[str]) -> str:
    return f"Pass modules_to_save={names} to the adapter's config, or set requires_grad on these modules."


@check(lambda group: rows(group) if group.setup.trainer else None, training_only=True, sampled=True)
def wrong_updates(group: BatchGroup) -> Found:
    """The optimizer's steps would destroy the weights, or would hardly change them.
    Fix: Set a learning_rate that suits the optimizer. For AdamW, that is between about 1e-6 and 1e-3."""
    if (trainer := group.setup.trainer) is None or not trainer.shows_its_optimizer:
        raise CannotCheck("An engine or a method of your own makes the optimizer. Watch the loss of the first steps.")
    name = group.questions.runner.name  # It raises for a sharded model, whose weights one rank cannot read.
    try:
        trials = trainer.try_updates()
    except Exception as error:  # An optimizer may need the whole model, or a package that is missing.
        raise CannotCheck(f"The optimizer does not run on a copy of a part of {name} ({described(error)}).") from None
    in_float32 = "Keep the weights that train in float32. bf16=True still computes in 16 bits."
    for dtype, are_finite, changed_share, idle_share, largest_step, ends_in_warmup in trials:
        rounded = f"The steps are so small that about {changed_share:.0%} of the weights in {dtype} change."
        if not are_finite:
            yield Fault(group.places, f"The weights in {dtype} become infinite or NaN", in_float32)
        elif ends_in_warmup:
            yield Fault(group.places, "The run ends in the first half of its warm-up", "Lower warmup_steps.")
        elif idle_share > 0.75:
            fix = "Count the schedule in steps. Trainer advances it after each step, and not after each epoch."
            yield Fault(group.places, f"The rate is near 0 in {idle_share:.0%} of the steps", fix)
        elif largest_step > 1:
            yield Fault(group.places, f"One step is {largest_step:.1f} times as large as the weights")
        elif changed_share < 0.01:
            yield Fault(group.places, rounded, in_float32 * (dtype != "float32"))
        elif changed_share < 0.5:
            group.questions.notes.append(f"{rounded} {in_float32}")

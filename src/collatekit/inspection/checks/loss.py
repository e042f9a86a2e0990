"""Whether the loss, and a head of the user's own, train the model to give the targets."""

import contextlib
import functools

import numpy as np

from ...backends import Array, to_numpy
from ...models.facts import body_of, models_in
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..collated_batch import CollatedBatch
from ..faults import CannotCheck, Fault
from ..model_questions import Attempt
from .learning import label_columns
from .registry import Found, check, rows

_MORE_PADDING = 8  # cells
_WITH_OWN_HEADS = ("classes", "tokens", "rows", "pairs")
_TRIED_BATCHES = 5
_NO_LIMIT = -1e4  # No sound loss of classes or ratings gets this low.
_MOST_CLASSES = 32  # that are tried one by one


@check(
    lambda group: rows(group) if group.setup.trainer else None,
    unless="unused_label frozen_weights bad_label",
    training_only=True,
    sampled=True,
)
def wrong_loss(group: BatchGroup) -> Found:
    """The loss of these rows does not train the model to give their targets.
    Fix: Pass the logits to cross_entropy. Move their classes to the second axis with transpose, and not with view."""
    step = None
    with contextlib.suppress(CannotCheck):  # The check of the step reports this.
        step = group.usual_step()
    if step is None or step.error is not None:
        raise CannotCheck("The loss does not run here. Mend any other finding first, or train one step.")
    if step.misuse is not None and not step.misuse.is_of_a_label:
        yield Fault(group.places, step.misuse.cause, step.misuse.fix)
    if group.setup.has_own_loss and group.objective in ("rows", "classes") and step.misuse is None:
        lonely = [batch.rows for batch in group.batches[:_TRIED_BATCHES] if _has_no_two_alike(group, batch)]
        steps = filter(None, map(group.questions.attempt, lonely))
        if 2 * sum(one.loss == 0 for one in steps) > len(group.batches[:_TRIED_BATCHES]):
            fix = "Raise the batch size, or use a sampler that puts rows of one class together."
            yield Fault(group.places, "The loss compares rows, and most batches have none to compare", fix)
    if group.setup.trainer is not None and group.setup.trainer.reference_trains():
        yield Fault(group.places, "The reference model has the weights that train", "Make it with copy.deepcopy.")
    yield from _wrong_weights(group, step)
    if group.objective == "pairs" and not group.has_labels.any() and len(group.ids) == 2 * len(group.rows):
        yield from _wrong_preference(group, step)
    if group.setup.has_own_loss or group.setup.head is None:
        for name in label_columns(group)[:1] if group.objective != "seq2seq" else ():
            yield from _wrong_direction(group, step, name)
        for name in group.class_columns[:1] if step.misuse is None and not len(group.out_of_range) else ():
            yield from _wrong_optimum(group, name)
        if group.objective in _WITH_OWN_HEADS and {"input_ids", "attention_mask"} <= step.batch.keys():
            yield from _wrong_reading(group, step)


def _wrong_weights(group: BatchGroup, step: Attempt) -> Found:
    """The gradient has to reach the model and its body, and the optimizer knows only the model's weights."""
    model = group.questions.runner.model
    with group.questions.running(step.batch) as running:
        if (reached := running.reached_weights()) is None:
            return
    for name, part in [("model", model), *(("model's body", body_of(one)) for one in models_in(model)[:1])]:
        if (own := {id(one) for one in part.parameters() if one.requires_grad}) and own.isdisjoint(reached):
            yield Fault(group.places, f"No gradient reaches the {name}", "Remove detach(), or train weights that run.")
    if reached - set(map(id, model.parameters())) and not group.setup.has_own_loss:  # That may have its own weights.
        fix = "Make each layer in __init__, and keep a list of layers in an nn.ModuleList."
        yield Fault(group.places, "A layer is not among the model's parameters, so it is never trained", fix)


def _wrong_optimum(group: BatchGroup, name: str) -> Found:
    """The outputs that make the loss smallest have to exist, and to differ for different labels."""
    labels = group.class_column(name).reshape(len(group.rows), -1)
    ranked = [at for at in labels[:, 0].argsort() if labels[at, 0] != IGNORED_LABEL and np.isfinite(labels[at]).all()]
    places = [ranked[len(ranked) // 2], ranked[-1]] if ranked else []
    if not places or (step := group.questions.attempt([group.passed[at] for at in places])) is None or step.error:
        return
    with group.questions.running(step.batch) as running:
        best = running.optimum(len(places))
    usual, highest = labels[places]
    if best is not None and best.loss < _NO_LIMIT:
        fix = "Check its sign, and what it takes: kl_div and nll_loss take log-probabilities."
        yield Fault(group.places, "The loss falls without a limit as the logits grow", fix)
    elif best is not None and best.is_at_rest and best.outputs.any() and (usual != highest).any():
        cause = f"The best output is the same for the labels {usual[0]:g} and {highest[0]:g}"
        fix = "Remove the sigmoid or the clamp before the loss, or scale the labels to its range."
        yield Fault(group.places if np.array_equal(*best.outputs) else [], cause, fix)


def _has_no_two_alike(group: BatchGroup, batch: CollatedBatch) -> bool:
    """Elsewhere, a loss of 0 may only mean that the model knows these rows already."""
    classes = [len(np.unique(batch.arrays[name])) for name in group.class_columns[:1]]
    return len(batch.rows) in (1, *classes)


def _wrong_direction(group: BatchGroup, step: Attempt, name: str) -> Found:
    """A sound loss raises the logit of each cell's own label. A difference cancels the terms that read no label."""
    labels = group.class_column(name)
    top = int(labels.max(initial=0)) if labels.dtype.kind == "i" else 0
    classes = int(group.setup.limit("num_labels")) if group.setup.classifies else top + 1
    gradient = functools.partial(group.questions.label_gradient, step.rows, name, classes)
    pattern = np.array([0, 0, 1, 0, 1, 1, 1]) * top  # No reversal or shift of the rows leaves it as it is.
    if not 0 < top < classes or group.is_ordinal():
        return
    if not (first := gradient(*pattern)) or not (second := gradient(*top - pattern)):
        return
    change = first[0] - second[0]
    lowering = (change[:, top] - change[:, 0]) * np.where(first[1] == top, 1, -1)
    if (lowering > 1e-9).sum() > 0.1 * (lowering < 0).sum():
        yield Fault(group.places, "The loss lowers the logits of right labels")
    values, counts = np.unique(labels[labels >= 0], return_counts=True)
    common, rare, present = values[counts.argmax()], values[counts.argmin()], values[:_MOST_CLASSES].tolist()
    # Focal loss usually gives the common class three times the weight.
    if counts.max() > 3 * counts.min() and (found := gradient(common, rare)) and {common, rare} <= {*found[1]}:
        weights = [np.abs(found[0][found[1] == value]).mean() for value in (common, rare)]
        if weights[0] > 3.5 * weights[1] > 0:
            yield Fault(group.places, "The commonest class weighs far more than the rarest", "Invert the weights.")
    idle = [value for value in present if (found := gradient(value)) and np.abs(found[0]).max(initial=0) < 1e-7]
    if idle == present and change.any():
        yield Fault(group.places, "The loss compares rows, and not classes", "Take the softmax over the last axis.")
    for value in idle if idle != present else ():
        cause, fix = f"The class {value} has no loss", "Give it a weight above 0, and ignore only -100."
        if group.objective == "tokens":
            yield group.inputs.at(group.inputs.labels == value, cause, fix)
        else:
            yield Fault(group.places[(labels == value).reshape(len(group.rows), -1).any(1)], cause, fix)


def _wrong_preference(group: BatchGroup, step: Attempt) -> Found:
    """The loss has to raise the score of each row's first example, and to lower that of its second."""
    with group.questions.running(step.batch) as running:
        gradient = running.gradient_at_equal_logits([count := 2 * len(step.rows)])
    is_first = np.arange(count) % 2 == 0 if group.owners[0] == group.owners[1] else np.arange(count) < count // 2
    if gradient is not None and gradient.shape[1] == 1 and (gradient[is_first] > 0).any():
        fix = "Subtract each rejected score from its chosen one. trl needs all chosen rows before the rejected ones."
        yield Fault(group.places, "The loss lowers the scores of chosen answers", fix)


def _wrong_reading(group: BatchGroup, step: Attempt) -> Found:
    """A head's outputs have to change with the tokens of a row, and not with its padding or with another row."""

    def outputs(**changes: Array) -> Array | None:
        with contextlib.suppress(CannotCheck), group.questions.running({**step.batch, **changes}) as running:
            return running.head_outputs()
        return None  # A model may need the width that its collator gives.

    ids, is_token = to_numpy(step.batch["input_ids"]), to_numpy(step.batch["attention_mask"]) != 0
    if ids.ndim != 2 or is_token.shape != ids.shape or (plain := outputs()) is None or len(plain) != len(ids):
        return
    is_word = is_token & ~np.isin(ids, group.setup.special_ids) & (np.arange(ids.shape[1]) > 0)
    others = np.where(is_word, ids[is_word].max(initial=0), ids)
    if plain.ndim == 2 and (others != ids).any() and np.all(plain == outputs(input_ids=others)):
        yield Fault(group.places, "The head reads only the first token", "Pool the last token of a causal model.")
    rounding = group.questions.runner.rounding * np.abs(plain).max()
    changed = outputs(input_ids=np.concatenate([others[:1], ids[1:]]))
    if changed is not None and changed.shape == plain.shape and np.abs(changed - plain)[1:].max(initial=0) > rounding:
        fix = "Pool and normalize along the tokens. Give an LSTM or an attention layer batch_first=True."
        yield Fault(group.places, "The tokens of one row change the head's outputs for another", fix)

    has_room = ids.shape[1] + _MORE_PADDING < group.setup.limit("max_position_embeddings") - 1
    if has_room and is_token[:, 0].all() and (padded := outputs(**_more_padding(group, step))) is not None:
        if plain.shape[:-1] == ids.shape and padded.shape[1] > plain.shape[1]:
            plain, padded = plain[is_token], padded[:, : ids.shape[1]][is_token]
        if padded.shape == plain.shape and np.abs(padded - plain).max() > rounding:
            fix = "Pass the attention_mask to the model, and pool only the tokens that it keeps."
            yield Fault(group.places, "More padding changes the head's outputs", fix)


def _more_padding(group: BatchGroup, step: Attempt) -> dict[str, Array]:
    wider = {}
    for name, values in step.batch.items():
        is_aligned = getattr(values, "shape", None) == np.shape(step.batch["input_ids"])
        if is_aligned and name not in group.class_columns:
            filler = IGNORED_LABEL if "label" in name else (group.setup.pad_id or 0) * (name == "input_ids")
            wider[name] = np.pad(to_numpy(values), ((0, 0), (0, _MORE_PADDING)), constant_values=filler)
    return wider

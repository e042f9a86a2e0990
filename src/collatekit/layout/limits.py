"""Checking a packed layout against what is known of the model, before a form's inputs are made for it."""

from ..backends import Backend
from ..errors import warn_once
from .forms import FORMS, Inputs, ModelFacts, facts_of, form_inputs
from .padded import PackedLayout

NO_DISPATCH = (
    "accelerate joins the batches of streamed data and splits them again, which breaks this packed batch. "
    'Pass accelerator_config={"dispatch_batches": False} to TrainingArguments.'
)
_NO_FORM = (
    "This collator packs examples, but it does not know your model. Most models let packed examples attend to each "
    "other, and raise no error. Pass model=model, and the collator finds the inputs that keep the examples apart."
)
_USUAL_PADDING = 3  # Random padded batches compute about this many cells for each token.


def packed_inputs(
    attention: str | None,
    layout: PackedLayout,
    backend: Backend,
    *,
    owner: object,
    is_flat: bool,
    predicts_next: bool | None,
    start: int,
    with_seq_idx: bool,
) -> Inputs:
    """The inputs that keep the layout's examples apart. Each warning is given once for the `owner`."""
    facts = facts_of(attention)
    if facts.refusal is not None:
        raise ValueError(facts.refusal)
    if attention is None:
        warn_once(owner, _NO_FORM)
        attention = "flash" if is_flat else "positions"
    elif facts.causal is None:
        facts = _completed(attention, facts, predicts_next)
    _check_sizes(facts, layout, is_flat)
    if facts.warning is not None:
        warn_once(owner, facts.warning)
    if facts.dense_width is not None and _costs_more_than_padding(layout, facts.dense_width):
        message = (
            f"These packed rows have {layout.width:,} tokens, and the model's attention pays for the square of that. "
            "They probably train more slowly than padded batches would. Call collatekit.unpad(model) before you "
            "build the collator, or pack shorter rows."
        )
        warn_once(owner, message, "dense mask")
    if (attention == "flash" or facts.has_cache) and backend.batch_will_be_dispatched():
        raise ValueError(NO_DISPATCH)
    if start or with_seq_idx:
        facts = facts._replace(start=start or facts.start, needs_seq_idx=facts.needs_seq_idx or with_seq_idx)
    return form_inputs(attention, facts, layout, backend)


def _completed(name: str, facts: ModelFacts, causal: bool | None) -> ModelFacts:
    """Without a trial, the collator's objective says whether the model is causal."""
    if FORMS[name].is_mask and causal is None:
        raise ValueError(
            f"attention={name!r} needs to know whether the model is causal. Pass model=model, or set predicts_next on "
            "your collator's class."
        )
    if name == "layer_masks" and not facts.layer_types:
        raise ValueError('attention="layer_masks" needs the layer types in the model\'s config. Pass model= too.')
    if name in ("mask", "square_mask") and facts.window is not None and len(facts.layer_types) > 1:
        raise ValueError(
            "Only some layers of this model have a sliding window, so one mask cannot serve them all. "
            'Use attention="layer_masks".'
        )
    return facts._replace(causal=causal, has_cache=(name == "positions" or facts.has_cache) and causal is not False)


def _check_sizes(facts: ModelFacts, layout: PackedLayout, is_flat: bool) -> None:
    if facts.widest is not None and layout.width > facts.widest:
        one_row = " and a batch size of 1, since this form joins all rows of a batch" * is_flat
        raise ValueError(
            f"A packed row has {layout.width} tokens, but this model is exact only up to {facts.widest}. Beyond that, "
            f"it treats a token by its place in the row. Use PackedDataset(max_length={facts.widest}){one_row}."
        )
    if facts.longest is not None and (longest := max(layout.examples.sizes)) > facts.longest:
        raise ValueError(
            f"An example has {longest} tokens, but this model's sliding window of {facts.longest} does not work in "
            f"packed rows. Pass max_length={facts.longest} to the collator, or pad instead of packing."
        )


def _costs_more_than_padding(layout: PackedLayout, hidden_size: int) -> bool:
    """For each token and unit of width, a layer's weights cost 12 times its width, and attention twice the row."""
    weights, mean_length = 12 * hidden_size, layout.examples.total / len(layout.examples)
    return weights + 2 * layout.width > _USUAL_PADDING * (weights + 2 * mean_length)

"""Checking a packed layout against what is known of the model, before a form's inputs are made for it."""

from collections.abc import Collection

from ..backends import Backend
from ..backends.interface import NEEDS_SHARING
from ..errors import warn_once
from .forms import FORMS, Form, ModelFacts
from .padded import PackedLayout

UNPAD_OR_PAD = "Call collatekit.unpad(model) before you build the collator, or pad instead of packing."
# A model builds masks for images from these columns. In a packed row, Gemma 3 takes those of the first example for all.
_IMAGE_MARKS = ("token_type_ids", "cross_attention_mask")
_USUAL_PADDING = 3  # Random padded batches compute about this many cells for each token.


def usable_form(form: Form | None, predicts_next: bool | None) -> Form:
    """The form with all facts that its inputs need. Without a trial, the objective says whether the model is causal."""
    if form is None:
        raise ValueError(
            "This batch is packed, but the collator does not know your model. Most models let packed examples attend "
            "to each other. Pass model=model to the collator, and it finds the inputs that keep the examples apart. "
            "If you know those inputs, name them with attention=."
        )
    if form.try_again is not None:
        form.try_again(form)
    name, facts = form.name, form.facts
    if facts.refusal is not None:
        raise ValueError(facts.refusal)
    if form.later_problem is not None and (reason := form.later_problem()):
        raise ValueError(f"The model got an adapter, and now it cannot be packed: {reason}. Pad instead of packing.")
    if facts.causal is not None:
        return form
    if FORMS[name].is_mask and predicts_next is None:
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
    has_cache = (name == "positions" or facts.has_cache) and predicts_next is not False
    return form.with_facts(causal=predicts_next, has_cache=has_cache)


def form_for_groups(form: Form, backend: Backend) -> Form:
    """`unpad` may come after the collator, so only the model can refuse such rows. They have no fixed width to fill."""
    if backend.name != "pt":
        raise ValueError(f'{NEEDS_SHARING} Only torch models do. Use return_tensors="pt", or leave out group_by.')
    facts = form.facts._replace(start=form.facts.start or 0, one_row=True, is_unpadded=True, needs_unpad=True)
    return Form("flash" if form.name == "flash" else "positions", facts)


def form_for_images(form: Form, layout: PackedLayout) -> Form:
    """If no row has two examples, `unpad` would not see that it is packed. The model then counts its own positions."""
    return form.with_facts(start=None) if form.facts.text_only and len(layout.segments) == layout.shape[0] else form


def relies_on_unpad(facts: ModelFacts, layout: PackedLayout, owner: object, with_images: Collection[str] = ()) -> bool:
    """Whether these rows are right only under `unpad`. For a model that is not unpadded, that is an error.

    `with_images` names the columns of a batch that has images.
    """
    problem = _problem(facts, layout)
    if with_images and (facts.text_only or any(name.endswith(_IMAGE_MARKS) for name in with_images)):
        problem = (
            "This model builds its own positions or masks for images, so rows with images cannot be packed without "
            f"unpad, or with attention= naming a mask. {UNPAD_OR_PAD}"
        )
    if facts.is_unpadded:
        return (facts.needs_unpad or problem is not None) and len(layout.segments) > layout.shape[0]
    if problem is not None:
        raise ValueError(problem)
    if facts.dense_width is not None and _costs_more_than_padding(layout, facts.dense_width):
        message = (
            f"These packed rows have {layout.width:,} tokens, and the model's attention pays for the square of that. "
            "They probably train more slowly than padded batches would. Call collatekit.unpad(model) before you "
            "build the collator, or pack shorter rows."
        )
        warn_once(owner, message, "dense mask")
    return False


def _problem(facts: ModelFacts, layout: PackedLayout) -> str | None:
    longest = max(layout.examples.sizes)
    if facts.widest is not None and layout.width > facts.widest:
        one_row = " and a batch size of 1, if the form joins all rows of a batch" * (layout.shape[0] == 1)
        return (
            f"A packed row has {layout.width} tokens, but this model is exact only up to {facts.widest}. Beyond that, "
            f"it treats a token by its place in the row. Use PackedDataset(max_length={facts.widest}){one_row}."
        )
    if facts.longest is not None and longest > facts.longest:
        return (
            f"An example has {longest} tokens, but this model's sliding window of {facts.longest} does not work in "
            f"packed rows. Pass max_length={facts.longest} to the collator, or pad instead of packing."
        )
    if facts.router_loss and not layout.is_full:
        return (
            "This model adds a router's loss, which would count the filler of a packed row as tokens. Leave out "
            f"pad_to_multiple_of, so that the row needs no filler. Or else: {UNPAD_OR_PAD}"
        )
    if facts.rescales_from is not None and min(layout.examples.sizes) < longest > facts.rescales_from:
        return (
            f"An example has {longest} tokens. Beyond {facts.rescales_from}, this model's RoPE changes its factors, "
            f"also for the examples that are packed with it. {UNPAD_OR_PAD}"
        )
    return None


def _costs_more_than_padding(layout: PackedLayout, hidden_size: int) -> bool:
    """For each token and unit of width, a layer's weights cost 12 times its width, and attention twice the row."""
    weights, mean_length = 12 * hidden_size, layout.examples.total / len(layout.examples)
    return weights + 2 * layout.width > _USUAL_PADDING * (weights + 2 * mean_length)

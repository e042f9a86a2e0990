"""A collator's settings for packing, and what they add to its batches."""

from typing import Any, Protocol

import numpy as np

from ..backends import Array, Backend
from ..columns.errors import bad_length, check_count, warn_once
from ..columns.layout import PackedLayout
from ..models.trial import choose_form
from ..tokenizer_protocol import Tokenizer
from .forms import Form, ModelFacts, facts_of, form_inputs

_UNASKED = (
    "Most models let packed examples attend to each other without an error. Pass model=model to have the inputs "
    'that keep them apart found by a trial, or name them with attention=, as in attention="flash".'
)


class Packs(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def padding_free(self) -> bool: ...
    @property
    def attention(self) -> str | None: ...
    @property
    def position_ids_start(self) -> int: ...
    @property
    def return_seq_idx(self) -> bool: ...


def form_for_model(settings: Packs, model: object) -> Form:
    """A refusal is raised now if the collator always packs, and otherwise with the first packed row."""
    start = check_count("position_ids_start", settings.position_ids_start, least=0)
    form = choose_form(model, settings.tokenizer, settings.attention, start)
    if form.facts.refusal is not None and settings.padding_free:
        raise ValueError(form.facts.refusal)
    return form


def expects_packed(settings: Packs) -> bool:
    return settings.attention not in (None, "refused")


def is_flat(settings: Packs) -> bool:
    """Whether packed examples all go into one row."""
    return bool(settings.padding_free) or settings.attention == "flash"


def packed_inputs(
    settings: Packs, owner: object, layout: PackedLayout, causal: bool | None, backend: Backend
) -> dict[str, Any]:
    """`causal` is what the objective is, for when no trial has said what the model is."""
    name, facts = settings.attention, facts_of(settings.attention)
    if facts.refusal is not None:
        raise ValueError(facts.refusal)
    if name is None:
        warn_once(owner, _UNASKED)
        name = "flash" if settings.padding_free else "positions"
    elif facts.causal is None:
        facts = _completed(name, facts, causal)
    if facts.widest is not None and layout.width > facts.widest:
        problem = f"but the model treats tokens beyond {facts.widest} by their place in the row"
        raise bad_length("input_ids", 0, layout.width, problem, f"Pack rows of {facts.widest}, with PackedDataset.")
    if settings.position_ids_start or settings.return_seq_idx:
        start = check_count("position_ids_start", settings.position_ids_start, least=0) or facts.start
        facts = facts._replace(start=start, needs_seq_idx=facts.needs_seq_idx or settings.return_seq_idx)
    if (name == "flash" or facts.has_cache) and backend.is_split_across_ranks():
        raise ValueError(
            "accelerate joins and splits the batches of streamed data for the ranks, which this packed batch cannot "
            'take. Pass accelerator_config={"dispatch_batches": False} to TrainingArguments.'
        )
    return form_inputs(name, facts, layout, backend)


def _completed(name: str, facts: ModelFacts, causal: bool | None) -> ModelFacts:
    if "mask" in name and causal is None:
        raise ValueError(f"attention={name!r} has to know whether it is causal. Set predicts_next on your class.")
    if name == "layer_masks" and not facts.layer_types:
        raise ValueError(
            'attention="layer_masks" needs the layer types and the window. Pass model= too, for its config.'
        )
    if name in ("mask", "square_mask") and facts.window is not None and len(facts.layer_types) > 1:
        raise ValueError(
            'Only some of this model\'s layers have a window, so one mask cannot serve. Use "layer_masks".'
        )
    return facts._replace(causal=causal, has_cache=name == "positions" and causal is not False)


def left_padded_positions(settings: Packs, present: Array, pads_left: bool) -> dict[str, Array]:
    """For a model that was tried and takes them: without these, GPT-2 counts the padding."""
    facts = facts_of(settings.attention)
    if facts.causal is None or facts.start is None or facts.text_only or not (pads_left or not present[:, :1].all()):
        return {}
    return {"position_ids": np.maximum(present.cumsum(1, dtype=np.int64) - 1, 0) + facts.start}

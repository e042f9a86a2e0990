"""The table of forms. A form is a set of inputs that keeps packed examples apart. Each model obeys only some."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends import Array, Backend, Tensor, backend_of, to_numpy
from ..pickles import PickledAsData, Values
from ..rows.ragged import Rows
from .padded import PackedLayout
from .unpacking import unpack

Attention = Literal["positions", "flash", "mask", "layer_masks", "square_mask", "segments"]
Inputs = dict[str, Any]  # arrays, tensors, numbers, flags, and dicts of masks

FULL, SLIDING = "full_attention", "sliding_attention"
# A mask adds the lowest number of its dtype to the scores of hidden tokens. bfloat16's serves float32 too.
_LOWEST_FLOAT16, _LOWEST_BFLOAT16 = -65504.0, -3.3895313892515355e38


class ModelFacts(NamedTuple):
    """What a collator remembers of a model. Stored pickles hold the names of these fields."""

    causal: bool | None = None  # `None` if no trial has run
    start: int | None = 0  # the first position, or `None` if the model takes no position ids
    has_cache: bool | None = None  # whether a batch has to turn the cache off
    needs_seq_idx: bool = False
    dtype: str = "float32"
    layer_types: tuple[str, ...] = ()
    window: int | None = None
    widest: int | None = None  # the widest row that is exact
    text_only: bool = False
    refusal: str | None = None
    requested: str | None = None  # the form that the user named
    one_row: bool = False  # whether the form is exact only in a batch of one row
    longest: int | None = None  # the longest example that is exact
    shifts_labels: bool | None = None  # whether the model's loss predicts a label from the token before it
    dense_width: int | None = None  # the hidden size of a model whose attention pays for the square of a row
    router_loss: bool = False  # whether the loss has a router's term, which counts every cell
    rescales_from: int | None = None  # the position from which RoPE changes its factors for the whole batch
    is_unpadded: bool = False
    needs_unpad: bool = False  # whether packed rows are wrong without `unpad`, whatever their sizes
    tried_on: str | None = None  # the model's class and attention


_NO_FACTS = ModelFacts()


@dataclass(eq=False, repr=False)
class Form(PickledAsData):
    """A form's name, and what is known of the model. `collator.attention` holds one, which equals its name."""

    name: str
    facts: ModelFacts = _NO_FACTS
    # For a model that could not run: this runs the trial if the model can run now, and updates the form.
    try_again: Callable[["Form"], None] | None = None
    # This says why the model that was tried cannot be packed any longer, if that is so.
    later_problem: Callable[[], str | None] | None = None

    _collatekit_private = ("facts", "try_again", "later_problem")

    def with_facts(self, **changes: Any) -> "Form":
        return Form(self.name, self.facts._replace(**changes))

    def __eq__(self, other: object) -> bool:
        return (self.name, self.facts) == (other.name, other.facts) if isinstance(other, Form) else self.name == other

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        shown = "".join(f", {name}={value!r}" for name, value in self._collatekit_save().items())
        return f"Form({self.name!r}{shown})" if shown else repr(self.name)

    def _collatekit_save(self) -> Values:
        pairs = zip(ModelFacts._fields, self.facts, _NO_FACTS, strict=True)
        return {name: value for name, value, default in pairs if value != default}

    def _collatekit_load(self, values: Values) -> None:
        self.facts = ModelFacts(**values)


def checked_form(attention: Form | str | None) -> Form | None:
    if attention is None or isinstance(attention, Form):
        return attention
    if not isinstance(attention, str) or attention not in FORMS:
        raise ValueError(
            f"attention={attention!r} is unknown. Pass model=model to have the form found, or one of {list(FORMS)}."
        )
    return Form(attention)


def facts_of(attention: Form | str | None) -> ModelFacts:
    return form.facts if (form := checked_form(attention)) else _NO_FACTS


def boundaries(examples: Rows) -> Inputs:
    """Where the examples of one flat row begin and end, as FlashAttention takes it."""
    edges, longest = np.array([0, *itertools.accumulate(examples.sizes)], np.int32), max(examples.sizes)
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}


def _additive_mask(layout: PackedLayout, facts: ModelFacts, window: int | None, backend: Backend) -> Tensor:
    """It is not boolean, since eager and flex attention would add a boolean mask to the scores too."""
    hidden = np.float32(_LOWEST_FLOAT16 if facts.dtype == "float16" else _LOWEST_BFLOAT16)
    visible = layout.visible(bool(facts.causal), window)
    return backend.floats(np.where(visible[:, None], np.float32(0), hidden), facts.dtype)


def _one_mask(layout: PackedLayout, facts: ModelFacts, backend: Backend) -> Inputs:
    return {"attention_mask": _additive_mask(layout, facts, facts.window, backend)}


def _square_mask(layout: PackedLayout, facts: ModelFacts, backend: Backend) -> Inputs:
    return {"attention_mask": layout.visible(bool(facts.causal), facts.window).astype(np.int64)}


def _layer_masks(layout: PackedLayout, facts: ModelFacts, backend: Backend) -> Inputs:
    windows = {kind: facts.window if kind == SLIDING else None for kind in facts.layer_types}
    return {"attention_mask": {kind: _additive_mask(layout, facts, size, backend) for kind, size in windows.items()}}


class FormRule(NamedTuple):
    inputs: Callable[[PackedLayout, ModelFacts, Backend], Inputs]  # beside the position ids
    is_mask: bool = False  # A mask replaces the model's own, so it needs the direction and the window.
    one_row: bool = False


FORMS: dict[str, FormRule] = {
    "positions": FormRule(lambda *_: {}),
    "flash": FormRule(lambda layout, *_: boundaries(layout.segments), one_row=True),
    "mask": FormRule(_one_mask, is_mask=True),
    "layer_masks": FormRule(_layer_masks, is_mask=True),
    "square_mask": FormRule(_square_mask, is_mask=True),
    "segments": FormRule(lambda layout, *_: {"segment_ids": layout.segment_ids()}),
}


def needs_one_row(attention: Form | str | None) -> bool:
    return str(attention) in FORMS and (FORMS[str(attention)].one_row or facts_of(attention).one_row)


def form_inputs(form: Form, layout: PackedLayout, backend: Backend) -> Inputs:
    facts = form.facts
    inputs: Inputs = {} if facts.start is None else {"position_ids": layout.positions(facts.start)}
    inputs |= FORMS[form.name].inputs(layout, facts, backend)
    if facts.needs_seq_idx:
        inputs["seq_idx"] = layout.segment_numbers()
    if facts.has_cache:  # A model with a cache does not look for positions that restart.
        inputs["use_cache"] = False
    return inputs


def takes_left_padding(attention: Form | str | None) -> bool:
    """Whether the trial has shown that the model obeys position ids, so that padding on the left moves no token."""
    facts = facts_of(attention)
    obeys = facts.refusal is None and not facts.needs_unpad and not facts.text_only
    return obeys and facts.causal is not None and facts.start is not None


def left_padding_inputs(attention: Form | str | None, present: Array, pads_left: bool) -> dict[str, Array]:
    """Position ids for rows that are padded on the left, if the model takes them. Without, GPT-2 counts padding."""
    facts = facts_of(attention)
    if facts.causal is None or facts.start is None or facts.text_only or not (pads_left or not present[:, :1].all()):
        return {}
    return {"position_ids": np.maximum(present.cumsum(1, dtype=np.int64) - 1, 0) + facts.start}


def mend_boundaries(batch: dict[str, Any]) -> None:
    """On streamed data, accelerate cuts every tensor to the batch size, which leaves one edge. This restores all."""
    edges, positions = batch["cu_seq_lens_q"], batch.get("position_ids")
    backend = backend_of(edges)
    if backend is not None and tuple(edges.shape) == (1,) and backend.owns(positions) and "max_length_q" in batch:
        flat = to_numpy(positions).reshape(-1)
        whole = boundaries(unpack(Rows([len(flat)]), None, flat).examples)
        batch.update({name: backend.beside(whole[name], edges) for name in ("cu_seq_lens_q", "cu_seq_lens_k")})

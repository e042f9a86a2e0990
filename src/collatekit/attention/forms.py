"""The inputs that keep packed examples apart. Models differ in which of these forms they honour."""

import itertools
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..backends import Array, Backend, Tensor, backend_of, to_numpy
from ..columns.errors import check_size
from ..columns.layout import PackedLayout
from ..columns.ragged import Rows

Attention = Literal["positions", "flash", "mask", "layer_masks", "square_mask", "segments"]
FORMS: tuple[str, ...] = get_args(Attention)

FULL, SLIDING = "full_attention", "sliding_attention"
# What a mask adds to the scores of hidden tokens: the least number that the dtype holds.
_HIDDEN = {"float16": -65504.0}
_HIDDEN_OTHERWISE = -3.3895313892515355e38  # bfloat16's


class ModelFacts(NamedTuple):
    """What a collator remembers of a model. Stored pickles name this class, so new fields go at its end."""

    causal: bool | None = None
    start: int | None = 0  # its first position, or `None` if it takes no position ids
    has_cache: bool | None = None
    needs_seq_idx: bool = False
    dtype: str = "float32"
    layer_types: tuple[str, ...] = ()
    window: int | None = None
    widest: int | None = None  # beyond this, it treats a token by its place in the row
    text_only: bool = False
    refusal: str | None = None


class Form(str):
    """A form's name, which also carries the facts, so that they go wherever `collator.attention` does."""

    facts = ModelFacts()

    @classmethod
    def of(cls, name: str, facts: ModelFacts) -> "Form":
        form = cls(name)
        form.facts = facts
        return form


def facts_of(attention: str | None) -> ModelFacts:
    if isinstance(attention, Form):
        return attention.facts
    if attention is not None and attention not in FORMS:
        raise ValueError(f"attention={attention!r} is unknown. Use one of {list(FORMS)}, or pass model= instead.")
    return Form.facts


def boundaries(segments: Rows) -> dict[str, Any]:
    """Where the examples of one flat row begin and end, as FlashAttention takes it."""
    edges, longest = np.array([0, *itertools.accumulate(segments.sizes)], np.int32), max(segments.sizes)
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}


def form_inputs(name: str, facts: ModelFacts, layout: PackedLayout, backend: Backend) -> dict[str, Any]:
    inputs: dict[str, Any] = {} if facts.start is None else {"position_ids": layout.positions(facts.start)}
    if name == "flash":
        inputs |= boundaries(layout.segments)
    elif name == "segments":
        inputs["segment_ids"] = layout.segment_ids()
    elif name == "mask":
        inputs["attention_mask"] = _mask(layout, facts, facts.window, backend)
    elif name == "square_mask":
        inputs["attention_mask"] = _visible(layout, facts, facts.window).astype(np.int64)
    elif name == "layer_masks":
        windows = {kind: facts.window if kind == SLIDING else None for kind in facts.layer_types}
        inputs["attention_mask"] = {kind: _mask(layout, facts, window, backend) for kind, window in windows.items()}
    if facts.needs_seq_idx:
        inputs["seq_idx"] = layout.segment_numbers()
    if facts.has_cache:  # with a cache, a model does not look for positions that restart
        inputs["use_cache"] = False
    return inputs


def _visible(layout: PackedLayout, facts: ModelFacts, window: int | None) -> Array:
    """Whom each token may see. A mask takes the place of the model's window, so that goes into it."""
    count, width = layout.shape
    check_size("attention_mask", (count, width, width), count * width * width * 8)
    reach = width if window is None else window - bool(facts.causal)
    near = np.tri(width, k=0 if facts.causal else reach, dtype=bool) & ~np.tri(width, k=-reach - 1, dtype=bool)
    numbers = layout.segment_numbers()
    return np.asarray((numbers[:, :, None] == numbers[:, None, :]) & near)


def _mask(layout: PackedLayout, facts: ModelFacts, window: int | None, backend: Backend) -> Tensor:
    """Additive, since eager and flex attention would add a boolean mask too."""
    hidden = np.float32(_HIDDEN.get(facts.dtype, _HIDDEN_OTHERWISE))
    return backend.floats(np.where(_visible(layout, facts, window)[:, None], np.float32(0), hidden), facts.dtype)


def mend_boundaries(batch: dict[str, Any]) -> None:
    """In place. On streamed data, accelerate cuts every tensor to the batch size, which leaves one edge of many."""
    edges, positions = batch["cu_seq_lens_q"], batch.get("position_ids")
    backend = backend_of(edges)
    if backend is not None and tuple(edges.shape) == (1,) and backend.owns(positions) and "max_length_q" in batch:
        flat = to_numpy(positions).reshape(-1)
        whole = np.append(np.flatnonzero(flat == flat[0]), len(flat)).astype(np.int32)
        batch.update({name: backend.beside(whole.copy(), edges) for name in ("cu_seq_lens_q", "cu_seq_lens_k")})

"""A plan says how the body runs on the examples of a call: in one row, in several, or in groups of similar length."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..layout.forms import SLIDING
from ..layout.grouped import GroupedLayout
from ..layout.shared import SHORTEST_PREFIX, SharedLayout
from ..models.facts import pad_id_of, read_config, text_config
from . import attention_table, compiled_attention
from .block_attention import BlockAttention
from .block_mask import BlockMask
from .device import Indices
from .mixers import Mixer, MixersOfRow
from .model_call import ModelCall, RunPlain
from .neftune import NoiseOfBatch
from .positions import DefaultPositions
from .spread import groups_on

Forward = Callable[..., Any]


class RowForm(NamedTuple):
    """How one row tells the model where its examples are, as the trial found it."""

    kinds: tuple[str | None, ...]  # There is a block mask for each of these kinds of layer. `None` stands for all.
    causal: bool
    uses: int | None = None  # how many times the layers use the masks in a call
    is_by_table: bool = False  # whether all of them do so through sdpa in transformers' table of attention functions
    in_groups: bool = False  # whether an accelerator lacked the kernel for variable lengths
    mixers: Mapping[nn.Module, Mixer] | None = None  # the modules that get whole examples


class Part(NamedTuple):
    """One call of the body."""

    shape: tuple[int, ...]
    cells: Indices  # For each of its cells, the cell of the batch that it holds.
    positions: Indices | None
    filled: Indices | None  # A group has this,
    attentions: dict[str | None, BlockAttention]  # and a row these, by the kind of layer.
    mixers: MixersOfRow | None = None


class RunPlan(NamedTuple):
    parts: list[Part]
    places: Array  # For each token of the examples, where it is among the cells of all parts.
    form: RowForm | None = None

    @property
    def size(self) -> int:
        return sum(int(np.prod(part.shape)) for part in self.parts)

    @property
    def work_of_mixers(self) -> int:
        """What the mixers compute beyond `size`, counted in tokens of the whole body."""
        return round(sum(part.mixers.further_tokens for part in self.parts if part.mixers is not None))


def positions_of(call: ModelCall, default: DefaultPositions | None) -> Array | None:
    """The positions that the plain call would use, for each cell."""
    if "position_ids" in call.arguments:
        return call.positions
    if default is None:
        return None
    # In packed rows, each example gets the positions that it would get alone.
    return default.of_examples(call) if call.is_packed else default.of(call)


def shared_layout(call: ModelCall, positions: Array, shortest_prefix: int = SHORTEST_PREFIX) -> SharedLayout:
    columns = [call.array(name) for name in ("input_ids", "token_type_ids") if name in call.arguments]
    keys = np.stack([*columns, positions], 1)[call.cells.values]
    return SharedLayout(call.cells.rows, keys, shortest_prefix)


def in_rows(
    config: object,
    call: ModelCall,
    layout: SharedLayout,
    positions: Array,
    form: RowForm,
    width: int | None = None,
    grouping: Callable[[Array], list[Array]] | None = None,
) -> RunPlan:
    """All examples in one row or, with a `width`, in several rows of about that width.

    `grouping` takes the lengths of a row's examples, and gives the groups that its mixers run on.
    """
    facts = read_config(config, "")
    windows = {kind: facts.window if kind in (None, SLIDING) else None for kind in form.kinds}
    parts, places, offset = [], np.empty_like(layout.places), 0
    for tokens, row in [(slice(None), layout)] if width is None else layout.split(width):
        by_kind = {
            kind: BlockAttention(row, form.causal, size, call.upload, form.in_groups) for kind, size in windows.items()
        }
        part = _part(call, call.cells.values[tokens][row.tokens][None], positions, None, by_kind)
        if form.mixers is not None:
            groups = grouping(row.examples.lengths) if grouping else groups_on(call.device, row.examples.lengths)
            part = part._replace(mixers=MixersOfRow(form.mixers, row, groups, call.upload))
        parts.append(part)
        places[tokens] = offset + row.places
        offset += row.width
    return RunPlan(parts, places, form)


def in_groups(call: ModelCall, layout: GroupedLayout, default: DefaultPositions | None) -> RunPlan:
    # Examples that already start in the first column get the same positions from the model as before.
    positions = positions_of(call, default if call.pads_left else None)
    groups = zip(layout.tokens, layout.filled, strict=True)
    return RunPlan(
        [_part(call, call.cells.values[tokens], positions, filled, {}) for tokens, filled in groups], layout.places
    )


def _part(
    call: ModelCall,
    cells: Array,
    positions: Array | None,
    filled: Array | None,
    by_kind: dict[str | None, BlockAttention],
) -> Part:
    add, needs_positions = call.upload.add, positions is not None and "position_ids" not in call.arguments
    moved = add(positions[cells]) if needs_positions and positions is not None else None
    return Part(cells.shape, add(cells), moved, None if filled is None else add(filled), by_kind)


def inputs_of(body: nn.Module, call: ModelCall, part: Part, is_compiled: bool = False) -> dict[str, Any]:
    inputs: dict[str, Any] = {name: column[part.cells.on(column.device)] for name, column in call.columns().items()}
    if part.positions is not None:
        inputs["position_ids"] = part.positions.on(call.device).clone()  # A compiled graph would depend on its offset.
    if part.filled is not None:
        filled, mask, pad_id = part.filled.on(call.device), call.arguments.get("attention_mask"), pad_id_of(body.config)
        if pad_id is not None and "input_ids" in inputs:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(filled == 0, pad_id)
        return inputs | {"attention_mask": filled.to(torch.int64 if mask is None else mask.dtype, copy=True)}

    if "token_type_ids" not in inputs and hasattr(getattr(body, "embeddings", None), "token_type_ids"):
        # BERT would cut its default token types from a buffer that is shorter than this row.
        inputs["token_type_ids"] = torch.zeros(part.shape, dtype=torch.int64, device=call.device)
    attention_table.accept_block_mask(text_config(body.config)._attn_implementation)

    def mask_of(kind: str | None, attention: BlockAttention) -> Tensor:
        if part.mixers is not None:
            return part.mixers.mask(attention, call.device, kind)
        return compiled_attention.ticket(attention) if is_compiled else BlockMask(attention, call.device)

    masks = {kind: mask_of(kind, attention) for kind, attention in part.attentions.items()}
    return inputs | {"attention_mask": masks.get(None, masks)}


def without_cache(body: nn.Module, forward: Forward) -> dict[str, bool]:
    """The keywords that make the body return a `ModelOutput` and no cache."""
    parameters = inspect.signature(forward).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    takes_cache = "use_cache" in parameters or (takes_any and hasattr(text_config(body.config), "use_cache"))
    return {"return_dict": True} | ({"use_cache": False} if takes_cache else {})


def run(
    body: nn.Module,
    forward: Forward,
    call: ModelCall,
    plan: RunPlan,
    noise: NoiseOfBatch | None = None,
    is_compiled: bool = False,
) -> list[Any]:
    """The output of each part."""
    outputs, uses = [], None if plan.form is None else plan.form.uses
    for part in plan.parts:
        inputs = inputs_of(body, call, part, is_compiled and plan.form is not None and plan.form.is_by_table)
        with contextlib.nullcontext() if noise is None else noise.picking(part.cells.on(call.device)):
            outputs.append(forward(**inputs, **call.options, **call.for_the_head))
        if uses is not None and uses != sum(attention.uses for attention in part.attentions.values()):
            raise RunPlain("some of its layers did not use the mask that keeps the examples apart")
    return outputs

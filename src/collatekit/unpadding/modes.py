"""Running the body on the examples of a call: in one row, or in groups of similar length."""

import contextlib
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ..backends import Array, Tensor
from ..layout.forms import SLIDING, boundaries
from ..layout.grouped import GroupedLayout
from ..layout.shared import SHORTEST_PREFIX, SharedLayout
from ..models.config import read_config, text_config
from .block_attention import BlockAttention
from .block_mask import BlockMask
from .call import Call
from .neftune import NoiseOfBatch
from .outputs import Restorer
from .patch import Module, Patch
from .positions import DefaultPositions

# How one row tells the model where its examples are: by a block mask, by one for each kind of layer, or by the edges
# that FlashAttention takes.
RowForm = Literal["mask", "layer_masks", "flash"]


class Part(NamedTuple):
    """One call of the body."""

    cells: Tensor  # For each of its cells, the cell of the batch that it holds.
    inputs: dict[str, Any]


class Plan(NamedTuple):
    parts: list[Part]
    places: Array  # For each token of the examples, where it is among the cells of all parts.


def positions_of(call: Call, default: DefaultPositions | None) -> Array | None:
    """The positions that the plain call would use, for each cell."""
    if "position_ids" in call.arguments:
        return call.positions
    if default is None:
        return None
    # In packed rows, each example gets the positions that it would get alone.
    return default.of_examples(call) if call.is_packed else default.of(call)


def shared_layout(call: Call, positions: Array, shortest_prefix: int = SHORTEST_PREFIX) -> SharedLayout:
    columns = [call.on_host(name) for name in ("input_ids", "token_type_ids") if name in call.arguments]
    keys = np.stack([*columns, positions], 1)[call.cells.values]
    return SharedLayout(call.cells.rows, keys, shortest_prefix)


def in_one_row(body: Module, call: Call, layout: SharedLayout, positions: Array, form: RowForm, causal: bool) -> Plan:
    return Plan([_row(body, call, call.cells.values, layout, positions, form, causal)], layout.places)


def in_rows(
    body: Module, call: Call, layout: SharedLayout, positions: Array, form: RowForm, causal: bool, width: int
) -> Plan:
    """As `in_one_row`, but the body is called once for each row of about this width."""
    parts, places, offset = [], np.empty_like(layout.places), 0
    for tokens, row in layout.split(width):
        parts.append(_row(body, call, call.cells.values[tokens], row, positions, form, causal))
        places[tokens] = offset + row.places
        offset += row.width
    return Plan(parts, places)


def _row(
    body: Module, call: Call, cells: Array, layout: SharedLayout, positions: Array, form: RowForm, causal: bool
) -> Part:
    part = _part(call, cells[layout.tokens][None], positions)
    if "token_type_ids" not in part.inputs and hasattr(getattr(body, "embeddings", None), "token_type_ids"):
        # BERT would cut its default token types from a buffer that is shorter than this row.
        part.inputs["token_type_ids"] = torch.zeros_like(part.cells)

    facts = read_config(body.config, "")
    if form == "flash":
        for name, value in boundaries(layout.examples).items():
            part.inputs[name] = value if isinstance(value, int) else torch.as_tensor(value, device=call.device)
    elif form == "mask":
        part.inputs["attention_mask"] = BlockMask(BlockAttention(layout, causal, facts.window), call.device)
    else:
        part.inputs["attention_mask"] = {
            kind: BlockMask(BlockAttention(layout, causal, facts.window if kind == SLIDING else None), call.device)
            for kind in facts.layer_types
        }
    return part


def in_groups(body: Module, call: Call, layout: GroupedLayout, default: DefaultPositions | None) -> Plan:
    # Examples that already start in the first column get the same positions from the model as before.
    positions = positions_of(call, default if call.pads_left else None)
    pad_id, mask = pad_id_of(body), call.arguments.get("attention_mask")
    parts = []
    for tokens, filled in zip(layout.tokens, layout.filled, strict=True):
        part = _part(call, call.cells.values[tokens], positions)
        is_token = torch.as_tensor(filled, device=call.device)
        part.inputs["attention_mask"] = is_token.to(torch.int64 if mask is None else mask.dtype)
        if pad_id is not None and "input_ids" in part.inputs:
            part.inputs["input_ids"] = part.inputs["input_ids"].masked_fill(~is_token, pad_id)
        parts.append(part)
    return Plan(parts, layout.places)


def pad_id_of(body: Module) -> int | None:
    config = text_config(body.config)
    pad_id = getattr(config, "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < getattr(config, "vocab_size", 0) else None


def _part(call: Call, cells: Array, positions: Array | None) -> Part:
    indices = torch.as_tensor(cells, device=call.device)
    inputs = {name: column[indices.to(column.device)] for name, column in call.columns().items()}
    if positions is not None and "position_ids" not in inputs:
        inputs["position_ids"] = torch.as_tensor(positions[cells], device=call.device)
    return Part(indices, inputs)


def run_body(patch: Patch, inputs: dict[str, Any]) -> Any:
    """One call of the plain body, without a cache."""
    has_setting = hasattr(text_config(patch.module.config), "use_cache")
    takes_cache = "use_cache" in patch.parameters or (has_setting and patch.takes_any_keyword)
    return patch.plain(**inputs, **({"use_cache": False} if takes_cache else {}), return_dict=True)


def run(patch: Patch, call: Call, plan: Plan, noise: NoiseOfBatch | None = None, is_trained: bool = False) -> Any:
    """The output of the body, in the cells of the batch."""
    outputs = []
    for part in plan.parts:
        with contextlib.nullcontext() if noise is None else noise.picking(part.cells):
            outputs.append(run_body(patch, part.inputs | call.options))
    shapes = [tuple(part.cells.shape) for part in plan.parts]
    return Restorer(call, plan.places, shapes, is_trained).restore(patch.module, outputs)

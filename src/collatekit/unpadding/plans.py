"""A plan says how the body runs on the examples of a call: in one row, in several, or in groups of similar length."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends import Array
from ..layout.forms import SLIDING
from ..layout.grouped import GroupedLayout
from ..layout.shared import SHORTEST_PREFIX, SharedLayout
from ..models.facts import pad_id_of, read_config, text_config
from . import attention_table, compiled_attention
from .block_attention import BlockAttention
from .block_mask import BlockMask
from .mixers import MixersOfRow
from .model_call import ModelCall, ModelForward, Output, RunPlain
from .neftune import NoiseOfBatch
from .positions import positions_of
from .verdict import Verdict


class RunPlan:
    """The body is called once for each part.

    Args:
        parts: For each cell of each part, the cell of the batch that it holds.
        places: For each token of the examples, where it is among the cells of all parts.
        positions: For each cell of the batch, the position id that it gets unless the call has its own.
    """

    attentions: Sequence[dict[str | None, BlockAttention]] = ()  # for each row, by the kind of layer
    uses: int | None = None  # how many times the layers have to use those of a row
    work_of_mixers = 0  # what they compute beyond `computed`, counted in tokens of the whole body

    def __init__(self, call: ModelCall, parts: Sequence[Array], places: Array, positions: Array | None) -> None:
        self.call, self.parts, self.places = call, parts, places
        self.size = self.computed = sum(part.size for part in parts)
        self.outputs: list[Output] = []  # those of the parts, once they have run
        self.other_outputs: dict[str, object] = {}  # They have no entry for each token, and stay as they are.
        self._cells = list(map(call.upload.add, parts))
        self._positions = None if positions is None or "position_ids" in call.arguments else call.upload.add(positions)

    def cells(self, part: int) -> Tensor:
        return self._cells[part].on(self.call.device)

    def inputs(self, part: int) -> dict[str, object]:
        cells = self.cells(part)
        positions = {} if self._positions is None else {"position_ids": self._positions.on(cells.device)[cells]}
        return positions | self.call.inputs_at(cells)

    def run(self, forward: ModelForward, noise: NoiseOfBatch | None = None) -> None:
        for part in range(len(self.parts)):
            inputs = self.inputs(part)
            with contextlib.nullcontext() if noise is None else noise.picking(self.cells(part)):
                self.outputs.append(forward(**inputs, **self.call.options, **self.call.for_the_head))
            if self.uses is not None and self.uses != sum(one.uses for one in self.attentions[part].values()):
                raise RunPlain("some of its layers did not use the mask that keeps the examples apart")


class PaddedPlan(RunPlan):
    """Each part is a padded batch. `filled` says which of its cells hold tokens."""

    def __init__(
        self, call: ModelCall, parts: list[Array], filled: list[Array], places: Array, positions: Array | None
    ) -> None:
        super().__init__(call, parts, places, positions)
        self._filled = list(map(call.upload.add, filled))

    def inputs(self, part: int) -> dict[str, object]:
        inputs, filled = super().inputs(part), self._filled[part].on(self.call.device)
        if isinstance(ids := inputs.get("input_ids"), Tensor) and (pad_id := pad_id_of(self.call.config)) is not None:
            inputs["input_ids"] = ids.masked_fill(filled == 0, pad_id)
        return inputs | {"attention_mask": self.call.mask_at(self.cells(part), filled)}


def in_groups(call: ModelCall, verdict: Verdict, layout: GroupedLayout) -> PaddedPlan:
    # Examples that already start in the first column get the same positions from the model as before.
    positions = positions_of(call, verdict.positions if call.pads_left else None)
    parts = [call.cells.values[tokens] for tokens in layout.tokens]
    return PaddedPlan(call, parts, layout.filled, layout.places, positions)


class RowPlan(RunPlan):
    """All examples in one row or, with a `width`, in several rows of about that width.

    `grouping` takes the lengths of a row's examples, and gives the groups that its mixers run on.
    """

    def __init__(
        self,
        call: ModelCall,
        verdict: Verdict,
        layout: SharedLayout,
        grouping: Callable[[Array], list[Array]],
        width: int | None = None,
        is_compiled: bool = False,
    ) -> None:
        self.uses, self._has_tickets = verdict.uses, is_compiled and verdict.is_by_table
        window = read_config(call.config, "").window
        windows = {kind: window if kind in (None, SLIDING) else None for kind in verdict.kinds}
        self.attentions, self._mixers = [], list[MixersOfRow]()
        parts, places = list[Array](), np.empty_like(layout.places)
        for tokens, row in [(slice(None), layout)] if width is None else layout.split(width):
            places[tokens] = sum(part.size for part in parts) + row.places
            parts.append(call.cells.values[tokens][row.tokens][None])
            by_kind = {kind: BlockAttention(row, verdict.causal, size, call.upload) for kind, size in windows.items()}
            self.attentions.append(by_kind)
            for attention in by_kind.values() if verdict.in_groups else ():
                attention.groups_on(call.device)  # Their indices then go to the device with all others.
            if verdict.mixers is not None:
                self._mixers.append(MixersOfRow(verdict.mixers, row, grouping(row.examples.lengths), call.upload))
        self.work_of_mixers = round(sum(mixers.further_tokens for mixers in self._mixers))
        super().__init__(call, parts, places, positions_of(call, verdict.positions))

    def inputs(self, part: int) -> dict[str, object]:
        inputs = super().inputs(part)
        if "token_type_ids" not in inputs and hasattr(getattr(self.call.module, "embeddings", None), "token_type_ids"):
            # BERT would cut its default token types from a buffer that is shorter than this row.
            inputs["token_type_ids"] = torch.zeros_like(self.cells(part))
        attention_table.accept_block_mask(text_config(self.call.config)._attn_implementation)
        masks = {kind: self._mask(part, kind) for kind in self.attentions[part]}
        return inputs | {"attention_mask": masks.get(None, masks)}

    def _mask(self, part: int, kind: str | None) -> Tensor:
        attention, on = self.attentions[part][kind], self.call.device
        if self._mixers:
            return self._mixers[part].mask(attention, on, kind)
        return compiled_attention.ticket(attention) if self._has_tickets else BlockMask(attention, on)


def shared_layout(call: ModelCall, verdict: Verdict, shortest_prefix: int = SHORTEST_PREFIX) -> SharedLayout:
    columns = [call.array(name) for name in ("input_ids", "token_type_ids") if name in call.arguments]
    positions = positions_of(call, verdict.positions)
    assert positions is not None  # A verdict for one row has default positions.
    return SharedLayout(call.cells.rows, np.stack([*columns, positions], 1)[call.cells.values], shortest_prefix)

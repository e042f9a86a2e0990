"""What a vision-language model hands to its text model, in a form that can follow the tokens to other cells."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ..backends import Array
from ..layout.forms import SLIDING
from ..models.facts import read_config
from .body_call import BodyCall, History
from .model_call import LABELS, ModelForward, Output, RunPlain
from .patch import Patch
from .planning import choose_plan
from .plans import RunPlan
from .verdict import Verdict

# Equal images get equal features, apart from rounding.
_PRECISE_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.02


class TextCall(BodyCall):
    """It tells the kinds of input by their shapes. The trial then shows whether the model agrees.

    Args:
        given: The arguments of the text model.
        outer: The call of the body around it, which has found that padding may be left out.
        mask: The attention mask of the padded batch that the body runs on.
        keys: Gives a number for each cell of that batch, which takes the place of its id.
    """

    def __init__(
        self,
        patch: Patch,
        history: History,
        given: Mapping[str, Any],
        outer: BodyCall,
        mask: Tensor,
        keys: Callable[[], Array],
    ) -> None:
        self._mask, self._keys, shape = mask, functools.cache(keys), tuple(mask.shape)
        if not isinstance(embeddings := given.get("inputs_embeds"), Tensor) or embeddings.shape[:2] != shape:
            raise RunPlain("its text model does not get one embedding for each token of the batch")
        rest = dict(given)
        masks, self._positions = rest.pop("attention_mask", None), rest.get("position_ids")
        self._masks: dict[str | None, object] = masks if isinstance(masks, dict) else {None: masks}
        self._has_own_masks = False
        flags = [one for one in rest.values() if isinstance(one, Tensor) and one.dtype == torch.bool]
        marks = [one.flatten() for one in flags if one.shape in (shape, (*shape, 1))]
        self._marks = marks[0] if len(marks) == 1 else None  # the cells of images
        has_axes = self._positions is not None and self._positions.shape[2:] == shape[1:]
        self._axes: Tensor | None = rest.pop("position_ids").expand(-1, *shape).flatten(1) if has_axes else None
        if "cache_position" in rest and rest["cache_position"].tolist() == list(range(shape[1])):
            del rest["cache_position"]  # The text model of transformers 4 counts the columns itself.
        names = [name for name, value in rest.items() if name != "position_ids" and self._follows_tokens(value)]
        self._moving = {name: rest.pop(name) for name in names}

        rest = {"use_cache": False} | {name: value for name, value in rest.items() if name not in LABELS}
        super().__init__(patch, history, rest | {"input_ids": mask, "attention_mask": mask}, callers=())
        self.noise, self.padding_is_ignored = outer.noise, True
        self.kinds_of_input = *names, 0 if self._axes is None else len(self._axes)

    def check_kind(self) -> None:
        super().check_kind()
        self.check_movable()  # A trial would not get the inputs that we cannot move.
        if self.is_packed:
            raise RunPlain("the positions that its text model gets restart inside an example")

    def plan(self, verdict: Verdict) -> RunPlan:
        """Ids and pixels propose what to share. Anything else that makes two embeddings differ forbids it."""
        self._has_own_masks = not self._has_causal_masks() or (not verdict.causal and bool(self._squares))
        if self._has_own_masks:
            self.handle.mode, verdict = "grouped", verdict._replace(mode="grouped")
        if self._has_equal_inputs_in_each_place(plan := choose_plan(self, verdict)):
            return plan
        self._keys = functools.cache(functools.partial(np.arange, self.size))
        return choose_plan(self, verdict)

    def array(self, name: str) -> Array:
        return self._keys() if name == "input_ids" else super().array(name)

    def largest_position(self) -> int:
        return max(super().largest_position(), 0 if self._positions is None else int(self._positions.max()))

    def inputs_at(self, cells: Tensor) -> dict[str, object]:
        columns = {name: column for name, column in super().inputs_at(cells).items() if name != "input_ids"}
        return columns | self._moved_to(cells)

    def _follows_tokens(self, value: Any) -> bool:
        """Whether it has one entry for each cell, or features that later layers add in the marked cells."""
        if type(value) in (list, tuple, dict):
            return all(map(self._follows_tokens, value.values() if type(value) is dict else value))
        if not isinstance(value, Tensor) or value.shape[:2] == self._mask.shape:
            return isinstance(value, Tensor)
        return self._marks is not None and value.shape[:1] == (int(self._marks.sum()),)

    def _moved_to(self, cells: Tensor) -> dict[str, object]:
        def move(value: Tensor) -> Tensor:
            if (marks := self._marks) is None or value.shape[:2] == self.shape:
                return value.flatten(0, 1)[cells.to(value.device)]
            on = cells.to(marks.device)
            return value[(marks.cumsum(0) - 1)[on][marks[on]].to(value.device)]

        moved: dict[str, object] = tree_map(move, self._moving)
        return moved if self._axes is None else moved | {"position_ids": self._axes[:, cells.to(self._axes.device)]}

    def _has_equal_inputs_in_each_place(self, plan: RunPlan) -> bool:
        """Whether the cells that the plan computes only once have the same inputs, apart from rounding."""
        cells = self.cells.values
        owners = np.concatenate([part.ravel() for part in plan.parts])[plan.places]
        if not (shares := owners != cells).any():
            return True
        tolerance = _PRECISE_ROUNDING if self.is_precise() else _COARSE_ROUNDING
        pairs = (self._moved_to(torch.as_tensor(one[shares][None], device=self.device)) for one in (cells, owners))
        with torch.no_grad():
            for ours, theirs in zip(*map(tree_leaves, pairs), strict=True):
                if ours.shape != theirs.shape or not ours.is_floating_point():
                    if not torch.equal(ours, theirs):
                        return False
                elif not ((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all():
                    return False
        return True

    def for_trial(self, forward: ModelForward, embeddings: nn.Module) -> ModelForward:
        """The text model as one that takes ids. Each id stands for an embedding and the other inputs of a real cell."""
        present = self._mask.flatten() != 0
        marks = present if self._marks is None else self._marks.to(present.device)
        # Every second id is a token of an image.
        pools = [
            cells if len(cells := (present & kind).nonzero()[:, 0]) else present.nonzero()[:, 0]
            for kind in (marks, ~marks)
        ]

        def with_inputs(input_ids: Tensor, position_ids: Tensor | None = None, **arguments: object) -> Output:
            ids = input_ids.to(present.device)
            of_image, of_text = (pool[ids // 2 * 7 % len(pool)] for pool in pools)
            with torch.no_grad():
                inputs = self._moved_to(torch.where(ids % 2 == 0, of_image, of_text))
            if self._axes is not None:
                counted = torch.arange(ids.shape[1], device=ids.device) if position_ids is None else position_ids
                position_ids = torch.stack([counted + ids % (axis + 1) for axis in range(len(self._axes))])
            return forward(
                **arguments, **inputs | {"inputs_embeds": embeddings(input_ids), "position_ids": position_ids}
            )

        return with_inputs

    @functools.cached_property
    def _squares(self) -> dict[str | None, Tensor]:
        squares, (rows, width) = {}, self.shape
        for kind, mask in self._masks.items():
            if isinstance(mask, Tensor) and mask.shape[1:] == (1, width, width):
                squares[kind] = mask.expand(rows, -1, -1, -1)
            elif mask is not None and not (isinstance(mask, Tensor) and torch.equal(mask != 0, self._mask != 0)):
                raise RunPlain("it builds an attention mask that cannot be moved with the tokens")
        return squares

    def _has_causal_masks(self) -> bool:
        """Whether its masks say no more than the text model would, as opposed to letting an image see all of itself."""
        present, window, is_causal = self._mask != 0, read_config(self.config, "").window, True
        columns = torch.arange(self.shape[1], device=present.device)
        for kind, square in self._squares.items():
            square = square[:, 0].to(present.device)
            visible = square if square.dtype == torch.bool else square > torch.finfo(square.dtype).min / 2
            if (visible & present[:, :, None] & ~present[:, None]).any():
                raise RunPlain("it builds an attention mask in which tokens see padding")
            expected = (columns <= columns[:, None]) & present[:, None]
            if window is not None and kind is None and window < self.shape[1]:
                is_causal = False  # One mask for all layers may replace the window of some.
            elif window is not None and kind == SLIDING:
                expected &= columns > columns[:, None] - window
            is_causal &= torch.equal(visible[present], expected[present])
            is_causal &= square.dtype == torch.bool or not (square[present] * visible[present]).any()
        return is_causal

    def mask_at(self, cells: Tensor, filled: Tensor) -> object:
        """The model's own masks are cut for the group."""
        flat = super().mask_at(cells, filled)
        if not self._has_own_masks:
            return flat
        cut = {kind: None if mask is None else flat for kind, mask in self._masks.items()}
        for kind, square in self._squares.items():
            rows, columns = (one.to(square.device) for one in (cells // self.shape[1], cells % self.shape[1]))
            hidden = False if square.dtype == torch.bool else torch.finfo(square.dtype).min
            # A cell of padding repeats its example's last token, so it still sees some token.
            square = square[rows[:, :, None], 0, columns[:, :, None], columns[:, None]]
            cut[kind] = square.masked_fill(filled.to(square.device)[:, None] == 0, hidden)[:, None]
        return cut.get(None, cut)

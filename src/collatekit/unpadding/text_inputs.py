"""What a vision-language model hands to its text model, in a form that can follow the tokens to other cells."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..layout.forms import SLIDING
from .model_call import RunPlain

# Takes cells of the batch, in any shape, and gives the input for a batch of that shape.
Mover = Callable[[Tensor], Any]


class TextInputs:
    """It tells the kinds of input by their shapes. The trial then shows whether the model agrees.

    Args:
        arguments: Those of the text model.
        present: For each row and column of the batch, whether it holds a token.
    """

    def __init__(self, arguments: Mapping[str, Any], present: Tensor) -> None:
        self._present, self._shape = present != 0, tuple(present.shape)
        embeddings = arguments.get("inputs_embeds")
        if not isinstance(embeddings, Tensor) or embeddings.shape[:2] != self._shape:
            raise RunPlain("its text model does not get one embedding for each token of the batch")
        self.masks, self._marks = arguments.get("attention_mask"), self._only_mask_of_cells(arguments)
        self._movers: dict[str, Mover] = {}
        self.others: dict[str, Any] = {}  # They stay as they are.
        self._axes, self._positions = 0, arguments.get("position_ids")
        for name, value in arguments.items():
            if name == "position_ids" and value.ndim == 3 and value.shape[2] == self._shape[1]:
                self._axes, flat = len(value), value.expand(-1, *self._shape).flatten(1)
                self._movers[name] = lambda cells, flat=flat: flat[:, cells.to(flat.device)]  # type: ignore[misc]
            elif name == "cache_position" and value.tolist() == list(range(self._shape[1])):
                pass  # The text model of transformers 4 counts the columns itself.
            elif name not in ("attention_mask", "position_ids") and (mover := self._mover(value)) is not None:
                self._movers[name] = mover
            elif name != "attention_mask":
                self.others[name] = value

    @property
    def kinds(self) -> tuple[object, ...]:
        """What the result of a trial depends on."""
        return *self._movers, self._axes

    @property
    def largest_position(self) -> int:
        return 0 if self._positions is None else int(self._positions.max())

    @property
    def has_squares(self) -> bool:
        return bool(self._squares())

    def at(self, cells: Tensor) -> dict[str, Any]:
        return {name: mover(cells) for name, mover in self._movers.items()}

    def _only_mask_of_cells(self, arguments: Mapping[str, Any]) -> Tensor | None:
        masks = [
            value.flatten()
            for name, value in arguments.items()
            if isinstance(value, Tensor) and value.dtype == torch.bool and name != "attention_mask"
            if value.shape in (self._shape, (*self._shape, 1))
        ]
        return masks[0] if len(masks) == 1 else None

    def _mover(self, value: Any) -> Mover | None:
        """For one entry for each cell, or for features that later layers add in the marked cells."""
        if isinstance(value, Tensor) and value.shape[:2] == self._shape:
            flat = value.flatten(0, 1)
            return lambda cells: flat[cells.to(flat.device)]
        if isinstance(value, Tensor) and (marks := self._marks) is not None and value.shape[:1] == (int(marks.sum()),):
            numbers = marks.cumsum(0) - 1
            return lambda cells: value[numbers[on := cells.to(marks.device)][marks[on]].to(value.device)]
        if type(value) in (list, tuple, dict):
            movers = [self._mover(item) for item in (value.values() if type(value) is dict else value)]
            if None not in movers:
                return lambda cells: _like(value, [mover(cells) for mover in movers if mover is not None])
        return None

    def are_equal(self, these: Tensor, those: Tensor, tolerance: float) -> bool:
        """Whether each of `these` cells has the inputs of one of `those`, apart from rounding."""
        for ours, theirs in zip(*(_tensors(self.at(cells[None])) for cells in (these, those)), strict=True):
            if ours.shape != theirs.shape or not ours.is_floating_point():
                if not torch.equal(ours, theirs):
                    return False
            elif not ((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all():
                return False
        return True

    def for_trial(self, forward: Callable[..., Any], embeddings: nn.Module) -> Callable[..., Any]:
        """The text model as one that takes ids. Each id stands for an embedding and the other inputs of a real cell."""
        present = self._present.flatten()
        marks = present if self._marks is None else self._marks.to(present.device)
        # Every second id is a token of an image.
        pools = [
            cells if len(cells := (present & kind).nonzero()[:, 0]) else present.nonzero()[:, 0]
            for kind in (marks, ~marks)
        ]

        def with_inputs(input_ids: Tensor, position_ids: Tensor | None = None, **arguments: object) -> Any:
            ids = input_ids.to(present.device)
            of_image, of_text = (pool[ids // 2 * 7 % len(pool)] for pool in pools)
            with torch.no_grad():
                inputs = self.at(torch.where(ids % 2 == 0, of_image, of_text))
            if self._axes:
                counted = torch.arange(ids.shape[1], device=ids.device) if position_ids is None else position_ids
                position_ids = torch.stack([counted + ids % (axis + 1) for axis in range(self._axes)])
            return forward(
                **arguments, **inputs | {"inputs_embeds": embeddings(input_ids), "position_ids": position_ids}
            )

        return with_inputs

    def _squares(self) -> dict[str | None, Tensor]:
        squares = {}
        for kind, mask in self.masks.items() if isinstance(self.masks, dict) else [(None, self.masks)]:
            if isinstance(mask, Tensor) and mask.shape[1:] == (1, self._shape[1], self._shape[1]):
                squares[kind] = mask.expand(self._shape[0], -1, -1, -1)
            elif mask is not None and not (isinstance(mask, Tensor) and torch.equal(mask != 0, self._present)):
                raise RunPlain("it builds an attention mask that cannot be moved with the tokens")
        return squares

    def has_causal_masks(self, window: int | None) -> bool:
        """Whether its masks say no more than the text model would, as opposed to letting an image see all of itself."""
        present, is_causal = self._present, True
        columns = torch.arange(self._shape[1], device=present.device)
        for kind, square in self._squares().items():
            square = square[:, 0].to(present.device)
            visible = square if square.dtype == torch.bool else square > torch.finfo(square.dtype).min / 2
            if (visible & present[:, :, None] & ~present[:, None]).any():
                raise RunPlain("it builds an attention mask in which tokens see padding")
            expected = (columns <= columns[:, None]) & present[:, None]
            if window is not None and kind is None and window < self._shape[1]:
                is_causal = False  # One mask for all layers may replace the window of some.
            elif window is not None and kind == SLIDING:
                expected &= columns > columns[:, None] - window
            is_causal &= torch.equal(visible[present], expected[present])
            is_causal &= square.dtype == torch.bool or not (square[present] * visible[present]).any()
        return is_causal

    def masks_at(self, cells: Tensor, filled: Tensor) -> Any:
        """The model's own masks, cut for a group of examples that is padded on the right."""
        squares, cut = self._squares(), {}
        for kind, mask in self.masks.items() if isinstance(self.masks, dict) else [(None, self.masks)]:
            cut[kind] = None if mask is None else filled
            if (square := squares.get(kind)) is not None:
                rows, columns = (one.to(square.device) for one in (cells // self._shape[1], cells % self._shape[1]))
                hidden = False if square.dtype == torch.bool else torch.finfo(square.dtype).min
                # A cell of padding repeats its example's last token, so it still sees some token.
                square = square[rows[:, :, None], 0, columns[:, :, None], columns[:, None]]
                cut[kind] = square.masked_fill(filled.to(square.device)[:, None] == 0, hidden)[:, None]
        return cut.get(None, cut)


def _like(container: Any, items: list[Any]) -> Any:
    return dict(zip(container, items, strict=True)) if type(container) is dict else type(container)(items)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value.detach()]
    return [tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in _tensors(item)]


def owners(cells: Array, places: Array) -> tuple[Array, Array]:
    """The cells that share their place with another cell, and that other cell for each."""
    at_place = np.zeros(places.max() + 1, np.int64)
    at_place[places] = cells
    shares = at_place[places] != cells
    return cells[shares], at_place[places][shares]

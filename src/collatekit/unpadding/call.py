"""Reading the arguments of one call of the body, and finding the examples in its batch."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..backends import Array, Tensor
from ..layout.unpacking import Unpacked, unpack
from ..rows.ragged import Ragged, Rows

CACHES = ("cache", "past_key_values", "cache_params", "mems", "state", "past_buckets_states")
# These have one entry for each token, and move with it.
_TOKEN_COLUMNS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
# These describe the layout of the batch, so the new layout replaces them.
_LAYOUT = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_LAYOUT_OF_MODERNBERT = ("batch_size", "seq_len")  # In transformers 4.
# Heads hand all their keywords to the body, which does not read these.
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_KNOWN = {*_TOKEN_COLUMNS, *_LAYOUT, *_LAYOUT_OF_MODERNBERT, *_FOR_THE_HEAD, "use_cache", "return_dict"}


class StepAside(Exception):
    """The call has to run as it is. The `reason` completes a sentence after "because".

    With `advice`, the user is warned, since they can do something about it.
    """

    def __init__(self, reason: str, advice: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class Call:
    """The arguments of one call, by name. Cells are counted through all rows, as in a flattened batch.

    Some heads, such as Mamba's, keep the position ids from their body. Those still tell where the examples are.
    """

    def __init__(self, arguments: Mapping[str, Any], positions_of_head: Tensor | None = None) -> None:
        self.arguments = arguments
        self._position_ids = arguments.get("position_ids", positions_of_head)
        self.token_input = "inputs_embeds" if "inputs_embeds" in arguments else "input_ids"
        tokens: Tensor = arguments.get(self.token_input)
        has_rows = torch.is_tensor(tokens) and tokens.ndim == (3 if "inputs_embeds" in arguments else 2)
        self.shape: tuple[int, int] = (tokens.shape[0], tokens.shape[1]) if has_rows else (0, 0)
        self.size = self.shape[0] * self.shape[1]
        # Switches such as `is_causal` may change what the body does, so the trial runs with them.
        self.options = {
            name: value
            for name, value in arguments.items()
            if name not in _KNOWN and (isinstance(value, (bool, str)) or name == "output_hidden_states")
        }

    @property
    def device(self) -> Any:
        return self.arguments[self.token_input].device

    @property
    def has_own_mask(self) -> bool:
        """Whether the caller has said which token sees which, with a square mask or one for each kind of layer."""
        mask = self.arguments.get("attention_mask")
        return mask is not None and not (torch.is_tensor(mask) and mask.ndim == 2)

    def check_movable(self) -> None:
        """Step aside unless every input can follow its tokens to another place."""
        if self.has_own_mask:
            raise StepAside("the call has its own square attention mask")
        if not self.size:
            raise StepAside("the call has no rows of tokens")
        for name, value in self.arguments.items():
            if not (name in self.options or (name in _KNOWN and self._has_usual_shape(name, value))):
                raise StepAside(f"{name!r} cannot be moved with the tokens")
        if self._mask is not None and not ((self._mask == 0) | (self._mask == 1)).all():
            raise StepAside("the attention mask has other values than 0 and 1")
        cells, examples = self.cells.values, self.cells.rows
        if not examples.total:
            raise StepAside("the batch has only padding")
        if (cells[examples.ends - 1] - cells[examples.starts] >= examples.lengths).any():
            raise StepAside("the attention mask hides tokens in the middle of an example")
        if self._positions_break and not self.is_packed:
            raise StepAside("the position ids jump, but do not restart")
        if not np.isin(self._stated_edges(), [*cells[examples.starts], *cells[examples.ends - 1] + 1, self.size]).all():
            raise StepAside("'cu_seq_lens_q' or 'seq_idx' marks other examples than the position ids do")

    def _has_usual_shape(self, name: str, value: Any) -> bool:
        if name in ("input_ids", "attention_mask"):
            return torch.is_tensor(value) and value.shape == self.shape and not value.requires_grad
        if name in ("token_type_ids", "position_ids", "seq_idx"):
            return torch.is_tensor(value) and value.shape in (self.shape, (1, self.shape[1]))
        return name not in _LAYOUT_OF_MODERNBERT or value == self.shape[_LAYOUT_OF_MODERNBERT.index(name)]

    def _stated_edges(self) -> list[int]:
        edges: list[int] = torch.as_tensor(self.arguments.get("cu_seq_lens_q", [])).flatten().tolist()
        if "seq_idx" in self.arguments:
            rows, columns = np.diff(self.on_host("seq_idx").reshape(self.shape)).nonzero()
            edges += (rows * self.shape[1] + columns + 1).tolist()
        return edges

    def columns(self) -> dict[str, Tensor]:
        """The inputs that move with the tokens, with one entry for each cell."""
        given = {name: self.arguments[name] for name in _TOKEN_COLUMNS if name in self.arguments}
        return {name: value.expand(*self.shape, *value.shape[2:]).flatten(0, 1) for name, value in given.items()}

    def on_host(self, name: str) -> Array:
        """An input of integers, with one entry for each cell."""
        array: Array = np.broadcast_to(self.arguments[name].numpy(force=True), self.shape).reshape(-1)
        return array

    @functools.cached_property
    def _mask(self) -> Array | None:
        mask = self.arguments.get("attention_mask")
        if mask is None or self.has_own_mask or len(mask) != self.shape[0] or mask.shape[1] < self.shape[1]:
            return None
        # With a cache, the mask also covers the tokens of earlier calls.
        array: Array = mask.detach()[:, -self.shape[1] :].cpu().float().numpy().reshape(-1)
        return array

    @functools.cached_property
    def present(self) -> Array:
        """For each cell, whether it holds a token."""
        return np.ones(self.size, bool) if self._mask is None else np.asarray(self._mask != 0)

    @functools.cached_property
    def positions(self) -> Array | None:
        """The position ids that the call gives. Of the several axes of a vision model, the first counts."""
        given = self._position_ids
        given = given[0] if torch.is_tensor(given) and given.ndim == 3 else given
        if not torch.is_tensor(given) or given.shape not in (self.shape, (1, self.shape[1]), self.shape[1:]):
            return None
        return np.broadcast_to(given.numpy(force=True), self.shape).reshape(-1)

    @functools.cached_property
    def _unpacked(self) -> Unpacked:
        return unpack(Rows([self.shape[1]] * self.shape[0]), self.present, self.positions)

    @functools.cached_property
    def cells(self) -> Ragged:
        """The cells of each example that has tokens."""
        cells = self._unpacked.cells()
        return Ragged(cells.values, cells.lengths[cells.lengths > 0])

    @property
    def _positions_break(self) -> bool:
        return max(self._unpacked.counts) > 1

    @functools.cached_property
    def is_packed(self) -> bool:
        """Whether the positions of some row go back to the start, and no square mask keeps the examples apart."""
        if self.shape[1] < 2 or not self.size or self.has_own_mask or self.positions is None:
            return False
        if not self._positions_break:
            return False
        cells, examples = self.cells.values, self.cells.rows
        rows, firsts = cells[examples.starts] // self.shape[1], self.positions[cells[examples.starts]]
        restarts = (np.diff(rows) == 0) & (firsts[1:] == firsts.min())
        if self._position_ids.ndim == 3:  # All tokens of an image have the same position on that axis.
            restarts &= self.positions[cells[examples.ends - 1]][:-1] > firsts.min()
        return bool(restarts.any())

    @property
    def pads_left(self) -> bool:
        return not self.is_packed and bool((self.cells.values[self.cells.rows.starts] % self.shape[1]).any())

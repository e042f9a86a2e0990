"""Reading the arguments of one call of the body, and finding the examples in its batch."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..layout.unpacking import Unpacked, unpack
from ..models.facts import pad_id_of
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged, Rows
from . import device

if TYPE_CHECKING:
    from transformers.utils import ModelOutput

Output: TypeAlias = "ModelOutput"
ModelForward = Callable[..., Output]  # that of a model of transformers, called so that it returns no tuple

PAD_RIGHT = 'Pad on the right, with tokenizer.padding_side = "right".'
CACHES = ("cache", "past_key_values", "cache_params", "mems", "state", "past_buckets_states")
# Any of these can say that a row holds several examples.
PACKING = ("position_ids", "cu_seq_lens_q", "seq_idx")
LABELS = ("shift_labels", "labels")
# These have one entry for each token, and move with it.
_TOKEN_COLUMNS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
# These describe the layout of the batch, so the new layout replaces them.
_LAYOUT = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_LAYOUT_OF_MODERNBERT = ("batch_size", "seq_len")  # In transformers 4.
# Heads hand all their keywords to the body. These mean the same in any layout.
_FOR_THE_HEAD = ("num_items_in_batch", "logits_to_keep", "router_aux_loss_coef")
_KNOWN = {*_TOKEN_COLUMNS, *_LAYOUT, *_LAYOUT_OF_MODERNBERT, *_FOR_THE_HEAD, *LABELS, "use_cache", "return_dict"}


class RunPlain(Exception):
    """The call has to run as it is. The `reason` completes a sentence after "because".

    With `advice`, the user is warned of the lost speed, since they can do something about it.
    """

    def __init__(self, reason: str, advice: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class NoGain(RunPlain):
    """The body has to run as it is, but nothing about the call is odd. So the head may still skip cells."""


class _ColumnThatNoModelMayRead:
    """Stands for a column of the dataset in the trials and in a new layout. Code that reads it raises an error."""

    def __bool__(self) -> bool:
        raise TypeError("This input cannot be moved with the tokens.")


UNREAD = _ColumnThatNoModelMayRead()


def other_columns(arguments: Mapping[str, object]) -> list[str]:
    """The names of what may be columns of the dataset. `Trainer` removes none from packed rows."""
    others = (
        () if arguments.keys().isdisjoint(PACKING) else arguments.keys() - {*_KNOWN, *CACHES, "output_hidden_states"}
    )
    return [name for name in others if isinstance(arguments[name], (Tensor, list))]


class ModelCall:
    """The arguments of one call, by name. Cells are counted through all rows, as in a flattened batch.

    Args:
        module: What is called: the body, or a module around it.
        arguments: Those that are not `None`.
        of_callers: Those of the head and its wrappers. The body does not get the labels, and some heads, such as
            Mamba's, also keep the position ids from it.
    """

    def __init__(
        self, module: nn.Module, arguments: Mapping[str, Any], of_callers: Mapping[str, Any] | None = None
    ) -> None:
        self.module, self.arguments = module, arguments
        self.config: object = getattr(module, "config", None)
        self._seen = {**(of_callers or {}), **arguments}
        self.token_input = "inputs_embeds" if "inputs_embeds" in arguments else "input_ids"
        tokens = arguments.get(self.token_input)
        has_rows = isinstance(tokens, Tensor) and tokens.ndim == (3 if "inputs_embeds" in arguments else 2)
        self.shape: tuple[int, int] = tuple(tokens.shape[:2]) if has_rows and not tokens.is_meta else (0, 0)  # type: ignore[union-attr]
        self.size = self.shape[0] * self.shape[1]
        # Switches such as `is_causal` may change what the body does, so the trial runs with them.
        self.options = {
            name: value
            for name, value in arguments.items()
            if name not in _KNOWN
            and (isinstance(value, (bool, str)) or value is UNREAD or name == "output_hidden_states")
        }
        self.for_the_head = {name: arguments[name] for name in _FOR_THE_HEAD if name in arguments}
        self.upload = device.Upload()
        self.filler: Array | None = None  # for each cell, whether it is filler that was left out

    @property
    def device(self) -> torch.device:
        tokens: Tensor = self.arguments[self.token_input]
        return tokens.device

    @property
    def switches(self) -> str:
        """The options that are no text, as a key for the result of a trial."""
        return str(sorted((name, value) for name, value in self.options.items() if not isinstance(value, str)))

    def asks_for(self, switch: str, default: bool = False) -> bool:
        return bool(self.arguments.get(switch, getattr(self.config, switch, default)))

    @property
    def has_cache(self) -> bool:
        return any(name in self.arguments for name in CACHES)

    @property
    def has_own_mask(self) -> bool:
        """Whether the caller has said which token sees which, with a square mask or one for each kind of layer."""
        mask = self.arguments.get("attention_mask")
        return mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)

    @property
    def may_be_packed(self) -> bool:
        """This needs no wait for the device."""
        return self.shape[1] > 1 and not self.has_own_mask and any(map(self._fits, PACKING))

    @property
    def unknown_arguments(self) -> list[str]:
        return [name for name in self.arguments if name not in self.options and not self._is_known(name)]

    def check_movable(self) -> None:
        """Raise unless every input can follow its tokens to another place."""
        for name in self.unknown_arguments:
            raise RunPlain(f"{name!r} cannot be moved with the tokens")
        if "attention_mask" in self._arrays and (self._arrays["attention_mask"] >> 1).any():
            raise RunPlain("the attention mask has other values than 0 and 1")
        cells, examples = self.cells.values, self.cells.rows
        if not examples.total:
            raise RunPlain("the batch has only padding")
        if (cells[examples.ends - 1] - cells[examples.starts] >= examples.lengths).any():
            raise RunPlain("the attention mask hides tokens in the middle of an example")
        if self._positions_break and not self._positions_restart:
            raise RunPlain("the position ids jump, but do not restart")
        if self.has_edges_that_disagree:
            raise RunPlain("'cu_seq_lens_q' or 'seq_idx' marks other examples than the position ids do")

    def _is_known(self, name: str) -> bool:
        value = self.arguments[name]
        if name in ("input_ids", "attention_mask"):
            return isinstance(value, Tensor) and value.shape == self.shape and not value.requires_grad
        if name in ("token_type_ids", "position_ids", "seq_idx"):
            return isinstance(value, Tensor) and value.shape in (self.shape, (1, self.shape[1]))
        if name in _LAYOUT_OF_MODERNBERT:
            return bool(value == self.shape[_LAYOUT_OF_MODERNBERT.index(name)])
        return name in _KNOWN

    def columns(self) -> dict[str, Tensor]:
        """The inputs that move with the tokens."""
        return {name: self.arguments[name] for name in _TOKEN_COLUMNS if name in self.arguments}

    def inputs_at(self, cells: Tensor) -> dict[str, object]:
        """Those inputs for a batch that holds these cells."""
        whole = {
            name: one.as_subclass(Tensor).expand(*self.shape, *one.shape[2:]) for name, one in self.columns().items()
        }
        return {name: column.flatten(0, 1)[cells.to(column.device)] for name, column in whole.items()}

    def mask_at(self, cells: Tensor, filled: Tensor) -> object:
        """The attention mask for a padded batch that holds these cells."""
        mask = self.arguments.get("attention_mask")
        return filled.to(torch.int64 if mask is None else mask.dtype, copy=True)

    def _fits(self, name: str) -> bool:
        """Whether this input describes the cells of the body's batch. Prompt tuning makes that batch wider."""
        value = self._seen.get(name)
        if name == "cu_seq_lens_q" or not isinstance(value, Tensor):
            return name == "cu_seq_lens_q" and value is not None
        shape = value.shape[1:] if name == "position_ids" and value.ndim == 3 else value.shape
        if name in LABELS:  # Labels of floats are those of whole rows, whose number may equal the width by chance.
            return shape == self.shape and not value.is_floating_point()
        return shape in (self.shape, (1, self.shape[1]), self.shape[1:])

    @functools.cached_property
    def _arrays(self) -> dict[str, Array]:
        """All that we need to know of the batch's values. Reading it is the one wait for the device."""
        names = ("input_ids", "token_type_ids", *PACKING, *LABELS)
        tensors = {name: torch.as_tensor(self._seen[name]) for name in names if self._fits(name)}
        if "position_ids" in tensors and tensors["position_ids"].ndim == 3:
            tensors["position_ids"] = tensors["position_ids"][0]  # Of the axes of a vision model, the first counts.
        mask = None if self.has_own_mask else self.arguments.get("attention_mask")
        if mask is not None and len(mask) == self.shape[0] and mask.shape[1] >= self.shape[1]:
            mask = mask[:, -self.shape[1] :]  # With a cache, the mask also covers the tokens of earlier calls.
            tensors["attention_mask"] = (mask != 0) * (1 + (mask != 1)) if mask.is_floating_point() else mask
        return {
            name: (array if name == "cu_seq_lens_q" else np.broadcast_to(array, self.shape)).reshape(-1)
            for name, array in device.read_together(tensors).items()
        }

    def array(self, name: str) -> Array:
        """An input of integers, with one entry for each cell."""
        return self._arrays[name]

    @property
    def positions(self) -> Array | None:
        return self._arrays.get("position_ids")

    @property
    def label_name(self) -> str | None:
        """The name of the labels that have an entry for each cell, if the call has such labels."""
        return next(filter(self._fits, LABELS), None)

    def targets(self, shifts: bool) -> Array:
        """For each cell, the label that its logits are scored on. With `shifts`, that is the label of the next cell."""
        labels = self._arrays[str(self.label_name)]
        if not shifts or self.label_name == "shift_labels":
            return labels
        targets = np.full(self.shape, IGNORED_LABEL)
        targets[:, :-1] = labels.reshape(self.shape)[:, 1:]
        return targets.reshape(-1)

    @functools.cached_property
    def _unmasked(self) -> Array:
        mask = self._arrays.get("attention_mask")
        return np.ones(self.size, bool) if mask is None else np.asarray(mask != 0)

    @property
    def present(self) -> Array:
        """For each cell, whether it holds a token."""
        return self._unmasked if self.filler is None else self._unmasked & ~self.filler

    @functools.cached_property
    def _by_positions(self) -> Unpacked:
        return unpack(Rows([self.shape[1]] * self.shape[0]), self._unmasked, self.positions)

    @functools.cached_property
    def _stated_starts(self) -> Array:
        """For each cell, whether `cu_seq_lens_q` or `seq_idx` says that an example begins there, inside a row."""
        starts = np.isin(np.arange(self.size), self._arrays.get("cu_seq_lens_q", ()))
        if "seq_idx" in self._arrays:
            starts[1:] |= np.diff(self._arrays["seq_idx"]) != 0
        starts[1:] &= self._unmasked[1:] & self._unmasked[:-1]
        starts[:: self.shape[1]] = False
        return starts

    @functools.cached_property
    def cells(self) -> Ragged:
        """The cells of each example that has tokens."""
        found = self._by_positions
        if self.may_be_packed and not self._positions_break and self._stated_starts.any():
            jumping = np.arange(self.size) + self._stated_starts.cumsum()
            found = unpack(Rows([self.shape[1]] * self.shape[0]), self._unmasked, jumping)
        cells = found.cells()
        return Ragged(cells.values, cells.lengths[cells.lengths > 0])

    @property
    def _positions_break(self) -> bool:
        return max(self._by_positions.counts) > 1

    @functools.cached_property
    def _positions_restart(self) -> bool:
        if self.positions is None or not self._positions_break:
            return False
        cells, examples = self.cells.values, self.cells.rows
        rows, firsts = cells[examples.starts] // self.shape[1], self.positions[cells[examples.starts]]
        restarts = (np.diff(rows) == 0) & (firsts[1:] == firsts.min())
        if self._seen["position_ids"].ndim == 3:  # All tokens of an image have the same position on that axis.
            restarts &= self.positions[cells[examples.ends - 1]][:-1] > firsts.min()
        return bool(restarts.any())

    @functools.cached_property
    def has_edges_that_disagree(self) -> bool:
        if not self.may_be_packed or not self._stated_starts.any():
            return False
        return not np.isin(np.flatnonzero(self._stated_starts), self.cells.values[self.cells.rows.starts]).all()

    @functools.cached_property
    def is_packed(self) -> bool:
        """Whether some row holds several examples, and no square mask keeps them apart."""
        return self.may_be_packed and (self._positions_restart or bool(self._stated_starts.any()))

    @property
    def may_leak(self) -> bool:
        """Continuous batching generates from packed rows too, but keeps them apart through its own cache."""
        return not ("cu_seq_lens_q" in self.arguments and self.has_cache) and self.is_packed

    @property
    def pads_left(self) -> bool:
        return not self.is_packed and bool((self.cells.values[self.cells.rows.starts] % self.shape[1]).any())

    def leave_out_filler(self) -> None:
        """From now on, what fills the end of a packed row counts as padding.

        The filler is two or more cells in whole segments. They repeat one id, and have no label. Without labels, that
        id has to be the pad id.
        """
        if not self.is_packed or "input_ids" not in self.arguments or self.has_edges_that_disagree:
            return
        ids, cells = self.array("input_ids").reshape(self.shape), self.cells
        is_blank = ids == pad_id_of(self.config)
        if self.label_name is not None:
            is_blank = (ids == ids[:, -1:]) & (self.array(self.label_name).reshape(self.shape) == IGNORED_LABEL)
        at_the_end = np.logical_and.accumulate(is_blank[:, ::-1], 1)[:, ::-1]
        is_filler = (at_the_end & (at_the_end.sum(1, keepdims=True) > 1)).reshape(-1)[cells.values[cells.rows.starts]]
        if is_filler.any() and not is_filler.all():
            self.filler = np.zeros(self.size, bool)
            self.filler[cells.values] = cells.spread(is_filler)
            self.cells = Ragged(cells.values[~cells.spread(is_filler)], cells.lengths[~is_filler])

"""What the audit keeps of one batch. Square masks and images are left out, so memory stays near that of one batch."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..layout.unpacking import Unpacked, unpack_batch
from ..rows.conventions import IGNORED_LABEL, mask_name
from ..rows.stacking import stack_numbers
from .shown_examples import padding_id, unpack_labels

TARGET_NAMES = re.compile("label|^(start|end)_positions$|^margin$|^scores?$")
_OTHERS_KEPT = ("completion_mask", "position_ids", "decoder_input_ids", "token_type_ids")


class IdColumn(NamedTuple):
    """A column of token ids."""

    name: str
    ids: Array
    found: Unpacked
    hides_padding: bool  # by a mask, or because its padding is a segment of its own
    hidden_ends: Array | None  # the cells of end tokens that the mask hides, although they are no padding


class CollatedBatch:
    def __init__(
        self, numbers: Sequence[int], stored: list[Any], rows: list[Any], batch: object, tokenizer: object
    ) -> None:
        """`stored` are the dataset's rows, and `rows` are what the collator got of them."""
        if not isinstance(batch, Mapping):
            raise ValueError(f"The collator returned {batch!r:.60}. The audit needs a mapping, as a model takes it.")
        self.numbers, self.stored, self.rows, self.keys = numbers, stored, rows, tuple(batch)
        id_names, kept_names = _sorted_names(self.keys)
        self.arrays = {name: array for name in kept_names if (array := _numbers(name, batch[name])) is not None}
        self.labels = self.arrays.get("shift_labels", self.arrays.get("labels"))
        self.has_square_mask = len(getattr(batch.get("attention_mask"), "shape", ())) > 2
        self.texts: list[IdColumn] = []
        for name, mask in id_names.items():
            if (ids := _numbers(name, batch[name])) is not None and ids.ndim > 1:
                # No model reads `seq_lengths`, so it does not say what the model will see.
                columns = {**batch, "labels": self.labels, "seq_lengths": None} if name == "input_ids" else {}
                ends = _hidden_ends(ids, batch.get(mask), columns.get("labels"), tokenizer)
                real = batch.get(mask) if ends is None else ends | (to_numpy(batch[mask]) != 0)
                columns |= {"input_ids": ids, "attention_mask": real}
                found = unpack_batch(columns, padding_id(tokenizer, columns))
                hidden = not {mask, "position_ids", "cu_seq_lens_q", "seq_idx", "perm_mask"}.isdisjoint(self.keys)
                self.texts.append(IdColumn(name, ids, found, hidden, ends))
        # A row with sound or an image takes more memory than its ids.
        media = (math.prod(batch[name].shape) for name in self.keys if _is_media(name, batch[name]))
        self.size = sum(text.ids.size for text in self.texts) + sum(media) // 4

    @property
    def ids(self) -> Array | None:
        return self.texts[0].ids if self.texts else None

    def own_labels(self) -> tuple[Array, Unpacked] | None:
        """Labels that do not line up with the ids, and the examples in them."""
        if self.labels is None or not self.labels.ndim:
            return None
        labels = self.labels.reshape(len(self.labels), -1)
        return labels.reshape(-1), unpack_labels(self.arrays, labels)


@functools.lru_cache(maxsize=64)
def _sorted_names(keys: tuple[object, ...]) -> tuple[dict[str, str], list[str]]:
    """The columns of token ids with the names of their masks, and the other columns that are kept."""
    names = [name for name in keys if isinstance(name, str)]
    kept = [name for name in names if name in _OTHERS_KEPT or TARGET_NAMES.search(name)]
    if "input_ids" in names:
        return {"input_ids": "attention_mask"}, kept
    masks = {name: name.replace("input_ids", "attention_mask") for name in names if "input_ids" in name}
    masks |= {name: mask_name(name) for name in names if mask_name(name) in names}
    return {name: masks[name] for name in names if name in masks and not name.startswith(("decoder_", "label"))}, kept


def _hidden_ends(ids: Array, mask: Any, labels: Array | None, tokenizer: object) -> Array | None:
    """Where EOS pads, a mask that is made as `ids != pad_id` also hides each real EOS. Those are still tokens."""
    eos = getattr(tokenizer, "eos_token_id", None)
    if eos is None or ids.ndim != 2 or getattr(mask, "shape", None) != ids.shape:
        return None
    is_eos = ids == eos
    if not is_eos.any() or not np.array_equal(is_eos, to_numpy(mask) == 0):
        return None
    after_a_token = is_eos & np.pad(~is_eos[:, :-1], ((0, 0), (1, 0)))
    ends: Array = after_a_token & np.pad(~is_eos[:, 1:], ((0, 0), (0, 1)))
    if labels is not None and labels.shape == ids.shape and (labels[is_eos & ~after_a_token] == IGNORED_LABEL).all():
        ends |= after_a_token & (labels == eos)
    # Padding in the middle of rows, as between a prompt and its answer, has runs of any length.
    is_inside = np.maximum.accumulate(~is_eos, 1) & np.maximum.accumulate(~is_eos[:, ::-1], 1)[:, ::-1]
    return None if (is_eos & is_inside & ~ends).any() else ends


def _numbers(name: str, value: object) -> Array | None:
    if value is None or isinstance(value, Mapping):
        return None
    try:
        array = stack_numbers(name, value) if type(value) is list else to_numpy(value)
    except ValueError:  # text, or rows of different lengths
        return None
    return array if array.dtype.kind in "biuf" else None


def _is_media(name: object, value: object) -> bool:
    return str(name).startswith(("input_values", "input_features", "pixel_")) and hasattr(value, "shape")

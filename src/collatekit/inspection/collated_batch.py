"""What the audit keeps of one batch. Square masks and images are left out, so memory stays near that of one batch."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ..backends import Array, to_numpy
from ..layout.unpacking import Unpacked, unpack_batch
from ..rows.conventions import IGNORED_LABEL, mask_name
from ..rows.stacking import stack_numbers
from ..rows.values import first_leaf, leaves
from .model_questions import ModelQuestions
from .shown_examples import padding_id

TARGET_NAMES = re.compile("label|^(start|end)_positions$|^margin$|^scores?$")
_OTHERS_KEPT = ("input_ids", "completion_mask", "position_ids", "decoder_input_ids", "token_type_ids")


class IdColumn(NamedTuple):
    """A column of token ids."""

    name: str
    ids: Array
    found: Unpacked
    hides_padding: bool  # by a mask, or because its padding is a segment of its own
    hidden_ends: Array | None  # the cells of end tokens that the mask hides, although they are no padding


class CollatedBatch:
    def __init__(
        self, numbers: Sequence[int], stored: list[Any], rows: list[Any], batch: object, questions: ModelQuestions
    ) -> None:
        """`stored` are the dataset's rows, and `rows` are what the collator got of them."""
        if not isinstance(batch, Mapping):
            raise ValueError(f"The collator returned {batch!r:.60}. The audit needs a mapping, as a model takes it.")
        is_raw = not any(_sorted_names(tuple(batch))[0]) and not any(_is_media(name, batch[name]) for name in batch)
        batch, tokenizer = {**batch, **(questions.tokens_of_loss(batch) if is_raw else {})}, questions.setup.tokenizer
        self.numbers, self.stored, self.rows, self.keys = numbers, stored, rows, tuple(batch)
        id_names, kept_names = _sorted_names(self.keys)
        shape = getattr(batch.get("input_ids"), "shape", ())
        names = [*kept_names, *(name for name in batch if getattr(batch[name], "shape", None) == shape)]
        self.arrays = {str(name): array for name in names if (array := as_numbers(name, batch[name])) is not None}
        self.labels = self.arrays.get("shift_labels", self.arrays.get("labels"))
        self.ids: Array | None = None
        self.sees_next: Array | None = None  # for each cell, whether a square mask shows it the next one
        if getattr(square := batch.get("attention_mask"), "ndim", 0) == 4 and hasattr(square, "diagonal"):
            ahead, itself = (to_numpy(cast(Any, square)[:, 0].diagonal(offset, 1, 2)) for offset in (1, 0))
            self.sees_next = ahead == itself[:, 1:]
        self.texts: list[IdColumn] = []
        for name, mask in id_names.items():
            if (ids := as_numbers(name, batch[name])) is not None and ids.ndim > 1:
                # No model reads `seq_lengths`, so it does not say what the model will see.
                columns = {**batch, "labels": self.labels, "seq_lengths": None} if name == "input_ids" else {}
                ends = _hidden_ends(ids, batch.get(mask), columns.get("labels"), tokenizer)
                real = batch.get(mask) if ends is None else ends | (to_numpy(batch[mask]) != 0)
                columns |= {"input_ids": ids, "attention_mask": real}
                found = unpack_batch(columns, padding_id(tokenizer, columns))
                hidden = not {mask, "position_ids", "cu_seq_lens_q", "seq_idx", "perm_mask"}.isdisjoint(self.keys)
                self.texts.append(IdColumn(name, ids if ids.size else ids.astype(np.int64), found, hidden, ends))
                self.ids = self.texts[0].ids
        media = [name for name in self.keys if _is_media(name, batch[name])]
        self.has_media = bool(media)
        # A row with sound or an image takes more memory than its ids.
        self.size = sum(text.ids.size for text in self.texts) + sum(math.prod(batch[name].shape) for name in media) // 4
        # Rows with equal tokens may differ in an image, or in another input. Each row gets a hash of those.
        # A loss that tokenizes gets texts, and the audit sees only the tokens of its first call of the model.
        raw = [one for one in batch.values() if type(one) is list and isinstance(first_leaf(one), str)] * is_raw
        self.has_unseen_texts = len(list(leaves(raw))) > 2 * len(rows)
        self.other_inputs = [hash(repr([one[at : at + 1] for one in raw])) for at in range(len(rows))]
        for name in media + [name for name in batch if getattr(batch[name], "shape", None) == (len(rows),)]:
            if name not in kept_names and (values := as_numbers(name, batch[name])) is not None:
                whole = None if len(values) == len(rows) else hash(values.tobytes())
                own = [row.tobytes() for row in values] if whole is None else [(whole, at) for at in range(len(rows))]
                self.other_inputs = list(map(hash, zip(self.other_inputs, own, strict=True)))


def _sorted_names(keys: tuple[object, ...]) -> tuple[dict[str, str], list[str]]:
    """The columns of token ids with the names of their masks, and the other columns that are kept."""
    names = [name for name in keys if isinstance(name, str)]
    kept = [name for name in names if name in _OTHERS_KEPT or TARGET_NAMES.search(name)]
    if "input_ids" in names:
        return {"input_ids": "attention_mask"}, kept
    masks = {name: name.replace("input_ids", "attention_mask") for name in names if "input_ids" in name}
    masks |= {name: mask_name(name) for name in names if mask_name(name) in names}
    ids = [name for name in names if name in masks and not name.startswith(("decoder_", "label"))]
    labelled = [name for name in ids if "input_ids" in name and name.replace("input_ids", "labels") in names]
    return {name: masks[name] for name in labelled or ids}, kept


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


def as_numbers(name: str, value: object) -> Array | None:
    with contextlib.suppress(ValueError):  # text, or rows of different lengths
        if not isinstance(first_leaf(value), (str, Mapping, type(None))):
            array = stack_numbers(name, value) if type(value) is list else to_numpy(value)
            return array if array.dtype.kind in "biuf" else None
    return None


def _is_media(name: object, value: object) -> bool:
    return str(name).startswith(("input_values", "input_features", "pixel_")) and hasattr(value, "shape")

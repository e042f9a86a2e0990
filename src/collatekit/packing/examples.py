"""What an example must look like to be packed, and which of its columns have one entry for each token."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array
from ..layout.unpacking import has_several_examples
from ..rows.arrow import NOT_A_LIST, loaded
from ..rows.conventions import LOSS_MASKS, NO_WORD, POSITIONAL_FILLERS
from ..rows.ragged import Rows
from ..rows.reading import read_flat
from ..rows.values import Column, depth, is_opaque, is_sequence, row_lengths, to_numbers

Example = Mapping[str, Any]

_ALWAYS_PER_TOKEN = ("attention_mask", *LOSS_MASKS)
_USUALLY_PER_TOKEN = ("labels", "token_type_ids", "special_tokens_mask", *POSITIONAL_FILLERS)
TOKEN_COLUMNS = ("input_ids", *_ALWAYS_PER_TOKEN, *_USUALLY_PER_TOKEN)
_PACKED_ALREADY = (
    "Packing it again would join its examples. Give packed rows straight to the collator, or pack the original "
    "examples."
)


def token_columns(columns: Mapping[str, Column]) -> list[str]:
    """The columns that have one entry for each token, with the ids first."""
    lengths = {name: _entries_in_each_row(rows) for name, rows in columns.items() if not is_opaque(rows)}
    return token_columns_by_lengths(lengths)


def _entries_in_each_row(rows: Column) -> Array:
    return np.array(row_lengths(rows) or [len(row) if is_sequence(row) else NOT_A_LIST for row in rows], np.int64)


def token_columns_by_lengths(lengths: Mapping[str, Array]) -> list[str]:
    """As `token_columns`, from the number of entries in each row of each column of numbers."""
    others = [name for name in lengths if name not in ("input_ids", "seq_lengths") and "input_ids" in lengths]
    return ["input_ids", *(name for name in others if _is_per_token(name, lengths[name], lengths["input_ids"]))]


def _is_per_token(name: str, lengths: Array, id_lengths: Array) -> bool:
    """A few faulty rows do not change what a column is. It stays a column of tokens, so that an error names them."""
    is_list, matches = lengths != NOT_A_LIST, lengths == id_lengths
    if not is_list.any():
        return False
    if name in _ALWAYS_PER_TOKEN or matches.all():
        return True
    if name != "labels" and not is_list.all():  # The rows come from several sources, and only some have the column.
        return False
    if name in _USUALLY_PER_TOKEN:
        return bool(2 * matches.sum() >= is_list.sum())
    # A vector of one size, such as an embedding, matches the examples of that length by chance.
    return bool(2 * matches.sum() > len(matches)) and len(np.unique(lengths[matches])) > 1


def measure_example(number: int, example: Example, token_names: Collection[str]) -> int:
    """The example's tokens without padding, or an error that says why it cannot be packed."""
    ids, mask, positions = example.get("input_ids"), example.get("attention_mask"), example.get("position_ids")
    if "input_ids" not in example:
        raise no_input_ids(f"Input row {number}", list(example))
    if ids is None or not is_sequence(ids):
        raise ValueError(
            f"Input row {number} has input_ids={ids!r:.60}, which is not a list of token ids. Give every row a list, "
            "or filter such rows out."
        )
    if example.get("seq_lengths") is not None:
        raise ValueError(f"Input row {number} has 'seq_lengths', so it is packed already. {_PACKED_ALREADY}")
    for name in token_names if mask is None else (*token_names, "attention_mask"):
        value = example.get(name)
        if value is None or not is_sequence(value) or len(value) != len(ids):
            found = f"has length {len(value)}" if value is not None and is_sequence(value) else f"is {value!r:.60}"
            raise ValueError(
                f"Input row {number} has {len(ids)} tokens, but its {name!r} {found}. Give that column one entry for "
                "each token, or filter the row out."
            )
    present = None if mask is None else present_tokens(number, mask)
    if positions is not None and depth(positions) == 1 and len(positions) == len(ids):
        flat = to_numbers("position_ids", number, loaded(positions))
        if has_several_examples(Rows([len(ids)]), present, flat).any():
            raise ValueError(
                f"Input row {number} has 'position_ids' that restart or jump, so it seems to be packed already. "
                f"{_PACKED_ALREADY} If it is one example, remove the column: packed rows get new positions."
            )
    return len(ids) if present is None else int(np.count_nonzero(present))


def absent_targets(sample: list[Example]) -> list[str]:
    """The columns that say which tokens are scored, and that none of these examples has."""
    return [name for name in ("labels", *LOSS_MASKS) if all(example.get(name) is None for example in sample)]


def refuse_rare_targets(numbers: list[int], examples: list[Example], absent: Collection[str]) -> None:
    """The sample can miss a column that few examples have. A collator would drop it, or name a row that is fine."""
    for name in absent:
        for number, example in zip(numbers, examples, strict=True):
            if name in example and is_sequence(example[name]):
                raise ValueError(
                    f"Input row {number} has {name!r}, but most other rows do not. Give that column to every row, with "
                    "one entry for each token."
                )


def no_input_ids(subject: str, names: list[str]) -> ValueError:
    if all(any(side in str(name) for name in names) for side in ("chosen", "rejected")):
        return ValueError(
            f"{subject} has the columns {names}, which are preference pairs, and those cannot be packed into rows. "
            "Keep the dataset as it is, and call collatekit.unpad(model). The model then computes no padding, and the "
            "prompt of a pair only once."
        )
    return ValueError(f"{subject} has no 'input_ids'. Its columns are {names}. Tokenize the dataset first.")


def present_tokens(number: int, mask: object) -> Array | None:
    """Which entries an example's attention mask marks as tokens. `None` if it marks all."""
    mask = loaded(mask)
    if type(mask) is list and mask.count(1) == len(mask):
        return None
    values = to_numbers("attention_mask", number, mask)
    if _is_all_ones(values):
        return None
    if values.ndim != 1 or not np.array_equal(values, present := values != 0):
        raise ValueError(
            f"Input row {number} has an 'attention_mask' that is not one 0 or 1 for each token, so it seems to be "
            f"packed already. {_PACKED_ALREADY}"
        )
    return np.asarray(present)


def _is_all_ones(mask: Array) -> bool:
    """Whether this is a flat mask without padding. It takes no memory, as a comparison with 1 would."""
    return mask.ndim == 1 and bool(mask.min(initial=1) == mask.max(initial=1) == 1)


def count_tokens(stored: ArrayLike, mask: Array | None, positions: Array | None) -> tuple[Array, Array | None]:
    """For many examples end to end: the tokens of each, and which entries are no padding (`None` if all).

    An example that seems to be packed already counts as -1, and `measure_example` then says what is wrong with it.
    """
    lengths, present = np.asarray(stored), None
    if mask is not None and not _is_all_ones(mask):
        if mask.ndim != 1:
            return np.full(len(lengths), -1), None
        rows, present = Rows(stored), mask != 0
        lengths = np.where(rows.sum(mask != present), -1, rows.sum(present))
    if positions is not None and positions.ndim == 1:
        lengths = np.where(has_several_examples(Rows(stored), present, positions), -1, lengths)
    return lengths, present


def read_tokens(name: str, rows: Column, numbers: Sequence[int]) -> Array:
    """A column of these examples end to end. An error names the example by its number."""
    try:
        values = read_flat(name, rows)[0]
    except ValueError as error:
        for number, row in zip(numbers, rows, strict=True):
            if name != "word_ids":
                to_numbers(name, number, row)
        raise ValueError(
            f"{error} That row number is a position in this list of input rows: {list(numbers)}."
        ) from None
    if name == "word_ids" and values.dtype.kind == "f":  # pandas stores the `None` of special tokens as NaN.
        values = np.nan_to_num(values, nan=NO_WORD).astype(np.int64)
    return values

"""Rows that upstream accepts, though the batch that it makes of them is wrong."""

from collections.abc import Iterable

import numpy as np

from ..backends import Array
from ..errors import FOR_PACKED_ROWS, bad_length, bad_value
from ..layout.media import has_position_axes
from ..layout.unpacking import Unpacked, find_packing
from ..objectives.spelling import spelling_of
from ..objectives.vocabulary import is_special, special_runs
from ..objectives.words import word_starts
from ..rows.packed_rows import refuse_planned_rows
from ..rows.ragged import Ragged
from ..rows.reading import read_flat, read_integers
from ..rows.table import Table
from ..rows.values import Column, is_opaque, row_lengths
from ..tokenizer_protocol import Tokenizer
from .subclassing.overrides import has_own_call


def packed_examples(collator: object, table: Table) -> Unpacked | None:
    """The examples of the rows, if a row holds several and nothing in the row keeps them apart."""
    has_lengths = table.mentions("seq_lengths")
    if not has_lengths and "position_ids" not in table:
        return None
    refuse_planned_rows(table)
    # A subclass with a call of its own may make its masks from the positions.
    is_marked = has_lengths or (collator is not None and not has_own_call(collator))
    if is_marked and (found := find_packing(table)) is not None and max(found.counts) > 1:
        masks = table.copy().take("attention_mask")  # Some programs number the examples in this mask.
        return None if masks is not None and read_flat("attention_mask", masks)[0].max() > 1 else found
    return None


def refuse_packed_rows(collator: object, table: Table) -> None:
    """For what takes a row for one example. Without a `collator`, only `seq_lengths` count."""
    if (found := packed_examples(collator, table)) is not None:
        row = int(np.argmax(found.counts))
        column = "seq_lengths" if table.mentions("seq_lengths") else "position_ids"
        raise ValueError(
            f"Row {row} is packed: its {column!r} mark {found.counts[row]} examples. Here they would be joined into "
            f"one, and attend to each other. {FOR_PACKED_ROWS} If your own code keeps them apart, take {column!r} out "
            "of the rows before this call."
        )


def take_labels_of_all_rows(table: Table) -> Column | None:
    """Remove and return the column `labels`, which has to be in all rows or in none."""
    if not table.mentions("labels"):
        return None
    table.refuse_partial(["labels"])
    return table.take("labels")


def refuse_position_axes(table: Table) -> None:
    """Upstream stacks positions of (3 or 4, tokens) with the batch axis first. Models read another order."""
    if "position_ids" in table and not table.single:
        rows, lengths = table["position_ids"], row_lengths(table.get("input_ids", [None]))
        if has_position_axes("position_ids", rows, lengths) and row_lengths([row[0] for row in rows]) == lengths:
            problem = "is its shape. Stacked rows are (batch, axes, tokens), but Qwen2-VL reads (axes, batch, tokens)"
            fix = "For that order, pass pad_values={'position_ids': 0} to a collator that pads."
            raise bad_value("position_ids", 0, (len(rows[0]), len(rows[0][0])), problem, fix)


def refuse_word_labels(tokenizer: Tokenizer, table: Table, name: str, labels: Ragged, filler: object) -> None:
    """Refuse labels that are fewer than the ids, if a row has as many words. They would land on the wrong tokens."""
    ids = Ragged(*read_integers("input_ids", table["input_ids"]))
    is_short = (labels.lengths > 0) & (labels.lengths < ids.lengths)
    # Labels that begin with the filler were lined up with the tokens.
    firsts = labels.values[labels.rows.starts[is_short]]
    is_short[is_short] = (firsts != filler).any(axis=tuple(range(1, firsts.ndim)))
    for fewest, most in _counts_of_words(tokenizer, table, ids):
        if (are_words := is_short & (fewest <= labels.lengths) & (labels.lengths <= most)).any():
            row = int(are_words.argmax())
            problem = f"which is one label for each word, but the row has {ids.lengths[row]} ids"
            fix = 'Pass word_labels="first" and give the rows a word_ids column, or give each token a label.'
            raise bad_length(name, row, int(labels.lengths[row]), problem, fix)


def _counts_of_words(tokenizer: Tokenizer, table: Table, ids: Ragged) -> Iterable[tuple[Array, Array]]:
    """The least and the most words of each row, by each thing that shows them."""
    for name, rows in table.items():
        if name == "word_ids" and row_lengths(rows) == ids.rows.sizes:
            words = np.split(read_integers(name, rows)[0], ids.rows.ends[:-1])
            yield (counts := np.array([row.max(initial=-1) + 1 for row in words])), counts
        elif is_opaque(rows) and (lengths := row_lengths(rows)):  # The words themselves.
            yield np.array(lengths), np.array(lengths)
    if hasattr(tokenizer, "get_vocab"):  # A processor has none.
        unknown = ids.values == tokenizer.unk_token_id
        ordinary = ~is_special(ids.values, special_runs(tokenizer)) | unknown
        joined = spelling_of(tokenizer).joined(ids.values, ids.rows, ordinary)
        counts = ids.rows.sum(word_starts(joined, ordinary, ids.rows))
        # A tokenizer may cut a word such as "well-known" on both sides of each sign.
        spelled = tokenizer.convert_ids_to_tokens(ids.values.tolist())
        signs = np.array([not any(map(str.isalnum, token or "a")) for token in spelled], bool)
        yield counts - 2 * ids.rows.sum(signs & ordinary), counts

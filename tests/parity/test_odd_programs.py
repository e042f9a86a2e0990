"""If upstream returns, we return the same, unless docs/reference/differences.md says otherwise."""

import os
import re

import numpy as np
import torch

from tests.parity import odd_programs as odd
from tests.parity.strategies import are_labels_of_words
from utils.releases import CURRENT, LAST_4X, ROOT

PROGRAMS = 40 * int(os.environ.get("EXAMPLES", 80))
FOUND_BY_LONG_RUNS = [5245, 9330, 71749, 82465, 124759, 166311, 224339, 242432, 257481, 7705, 8597]
EXCUSES = {}


def excuse(row):
    """The function says whether that row of the docs covers a column's difference. `name` is `None` for an error."""
    return lambda covers: EXCUSES.setdefault(row, covers)


def is_array(value):
    return hasattr(value, "shape")


def is_ragged(seen):
    return seen is not None and seen[:2] == ("np", "object")


def is_widened(theirs, ours):
    """Whether our rows are upstream's with more cells on one side."""
    if theirs is None or ours is None or theirs[0] not in ("pt", "np") or theirs[0] != ours[0] or is_ragged(theirs):
        return False
    narrow, wide = np.array(theirs[3]), np.array(ours[3])
    axis = next(
        (axis for axis, sizes in enumerate(zip(narrow.shape, wide.shape, strict=False)) if sizes[0] < sizes[1]), 0
    )
    size = narrow.shape[axis]
    return axis > 0 and any(np.array_equal(narrow, wide.take(range(at, at + size), axis)) for at in (0, -size))


@excuse("Seq2Seq rows without labels")
def _(program, name, theirs, ours):
    return (program.kind, name, theirs, ours) == (odd.SEQ2SEQ, "labels", ("NoneType", None), None)


@excuse("Lists and arrays mixed in one batch")
def _(program, name, theirs, ours):
    ids, column = program.column("input_ids"), program.column(name)
    if program.kind in (odd.DEFAULT, odd.FLATTENING) or not ids or is_array(ids[0]):
        return False
    if program.kind == odd.CHOICES:
        ids, column = ([choice for row in rows if isinstance(row, list) for choice in row] for rows in (ids, column))
    if name in ("input_ids", "labels") and any(map(is_array, program.column("special_tokens_mask"))):
        return program.kind == odd.MASKING and len(set(map(len, ids))) > 1
    one_token = set(map(len, ids)) == {1}
    padded = name in ("attention_mask", "token_type_ids", "special_tokens_mask")
    return (padded or one_token) and any(is_array(row) and row.shape for row in column)


@excuse("Rectangular offsets, position ids and word ids")
def _(program, name, theirs, ours):
    return name in ("offset_mapping", "position_ids", "word_ids") and is_widened(theirs, ours)


@excuse("Rectangular masks and token types with one entry for each token")
def _(program, name, theirs, ours):
    return name in ("loss_mask", "mm_token_type_ids") and is_widened(theirs, ours)


@excuse("Seq2Seq rows with the decoder's own mask or ids")
def _(program, name, theirs, ours):
    return (program.kind, name) == (odd.SEQ2SEQ, "decoder_attention_mask") and (
        is_ragged(theirs) or is_widened(theirs, ours)
    )


@excuse('Ragged labels for `"np"`')
def _(program, name, theirs, ours):
    return name in ("label", "labels") and is_ragged(theirs) and ours is not None and "-100" in str(ours)


@excuse("Labels `1` and `2.5`; integer labels as arrays of no axes")
def _(program, name, theirs, ours):
    if (program.kind, name) != (odd.DEFAULT, "labels") or theirs is None or ours is None:
        return False
    truncated = "int64" in theirs[1] and np.array_equal(np.trunc(ours[3]), theirs[3]) and theirs[3] != ours[3]
    return truncated or (
        any(type(row) in (np.ndarray, torch.Tensor) for row in program.column("label"))
        and "int64" in ours[1]
        and theirs[3] == ours[3]
    )


@excuse("Ids too narrow for the mask token, or narrower than int64 when masking for torch")
def _(program, name, theirs, ours):
    masks = program.kind in (odd.MASKING, odd.WORDS) and name in ("input_ids", "labels")
    return masks and theirs[1] == "torch.int32" and theirs[2:] == ours[2:]


@excuse('`offset_mapping` when masking for `"tf"`; `word_ids` and `chinese_ref` with `whole_word_mask`')
def _(program, name, theirs, ours):
    return name in ("word_ids", "chinese_ref") and "whole_word_mask" in program.options and ours is None


def restarts(row):
    steps = np.diff(row)
    return np.ndim(row) == 1 and (np.array(row)[1:][steps != 1] == min(row, default=0)).all() and (steps != 1).any()


def is_packed(program):
    masks = program.column("attention_mask") or [np.ones(len(row)) for row in program.column("position_ids")]
    pairs = zip(program.column("position_ids"), masks, strict=False)
    return any(restarts(np.compress(mask, row, 0)) for row, mask in pairs if np.ndim(row) == 1)


@excuse("Masking rows with `seq_lengths`, or with `position_ids` that restart")
def _(program, name, theirs, ours):
    return program.kind == odd.MASKING and "mlm" not in program.options and is_packed(program)


@excuse("Packed rows in the flattening collator")
def _(program, name, theirs, ours):
    return program.kind == odd.FLATTENING and name != "input_ids" and is_packed(program)


@excuse("Packed rows in a collator that pads, and rows with `seq_lengths` in `pad` or the default collator")
def _(program, name, theirs, ours):
    return name is None and "is packed" in ours and (program.kind == odd.CHOICES or is_packed(program))


@excuse("Labels, a mask or another sequence of numbers that the first row lacks")
def _(program, name, theirs, ours):
    late = re.search(r"Row 0 has no '(\w+)', but row (\d) has it", ours) if name is None else None
    is_note = late and late[1] in ("id", "source", "words", "meta", "nothing", "special_tokens_mask", "offset_mapping")
    rows = [row for row in program.rows if late and (program.kind != odd.FLATTENING or len(row["input_ids"]))]
    return late and not is_note and rows[0].get(late[1]) is None and late[1] in rows[int(late[2])]


@excuse("`position_ids` of (3 or 4, tokens), without `pad_values`")
def _(program, name, theirs, ours):
    rows = [row[0] if program.kind == odd.CHOICES else row for row in program.column("position_ids")]
    return name is None and "Qwen2-VL" in ours and set(map(np.ndim, rows)) == {2}


@excuse("Fewer token labels than ids, and as many as the row has words")
def _(program, name, theirs, ours):
    row = re.search(r"'(labels?)', row (\d): .* one label for each word,", ours) if name is None else None
    if program.kind != odd.TAGGING or not row:
        return False
    ids, labels = (program.rows[int(row[2])][column] for column in ("input_ids", row[1]))
    words = program.rows[int(row[2])].get("word_ids", [])
    return are_labels_of_words(ids, labels, None) or max((word or 0 for word in words), default=-1) + 1 == len(labels)


@excuse("Ids, token labels or a choice's number with a fraction")
def _(program, name, theirs, ours):
    return name is None and any(f": {fraction} is not a 64-bit integer" in ours for fraction in (0.25, 0.5, 1.5))


@excuse("Token labels longer than their ids; flattening with labels of another length")
def _(program, name, theirs, ours):
    misfit = name is None and "Column 'label" in ours and "but the row has" in ours
    return misfit and program.kind in (odd.TAGGING, odd.FLATTENING)


@excuse("A label that is `None` in a later row")
def _(program, name, theirs, ours):
    return name is None and "Column 'label" in ours and "None is not a number" in ours


def unexcused(program, theirs, ours):
    if isinstance(ours, str):
        differences = [(None, theirs[0][1], ours)]
    elif (theirs[0][0], theirs[1]) != (ours[0][0], ours[1]):
        return [("the container or the subclass's attributes", theirs, ours)]
    else:
        pairs = {name: (theirs[0][1].get(name), ours[0][1].get(name)) for name in theirs[0][1] | ours[0][1]}
        differences = [(name, *pair) for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])]
    return [found for found in differences if not any(covers(program, *found) for covers in EXCUSES.values())]


def test_what_upstream_returns_we_return(upstream):
    programs = {number: odd.make(number) for number in (*range(PROGRAMS), *FOUND_BY_LONG_RUNS)}
    failures, returned = [], 0
    for version in (CURRENT, LAST_4X):
        numbers = [number for number, made in programs.items() if (made.kind == odd.WORDS) == (version == LAST_4X)]
        for number, theirs in zip(numbers, upstream(version)(odd.run_all, "transformers", numbers), strict=True):
            if not isinstance(theirs, str):
                returned += 1
                found = unexcused(programs[number], theirs, odd.run("transformers", number))
                failures += [f"Program {number}: {programs[number]}\n  {found}"] * bool(found)
    assert not failures, f"{len(failures)} of {returned}:\n" + "\n".join(failures[:10])
    assert returned > PROGRAMS / 3


def test_every_excuse_names_its_row_in_the_docs():
    cases = [line.split(" | ")[0][2:] for line in (ROOT / "docs/reference/differences.md").read_text().splitlines()]
    assert EXCUSES.keys() <= set(cases)

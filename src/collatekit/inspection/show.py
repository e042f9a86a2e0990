"""`show`: what a model will be trained on, as text."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..backends import Array, to_numpy
from ..columns.conventions import IGNORED_LABEL
from ..columns.stacking import stack_numbers
from ..tokenizer_protocol import Tokenizer

_CONTEXT, _SCORED, _MASKED, _REPLACED, _PADDING = range(5)
_NAMES = {_MASKED: "masked", _REPLACED: "replaced", _SCORED: "scored", _PADDING: "padding"}
_COLOURS = {_SCORED: "32", _MASKED: "1;33", _REPLACED: "1;35", _PADDING: "2"}
_OPEN, _CLOSE = "\u27e6", "\u27e7"


class _Row(NamedTuple):
    ids: Array
    padding: Array
    labels: Array | None


def show(
    batch: Mapping[str, Any], tokenizer: Tokenizer, *, file: TextIO | None = None, color: bool | None = None
) -> None:
    """Print each row as text, with masked, replaced, scored and padded tokens told apart, and then their shares.

    `color` defaults to colour in a terminal or notebook, and to plain marks anywhere else.
    """
    file = sys.stdout if file is None else file
    if color is None:
        in_notebook = type(file).__module__.startswith(("ipykernel", "google.colab"))
        color = (in_notebook or file.isatty()) and not os.environ.get("NO_COLOR")
    ids, labels = _column(batch, "input_ids"), _column(batch, "labels")
    if ids is None:
        raise ValueError(f"Column 'input_ids' is missing: the batch has {list(batch)}. Pass what a collator returned.")
    aligned = _labels_follow_ids(batch, ids, labels, tokenizer)
    writer = _Writer(tokenizer, color)
    rows = list(_rows(batch, ids, labels, aligned, tokenizer))
    lines = []
    for number, row in enumerate(rows):
        lines.append(f"{number}: {writer.row(row, aligned)}")
        if row.labels is not None and not aligned:
            lines.append(f"{' ' * len(str(number))}  labels: {writer.separate_labels(row.labels)}")

    padding = sum(int(row.padding.sum()) for row in rows)
    summary = f"{len(rows)} rows, {ids.size - padding} tokens"
    if labels is not None and labels.ndim >= ids.ndim:
        targets = int((labels != IGNORED_LABEL).sum())
        summary += f", {targets} targets ({targets / max(ids.size - padding, 1):.1%} of the tokens)"
    lines.append(f"{summary}, {padding} padding ({padding / max(ids.size, 1):.1%} of the batch)")
    if color:
        lines.append(" ".join(writer.marked(kind, name) for kind, name in _NAMES.items()))
    encoding = getattr(file, "encoding", None) or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=file)


def _column(batch: Mapping[str, Any], name: str) -> Array | None:
    value = batch.get(name)
    if value is None:
        return None
    return stack_numbers(name, value) if isinstance(value, list) else to_numpy(value)


def _labels_follow_ids(batch: Mapping[str, Any], ids: Array, labels: Array | None, tokenizer: Tokenizer) -> bool:
    """Whether each label belongs to the token in its place, and not to a decoder that happens to be as wide."""
    if labels is None or labels.shape != ids.shape or "decoder_input_ids" in batch:
        return False
    targets = labels != IGNORED_LABEL
    differing = targets & (labels != ids)
    mask_id = getattr(tokenizer, "mask_token_id", None)
    if mask_id is None:
        return not differing.any()
    return bool((ids[targets] == mask_id).any() or 2 * differing.sum() <= max(ids.size - 1, 0) or not targets.any())


def _rows(
    batch: Mapping[str, Any], ids: Array, labels: Array | None, aligned: bool, tokenizer: Tokenizer
) -> Iterator[_Row]:
    attention = _column(batch, "attention_mask")
    # A floating mask is that of sentence order prediction, which covers the targets.
    if attention is not None and attention.shape == ids.shape and attention.dtype.kind != "f":
        padding = attention == 0
    else:
        padding = (ids == tokenizer.pad_token_id) & ("position_ids" not in batch)
        if aligned:
            padding &= labels == IGNORED_LABEL
    count = int(np.prod(ids.shape[:-1]))
    id_rows, padding_rows = list(ids.reshape(count, -1)), list(padding.reshape(count, -1))
    label_rows: list[Any] = [None] * count
    if labels is not None:
        # Each choice of a multiple-choice row is shown with the row's label.
        label_rows = [labels] if ids.ndim == 1 else list(labels.repeat(count // len(ids), axis=0))

    positions = _column(batch, "position_ids")
    if count == 1 and attention is None and positions is not None and positions.shape == ids.shape:
        cuts = np.flatnonzero(np.diff(positions.reshape(-1)) <= 0) + 1  # a packed row
        id_rows, padding_rows = np.split(id_rows[0], cuts), np.split(padding_rows[0], cuts)
        if labels is None:
            label_rows = [None] * len(id_rows)
        elif labels.shape == ids.shape:
            label_rows = np.split(label_rows[0], cuts)
    return map(_Row, id_rows, padding_rows, label_rows)


class _Writer(NamedTuple):
    tokenizer: Tokenizer
    color: bool

    def marked(self, kind: int, text: str) -> str:
        if kind == _CONTEXT:
            return text
        body = text.lstrip(" ")
        space = text[: len(text) - len(body)]
        if self.color:
            return f"{space}\x1b[{_COLOURS[kind]}m{body}\x1b[0m"
        return f"{space}{_OPEN}{_NAMES[kind]}: {body}{_CLOSE}"

    def text(self, ids: Array, before: Array | None = None) -> str:
        """Tokens as visible text. Decoding them after those `before` them gives the space between the two."""
        context = [] if before is None else before[-4:].tolist()
        options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
        whole, start = (self.tokenizer.decode(tokens, **options) for tokens in (context + ids.tolist(), context))
        text = whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(ids.tolist(), **options)
        return "".join(c if c.isprintable() and c not in _OPEN + _CLOSE else ascii(c)[1:-1] for c in text)

    def row(self, row: _Row, aligned: bool) -> str:
        kinds = np.full(len(row.ids), _CONTEXT)
        originals = row.ids
        if aligned and row.labels is not None:
            targets = row.labels != IGNORED_LABEL
            originals = np.where(targets, row.labels, row.ids)
            kinds[targets] = _SCORED
            kinds[originals != row.ids] = _REPLACED
            kinds[targets & (row.ids == getattr(self.tokenizer, "mask_token_id", None))] = _MASKED
        kinds[row.padding] = _PADDING

        parts, start = [], 0
        for kind, run in itertools.groupby(kinds.tolist()):
            end = start + len(list(run))
            if kind == _PADDING:
                text = f"{' ' * bool(start)}{self.text(row.ids[start : start + 1])} x{end - start}"
            else:
                text = self.text(originals[start:end], originals[:start])
                if kind in (_MASKED, _REPLACED):
                    shown = self.text(row.ids[start:end]).strip()
                    text = f"{' ' * text.startswith(' ')}{shown} -> {text.strip() or repr(text)}"
            parts.append(self.marked(kind, text))
            start = end
        return "".join(parts)

    def separate_labels(self, labels: Array) -> str:
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            return str(labels.tolist())
        return self.marked(_SCORED, self.text(labels[labels >= 0]))

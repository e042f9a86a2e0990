"""`show`: what a model will be trained on, as text."""

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from ..backends import Array
from ..models.facts import is_instance
from ..rows.conventions import IGNORED_LABEL
from ..rows.processors import tokenizer_of
from ..tokenizer_protocol import Tokenizer
from .printing import counted, decoded, visible
from .shown_examples import LabelKind, Shown, examples_to_show, label_kind

_CONTEXT, _SCORED, _MASKED, _REPLACED, _PADDING = range(5)
_NAMES = {_MASKED: "masked", _REPLACED: "replaced", _SCORED: "scored", _PADDING: "padding"}
_COLOURS = {_SCORED: "32", _MASKED: "1;33", _REPLACED: "1;35", _PADDING: "2"}
_OPEN, _CLOSE = "\u27e6", "\u27e7"
# Without `full`, this many examples are shown, and this many tokens at each end of a long one.
_MOST_EXAMPLES, _END = 8, 32
_MOST_CHARACTERS = 200  # of labels that are no tokens


def show(
    batch: Mapping[str, Any] | Sequence[Any],
    tokenizer: Tokenizer,
    *,
    file: TextIO | None = None,
    color: bool | None = None,
    label_names: Sequence[str] | Mapping[int, str] | None = None,
    full: bool = False,
) -> None:
    """Print a batch or a list of rows as text, with masked, replaced, scored and padded tokens told apart.

    Use it to see what a model will be trained on. The examples of a packed row are numbered `0.0`, `0.1` and so on.
    Control characters are shown as escapes.

    Args:
        batch: A collator's batch, a list of tokenized rows, or one row.
        tokenizer: The tokenizer that made the ids.
        file: Where to print. The default is standard output.
        color: Whether to use colours in place of marks. The default is colour in a terminal or a notebook.
        label_names: The names of the classes, as a list or by their numbers.
        full: Print everything. The default is eight examples, and both ends of a long example.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> row = {"input_ids": tokenizer("Two and two? Four.")["input_ids"], "completion_mask": [0, 0, 0, 0, 1, 1]}
        >>> collatekit.show([row], tokenizer, color=False)
        0: Two and two? ⟦scored: Four.⟧
        1 row, 6 tokens, 2 targets (33.3% of the tokens), 0 padding (0.0% of the batch)
    """
    file, tokenizer = sys.stdout if file is None else file, tokenizer_of(tokenizer)
    if color is None:
        in_notebook = is_instance(file, "ipykernel.iostream", "OutStream")
        color = (in_notebook or file.isatty()) and not os.environ.get("NO_COLOR")
    examples = examples_to_show(batch, tokenizer)
    kind = label_kind(
        examples,
        tokenizer,
        has_decoder=isinstance(batch, Mapping) and "decoder_input_ids" in batch,
        named=label_names is not None,
    )
    names = label_names if isinstance(label_names, Mapping) else dict(enumerate(label_names or ()))
    writer, lines = _Writer(tokenizer, color, names, full), []
    for example in examples if full else examples[:_MOST_EXAMPLES]:
        lines.append(f"{example.name}: {writer.example(example, kind)}")
        if example.labels is not None and kind == "own":
            lines.append(f"{' ' * len(example.name)}  labels: {writer.separate_labels(example.labels)}")
    if not full and len(examples) > _MOST_EXAMPLES:
        lines.append(f"... and {len(examples) - _MOST_EXAMPLES} more. Pass full=True to see everything.")
    lines.append(_summary(examples))
    if color:
        lines.append(" ".join(writer.marked(kind, name) for kind, name in _NAMES.items()))
    encoding = getattr(file, "encoding", None) or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=file)


def marked_text(tokenizer: Tokenizer, ids: Array, labels: Array, kind: LabelKind) -> str:
    return _Writer(tokenizer, False, {}, True).example(Shown("", ids, np.zeros(len(ids), bool), labels), kind)


def _summary(examples: list[Shown]) -> str:
    cells, padding = sum(len(one.ids) for one in examples), sum(int(one.padding.sum()) for one in examples)
    rows = len({one.name.partition(".")[0] for one in examples})
    summary = (
        f"{counted(rows, 'row')}, {f'{len(examples)} examples, ' * (rows < len(examples))}{cells - padding} tokens"
    )
    if labelled := [one.labels for one in examples if one.labels is not None and one.labels.ndim]:
        targets = sum(int((labels != IGNORED_LABEL).sum()) for labels in labelled)
        summary += f", {targets} targets ({targets / max(cells - padding, 1):.1%} of the tokens)"
    return f"{summary}, {padding} padding ({padding / max(cells, 1):.1%} of the batch)"


class _Writer(NamedTuple):
    tokenizer: Tokenizer
    color: bool
    names: Mapping[int, str]
    full: bool

    def marked(self, kind: int, text: str, name: str | None = None) -> str:
        if kind == _CONTEXT:
            return text
        body = text.lstrip(" ")
        space = text[: len(text) - len(body)]
        if self.color:
            return f"{space}\x1b[{_COLOURS[kind]}m{body}{'' if name is None else f'/{name}'}\x1b[0m"
        return f"{space}{_OPEN}{_NAMES[kind] if name is None else name}: {body}{_CLOSE}"

    def text(self, ids: Array, before: Array | None = None) -> str:
        """Tokens as visible text. They are decoded with the tokens `before` them, to get the space in between."""
        context = ids[:0] if before is None else before[-4:]
        whole, start = decoded(self.tokenizer, np.concatenate([context, ids])), decoded(self.tokenizer, context)
        return visible(whole[len(start) :] if whole.startswith(start) else decoded(self.tokenizer, ids), _OPEN + _CLOSE)

    def example(self, example: Shown, kind: LabelKind) -> str:
        real = np.flatnonzero(~example.padding)
        labels = example.labels if kind != "own" else None
        if self.full or len(real) <= 3 * _END:
            return self._tokens(example.ids, example.padding, labels, kind)
        cuts = slice(real[_END]), slice(real[-_END], None)
        first, last = (
            self._tokens(example.ids[cut], example.padding[cut], None if labels is None else labels[cut], kind)
            for cut in cuts
        )
        between = slice(real[_END], real[-_END])
        targets = "" if labels is None else f", {int((labels[between] != IGNORED_LABEL).sum())} targets"
        return f"{first} {_OPEN}... {len(real) - 2 * _END} tokens{targets} ...{_CLOSE} {last}"

    def _tokens(self, ids: Array, padding: Array, labels: Array | None, kind: LabelKind) -> str:
        kinds, originals, classes = np.full(len(ids), _CONTEXT), ids, np.full(len(ids), "")
        if labels is not None:
            targets = labels != IGNORED_LABEL
            kinds[targets] = _SCORED
            if kind == "classes":
                classes = np.where(padding, "", [self._name(label) for label in labels.tolist()])
            else:
                originals = np.where(targets, labels, ids)
                kinds[originals != ids] = _REPLACED
                kinds[targets & (ids == getattr(self.tokenizer, "mask_token_id", None))] = _MASKED
        kinds[padding] = _PADDING

        parts, start = [], 0
        for (mark, label), run in itertools.groupby(zip(kinds.tolist(), classes.tolist(), strict=True)):
            end = start + len(list(run))
            if mark == _PADDING:
                text = f"{' ' * bool(start)}{self.text(ids[start : start + 1])} x{end - start}"
            else:
                text = self.text(originals[start:end], originals[:start])
                if mark in (_MASKED, _REPLACED):
                    shown = self.text(ids[start:end]).strip()
                    text = f"{' ' * text.startswith(' ')}{shown} -> {text.strip() or repr(text)}"
            parts.append(self.marked(mark, text, label if kind == "classes" and mark == _SCORED else None))
            start = end
        return "".join(parts)

    def _name(self, label: object) -> str:
        """A label may be a class number, any float or a text."""
        name = self.names.get(label, label) if isinstance(label, (int, float)) else label  # type: ignore[arg-type]
        return visible(f"{name:.3g}" if isinstance(name, float) and name % 1 else str(name), _OPEN + _CLOSE)

    def separate_labels(self, labels: Array) -> str:
        if not labels.ndim and self.names:
            return self._name(labels.item())
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            return visible(str(labels.tolist())[: None if self.full else _MOST_CHARACTERS], _OPEN + _CLOSE)
        labels = labels[labels >= 0]
        return self.example(Shown("", labels, np.zeros(len(labels), bool), labels), "ids")

"""The result of an audit, as data, as text and as HTML."""

import html
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..packing.plan import rows_needed
from .text import counted, visible

# What each kind of finding means, and its fix.
KINDS = {
    "refused": ("The collator raises an error on these rows.", "Follow the error's advice, or filter the rows out."),
    "dropped_column": (
        "Trainer removes a column that would have changed these rows' labels or boundaries.",
        "Pass remove_unused_columns=False to TrainingArguments, and remove the columns that you do not need yourself.",
    ),
    "leak": (
        "The examples in these rows attend to other examples.",
        "Use a collator of collatekit with model=model, which finds what keeps them apart, or pad instead.",
    ),
    "no_targets": (
        "These rows have no target: all their labels are ignored.",
        "Check that the chat template has {% generation %} marks and that answers are not cut off, or filter them out.",
    ),
    "truncated_targets": (
        "Truncation removed some targets of these rows.",
        'Raise max_length, set tokenizer.truncation_side = "left" to keep the answers, or filter the rows out.',
    ),
    "misaligned_labels": (
        "The labels of these rows do not line up with their ids.",
        'Give one label for each token, unshifted: the model shifts them. For one a word, pass word_labels="first".',
    ),
    "eos_not_learned": (
        "These rows have no scored EOS, so the model does not learn to stop.",
        "End the targets with tokenizer.eos_token_id. If that is also the pad token, use DataCollatorForCausalLM.",
    ),
    "doubled_start": (
        "These rows have their start token twice.",
        "Tokenize text from a chat template with add_special_tokens=False. A decoder's labels must not begin with the "
        "token that the model adds: see decoder_start_token_id of DataCollatorWithPadding.",
    ),
    "scored_padding": (
        "Padding is scored in these rows.",
        "Tokenize without padding and let the collator pad, or set the labels to -100 wherever there is padding.",
    ),
    "bad_id": (
        "These rows have an id or a label that is out of range, or more tokens than the model has positions.",
        "Use the model's own tokenizer, call model.resize_token_embeddings(len(tokenizer)), or lower max_length.",
    ),
}
_PERCENTILES = (0, 50, 90, 99, 100)
_BARS = 40


class Report:
    """What `audit` found. Print it to read the findings and their fixes. A notebook also shows a histogram of lengths.

    Attributes:
        ok: Whether there is no finding.
        rows: The row numbers for each code that was found.
        row_count: The number of rows that were audited.
        tokens: The number of tokens in the batches, without padding.
        target_share: The number of targets, divided by `tokens`.
        padding_share: The share of the batches' cells that are padding.
        packing_saving: The share of the cells that packed rows would save.
        percentiles: The examples' lengths at 0, 50, 90, 99 and 100 per cent.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> report = collatekit.audit([tokenizer("Hello.<|endoftext|>")], collatekit.DataCollatorForCausalLM(tokenizer))
        >>> report.ok, report.tokens
        (True, 3)
    """

    def __init__(
        self,
        rows: dict[str, list[int]],
        examples: Mapping[str, tuple[int, str]],
        row_count: int,
        lengths: Mapping[int, int],
        cells: int,
        targets: int,
        notes: Sequence[str],
    ) -> None:
        self.rows, self.ok, self.row_count = rows, not rows, row_count
        self._examples, self._notes = examples, notes
        self._lengths, self._counts = np.array(sorted(lengths.items()) or [(0, 1)], np.int64).T
        self.tokens = int(self._lengths @ self._counts)
        self.target_share = targets / max(self.tokens, 1)
        self.padding_share = (cells - self.tokens) / max(cells, 1)
        ranks = np.maximum(np.ceil(np.array(_PERCENTILES) / 100 * self._counts.sum()), 1)
        at = self._lengths[self._counts.cumsum().searchsorted(ranks)]
        self.percentiles: dict[int, int] = dict(zip(_PERCENTILES, at.tolist(), strict=True))
        width = max(self.percentiles[100], 1)
        packed_cells = width * rows_needed(dict(lengths), width)
        # The share of the cells that rows as wide as the longest example would do without.
        self.packing_saving = max(1 - packed_cells / max(cells, 1), 0.0) if self.tokens else 0.0

    def __repr__(self) -> str:
        lines = [self._verdict(), *self._figures(), *self._notes]
        for title, meaning, example, fix in self._findings():
            lines += ["", f"{title}. {meaning}", f"  {example}", f"  Fix: {fix}"]
        return "\n".join(map(visible, lines))

    def _repr_html_(self) -> str:
        """Its text takes the page's colour, so that it reads on a light page and on a dark one."""

        def text(value: str) -> str:
            # Notebooks would typeset what stands between dollar signs.
            return html.escape(visible(value)).replace("$", "<span>$</span>")

        parts = [f"<p><b>{text(self._verdict())}</b></p>"]
        for title, meaning, example, fix in self._findings():
            parts.append(
                '<div style="margin:.6em 0;padding:.5em .8em;border-left:4px solid #e0603a;background:#8881">'
                f"<b>{text(title)}.</b> {text(meaning)}"
                f'<div style="margin:.4em 0;font-family:monospace;overflow-wrap:anywhere">{text(example)}</div>'
                f"<b>Fix:</b> {text(fix)}</div>"
            )
        parts += [f'<p style="margin:.3em 0">{text(line)}</p>' for line in (*self._figures(), *self._notes)]
        body = "".join([*parts, self._histogram()])
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em">{body}</div>'

    def _verdict(self) -> str:
        faulty = len({row for rows in self.rows.values() for row in rows})
        return f"{counted(self.row_count, 'row')}: " + (f"{faulty:,} with findings." if faulty else "no findings.")

    def _figures(self) -> list[str]:
        shortest, median, ninety, ninety_nine, longest = (f"{length:,}" for length in self.percentiles.values())
        return [
            f"{self.tokens:,} tokens, {self.target_share:.1%} of them targets. "
            f"Padding is {self.padding_share:.1%} of the cells, and packing would save {self.packing_saving:.1%}.",
            f"Lengths: {shortest} to {longest}, median {median}, 90% up to {ninety}, 99% up to {ninety_nine}.",
        ]

    def _findings(self) -> Iterator[tuple[str, str, str, str]]:
        for kind, rows in self.rows.items():
            (row, shown), (meaning, fix) = self._examples[kind], KINDS[kind]
            yield f"{kind}: {counted(len(rows), 'row')}", meaning, f"Row {row}{': ' * bool(shown)}{shown:.400}", fix

    def _histogram(self) -> str:
        step = -(-(self.percentiles[100] + 1) // _BARS)
        counts = np.bincount(self._lengths // step, self._counts)
        width = 600 / len(counts)
        bars = "".join(
            f'<rect x="{bar * width:.1f}" y="{110 - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}" '
            f'fill="#4c8dd6"><title>{bar * step:,} to {bar * step + step - 1:,} tokens: {count:,.0f}</title></rect>'
            for bar, count in enumerate(counts)
            if count and (height := max(90 * count / counts.max(), 1))
        )
        return (
            '<svg viewBox="0 0 600 130" style="width:100%;max-width:600px;font-size:12px" fill="currentColor" '
            'role="img" aria-label="Histogram of lengths">'
            f'<text y="12">Examples by length, up to {counts.max():,.0f} in a bar</text>'
            f'{bars}<path d="M0 110.5H600" stroke="currentColor" opacity=".4"/><text y="126">0</text>'
            f'<text x="600" y="126" text-anchor="end">{len(counts) * step:,} tokens</text></svg>'
        )

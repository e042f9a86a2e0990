"""The result of an audit, as data, as text and as HTML."""

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from ..packing.plan import rows_needed
from ..pickles import PickledAsData, Values
from .checks import CHECKS
from .failures import Crash
from .figures import Figures
from .printing import counted, visible

_PERCENTILES = (0, 50, 90, 99, 100)
_BARS = 40
# A pickle holds these private attributes, whose values are plain.
_PLAIN = ("examples", "eval_examples", "notes", "ignored", "crashed", "lengths", "counts", "has_separate_targets")
Examples = Mapping[str, tuple[int, str]]  # for each code, one row's number and what is wrong with it


class Findings:
    """What the checks found in one dataset, and which of them could not run."""

    def __init__(self) -> None:
        self.rows: dict[str, set[int]] = {}
        self.examples: dict[str, tuple[int, str]] = {}
        self.unchecked: dict[str, str] = {}
        self.crashed: set[str] = set()

    def add(self, code: str, numbers: Iterable[int], example: str) -> None:
        """The `example` describes the first of these rows."""
        numbers = set(numbers)
        self.rows.setdefault(code, set()).update(numbers)
        first = min(numbers), example
        self.examples[code] = min(self.examples.get(code, first), first, key=lambda one: one[0])

    def add_crash(self, code: str, error: Crash) -> None:
        self.crashed.add(code)
        self.unchecked[code] = (
            f"The check crashed with {error}. Audit again where the model can run and there is enough "
            "memory, or accept this with ignore=."
        )

    def sorted_rows(self) -> dict[str, list[int]]:
        return {code: sorted(self.rows[code]) for code in CHECKS if code in self.rows}


class Report(PickledAsData):
    """What `audit` found. Print it to read the findings and their fixes. A notebook also shows a histogram of lengths.

    Attributes:
        ok: Whether there is no finding, apart from those in `ignore`.
        rows: For each code that was found, its row numbers in the training set. The list is empty if only an
            evaluation set has the fault.
        eval_rows: The same for each evaluation set of a trainer, by its name. A single set is named `"eval"`.
        unchecked: For each check that could not run, the reason and what would let it run.
        notes: Advice that is no finding, such as where speed is lost.
        row_count: The number of training rows that were audited. The figures below describe these rows.
        tokens: The number of tokens in the batches, without padding.
        target_share: The number of targets, divided by `tokens`.
        padding_share: The share of the batches' cells that are padding.
        packing_saving: The share of the cells that packed rows would save.
        percentiles: The examples' lengths at 0, 50, 90, 99 and 100 per cent.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> report = collatekit.audit([tokenizer("Hello.<|endoftext|>")], collatekit.DataCollatorForCausalLM(tokenizer))
        >>> report.raise_for_findings().tokens
        3
        >>> sorted(report.unchecked)
        ['failed_step', 'wrong_objective']
    """

    _collatekit_private = tuple(f"_{name}" for name in _PLAIN)

    def __init__(
        self, training: Findings, evaluation: Mapping[str, Findings], figures: Figures, ignored: Sequence[str]
    ) -> None:
        everything = [training, *evaluation.values()]
        in_training = training.sorted_rows()
        self.rows = {code: in_training.get(code, []) for code in CHECKS if any(code in one.rows for one in everything)}
        self.eval_rows = {name: found.sorted_rows() for name, found in evaluation.items()}
        self.ok = set(self.rows) <= set(ignored)
        crashes = {code: found.unchecked[code] for found in everything for code in sorted(found.crashed)}
        self.unchecked = {
            code: why for found in reversed(everything) for code, why in found.unchecked.items()
        } | crashes
        self._crashed, self._ignored = [code for code in crashes if code not in ignored], ignored
        self._examples, self._notes = training.examples, figures.notes()
        self._eval_examples = {name: found.examples for name, found in evaluation.items()}
        self._set_figures(figures)

    def _collatekit_save(self) -> Values:
        return {name: getattr(self, f"_{name}") for name in _PLAIN}

    def _collatekit_load(self, values: Values) -> None:
        vars(self).update({f"_{name}": values[name] for name in _PLAIN})

    def _set_figures(self, figures: Figures) -> None:
        lengths, cells = figures.lengths, figures.cells
        self.row_count, self._has_separate_targets = figures.row_count, figures.has_separate_targets
        self._lengths, self._counts = np.array(sorted(lengths.items()) or [(0, 1)], np.int64).T
        self.tokens = int(self._lengths @ self._counts)
        self.target_share = figures.targets / self.tokens if self.tokens else 0.0
        self.padding_share = (cells - self.tokens) / max(cells, 1)
        ranks = np.maximum(np.ceil(np.array(_PERCENTILES) / 100 * self._counts.sum()), 1)
        at = self._lengths[self._counts.cumsum().searchsorted(ranks)]
        self.percentiles: dict[int, int] = dict(zip(_PERCENTILES, at.tolist(), strict=True))
        # The packed rows are taken to be as wide as the longest example.
        width = max(self.percentiles[100], 1)
        packed_cells = width * rows_needed(dict(lengths), width)
        self.packing_saving = max(1 - packed_cells / max(cells, 1), 0.0) if self.tokens else 0.0

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def raise_for_findings(self) -> Self:
        """Raise a `ValueError` with the report's text if there is a finding, or if a check crashed.

        A check that could not run for lack of a model does not raise. Neither does a code in `ignore`.

        Returns:
            The report itself.
        """
        if not self.ok or self._crashed:
            raise ValueError(str(self))
        return self

    def __repr__(self) -> str:
        lines = [self._verdict(), *self._figures(), *self._notes]
        for title, meaning, example, fix in self._findings():
            lines += ["", f"{title}. {meaning}", f"  {example}", f"  Fix: {fix}"]
        if self.unchecked:
            lines += ["", *self._not_checked()]
        return "\n".join(map(visible, lines))

    def _repr_html_(self) -> str:
        """The text takes the page's colour, so that it can be read on a light page and on a dark one."""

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
        lines = (*self._not_checked(), *self._figures(), *self._notes)
        parts += [f'<p style="margin:.3em 0">{text(line)}</p>' for line in lines]
        body = "".join([*parts, self._histogram()])
        return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em">{body}</div>'

    def _verdict(self) -> str:
        def faulty(found: Mapping[str, list[int]]) -> int:
            return len({row for rows in found.values() for row in rows})

        count, in_evaluation = faulty(self.rows), sum(map(faulty, self.eval_rows.values()))
        verdict = f"{counted(self.row_count, 'row')}: " + (f"{count:,} with findings." if count else "no findings.")
        verdict += f" Evaluation has {counted(in_evaluation, 'row')} with findings." if in_evaluation else ""
        return verdict + (f" {counted(len(self._crashed), 'check')} crashed." if self._crashed else "")

    def _figures(self) -> list[str]:
        if not self.tokens:
            return []
        shortest, median, ninety, ninety_nine, longest = (f"{length:,}" for length in self.percentiles.values())
        targets = f"{self.target_share:.1%} of them targets"
        if self._has_separate_targets:
            targets = f"and {counted(round(self.target_share * self.tokens), 'target')}"
        return [
            f"{self.tokens:,} tokens, {targets}. "
            f"Padding is {self.padding_share:.1%} of the cells, and packing would save {self.packing_saving:.1%}.",
            f"Lengths: {shortest} to {longest}, median {median}, 90% up to {ninety}, 99% up to {ninety_nine}.",
        ]

    def _findings(self) -> Iterator[tuple[str, str, str, str]]:
        """The title, the meaning, an example and the fix of each finding."""
        sets = [
            (f" of the evaluation set {name!r}", rows, self._eval_examples[name])
            for name, rows in self.eval_rows.items()
        ]
        for where, found, examples in [("", self.rows, self._examples), *sets]:
            for code, (row, shown) in ((code, examples[code]) for code in found if found[code]):
                title = f"{code}: {counted(len(found[code]), 'row')}{where}{' (ignored)' * (code in self._ignored)}"
                yield title, CHECKS[code].meaning, f"Row {row}{': ' * bool(shown)}{shown:.500}", CHECKS[code].fix

    def _not_checked(self) -> list[str]:
        codes_by_reason: dict[str, list[str]] = {}
        for code, reason in self.unchecked.items():
            codes_by_reason.setdefault(reason, []).append(code)
        return [
            f"Not checked: {'everything' if len(codes) == len(CHECKS) else ', '.join(codes)}. {reason}"
            for reason, codes in codes_by_reason.items()
        ]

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

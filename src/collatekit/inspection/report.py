"""The result of an audit, as data, as text and as HTML."""

import collections
import html
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from ..packing.plan import rows_needed
from ..pickles import PickledAsData, Values
from .checks import CHECKS
from .checks.loading import UNREADABLE
from .faults import NO_ROW, CannotCheck, Crash
from .figures import Figures
from .printing import counted, visible

_PERCENTILES = (0, 50, 90, 99, 100)
_BARS = 40
# A pickle holds these private attributes, whose values are plain.
_PLAIN = ("examples", "eval_examples", "notes", "ignored", "crashed", "lengths", "counts", "has_separate_targets")
NO_ROW_JUDGED = "No row has what the check reads."


class Findings:
    """What the checks found in one dataset, and which of them could not run."""

    def __init__(self) -> None:
        self.rows: dict[str, set[int]] = {}
        self.examples: dict[str, tuple[int, str, str]] = {}  # one row's number, what is wrong with it, and the fix
        self.judged = collections.Counter[str]()
        self.unchecked: dict[str, str] = {}
        self.stopped: set[str] = set()  # the checks without which a run must not pass

    def add(self, code: str, numbers: Collection[int], shown: str, fix: str = "", row: int | None = None) -> None:
        """`shown` describes the `row`, or else the first of these rows."""
        self.rows.setdefault(code, set()).update(numbers)
        example = min(numbers) if row is None else row, shown, fix
        self.examples[code] = min(self.examples.get(code, example), example, key=lambda one: one[0])

    def cannot_check(self, code: str, reason: CannotCheck) -> None:
        advice = "Audit again where the model can run and there is enough memory, or accept this with ignore=."
        text = f"The check crashed with {reason}. {advice}" if isinstance(reason, Crash) else str(reason)
        if isinstance(reason, Crash) or code == UNREADABLE:
            self.stopped.add(code)
        self.judged[code] += 0
        if text != NO_ROW_JUDGED or code not in self.unchecked:
            self.unchecked[code] = text

    def finish(self, saw_a_batch: bool, ignored: Sequence[str]) -> None:
        """A check is unchecked if it judged no row, and a fault is dropped if another one explains it."""
        for code in () if saw_a_batch else CHECKS.keys() - self.judged.keys():
            self.unchecked.setdefault(code, NO_ROW_JUDGED)
        for code, count in self.judged.items():
            if count and self.unchecked.get(code) == NO_ROW_JUDGED:
                del self.unchecked[code]
        # A cause that most rows have also explains the symptom in the others.
        causes = {code for code, found in self.rows.items() if 2 * len(found) > self.judged["refused"] > 7} - {*ignored}
        self.rows = {code: found for code, found in self.rows.items() if causes.isdisjoint(CHECKS[code].unless)}
        self.examples = {code: self.examples[code] for code in self.rows}

    def sorted_rows(self) -> dict[str, list[int]]:
        return {code: sorted(self.rows[code] - {NO_ROW}) for code in CHECKS if code in self.rows}


class Report(PickledAsData):
    """What `audit` found. Print it to read the findings and their fixes. A notebook also shows a histogram of lengths.

    Attributes:
        ok: Whether the audit could read the batches and has no finding, apart from the codes in `ignore`.
        rows: For each code that was found, its row numbers in the training set. The list is empty if only an
            evaluation set has the fault, or if the rows were dropped.
        eval_rows: The same for each evaluation set of a trainer, by its name. A single set is named `"eval"`.
        judged: For each check that applies to this kind of run, how many rows it could judge, in all datasets.
        unchecked: For each check that could not run or judged no row, the reason and what would let it run.
        notes: Advice that is no finding, such as where speed is lost.
        row_count: The number of training rows that were audited. The figures below describe these rows.
        tokens: The number of tokens in the batches, without padding.
        target_share: The number of targets, divided by `tokens`.
        padding_share: The share of the batches that is padding.
        packing_saving: The share of the tokens, padding included, that packed rows would save.
        percentiles: The examples' lengths at 0, 50, 90, 99 and 100 per cent.

    Example:
        >>> import collatekit
        >>> tokenizer = collatekit.PreTrainedTokenizerFast.from_pretrained("openai-community/gpt2")
        >>> report = collatekit.audit([tokenizer("Hello.<|endoftext|>")], collatekit.DataCollatorForCausalLM(tokenizer))
        >>> report.raise_for_findings().tokens
        3
        >>> report.judged["eos_not_learned"], "failed_step" in report.unchecked
        (1, True)
    """

    _collatekit_private = tuple(f"_{name}" for name in _PLAIN)

    def __init__(
        self, training: Findings, evaluation: Mapping[str, Findings], figures: Figures, ignored: Sequence[str]
    ) -> None:
        everything = [training, *evaluation.values()]
        in_training = training.sorted_rows()
        self.rows = {code: in_training.get(code, []) for code in CHECKS if any(code in one.rows for one in everything)}
        self.eval_rows = {name: found.sorted_rows() for name, found in evaluation.items()}
        self.ok = set(self.rows) | ({UNREADABLE} & training.stopped) <= set(ignored)
        stops = {code: found.unchecked[code] for found in everything for code in sorted(found.stopped)}
        self.unchecked = {code: why for found in everything[::-1] for code, why in found.unchecked.items()} | stops
        applying = (code for code in CHECKS if code in self.unchecked or any(code in one.judged for one in everything))
        self.judged = {code: sum(one.judged[code] for one in everything) for code in applying}
        # An evaluation set often lacks what the training set has, such as its records.
        for code in [code for code, why in self.unchecked.items() if why == NO_ROW_JUDGED and training.judged[code]]:
            del self.unchecked[code]
        self._crashed, self._ignored = [code for code in stops if code not in ignored], ignored
        self._examples, self._notes = training.examples, figures.notes()
        self._eval_examples = {name: found.examples for name, found in evaluation.items()}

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

    def _collatekit_save(self) -> Values:
        return {name: getattr(self, f"_{name}") for name in _PLAIN}

    def _collatekit_load(self, values: Values) -> None:
        vars(self).update({f"_{name}": values[name] for name in _PLAIN}, judged={})

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def raise_for_findings(self) -> Self:
        """Raise a `ValueError` with the report's text if there is a finding, or if the run could not be checked.

        That is so if a check crashed, or if the tokens or the targets cannot be found. It does not raise for lack of a
        model, for a trainer that generates its batches, or for a code in `ignore`.

        Returns:
            The report itself.
        """
        if not self.ok or self._crashed:
            raise ValueError(str(self))
        return self

    def __repr__(self) -> str:
        codes_by_reason = collections.defaultdict(list)
        for code, reason in self.unchecked.items():
            codes_by_reason[reason].append(code)
        last = [
            f"Not checked: {'everything' if len(codes) == len(CHECKS) else ', '.join(codes)}. {reason}"
            for reason, codes in codes_by_reason.items()
        ] + self.notes
        lines = [self._verdict(), *self._figures(), *self._findings()]
        return "\n".join(map(visible, [*lines, "", *last] if last else lines))

    def _repr_html_(self) -> str:
        """The text takes the page's colour, so that it can be read on a light page and on a dark one."""
        text = html.escape(str(self)).replace("$", "<span>$</span>")  # Notebooks would typeset it.
        step = -(-(self.percentiles[100] + 1) // _BARS)
        counts = np.bincount(self._lengths // step, self._counts, _BARS)
        bars = "".join(
            f'<rect x="{15 * bar}" y="{110 - height:.1f}" width="14" height="{height:.1f}" fill="#4c8dd6">'
            f"<title>{bar * step:,} to {bar * step + step - 1:,} tokens: {count:,.0f}</title></rect>"
            for bar, count in enumerate(counts)
            if count and (height := max(90 * count / counts.max(), 1))
        )
        return (
            f'<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{text}</pre>'
            '<svg viewBox="0 0 600 112" style="max-width:600px;font-size:12px" fill="currentColor" role="img">'
            f'<text y="12">Examples by length, from 0 to {_BARS * step:,} tokens</text>{bars}</svg>'
        )

    def _verdict(self) -> str:
        count, *others = (len(set().union(*found.values())) for found in (self.rows, *self.eval_rows.values()))
        in_evaluation, crashes = sum(others), set(self._crashed) - {UNREADABLE}
        if count or any(self._examples.get(code) for code in self.rows):
            verdict = f"{count:,} with findings." if count else "the trainer's preparation has dropped other rows."
        elif UNREADABLE in self.unchecked:
            verdict = f"not checked. {self.unchecked[UNREADABLE]}"
        elif self.unchecked:
            passed = counted(len(self.judged.keys() - self.unchecked.keys() - self.rows.keys()), "check")
            verdict = f"{passed} found nothing, and {len(self.unchecked)} could not run."
        else:
            verdict = "no findings in training." if in_evaluation else "no findings."
        verdict += f" Evaluation has {counted(in_evaluation, 'row')} with findings." if in_evaluation else ""
        verdict += f" {counted(len(crashes), 'check')} crashed." if crashes else ""
        return f"{counted(self.row_count, 'row')}: {verdict}"

    def _figures(self) -> list[str]:
        if not self.tokens:
            return []
        shortest, median, ninety, ninety_nine, longest = (f"{length:,}" for length in self.percentiles.values())
        targets = f", {self.target_share:.1%} of them targets" if self.target_share else ""
        if self._has_separate_targets:
            targets = f", and {counted(round(self.target_share * self.tokens), 'target')}"
        return [
            f"{self.tokens:,} tokens{targets}. "
            f"Padding is {self.padding_share:.1%} of the cells, and packing would save {self.packing_saving:.1%}.",
            f"Lengths: {shortest} to {longest}, median {median}, 90% up to {ninety}, 99% up to {ninety_nine}.",
        ]

    def _findings(self) -> Iterator[str]:
        for name, found in [(None, self.rows), *self.eval_rows.items()]:
            examples = self._examples if name is None else self._eval_examples[name]
            for code in filter(examples.__contains__, found):
                row, shown, *own_fix = examples[code]  # The reports of 0.3.0 kept no fix.
                where = counted(len(found[code]), "row") if found[code] else "the preparation"
                where += f" of the evaluation set {name!r}" * bool(name) + " (ignored)" * (code in self._ignored)
                yield from ("", f"{code}: {where}. {CHECKS[code].meaning}")
                yield f"  {shown}" if row == NO_ROW else f"  Row {row}{': ' * bool(shown)}{shown:.900}"
                yield f"  Fix: {''.join(own_fix) or CHECKS[code].fix}".replace("{remake}", "Make the rows again.")

"""The counts that an audit keeps, and the notes that it makes from them. A note is advice, and no finding."""

import collections

import numpy as np

from ..layout.shared import SHORTEST_PREFIX, SharedLayout
from ..models.facts import uses_flash_attention
from ..packing.dataset import PackedDataset
from ..packing.wrappers import find_datasets
from ..rows.packed_rows import is_grouped
from ..unpadding import handle_of
from .batch_group import BatchGroup
from .checks.chats import scores_whole_chats
from .checks.columns import repeated_in_their_batch
from .model_questions import ModelQuestions
from .printing import counted
from .scattered_prefixes import ScatteredPrefixes

_WORTH_SAVING = 0.1  # of the cells
_WORTH_GROUPING = 0.2  # of the tokens that unpad computes
_COSTLY_MASK = 2  # times the attention that the examples need
_PREFIX_SAMPLE = 32  # batches in which shared prefixes are measured


class Figures:
    def __init__(self, questions: ModelQuestions) -> None:
        self._questions, self._setup, self._loader = questions, questions.setup, questions.loader
        self.lengths: collections.Counter[int] = collections.Counter()
        self.row_count = self.cells = self.targets = 0
        self.has_separate_targets = False  # as a decoder's, or classes
        self._counts: collections.Counter[str] = collections.Counter()
        self._scattered = ScatteredPrefixes()

    def add(self, group: BatchGroup) -> None:
        lengths, cells = group.ids.lengths, group.cells
        if group.objective in ("classes", "seq2seq"):
            self.targets += len(group.decoder_text.labels)
            self.has_separate_targets = bool(group.parts) or group.objective == "classes"
            if not self.has_separate_targets:  # The input is sound or an image, so the labels are the only tokens.
                lengths, cells = group.decoder_text.ids.lengths, sum(one.arrays["labels"].size for one in group.batches)
        else:
            self.targets += int(np.count_nonzero(group.scored))
        self.lengths.update(lengths[lengths > 0].tolist())
        self.cells += cells
        self._counts.update(input_cells=group.cells, input_tokens=group.ids.rows.total)
        self._counts["for a decoder"] += group.objective == "seq2seq"
        is_by_trl = self._setup.trainer is not None and self._setup.trainer.prepares_rows
        if group.objective == "causal" and not is_by_trl and not any(map(is_grouped, group.rows)):
            self._scattered.add(group.ids, len(group.batches))
        if group.objective == "causal" and not group.is_cut_into_blocks and scores_whole_chats(group):
            self._counts["whole chats"] += len(group.chats)
        is_causal = group.objective == "causal" or (group.objective == "pairs" and self._setup.token("cls") is None)
        for part in group.parts[: _PREFIX_SAMPLE - self._counts["sampled batches"]] if is_causal else ():
            ids = part.text.found.tokens(part.text.ids.ravel())
            self._counts.update({"sampled batches": 1, "sampled cells": part.text.ids.size})
            if ids.lengths.min(initial=1) > 0 and ids.lengths.max(initial=0) >= SHORTEST_PREFIX:
                self._counts["repeated"] += ids.rows.total - SharedLayout(ids.rows, ids.values[:, None]).width
        if group.shares_its_row.any():
            self._counts["masked pairs"] += sum(part.text.ids.size * part.text.ids.shape[-1] for part in group.parts)
            self._counts["needed pairs"] += int(group.ids.lengths @ group.ids.lengths)
            self._counts["has boundaries"] += "cu_seq_lens_q" in group.keys
        self._counts["repeated positives"] += len(repeated_in_their_batch(group, positives_only=True))

    def notes(self) -> list[str]:
        counts, notes = self._counts, list(self._questions.notes)
        if counts["whole chats"]:
            notes.append(
                f"Every turn is scored in {counted(counts['whole chats'], 'conversation')}, also what the user writes. "
                f"To score only the assistant: {self._setup.how_to_remake}"
            )
        if counts["repeated positives"]:
            notes.append(
                f"{counts['repeated positives']:,} rows have the same positive as another row of their batch. A loss "
                "with in-batch negatives takes it for a negative, so use a sampler that keeps duplicates apart."
            )
        for found in find_datasets(self._loader.dataset, PackedDataset):
            if (cut := found.dataset._too_long()) is not None and cut.overflow == "drop":
                notes.append(f"PackedDataset leaves out {counted(len(cut.examples), 'example')} for being too long.")
        if (saving := self._scattered.saving()) > _WORTH_GROUPING and self._mode() in ("shared", None):
            notes.append(
                "Examples that share a prefix, such as the turns of a conversation, fall into different batches. "
                f"PackedDataset(..., group_by=) keeps them together, and shared prefixes then give about {saving:.0%} "
                'fewer tokens. tokenize_chats(..., record_column="record") adds a column to group by.'
            )
        return [*notes, *self._speed_note()]

    def _mode(self) -> str | None:
        handle = handle_of(self._setup.model)
        return self._questions.once("mode", self._questions.unpad_mode) if handle is None else handle.mode

    def _speed_note(self) -> list[str]:
        counts, setup = self._counts, self._setup
        if handle_of(setup.model) is not None:
            return []
        padding = 1 - counts["input_tokens"] / counts["input_cells"] if counts["input_cells"] else 0
        repeated = counts["repeated"] / (counts["sampled cells"] or 1)
        repeated, wasted = 0 if repeated and self._mode() not in ("shared", None) else repeated, []
        if padding + repeated >= _WORTH_SAVING:
            wasted += [f"{padding:.0%} of the cells are padding"] if padding >= 0.005 else []
            wasted += [f"{repeated:.0%} of the cells repeat a prefix in their batch"] if repeated >= 0.005 else []
        is_flash = counts["has boundaries"] if setup.config is None else uses_flash_attention(setup.config)
        if not is_flash and (cost := counts["masked pairs"] / (counts["needed pairs"] or 1)) >= _COSTLY_MASK:
            wasted.append(f"a dense mask over the packed rows costs {cost:.1f} times the attention that is needed")
        if not wasted:
            return []
        if counts["for a decoder"] or self._mode() == "unchanged":
            advice = "TokenBudgetSampler batches rows of similar length, which saves padding."
        else:
            advice = f"collatekit.unpad(model) {'saves' if self._mode() else 'may save'} that work."
        return [f"Speed: {', and '.join(wasted)}. {advice}"]

"""The counts that an audit keeps, and the notes that it makes from them. A note is advice, and no finding."""

import collections

import numpy as np

from ..layout.shared import SHORTEST_PREFIX, SharedLayout
from ..models.config import uses_flash_attention
from ..packing.dataset import PackedDataset
from ..packing.wrappers import find_datasets
from ..rows.conventions import IGNORED_LABEL
from ..unpadding import handle_of
from .block import Block
from .checks.chats import scores_whole_chats
from .feed import Feed
from .subject import Subject
from .text import counted

_WORTH_SAVING = 0.1  # of the cells
_COSTLY_MASK = 2  # times the attention that the examples need
_PREFIX_SAMPLE = 32  # batches in which shared prefixes are measured


class Figures:
    def __init__(self, subject: Subject, feed: Feed) -> None:
        self._subject, self._feed = subject, feed
        self.lengths: collections.Counter[int] = collections.Counter()
        self.row_count = self.cells = self.targets = 0
        self.has_separate_targets = False  # as a decoder's, or classes
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, block: Block) -> None:
        lengths, cells = block.ids.lengths, block.cells
        if block.objective in ("classes", "seq2seq"):
            self.targets += len(block.decoder_targets.values)
            self.has_separate_targets = bool(block.parts) or block.objective == "classes"
            if not self.has_separate_targets:  # The input is sound or an image, so the labels are the only tokens.
                lengths, cells = block.decoder_targets.lengths, len(block.own_labels.labels.values)
        elif block.objective == "pairs":
            self.targets += int(np.count_nonzero(block.given_labels.values != IGNORED_LABEL))
        else:
            self.targets += int(np.count_nonzero(block.scored))
        self.lengths.update(lengths[lengths > 0].tolist())
        self.cells += cells
        self._counts.update(input_cells=block.cells, input_tokens=block.ids.rows.total)
        self._counts["for a decoder"] += block.objective == "seq2seq"
        self._count_shared_prefixes(block)
        self._count_attention(block)
        self._count_repeated_positives(block)
        if block.objective == "causal" and not block.is_cut_into_blocks and scores_whole_chats(block):
            self._counts["whole chats"] += len(block.chats)

    def _count_shared_prefixes(self, block: Block) -> None:
        is_causal = block.objective == "causal" or (block.objective == "pairs" and self._subject.token("cls") is None)
        for part in block.parts[: _PREFIX_SAMPLE - self._counts["sampled batches"]] if is_causal else ():
            ids = part.text.found.tokens(part.text.ids.ravel())
            self._counts.update({"sampled batches": 1, "sampled cells": part.text.ids.size})
            if ids.lengths.min(initial=1) > 0 and ids.lengths.max(initial=0) >= SHORTEST_PREFIX:
                self._counts["repeated"] += ids.rows.total - SharedLayout(ids.rows, ids.values[:, None]).width

    def _count_attention(self, block: Block) -> None:
        if block.shares_its_row.any():
            self._counts["masked pairs"] += sum(part.text.ids.size * part.text.ids.shape[-1] for part in block.parts)
            self._counts["needed pairs"] += int(block.ids.lengths @ block.ids.lengths)
            self._counts["has boundaries"] += "cu_seq_lens_q" in block.keys

    def _count_repeated_positives(self, block: Block) -> None:
        """The positive is the column that is named so, or else the second text of a row."""
        for one in block.batches if block.objective == "none" else ():
            positives = next((text for text in one.texts if "pos" in text.name), None)
            if len(one.texts) > 1 and (text := positives or one.texts[1]).ids.ndim == 2:
                _, counts = np.unique(text.ids, axis=0, return_counts=True)
                self._counts["repeated positives"] += int(counts[counts > 1].sum())

    def notes(self) -> list[str]:
        counts, notes = self._counts, []
        if counts["whole chats"]:
            notes.append(
                f"Every turn is scored in {counted(counts['whole chats'], 'conversation')}, also what the user writes. "
                "To score only the assistant, make the rows with tokenize_chats."
            )
        if counts["repeated positives"]:
            notes.append(
                f"{counts['repeated positives']:,} rows have the same positive as another row of their batch. A loss "
                "with in-batch negatives takes it for a negative, so use a sampler that keeps duplicates apart."
            )
        for found in find_datasets(self._feed.dataset, PackedDataset):
            if (cut := found.dataset._too_long()) is not None and cut.overflow == "drop":
                notes.append(f"PackedDataset leaves out {counted(len(cut.examples), 'example')} for being too long.")
        return [*notes, *self._speed_note()]

    def _speed_note(self) -> list[str]:
        counts, subject = self._counts, self._subject
        if handle_of(subject.model) is not None:
            return []
        padding = 1 - counts["input_tokens"] / counts["input_cells"] if counts["input_cells"] else 0
        repeated = counts["repeated"] / (counts["sampled cells"] or 1)
        wasted = []
        if padding + repeated >= _WORTH_SAVING:
            wasted += [f"{padding:.0%} of the cells are padding"] if padding >= 0.005 else []
            wasted += [f"{repeated:.0%} of the cells repeat a prefix in their batch"] if repeated >= 0.005 else []
        is_flash = counts["has boundaries"] if subject.config is None else uses_flash_attention(subject.config)
        if not is_flash and (cost := counts["masked pairs"] / (counts["needed pairs"] or 1)) >= _COSTLY_MASK:
            wasted.append(f"a dense mask over the packed rows costs {cost:.1f} times the attention that is needed")
        if not wasted:
            return []
        if counts["for a decoder"]:
            advice = "TokenBudgetSampler batches rows of similar length, which saves padding."
        else:
            advice = "For a torch model, collatekit.unpad(model) saves that work."
        return [f"Speed: {', and '.join(wasted)}. {advice}"]

"""Masking a grid by the settings of a language-modeling collator."""

from typing import TYPE_CHECKING

import numpy as np

from ...backends import NUMPY, Array, Backend, Native, Tensor, backend_of, to_numpy
from ...errors import check_count
from ...objectives.masking import Rates, corrupt, select_words
from ...objectives.spelling import spelling_of
from ...objectives.vocabulary import Vocabulary, is_special
from ...objectives.words import joined_by_offsets, joined_by_word_ids, word_starts
from ...randomness.draws import Draws
from ...randomness.epoch import check_epoch
from ...randomness.example import ExampleDraws
from ...rows.conventions import NO_WORD
from ...rows.ragged import Rows
from ...rows.values import to_numbers, to_python
from ..subclassing.overrides import is_stock
from .grid import Examples, Grid, write_back
from .seeded import Drawing, MaskTokens

if TYPE_CHECKING:
    from collatekit import DataCollatorForLanguageModeling

OFFSETS = "offset_mapping"
_WORD_HELPERS = ("_calc_word_ids_and_prob_mask", "_whole_word_mask")  # A subclass may override these.


class Masking(Drawing["DataCollatorForLanguageModeling"]):
    """One call of a masking collator: its checked settings, and the steps that use them."""

    def __init__(self, collator: "DataCollatorForLanguageModeling", backend: Backend = NUMPY) -> None:
        super().__init__(collator, backend)
        self.min_masked = check_count("min_masked", self.settings.min_masked, least=0)
        for name in () if collator.mlm else ("min_masked", "padding_free"):
            if getattr(self.settings, name):
                raise needs_mlm(name)

    def rates(self) -> Rates:
        collator = self.collator
        # Programs set mask_replace_prob to 1 after construction, and leave random_replace_prob as it was.
        swap = 0 if collator.mask_replace_prob == 1 else collator.random_replace_prob
        return Rates.checked(collator.mlm_probability, collator.mask_replace_prob, swap)

    def mask(self, grid: Grid, special: Tensor | None, vocabulary: Vocabulary | None = None) -> tuple[Array, Array]:
        rates, vocabulary = self.rates(), vocabulary or Vocabulary.of(self.tokenizer)
        if vocabulary.size >= 2 ** (8 * grid.ids.itemsize - 1):  # The dtype cannot hold every token id.
            grid = grid._replace(ids=grid.ids.astype(np.int64))
        examples = self.examples(grid)
        ordinary = ~examples.special(special, vocabulary.special)
        if "input_ids" in (self.settings.pad_values or ()) and grid.layout is not None:
            ordinary &= examples.gather(grid.layout.filled)  # That filler need not be a special token.
        words = self.collator.whole_word_mask
        with_helpers = words and OFFSETS in grid.guides and not self.by_example
        with_helpers = with_helpers and not all(is_stock(self.collator, name) for name in _WORD_HELPERS)
        starts = self.word_starts(examples, ordinary) if words and not with_helpers else None
        with self.draws(examples) as draws:
            if with_helpers:
                selected = self._select_with_helpers(draws, grid, ordinary, rates.select)
            else:
                selected = select_words(draws, examples.rows, ordinary, starts, rates.select, self.min_masked)
            return examples.masked(draws, selected, rates, vocabulary)

    def mask_batch(self, grid: Grid, special: Tensor | None, own: MaskTokens | None) -> tuple[Tensor, ...]:
        """The masked ids and the labels of a batch. `own` is a subclass's `*_mask_tokens`."""
        # Upstream's TensorFlow path masks in int64, and torch's losses need int64.
        if grid.ids.dtype != np.int64 and self.backend.name in ("pt", "tf"):
            grid = grid._replace(ids=grid.ids.astype(np.int64))
        if own is None:
            return self.mask(grid, special)
        if self.backend.name != "tf":
            return self.call_own(own, grid, special_tokens_mask=special, offset_mapping=grid.guides.get(OFFSETS))
        marks = Examples(grid, self.tokenizer, tokens_only=False).special(special).reshape(grid.ids.shape)
        size, mask_id, _ = Vocabulary.of(self.tokenizer)
        return self.call_own(own, grid, special_tokens_mask=marks, vocab_size=size, mask_token_id=mask_id)

    def word_starts(self, examples: Examples, ordinary: Array) -> Array:
        guides = examples.grid.guides
        if OFFSETS in guides and not examples.tokens_only:
            return word_starts(joined_by_offsets(examples.gather(guides[OFFSETS])), ordinary, examples.rows)
        if "word_ids" in guides:
            joined = joined_by_word_ids(examples.gather(guides["word_ids"]))
        else:
            joined = spelling_of(self.tokenizer).joined(examples.ids, examples.rows, ordinary)
        if "chinese_ref" in guides:
            joined |= examples.gather(guides["chinese_ref"])
        return word_starts(joined, ordinary, examples.rows)

    def _select_with_helpers(self, draws: Draws, grid: Grid, ordinary: Array, chance: float) -> Array:
        special = (~ordinary).reshape(grid.ids.shape).astype(np.int64)
        words, barred = self.collator._calc_word_ids_and_prob_mask(grid.guides[OFFSETS], special)
        chosen = draws.select(np.asarray(barred) == 0, chance)
        return np.asarray(self.collator._whole_word_mask(words, self.backend.on_host(chosen)), bool).reshape(-1)

    def mask_tensor(
        self, inputs: Native, special: Tensor | None, offsets: Tensor | None, vocabulary: Vocabulary | None = None
    ) -> tuple[Native, Native]:
        grid = Grid.of(inputs)
        if offsets is not None and self.collator.whole_word_mask:
            grid = grid._replace(guides={**grid.guides, OFFSETS: to_numpy(offsets).reshape(*grid.ids.shape, 2)})
        return write_back(self.backend_for(inputs), inputs, *self.mask(grid, special, vocabulary))

    def mask_padded(
        self, input_ids: Tensor, attention_mask: Tensor | None, epoch: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        """The work of `collator.mask`. It stays in the arrays' framework, so that a graph can trace it."""
        backend = backend_of(input_ids)
        if backend is None:
            backend, input_ids = NUMPY, to_numbers("input_ids", 0, input_ids)
        if "int" not in str(input_ids.dtype):
            raise ValueError(f"Column 'input_ids' has the dtype {input_ids.dtype}. Pass integer token ids.")
        if backend is NUMPY or backend_of(epoch) is not backend:  # A traced tensor has no value to check yet.
            epoch = check_epoch(to_python(epoch))
        ops, vocabulary, pad_id = backend.ops, Vocabulary.of(self.tokenizer), self.tokenizer.pad_token_id
        ids, rates = ops.token_ids(input_ids), self.rates()
        real = ids == ids if pad_id is None else ids != pad_id
        if attention_mask is not None:
            real = real & (ops.cast_like(attention_mask, ids) != 0)
        draws = ExampleDraws.for_padded(ops, self.seed or 0, epoch, ids, real)
        selected = draws.select(real & ~is_special(ids, vocabulary.special), rates.select)
        return corrupt(ops, draws, ids, selected, rates, vocabulary)


def needs_mlm(option: str) -> ValueError:
    return ValueError(f"{option} needs mlm=True. For a causal model, use DataCollatorForCausalLM.")


def words_from_offsets(offsets: Array, special_tokens_mask: Array) -> tuple[Array, Array]:
    """Each token's word, counted from 1 in each row, and the tokens that start none."""
    ordinary = special_tokens_mask == 0
    rows = Rows([ordinary.shape[1]] * len(ordinary))
    starts = word_starts(joined_by_offsets(offsets.reshape(-1, 2)), ordinary.ravel(), rows).reshape(ordinary.shape)
    return np.where(ordinary, starts.cumsum(1), NO_WORD), ~starts


def widen_to_words(word_ids: Array, mask: Tensor) -> Array:
    """Every token of a word that has a token in `mask`."""
    rows = zip(word_ids, to_numpy(mask).astype(bool), strict=True)
    return np.array([np.isin(words, words[chosen]) & (words != NO_WORD) for words, chosen in rows])

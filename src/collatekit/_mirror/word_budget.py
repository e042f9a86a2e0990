"""How the whole-word class of 4.x chooses its words."""

import numpy as np

from ..backends import Array, Backend, Tensor, to_numpy
from ..columns.errors import warn_once
from ..columns.layout import Layout
from ..columns.ragged import Ragged, Rows
from ..objectives.masking import fill_budget, replace_selected, spread_over_words
from ..objectives.spelling import spelling_of
from ..objectives.vocabulary import Vocabulary
from ..randomness.draws import Draws
from .grid import Grid, written_back
from .masking import Masking
from .overrides import is_stock
from .stream_draws import LegacyWordDraws

MAX_TARGETS = 512
FRAME = ("[CLS]", "[SEP]")


class WordBudget(Masking):
    def stream_draws(self, backend: Backend, generator: object) -> Draws:
        return LegacyWordDraws(backend.stream(generator))

    def choose(self, draws: Draws, rows: Rows, starts: Array, counted: Array, most: int = MAX_TARGETS) -> Array:
        """Fill each row's budget with words, which reach from one start to the next and hold the `counted` tokens."""
        sizes = np.bincount(starts.cumsum()[counted], minlength=int(starts.sum()) + 1)[1:]
        words = Rows(rows.sum(starts))
        taken = np.zeros(len(starts), bool)
        first_tokens, share = np.flatnonzero(starts), self.rates().select
        for row, (start, end) in enumerate(zip(words.starts.tolist(), words.ends.tolist(), strict=True)):
            budget = min(most, max(1, round(int(rows.lengths[row]) * share)))
            order = draws.permutation(row, end - start)
            taken[first_tokens[start:end]] = fill_budget(order, sizes[start:end], budget)
        return spread_over_words(taken, starts) & counted

    def choose_pieces(self, draws: Draws, rows: Rows, pieces: Array, frame: Array, most: int) -> Array:
        """Upstream's words: all but BERT's frame counts, and a piece joins the last word even across the frame."""
        counted = ~frame
        opens_row = Ragged(counted, rows).cumsum() == 1
        return self.choose(draws, rows, counted & (opens_row | ~pieces), counted, most)

    def choose_as_upstream(self, draws: Draws, grid: Grid, layout: Layout) -> Array:
        if spelling_of(self.tokenizer).scheme != "##":
            warn_once(
                self.collator,
                "This class knows words by WordPiece's ## alone, so here each token is a word. Pass "
                'rng="example", or use DataCollatorForLanguageModeling(whole_word_mask=True).',
            )
        ids, rows = grid.ids[layout.filled], Rows(layout.lengths)
        referenced = np.zeros(len(ids), bool) if grid.chinese_ref is None else grid.chinese_ref[layout.filled]
        if not is_stock(self.collator, "_whole_word_mask"):
            spelled = zip(self.tokenizer.convert_ids_to_tokens(ids.tolist()), referenced, strict=True)
            tokens = ["##" * int(joins) + token for token, joins in spelled]
            marks = [
                self.collator._whole_word_mask(tokens[start:end])
                for start, end in zip(rows.starts, rows.ends, strict=True)
            ]
            return np.concatenate(marks).astype(bool)
        frame_ids = self.tokenizer.convert_tokens_to_ids(list(FRAME))
        frame_ids = [index for index in frame_ids if index is not None and index != self.tokenizer.unk_token_id]
        pieces = spelling_of(self.tokenizer).hashed.take(ids, mode="clip") | referenced
        return self.choose_pieces(draws, rows, pieces, np.isin(ids, frame_ids) & ~referenced, MAX_TARGETS)

    def corrupt_tensor(self, backend: Backend, inputs: Tensor, mask_labels: Tensor) -> tuple[Tensor, Tensor]:
        rates, vocabulary, grid = self.rates(), Vocabulary.of(self.tokenizer), Grid.of(inputs)
        examples = self.examples(grid)
        selected = (
            examples.gather(to_numpy(mask_labels).reshape(grid.ids.shape)) != 0
        ) & ~examples.special_or_padding()
        with self.draws(backend, Ragged(examples.ids, examples.rows), grid.names, watch=False) as draws:
            masked = examples.masked(selected, replace_selected(draws, examples.ids, selected, rates, vocabulary))
        return written_back(backend, inputs, *masked)

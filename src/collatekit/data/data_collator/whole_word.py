import warnings
from typing import Any

import numpy as np

from ..._mirror.calls import deliver, read_batch
from ..._mirror.grid import Grid, written_back
from ..._mirror.masked_batch import ids_grid
from ..._mirror.overrides import is_stock, stock
from ..._mirror.stream_draws import LegacyWordDraws
from ...backends import NUMPY, Array, Backend, get_backend, to_numpy
from ...columns.errors import warn_once
from ...columns.layout import Layout
from ...columns.segments import Segments
from ...objectives.masking import fill_budget, replace_selected, spread_over_words
from ...objectives.spelling import spelling_of
from ...objectives.vocabulary import Vocabulary
from ...randomness.draws import Draws
from .language_modeling import DataCollatorForLanguageModeling

_MAX_TARGETS = 512
_FRAME = ("[CLS]", "[SEP]")


@stock
class DataCollatorForWholeWordMask(DataCollatorForLanguageModeling):
    """The whole-word collator of transformers 4.x: shuffled words fill `mlm_probability` of each row, up to 512.

    It returns `input_ids` and `labels` alone. A `chinese_ref` column lists the positions that go on with a word.
    """

    _stream_draws = LegacyWordDraws

    def __post_init__(self) -> None:
        message = "DataCollatorForWholeWordMask is gone from transformers 5. Its successor is whole_word_mask=True."
        warnings.warn(message, FutureWarning, stacklevel=4)
        self.mlm = True
        if self.whole_word_mask is True:
            self.whole_word_mask = False  # for a moment, since the parent would force 100% mask tokens
        super().__post_init__()
        self.whole_word_mask = True
        for name in ("padding_free", "min_masked"):
            if getattr(self, name):
                raise ValueError(
                    f"This class has no {name}. Use DataCollatorForLanguageModeling(whole_word_mask=True)."
                )

    def _collate(self, features: Any, backend: Backend) -> Any:
        rates, vocabulary = self._rates(), Vocabulary.of(self.tokenizer)
        table = read_batch(features, self)
        grid, layout = ids_grid(self, table, backend, self.pad_to_multiple_of, ("word_ids", "chinese_ref"))
        if backend.name in ("np", "jax") and getattr(table["input_ids"][0], "dtype", None) == np.int32:
            grid = grid._replace(ids=grid.ids.astype(np.int32))  # upstream's NumPy path keeps it
        examples, override = self._examples(grid), self._override(backend)
        ordinary = ~examples.special_or_padding()
        with self._draws(backend, examples.ids, examples.rows, grid.names) as draws:
            if examples.tokens_only:
                selected = self._choose(draws, examples.rows, self._word_starts(examples, ordinary), ordinary)
            else:
                selected = layout.place(self._choose_as_upstream(draws, grid, layout), False).reshape(-1)
            if override is None:
                selected = selected & ordinary
                masked = examples.masked(selected, replace_selected(draws, examples.ids, selected, rates, vocabulary))
            else:
                method, speaks = override
                chosen = examples.scatter(selected.astype(np.int64), 0)
                with grid.in_progress():
                    masked = method(speaks.from_numpy(grid.ids), speaks.from_numpy(chosen))
        return deliver({"input_ids": masked[0], "labels": masked[1]}, backend, table)

    def _choose(self, draws: Draws, rows: Segments, starts: Array, counted: Array, most: int = _MAX_TARGETS) -> Array:
        """Fill each row's budget with words, which reach from one start to the next and hold the `counted` tokens."""
        sizes = np.bincount(starts.cumsum()[counted], minlength=int(starts.sum()) + 1)[1:]
        words = Segments(rows.sum(starts))
        taken = np.zeros(len(starts), bool)
        first_tokens, share = np.flatnonzero(starts), self._rates().select
        for row, (start, end) in enumerate(zip(words.starts.tolist(), words.ends.tolist(), strict=True)):
            budget = min(most, max(1, round(int(rows.lengths[row]) * share)))
            order = draws.permutation(row, end - start)
            taken[first_tokens[start:end]] = fill_budget(order, sizes[start:end], budget)
        return spread_over_words(taken, starts) & counted

    def _choose_pieces(self, draws: Draws, rows: Segments, pieces: Array, frame: Array, most: int) -> Array:
        """Upstream's words: all but BERT's frame counts, and a piece joins the last word even across the frame."""
        counted = ~frame
        so_far = counted.cumsum()
        opens_row = so_far - rows.spread(np.append(0, so_far)[rows.starts]) == 1
        return self._choose(draws, rows, counted & (opens_row | ~pieces), counted, most)

    def _choose_as_upstream(self, draws: Draws, grid: Grid, layout: Layout) -> Array:
        if spelling_of(self.tokenizer).scheme != "##":
            warn_once(
                self,
                "This class knows words by WordPiece's ## alone, so here each token is a word. Pass "
                'rng="example", or use DataCollatorForLanguageModeling(whole_word_mask=True).',
            )
        ids, rows = grid.ids[layout.filled], Segments(layout.lengths)
        referenced = np.zeros(len(ids), bool) if grid.chinese_ref is None else grid.chinese_ref[layout.filled]
        if not is_stock(self, "_whole_word_mask"):
            spelled = zip(self.tokenizer.convert_ids_to_tokens(ids.tolist()), referenced, strict=True)
            tokens = ["##" * int(joins) + token for token, joins in spelled]
            marks = [
                self._whole_word_mask(tokens[start:end]) for start, end in zip(rows.starts, rows.ends, strict=True)
            ]
            return np.concatenate(marks).astype(bool)
        frame_ids = self.tokenizer.convert_tokens_to_ids(list(_FRAME))
        frame_ids = [index for index in frame_ids if index is not None and index != self.tokenizer.unk_token_id]
        pieces = spelling_of(self.tokenizer).hashed.take(ids, mode="clip") | referenced
        return self._choose_pieces(draws, rows, pieces, np.isin(ids, frame_ids) & ~referenced, _MAX_TARGETS)

    def _whole_word_mask(self, input_tokens: list[str], max_predictions: int = _MAX_TARGETS) -> list[int]:
        """1 for the tokens of the chosen words of one row. Subclasses call and override this."""
        tokens = np.array(input_tokens, str)
        backend = get_backend(self.return_tensors)
        with self._generator_for(backend) as generator:
            draws = self._stream_draws_for(backend, generator)
            pieces, frame = np.char.startswith(tokens, "##"), np.isin(tokens, _FRAME)
            chosen = self._choose_pieces(draws, Segments([len(tokens)]), pieces, frame, max_predictions)
        return list(map(int, chosen))

    def _corrupt_tensor(self, backend: Backend, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:
        rates, vocabulary, grid = self._rates(), Vocabulary.of(self.tokenizer), Grid.of(inputs)
        examples = self._examples(grid)
        selected = (
            examples.gather(to_numpy(mask_labels).reshape(grid.ids.shape)) != 0
        ) & ~examples.special_or_padding()
        with self._draws(backend, examples.ids, examples.rows, grid.names, watch=False) as draws:
            masked = examples.masked(selected, replace_selected(draws, examples.ids, selected, rates, vocabulary))
        return written_back(backend, inputs, *masked)

    def torch_mask_tokens(self, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:  # type: ignore[override]
        """Mask the tokens that `mask_labels` marks, in place."""
        return self._corrupt_tensor(get_backend("pt"), inputs, mask_labels)

    def tf_mask_tokens(self, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:  # type: ignore[override]
        return self._corrupt_tensor(get_backend("tf"), inputs, mask_labels)

    def numpy_mask_tokens(self, inputs: Any, mask_labels: Any) -> tuple[Any, Any]:  # type: ignore[override]
        return self._corrupt_tensor(NUMPY, inputs, mask_labels)

import random
from typing import TYPE_CHECKING

import numpy as np

from ..._mirror.calls import Batched, on_device_of_rows
from ..._mirror.masking.by_settings import Masking
from ..._mirror.masking.grid import Grid, write_back
from ..._mirror.masking.reading import WORD_GUIDES, ids_grid
from ..._mirror.masking.seeded import StreamDraws
from ..._mirror.subclassing.options import settings_of
from ..._mirror.subclassing.overrides import is_stock, stock
from ...backends import Array, Backend, Native, Tensor, get_backend, to_numpy
from ...errors import warn
from ...layout.padded import Layout
from ...objectives.masking import fill_budget, spread_over_words
from ...objectives.spelling import spelling_of
from ...objectives.vocabulary import Vocabulary, is_special, special_runs
from ...objectives.words import word_starts
from ...randomness.draws import Draws, Runs
from ...rows.ragged import Ragged, Rows
from ...rows.table import Features, deliver, read_table
from .language_modeling import DataCollatorForLanguageModeling

if TYPE_CHECKING:
    from ...backends.tensorflow import TfTensor
    from ...backends.torch import TorchTensor

MAX_TARGETS = 512
FRAME = ("[CLS]", "[SEP]")


@stock
class DataCollatorForWholeWordMask(DataCollatorForLanguageModeling):
    """Masks whole words, as the class of this name did in transformers 4.x.

    It takes shuffled words until they fill `mlm_probability` of the row, or 512 tokens. The batch has only `input_ids`
    and `labels`. A `chinese_ref` column may list the positions of the tokens that continue a word. New programs should
    use `DataCollatorForLanguageModeling(whole_word_mask=True)`.

    Args:
        tokenizer, mask_replace_prob, random_replace_prob, pad_to_multiple_of: As in its parent class.
        return_tensors, seed, rng, id_column: As in its parent class.
        mlm, whole_word_mask: These are always set to True.
        mlm_probability: The share of each row's tokens that become targets.
        min_masked, padding_free: This class does not support these.
        attention, position_ids_start, return_seq_idx, model, pad_values, tf_experimental_compile: These have no effect
            on the batch.

    Example:
        >>> from collatekit import DataCollatorForWholeWordMask, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> collator = DataCollatorForWholeWordMask(tokenizer, mlm_probability=0.4, seed=1, rng="example")
        >>> batch = collator([tokenizer("tokenization is fun")], "np")
        >>> tokenizer.convert_ids_to_tokens(batch["input_ids"][0])
        ['[CLS]', 'token', '##ization', '[MASK]', '[MASK]', '[SEP]']
    """

    def __post_init__(self) -> None:
        advice = "Use DataCollatorForLanguageModeling(whole_word_mask=True)."
        warn(f"DataCollatorForWholeWordMask was removed in transformers 5. {advice}", FutureWarning)
        self.mlm = True
        if self.whole_word_mask is True:
            self.whole_word_mask = False  # Only for now: the parent would set mask_replace_prob to 1.
        super().__post_init__()
        self.whole_word_mask = True
        for name in ("padding_free", "min_masked"):
            if getattr(settings_of(self), name):
                raise ValueError(f"DataCollatorForWholeWordMask does not support {name}. {advice}")

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        words = _WordBudget(self, backend)
        rates, vocabulary = words.rates(), Vocabulary.of(self.tokenizer)
        table = read_table(features)
        guides = WORD_GUIDES if words.by_example else ("chinese_ref",)
        grid, layout = ids_grid(words, table, self.pad_to_multiple_of, guides)
        if backend.name in ("np", "jax") and getattr(table["input_ids"][0], "dtype", None) == np.int32:
            grid = grid._replace(ids=grid.ids.astype(np.int32))  # Upstream's NumPy path keeps int32.
        examples = words.examples(grid)
        ordinary = ~examples.special_or_padding()
        with words.draws(examples) as draws:
            if examples.tokens_only:
                selected = words.choose(draws, examples.rows, words.word_starts(examples, ordinary), ordinary)
            else:
                selected = layout.place(words.choose_as_upstream(draws, grid, layout), False).reshape(-1)
            if own := words.own_mask_tokens():
                masked = words.call_own(own, grid, examples.scatter(selected.astype(np.int64), 0))
            else:
                masked = examples.masked(draws, selected & ordinary, rates, vocabulary)
        return deliver(on_device_of_rows({"input_ids": masked[0], "labels": masked[1]}, table, backend), backend, table)

    def _whole_word_mask(self, input_tokens: list[str], max_predictions: int = MAX_TARGETS) -> list[int]:
        """1 for the tokens of the chosen words of one row. Subclasses call and override this."""
        tokens = np.array(input_tokens, str)
        words = _WordBudget(self, get_backend(self.return_tensors))
        with words.generator() as generator:
            draws = _WholeWordDraws(words.backend.stream(generator))
            pieces, frame = np.char.startswith(tokens, "##"), np.isin(tokens, FRAME)
            chosen = words.choose_pieces(draws, Rows([len(tokens)]), pieces, frame, max_predictions)
        return list(map(int, chosen))

    def torch_mask_tokens(self, inputs: "TorchTensor", mask_labels: "TorchTensor") -> "tuple[TorchTensor, TorchTensor]":  # type: ignore[override]
        """Mask `inputs` in place where `mask_labels` is 1, and return them with their labels."""
        return _WordBudget(self, get_backend("pt")).corrupt_tensor(inputs, mask_labels)

    def tf_mask_tokens(self, inputs: "TfTensor", mask_labels: "TfTensor") -> "tuple[TfTensor, TfTensor]":  # type: ignore[override]
        """Mask `inputs` where `mask_labels` is 1, and return the new ids with their labels."""
        return _WordBudget(self, get_backend("tf")).corrupt_tensor(inputs, mask_labels)

    def numpy_mask_tokens(self, inputs: Array, mask_labels: Array) -> tuple[Array, Array]:  # type: ignore[override]
        """Mask `inputs` in place where `mask_labels` is 1, and return them with their labels."""
        return _WordBudget(self).corrupt_tensor(inputs, mask_labels)


class _WholeWordDraws(StreamDraws):
    """`DataCollatorForWholeWordMask` draws ids for every cell, and without a seed shuffles with Python's `random`."""

    def random_ids(self, ids: Array, chosen: Array, size: int, special: Runs) -> Array:
        return self._for_every_token(self.stream.integers, ids, size)

    def permutation(self, row: int, size: int) -> Array:
        if self.stream.generator is not None:
            return super().permutation(row, size)
        order = list(range(size))
        random.shuffle(order)
        return np.array(order, np.int64)


class _WordBudget(Masking):
    """Chooses words as the whole-word class of 4.x does: it shuffles them, and takes them until a budget is full."""

    stream_draws = _WholeWordDraws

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
        ids, rows, refs = grid.ids[layout.filled], Rows(layout.lengths), grid.guides.get("chinese_ref")
        referenced = np.zeros(len(ids), bool) if refs is None else refs[layout.filled]
        if not is_stock(self.collator, "_whole_word_mask"):
            spelled = zip(self.tokenizer.convert_ids_to_tokens(ids.tolist()), referenced, strict=True)
            tokens = ["##" * int(joins) + token for token, joins in spelled]
            by_row = (tokens[start:end] for start, end in zip(rows.starts, rows.ends, strict=True))
            return np.concatenate([self.collator._whole_word_mask(row) for row in by_row]).astype(bool)
        spelling = spelling_of(self.tokenizer)
        if spelling.scheme != "##" and refs is None:  # Upstream knows only ##, and would mask single tokens.
            ordinary = ~is_special(ids, special_runs(self.tokenizer))
            return self.choose(draws, rows, word_starts(spelling.joined(ids, rows, ordinary), ordinary, rows), ordinary)
        frame_ids = self.tokenizer.convert_tokens_to_ids(list(FRAME))
        frame_ids = [index for index in frame_ids if index is not None and index != self.tokenizer.unk_token_id]
        pieces = spelling.hashed.take(ids, mode="clip") | referenced
        return self.choose_pieces(draws, rows, pieces, np.isin(ids, frame_ids) & ~referenced, MAX_TARGETS)

    def corrupt_tensor(self, inputs: Native, mask_labels: Tensor) -> tuple[Native, Native]:
        rates, vocabulary, grid = self.rates(), Vocabulary.of(self.tokenizer), Grid.of(inputs)
        examples = self.examples(grid)
        marked = examples.gather(to_numpy(mask_labels).reshape(grid.ids.shape)) != 0
        selected = marked & ~examples.special_or_padding()
        with self.draws(examples, watch=False) as draws:
            return write_back(self.backend_for(inputs), inputs, *examples.masked(draws, selected, rates, vocabulary))

import warnings

import numpy as np

from ..._mirror.calls import Batched, beside_rows
from ..._mirror.masked_batch import WORD_GUIDES, ids_grid
from ..._mirror.options import settings_of
from ..._mirror.overrides import stock
from ..._mirror.word_budget import FRAME, MAX_TARGETS, WordBudget
from ...backends import NUMPY, Backend, Tensor, get_backend
from ...columns.container import deliver
from ...columns.ragged import Ragged, Rows
from ...columns.table import Features, read_table
from ...objectives.masking import replace_selected
from ...objectives.vocabulary import Vocabulary
from .language_modeling import DataCollatorForLanguageModeling


@stock
class DataCollatorForWholeWordMask(DataCollatorForLanguageModeling):
    """The whole-word collator of transformers 4.x: shuffled words fill `mlm_probability` of each row, up to 512.

    It returns `input_ids` and `labels` alone. A `chinese_ref` column lists the positions that go on with a word.
    """

    def __post_init__(self) -> None:
        message = "DataCollatorForWholeWordMask is gone from transformers 5. Its successor is whole_word_mask=True."
        warnings.warn(message, FutureWarning, stacklevel=5)
        self.mlm = True
        if self.whole_word_mask is True:
            self.whole_word_mask = False  # for a moment, since the parent would force 100% mask tokens
        super().__post_init__()
        self.whole_word_mask = True
        for name in ("padding_free", "min_masked"):
            if getattr(settings_of(self), name):
                raise ValueError(
                    f"This class has no {name}. Use DataCollatorForLanguageModeling(whole_word_mask=True)."
                )

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        words = WordBudget(self)
        rates, vocabulary = words.rates(), Vocabulary.of(self.tokenizer)
        table = read_table(features)
        guides = WORD_GUIDES if words.by_example else ("chinese_ref",)
        grid, layout = ids_grid(words, table, backend, self.pad_to_multiple_of, guides)
        if backend.name in ("np", "jax") and getattr(table["input_ids"][0], "dtype", None) == np.int32:
            grid = grid._replace(ids=grid.ids.astype(np.int32))  # upstream's NumPy path keeps it
        examples, override = words.examples(grid), words.override(backend)
        ordinary = ~examples.special_or_padding()
        with words.draws(backend, Ragged(examples.ids, examples.rows), grid.names) as draws:
            if examples.tokens_only:
                selected = words.choose(draws, examples.rows, words.word_starts(examples, ordinary), ordinary)
            else:
                selected = layout.place(words.choose_as_upstream(draws, grid, layout), False).reshape(-1)
            if override is None:
                selected = selected & ordinary
                masked = examples.masked(selected, replace_selected(draws, examples.ids, selected, rates, vocabulary))
            else:
                method, speaks = override
                chosen = examples.scatter(selected.astype(np.int64), 0)
                with grid.in_progress():
                    masked = method(speaks.from_numpy(grid.ids), speaks.from_numpy(chosen))
        return deliver(
            beside_rows({"input_ids": masked[0], "labels": masked[1]}, table["input_ids"], backend), backend, table
        )

    def _whole_word_mask(self, input_tokens: list[str], max_predictions: int = MAX_TARGETS) -> list[int]:
        """1 for the tokens of the chosen words of one row. Subclasses call and override this."""
        tokens = np.array(input_tokens, str)
        words, backend = WordBudget(self), get_backend(self.return_tensors)
        with words.generator(backend) as generator:
            draws = words.stream_draws(backend, generator)
            pieces, frame = np.char.startswith(tokens, "##"), np.isin(tokens, FRAME)
            chosen = words.choose_pieces(draws, Rows([len(tokens)]), pieces, frame, max_predictions)
        return list(map(int, chosen))

    def torch_mask_tokens(self, inputs: Tensor, mask_labels: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Mask the tokens that `mask_labels` marks, in place."""
        return WordBudget(self).corrupt_tensor(get_backend("pt"), inputs, mask_labels)

    def tf_mask_tokens(self, inputs: Tensor, mask_labels: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return WordBudget(self).corrupt_tensor(get_backend("tf"), inputs, mask_labels)

    def numpy_mask_tokens(self, inputs: Tensor, mask_labels: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return WordBudget(self).corrupt_tensor(NUMPY, inputs, mask_labels)

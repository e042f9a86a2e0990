import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ..._mirror.calls import deliver, read_batch
from ..._mirror.grid import Examples, Grid, written_back
from ..._mirror.in_graph import mask_padded
from ..._mirror.masked_batch import GUIDES, packed_batch, padded_batch
from ..._mirror.offset_words import widen_to_words, words_from_offsets
from ..._mirror.old_causal import labels_by_pad_id
from ..._mirror.old_order import accept_old_order, refuse_more_positionals
from ..._mirror.overrides import accepted, stock
from ..._mirror.seeded import SeededCollator
from ..._mirror.stream_draws import StreamDraws
from ...backends import NUMPY, Array, Backend, Tensor, get_backend, to_numpy
from ...columns.container import convert_arrays
from ...columns.errors import check_count
from ...objectives.masking import Rates, corrupt, replace_selected, select_words
from ...objectives.spelling import spelling_of
from ...objectives.vocabulary import Vocabulary, is_special, required_mask_id, special_runs
from ...objectives.words import joined_by_offsets, joined_by_word_ids, word_starts

_DEFAULT_PROBABILITY = 0.15


@stock
@dataclass
class DataCollatorForLanguageModeling(SeededCollator):
    """Pads and masks for masked language modeling. With `mlm=False`, prefer `DataCollatorForCausalLM`.

    Each token, or each word with `whole_word_mask`, becomes a target with `mlm_probability`, and each row gets at
    least `min_masked` of them. A target is shown as the mask token with `mask_replace_prob`, as a random token with
    `random_replace_prob`, and otherwise as it is.

    With a `seed` the collator has a generator of its own. With `rng="example"` as well, an example's mask depends
    only on the seed, the epoch (see `set_epoch`) and its tokens, or its value in `id_column`.
    """

    tokenizer: Any
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: float | None = _DEFAULT_PROBABILITY
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    _: KW_ONLY
    rng: str = "stream"
    id_column: str | None = None
    min_masked: int = 0
    padding_free: bool = False
    pad_values: Mapping[str, Any] | None = None
    tf_experimental_compile: bool = False  # accepted for 4.x programs; nothing is left to compile

    def __post_init__(self) -> None:
        if isinstance(self.whole_word_mask, float):  # a subclass's generated `__init__`: see `positional`
            if self.mlm_probability != _DEFAULT_PROBABILITY:
                raise refuse_more_positionals(self.whole_word_mask)
            self.mlm_probability, self.whole_word_mask = self.whole_word_mask, False
        by_example, rates = self._by_example(), self._rates()
        self.mask_replace_prob, self.random_replace_prob = rates.hide, rates.swap
        if self.mlm:
            required_mask_id(self.tokenizer)
            self.mlm_probability = rates.select
        if self.whole_word_mask and not by_example and rates.hide < 1:
            warnings.warn(
                "As in transformers, whole_word_mask=True shows every target as the mask token, so mask_replace_prob "
                'is now 1. Pass mask_replace_prob=1, random_replace_prob=0 to say so, or rng="example" to keep yours.',
                stacklevel=2,
            )
            self.mask_replace_prob, self.random_replace_prob = 1.0, 0.0

    def _rates(self) -> Rates:
        check_count("min_masked", self.min_masked, least=0)
        for name in () if self.mlm else ("whole_word_mask", "min_masked", "padding_free"):
            if getattr(self, name):
                raise ValueError(f"{name} needs mlm=True. For a causal model, use DataCollatorForCausalLM.")
        return Rates.checked(self.mlm_probability if self.mlm else 0, self.mask_replace_prob, self.random_replace_prob)

    def _collate(self, features: Any, backend: Backend) -> Any:
        rates = self._rates()
        table = read_batch(features, self)
        table.require("input_ids")
        override = self._override(backend) if self.mlm else None
        supplied = table.take("labels")  # replaced below
        guides = GUIDES if self.whole_word_mask else ("offset_mapping",) if override else ()
        if "offset_mapping" not in guides or (self._by_example() and not override):
            table.pop("offset_mapping", None)
        batch, grid = (packed_batch if self.padding_free else padded_batch)(self, table, backend, guides)
        special = batch.pop("special_tokens_mask", None)

        if not self.mlm:
            batch["labels"] = labels_by_pad_id(self, grid, table["input_ids"], supplied)
        else:
            # Upstream's TensorFlow path masks in int64, and torch's losses take nothing else.
            wide = backend.name in ("pt", "tf")
            grid = grid._replace(ids=grid.ids.astype(np.int64, copy=False) if wide else grid.ids)
            if override is None:
                batch["input_ids"], batch["labels"] = self._mask(grid, backend, special, rates=rates)
            else:
                batch["input_ids"], batch["labels"] = self._mask_with(*override, grid, special)
        return convert_arrays(batch, backend) if self.padding_free else deliver(batch, backend, table)

    def _mask(
        self,
        grid: Grid,
        backend: Backend,
        special: Any,
        vocabulary: Vocabulary | None = None,
        rates: Rates | None = None,
    ) -> tuple[Array, Array]:
        rates, vocabulary = rates or self._rates(), vocabulary or Vocabulary.of(self.tokenizer)
        if vocabulary.size >= 2 ** (8 * grid.ids.itemsize - 1):  # too narrow for the mask token or a random one
            grid = grid._replace(ids=grid.ids.astype(np.int64))
        examples = self._examples(grid)
        ordinary = ~examples.special(special, vocabulary.special)
        starts = self._word_starts(examples, ordinary) if self.whole_word_mask else None
        with self._draws(backend, examples.ids, examples.rows, grid.names) as draws:
            selected = select_words(draws, examples.rows, ordinary, starts, rates.select, self.min_masked)
            return examples.masked(selected, replace_selected(draws, examples.ids, selected, rates, vocabulary))

    def _word_starts(self, examples: Examples, ordinary: Array) -> Array:
        grid = examples.grid
        if grid.offset_mapping is not None and not examples.tokens_only:
            return word_starts(joined_by_offsets(examples.gather(grid.offset_mapping)), ordinary, examples.rows)
        if grid.word_ids is not None:
            joined = joined_by_word_ids(examples.gather(grid.word_ids))
        else:
            joined = spelling_of(self.tokenizer).joined(examples.ids, examples.rows, ordinary)
        if grid.chinese_ref is not None:
            joined |= examples.gather(grid.chinese_ref)
        return word_starts(joined, ordinary, examples.rows)

    def _mask_with(self, method: Any, backend: Backend, grid: Grid, special: Any) -> Any:
        """Call a subclass's own `*_mask_tokens` as upstream does."""
        keywords = {"special_tokens_mask": special, "offset_mapping": grid.offset_mapping}
        if backend.name == "tf":
            marks = Examples(grid, self.tokenizer, tokens_only=False).special(special).reshape(grid.ids.shape)
            size, mask_id, _ = Vocabulary.of(self.tokenizer)
            keywords = {"special_tokens_mask": marks, "vocab_size": size, "mask_token_id": mask_id}
        with grid.in_progress(), self._generator_for(backend):
            return method(backend.from_numpy(grid.ids), **convert_arrays(accepted(method, **keywords), backend))

    def _mask_tensor(self, backend: Backend, inputs: Tensor, special: Any, offsets: Any) -> tuple[Tensor, Tensor]:
        grid = Grid.of(inputs)
        if offsets is not None:
            grid = grid._replace(offset_mapping=to_numpy(offsets).reshape(*grid.ids.shape, 2))
        return written_back(backend, inputs, *self._mask(grid, backend, special))

    def torch_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any | None = None, offset_mapping: Any | None = None
    ) -> tuple[Any, Any]:
        """Mask padded ids in place, and return them with their labels."""
        return self._mask_tensor(get_backend("pt"), inputs, special_tokens_mask, offset_mapping)

    def numpy_mask_tokens(
        self, inputs: Any, special_tokens_mask: Any | None = None, offset_mapping: Any | None = None
    ) -> tuple[Any, Any]:
        """Mask padded ids in place, and return them with their labels."""
        return self._mask_tensor(NUMPY, inputs, special_tokens_mask, offset_mapping)

    def tf_mask_tokens(
        self, inputs: Any, vocab_size: int, mask_token_id: int, special_tokens_mask: Any | None = None
    ) -> tuple[Any, Any]:
        """The masked ids and their labels. Plain token masking from a stream also runs inside a graph."""
        backend = get_backend("tf")
        vocabulary = Vocabulary(vocab_size, mask_token_id, special_runs(self.tokenizer))
        if self._by_example() or self.whole_word_mask or self.min_masked or not backend.owns(inputs):
            return written_back(backend, inputs, *self._mask(Grid.of(inputs), backend, special_tokens_mask, vocabulary))
        special = is_special(inputs, vocabulary.special) if special_tokens_mask is None else special_tokens_mask
        ordinary, rates = backend.ops.cast_like(special, inputs) == 0, self._rates()
        with self._generator_for(backend) as generator:
            draws = StreamDraws(backend.stream(generator))
            return corrupt(backend.ops, draws, inputs, draws.select(ordinary, rates.select), rates, vocabulary)

    @staticmethod
    def tf_bernoulli(shape: Any, probability: float, generator: Any = None) -> Any:
        """A boolean tensor that is true with the given probability."""
        return get_backend("tf").stream(generator).coins(shape, probability)  # type: ignore[attr-defined]

    # Private in 5.27.1, but subclasses that rewrite `*_mask_tokens` call them.
    _calc_word_ids_and_prob_mask = staticmethod(words_from_offsets)
    _whole_word_mask: ClassVar[Any] = staticmethod(widen_to_words)

    def mask(self, input_ids: Any, attention_mask: Any = None, epoch: Any = None) -> tuple[Any, Any]:
        """The masked ids and labels that `rng="example"` gives, for padded arrays, in their framework and device.

        It runs inside `tf.function`, `tf.data.map` and `jax.jit`. There, pass `epoch` as a tensor or variable:
        the default, the collator's own epoch, is read once, when the function is traced.
        """
        unfit = [name for name in ("id_column", "whole_word_mask", "min_masked", "padding_free") if getattr(self, name)]
        if unfit or not self.mlm:
            raise ValueError(f"mask() cannot honour {' or '.join(unfit) or 'mlm=False'}. Call the collator on rows.")
        if not self._by_example():
            raise ValueError('mask() has no stream to draw from. Build the collator with rng="example" and a seed.')
        epoch = self._epoch.value if epoch is None else epoch
        return mask_padded(self.tokenizer, self._rates(), int(self.seed or 0), epoch, input_ids, attention_mask)


DataCollatorForLanguageModeling.__init__ = accept_old_order(DataCollatorForLanguageModeling.__init__)  # type: ignore[method-assign]

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

from ..._mirror.calls import Batched, beside_rows
from ..._mirror.grid import Grid, written_back
from ..._mirror.in_graph import mask_padded
from ..._mirror.masked_batch import WORD_GUIDES, padded_batch, refill_labels
from ..._mirror.masking import Masking, needs_mlm
from ..._mirror.offset_words import widen_to_words, words_from_offsets
from ..._mirror.old_causal import labels_by_pad_id
from ..._mirror.old_order import accept_old_order, refuse_more_positionals
from ..._mirror.options import added, mirrored, settings_of
from ..._mirror.overrides import is_stock_class
from ..._mirror.packed_masking import PackedBatch, ask_model, comes_packed
from ..._mirror.seeded import SeededCollator
from ..._mirror.stream_draws import StreamDraws
from ..._mirror.tokenizer_padding import pads_on_left
from ...attention.forms import Attention, checked_form, left_padding_inputs
from ...backends import NUMPY, Backend, Tensor, get_backend
from ...columns.container import deliver
from ...columns.conventions import PadValues
from ...columns.table import Features, read_table
from ...hidden_state import hidden
from ...objectives.masking import Rates, corrupt
from ...objectives.vocabulary import Vocabulary, is_special, required_mask_token, special_runs
from ...randomness.source import Rng, Source
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import Tokenizer

_DEFAULT_PROBABILITY = 0.15


@mirrored
@dataclass
class DataCollatorForLanguageModeling(SeededCollator):
    """Pads and masks for masked language modeling. With `mlm=False`, prefer `DataCollatorForCausalLM`.

    Each token, or each word with `whole_word_mask`, becomes a target with `mlm_probability`, and each row gets at
    least `min_masked` of them. A target is shown as the mask token with `mask_replace_prob`, as a random token with
    `random_replace_prob`, and otherwise as it is.

    With a `seed` the collator has a generator of its own. With `rng="example"` as well, an example's mask depends
    only on the seed, the epoch (see `set_epoch`) and its tokens, or its value in `id_column`.

    `padding_free`, `model`, `attention`, `position_ids_start` and `return_seq_idx` are as for `Collator`.
    """

    tokenizer: Tokenizer
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: float | None = _DEFAULT_PROBABILITY
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    _: KW_ONLY
    rng: Rng = added("stream")
    id_column: str | None = added(None)
    min_masked: int = added(0)
    padding_free: bool = added(False)
    pad_values: PadValues | None = added(None)
    attention: Attention | None = added(None)
    position_ids_start: int = added(0)
    return_seq_idx: bool = added(False)
    model: object = added(None, use=ask_model)
    tf_experimental_compile: bool = False  # accepted for 4.x programs; nothing is left to compile

    def __post_init__(self) -> None:
        if isinstance(self.whole_word_mask, float):  # a subclass's generated `__init__`: see `old_order`
            if self.mlm_probability != _DEFAULT_PROBABILITY:
                raise refuse_more_positionals(self.whole_word_mask)
            self.mlm_probability, self.whole_word_mask = self.whole_word_mask, False
        self.generator = self._generator_pid = None
        by_example = Masking(self).by_example
        form = checked_form(settings_of(self).attention)
        if is_stock_class(type(self)):  # As a form, a name is unequal to the same name with a model's facts.
            self.attention = cast("Attention | None", form)
        if self.whole_word_mask and not self.mlm:
            raise needs_mlm("whole_word_mask")
        rates = Rates.checked(self.mlm_probability if self.mlm else 0, self.mask_replace_prob, self.random_replace_prob)
        self.mask_replace_prob, self.random_replace_prob = rates.hide, rates.swap
        if self.mlm:
            required_mask_token(self.tokenizer)
            self.mlm_probability = rates.select
        if self.whole_word_mask and not by_example and rates.hide < 1:
            warnings.warn(
                "As in transformers, whole_word_mask=True shows every target as the mask token, so mask_replace_prob "
                'is now 1. Pass mask_replace_prob=1, random_replace_prob=0 to say so, or rng="example" to keep yours.',
                stacklevel=2,
            )
            self.mask_replace_prob, self.random_replace_prob = 1.0, 0.0

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> BatchEncoding[Any]: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        masking = Masking(self)
        settings = masking.settings
        table = read_table(features)
        id_rows = table.require("input_ids")
        override = masking.override(backend) if self.mlm else None
        supplied = table.discard("labels")  # replaced below
        guides: tuple[str, ...] = ()
        if self.mlm and (self.whole_word_mask or override):
            by_offsets = "offset_mapping" in table and (not masking.by_example or override is not None)
            guides = ("offset_mapping",) * by_offsets + WORD_GUIDES * bool(self.whole_word_mask)
        if "offset_mapping" not in guides:
            table.discard("offset_mapping")
        if settings.padding_free or comes_packed(table, settings):
            packed = PackedBatch(masking, table, guides)
            if not self.mlm:
                return packed.finished(packed.grid.ids, labels_by_pad_id(self, packed.grid, id_rows, supplied), backend)
            return packed.finished(*masking.mask_for_call(packed.grid, backend, packed.special, override), backend)

        batch, grid = padded_batch(masking, table, backend, guides)
        special = batch.pop("special_tokens_mask", None)
        if self.mlm:
            batch["input_ids"], batch["labels"] = masking.mask_for_call(grid, backend, special, override)
        else:
            batch["labels"] = labels_by_pad_id(self, grid, id_rows, supplied)
        if settings.attention is not None and "position_ids" not in batch:
            batch.update(left_padding_inputs(settings.attention, grid.present(), pads_on_left(self.tokenizer)))
        refill_labels(batch, grid, settings.pad_values)
        return deliver(beside_rows(batch, id_rows, backend) if table.bare else batch, backend, table)

    def torch_mask_tokens(
        self, inputs: Tensor, special_tokens_mask: Tensor | None = None, offset_mapping: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Mask padded ids in place, and return them with their labels."""
        return Masking(self).mask_tensor(get_backend("pt"), inputs, special_tokens_mask, offset_mapping)

    def numpy_mask_tokens(
        self, inputs: Tensor, special_tokens_mask: Tensor | None = None, offset_mapping: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Mask padded ids in place, and return them with their labels."""
        return Masking(self).mask_tensor(NUMPY, inputs, special_tokens_mask, offset_mapping)

    def tf_mask_tokens(
        self, inputs: Tensor, vocab_size: int, mask_token_id: int, special_tokens_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The masked ids and their labels. Plain token masking from a stream also runs inside a graph."""
        backend = get_backend("tf")
        vocabulary = Vocabulary(vocab_size, mask_token_id, special_runs(self.tokenizer))
        masking = Masking(self)
        if masking.by_example or self.whole_word_mask or masking.min_masked or not backend.owns(inputs):
            return written_back(
                backend, inputs, *masking.mask(Grid.of(inputs), backend, special_tokens_mask, vocabulary)
            )
        special = is_special(inputs, vocabulary.special) if special_tokens_mask is None else special_tokens_mask
        ordinary, rates = backend.ops.cast_like(special, inputs) == 0, masking.rates()
        with masking.generator(backend) as generator:
            draws = StreamDraws(backend.stream(generator))
            return corrupt(backend.ops, draws, inputs, draws.select(ordinary, rates.select), rates, vocabulary)

    @staticmethod
    def tf_bernoulli(shape: Tensor, probability: float, generator: Any = None) -> Any:
        """A boolean tensor that is true with the given probability."""
        return get_backend("tf").stream(generator).coins(shape, probability)  # type: ignore[attr-defined]

    # Private in 5.27.1, but subclasses that rewrite `*_mask_tokens` call them.
    _calc_word_ids_and_prob_mask = staticmethod(words_from_offsets)
    _whole_word_mask: ClassVar[Any] = staticmethod(widen_to_words)

    def mask(self, input_ids: Tensor, attention_mask: Tensor = None, epoch: Any = None) -> tuple[Tensor, Tensor]:
        """The masked ids and labels that `rng="example"` gives, for padded arrays, in their framework and device.

        It runs inside `tf.function`, `tf.data.map` and `jax.jit`. There, pass `epoch` as a tensor or variable:
        the default, the collator's own epoch, is read once, when the function is traced.
        """
        masking = Masking(self)
        names = ("id_column", "whole_word_mask", "min_masked", "padding_free")
        unfit = [name for name in names if getattr(masking.settings, name)]
        if unfit or not self.mlm:
            raise ValueError(f"mask() cannot honour {' or '.join(unfit) or 'mlm=False'}. Call the collator on rows.")
        if not masking.by_example:
            raise ValueError('mask() has no stream to draw from. Build the collator with rng="example" and a seed.')
        epoch = hidden(self, Source).epoch.value if epoch is None else epoch
        return mask_padded(self.tokenizer, masking.rates(), masking.seed or 0, epoch, input_ids, attention_mask)


DataCollatorForLanguageModeling.__init__ = accept_old_order(DataCollatorForLanguageModeling.__init__)  # type: ignore[method-assign]

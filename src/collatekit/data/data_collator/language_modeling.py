import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from ..._mirror.calls import Batched
from ..._mirror.masking.by_settings import Masking, needs_mlm, widen_to_words, words_from_offsets
from ..._mirror.masking.causal_labels import causal_batch
from ..._mirror.masking.reading import read_batch, take_word_guides
from ..._mirror.masking.seeded import SeededCollator, StreamDraws
from ..._mirror.subclassing.options import added, mirrored, set_option, settings_of
from ..._mirror.subclassing.overrides import is_stock_class
from ...backends import Array, Backend, Native, Tensor, get_backend
from ...collators.model_option import PackingCollator, as_packing, takes_model
from ...errors import warn
from ...layout.forms import Attention, Form, checked_form
from ...objectives.masking import Rates, corrupt
from ...objectives.vocabulary import Vocabulary, is_special, required_mask_token, special_runs
from ...randomness.source import Rng
from ...rows.conventions import PadValues
from ...rows.table import Features, read_table
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from ...tokenizer_protocol import Tokenizer

if TYPE_CHECKING:
    from ...backends.tensorflow import TfTensor
    from ...backends.torch import TorchTensor

_DEFAULT_PROBABILITY = 0.15


def refuse_more_positionals(probability: object) -> TypeError:
    return TypeError(
        f"The third argument, {probability!r}, is read as mlm_probability, as it was before transformers 4.57. The "
        "order of the arguments differs between releases. Pass mlm_probability and all later arguments as keywords."
    )


def accept_old_order(init: Callable[..., None]) -> Callable[..., None]:
    """Accept the probability as the third argument, where it was before transformers 4.57."""

    @functools.wraps(init)
    def __init__(self: SeededCollator, *args: object, **kwargs: object) -> None:
        if len(args) > 2 and not isinstance(args[2], (bool, np.bool_)):
            if len(args) > 3 or "mlm_probability" in kwargs:
                raise refuse_more_positionals(args[2])
            args, kwargs = args[:2], kwargs | {"mlm_probability": args[2]}
        # Programs build a collator from `vars()` of another. As in upstream's class, that includes these two.
        generator, _ = kwargs.pop("generator", None), kwargs.pop("_generator_pid", None)
        init(self, *args, **kwargs)
        if generator is not None:
            self.generator = generator

    return __init__


@takes_model
@mirrored
@dataclass
class DataCollatorForLanguageModeling(SeededCollator):
    """Pads the rows and masks random tokens, for masked language models such as BERT.

    The labels hold the original id of each target, and -100 everywhere else.

    Args:
        tokenizer: The tokenizer that made the rows. Masking needs it to have a mask token.
        mlm: Mask tokens. With False, the labels are the ids, with -100 on padding and where the rows' own
            labels have it.
        whole_word_mask: Choose whole words as targets, and not single tokens.
        mlm_probability: The chance that a token or word becomes a target.
        mask_replace_prob: The share of targets that are replaced by the mask token.
        random_replace_prob: The share of targets that are replaced by a random token. The other targets stay as they
            are.
        pad_to_multiple_of: Round the width up to a multiple of this number.
        return_tensors: The framework of the batch: "pt", "tf", "np" or "jax".
        seed: The seed of the collator's own random generator. Without one, it uses the global generator.
        rng: With "stream", masks come from a generator, as in transformers. With "example", a mask depends only on the
            seed, the epoch (see `set_epoch`) and the example.
        id_column: With rng="example", the column that identifies an example. By default its tokens do.
        min_masked: The least number of targets in each example, or of words with `whole_word_mask`. Pass 1 for short
            rows, since a batch without a target has a loss of NaN.
        padding_free: Join all examples into one row without padding.
        pad_values: The value to pad each further column with, such as `{"tags": -100}`.
        attention: The model inputs that keep packed examples apart. See `Collator`.
        position_ids_start: The first position of each packed example.
        return_seq_idx: Add `seq_idx` to a packed batch: the number of each token's example.
        model: The model to train. A short trial on it finds `attention` and `position_ids_start`.
        tf_experimental_compile: It has no effect. Programs for transformers 4.x pass it.

    Example:
        >>> from collatekit import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> rows = [tokenizer("the cat sat on the mat")]
        >>> options = {"mlm_probability": 0.4, "seed": 0, "rng": "example", "return_tensors": "np"}
        >>> batch = DataCollatorForLanguageModeling(tokenizer, **options)(rows)
        >>> tokenizer.decode(batch["input_ids"][0])
        '[CLS] the [MASK] sat [MASK] the mat [SEP]'
        >>> batch["labels"].tolist()
        [[-100, -100, 4937, -100, 2006, -100, -100, -100]]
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
    attention: Attention | Form | None = added(None)
    position_ids_start: int = added(0)
    return_seq_idx: bool = added(False)
    model: object = added(None)
    tf_experimental_compile: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.whole_word_mask, float):  # A dataclass subclass skips `accept_old_order`.
            if self.mlm_probability != _DEFAULT_PROBABILITY:
                raise refuse_more_positionals(self.whole_word_mask)
            self.mlm_probability, self.whole_word_mask = self.whole_word_mask, False
        self.generator = self._generator_pid = None
        by_example = Masking(self).by_example
        form = checked_form(settings_of(self).attention)
        if is_stock_class(type(self)):  # As a form, a name is unequal to the same name with a model's facts.
            self.attention = form
        if self.whole_word_mask and not self.mlm:
            raise needs_mlm("whole_word_mask")
        rates = Rates.checked(self.mlm_probability if self.mlm else 0, self.mask_replace_prob, self.random_replace_prob)
        self.mask_replace_prob, self.random_replace_prob = rates.hide, rates.swap
        if self.mlm:
            required_mask_token(self.tokenizer)
            self.mlm_probability = rates.select
        if self.whole_word_mask and not by_example and rates.hide < 1:
            warn(
                "whole_word_mask=True sets mask_replace_prob to 1, as in transformers. To silence this warning, pass "
                'mask_replace_prob=1, random_replace_prob=0. To keep your values, pass rng="example" and a seed.',
            )
            self.mask_replace_prob, self.random_replace_prob = 1.0, 0.0

    if TYPE_CHECKING:

        def __call__(self, features: Features, return_tensors: str | None = None) -> BatchEncoding: ...

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        masking = Masking(self, backend)
        table = read_table(features, pad_values=masking.settings.pad_values)
        table.require("input_ids")
        if not self.mlm:
            return causal_batch(masking, table)
        own = masking.own_mask_tokens()
        guides = take_word_guides(masking, table, for_override=own is not None)
        table.discard("labels")  # The labels are made anew.
        batch = read_batch(masking, table, guides)
        return batch.finished(*masking.mask_batch(batch.grid, batch.special, own))

    def torch_mask_tokens(
        self,
        inputs: "TorchTensor",
        special_tokens_mask: "TorchTensor | None" = None,
        offset_mapping: "TorchTensor | None" = None,
    ) -> "tuple[TorchTensor, TorchTensor]":
        """Mask a torch tensor in place, and return it with its labels. A subclass may override this.

        Args:
            inputs: The padded ids.
            special_tokens_mask: 1 for the tokens that are never masked. By default, these are the special tokens.
            offset_mapping: Each token's start and end in the text, which `whole_word_mask` uses to find words.
        """
        return Masking(self, get_backend("pt")).mask_tensor(inputs, special_tokens_mask, offset_mapping)

    def numpy_mask_tokens(
        self, inputs: Array, special_tokens_mask: Array | None = None, offset_mapping: Array | None = None
    ) -> tuple[Array, Array]:
        """Mask a NumPy array in place, and return it with its labels. A subclass may override this.

        Args:
            inputs: The padded ids.
            special_tokens_mask: 1 for the tokens that are never masked. By default, these are the special tokens.
            offset_mapping: Each token's start and end in the text, which `whole_word_mask` uses to find words.
        """
        return Masking(self).mask_tensor(inputs, special_tokens_mask, offset_mapping)

    def tf_mask_tokens(
        self,
        inputs: "TfTensor",
        vocab_size: int,
        mask_token_id: int,
        special_tokens_mask: "TfTensor | None" = None,
    ) -> "tuple[TfTensor, TfTensor]":
        """Return the masked ids and their labels. With the default options, this also runs inside a graph.

        Args:
            inputs: The padded ids.
            vocab_size: Random tokens are drawn below this id.
            mask_token_id: The id of the mask token.
            special_tokens_mask: 1 for the tokens that are never masked. By default, these are the special tokens.
        """
        backend = get_backend("tf")
        vocabulary = Vocabulary(vocab_size, mask_token_id, special_runs(self.tokenizer))
        masking = Masking(self, backend)
        if masking.by_example or self.whole_word_mask or masking.min_masked or not backend.owns(inputs):
            return masking.mask_tensor(inputs, special_tokens_mask, None, vocabulary)
        special = is_special(inputs, vocabulary.special) if special_tokens_mask is None else special_tokens_mask
        ordinary, rates = backend.ops.cast_like(special, inputs) == 0, masking.rates()
        with masking.generator() as generator:
            draws = StreamDraws(backend.stream(generator))
            return corrupt(backend.ops, draws, inputs, draws.select(ordinary, rates.select), rates, vocabulary)

    @staticmethod
    def tf_bernoulli(shape: "Sequence[int] | TfTensor", probability: float, generator: object = None) -> "TfTensor":
        """Draw a boolean tensor of `shape` that is true with `probability`, from `generator` or the global one."""
        return get_backend("tf").stream(generator).coins(shape, probability)

    # Private in 5.27.1, but subclasses that rewrite `*_mask_tokens` call them.
    _calc_word_ids_and_prob_mask = staticmethod(words_from_offsets)
    _whole_word_mask: ClassVar[Any] = staticmethod(widen_to_words)

    def mask(
        self, input_ids: Native, attention_mask: Tensor | None = None, epoch: int | Tensor | None = None
    ) -> tuple[Native, Native]:
        """Mask padded arrays in their own framework and on their own device. Return the masked ids and their labels.

        It needs rng="example", and gives the same masks as calling the collator. It also runs inside `tf.function`,
        `tf.data.map` and `jax.jit`.

        Args:
            input_ids: The padded ids.
            attention_mask: 0 for padding. Pad tokens always count as padding.
            epoch: The epoch. Inside a graph, pass a tensor or a variable, because the default is read only once, when
                the function is traced.

        Example:
            >>> from collatekit import DataCollatorForLanguageModeling, PreTrainedTokenizerFast
            >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
            >>> collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=0, rng="example")
            >>> masked, labels = collator.mask(tokenizer("the cat sat on the mat", return_tensors="np")["input_ids"])
            >>> tokenizer.decode(masked[0])
            '[CLS] the [MASK] sat [MASK] the mat [SEP]'
        """
        masking = Masking(self)
        names = ("id_column", "whole_word_mask", "min_masked", "padding_free")
        unsupported = [name for name in names if getattr(masking.settings, name)]
        if unsupported or not self.mlm:
            raise ValueError(f"mask() does not support {' or '.join(unsupported) or 'mlm=False'}. Call collator(rows).")
        if not masking.by_example:
            raise ValueError('mask() works only with masks that depend on the example. Pass rng="example" and a seed.')
        epoch = self._collatekit_source.epoch.value if epoch is None else epoch
        return cast("tuple[Native, Native]", masking.mask_padded(input_ids, attention_mask, epoch))


DataCollatorForLanguageModeling.__init__ = accept_old_order(DataCollatorForLanguageModeling.__init__)  # type: ignore[method-assign]


@as_packing.register
def _(collator: DataCollatorForLanguageModeling) -> PackingCollator:
    return PackingCollator(settings_of(collator), not collator.mlm, functools.partial(set_option, collator))

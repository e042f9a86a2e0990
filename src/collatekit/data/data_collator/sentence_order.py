import numpy as np

from ..._mirror.calls import Batched
from ..._mirror.masking.by_settings import Masking
from ..._mirror.masking.grid import Examples, Grid, write_back
from ..._mirror.masking.reading import ids_grid
from ..._mirror.subclassing.options import settings_of
from ..._mirror.subclassing.overrides import is_stock, stock
from ...backends import NUMPY, Array, Backend, Native, Tensor, backend_of
from ...errors import warn
from ...rows.reading import check_aligned, read_integers
from ...rows.stacking import fitted, stack_numbers
from ...rows.table import Features, deliver, read_table
from ...rows.values import to_integers
from ...tokenization_utils_base.batch_encoding import BatchEncoding
from .language_modeling import DataCollatorForLanguageModeling

_MASKED = ("input_ids", "labels", "attention_mask")


@stock
class DataCollatorForSOP(DataCollatorForLanguageModeling):
    """Masks tokens for ALBERT's sentence order prediction, as the class of this name did in transformers 4.x.

    The rows need `input_ids`, `token_type_ids` and `sentence_order_label`. The `attention_mask` is 0 on padding.
    New programs should use `DataCollatorForLanguageModeling`.

    Args:
        tokenizer, mlm_probability, mask_replace_prob, random_replace_prob, pad_to_multiple_of: As in its parent class.
        return_tensors, seed, rng, id_column, whole_word_mask, min_masked: As in its parent class.
        mlm: It has to be True.
        padding_free: It has to be False.
        attention, position_ids_start, return_seq_idx, model, pad_values, tf_experimental_compile: These have no effect
            on the batch.

    Example:
        >>> from collatekit import DataCollatorForSOP, PreTrainedTokenizerFast
        >>> tokenizer = PreTrainedTokenizerFast.from_pretrained("google-bert/bert-base-uncased")
        >>> row = {**tokenizer("it rained", "we stayed in"), "sentence_order_label": 0}
        >>> batch = DataCollatorForSOP(tokenizer, mlm_probability=0.4, seed=0, rng="example")([row], "np")
        >>> tokenizer.decode(batch["input_ids"][0]), batch["sentence_order_label"].tolist()
        ('[CLS] it [MASK] [SEP] we stayed in [SEP]', [0])
    """

    def __post_init__(self) -> None:
        advice = "Use DataCollatorForLanguageModeling, which takes the same rows."
        warn(f"DataCollatorForSOP was removed in transformers 5. {advice}", FutureWarning)
        super().__post_init__()
        if settings_of(self).padding_free or not self.mlm:
            raise ValueError("DataCollatorForSOP always pads and masks. Use DataCollatorForLanguageModeling.")

    # Upstream names this argument `examples`.
    def __call__(self, examples: Features, return_tensors: str | None = None) -> BatchEncoding:
        """Make a batch.

        Args:
            examples: A list of rows, or a mapping of columns.
            return_tensors: The framework for this call. The default is the collator's own.
        """
        return super().__call__(examples, return_tensors)

    def _collatekit_batch(self, features: Features, backend: Backend) -> Batched:
        masking, table = Masking(self, backend), read_table(features)
        grid, layout = ids_grid(masking, table, self.pad_to_multiple_of, columns=4)
        types, lengths = read_integers("token_type_ids", table.require("token_type_ids"))
        check_aligned("token_type_ids", lengths, layout.lengths)
        name = "sentence_order_label"
        others = {
            "token_type_ids": layout.place(types, self.tokenizer.pad_token_id),  # Upstream pads them with the pad id.
            name: to_integers(name, stack_numbers(name, table.require(name))),
        }
        others = {key: fitted(key, array, backend) for key, array in others.items()}
        masked: tuple[Tensor, ...]
        if is_stock(self, "mask_tokens"):
            masked = _mask_and_attention(masking, grid)
        else:  # This one method serves all frameworks, so for JAX too it gets that framework's arrays.
            masked = masking.call_own(lambda _: self.mask_tokens(backend.from_numpy(grid.ids)), grid)
        return deliver(dict(zip(_MASKED, masked, strict=True)) | others, backend, table)

    def mask_tokens(self, inputs: Native) -> tuple[Native, Native, Native]:
        """Mask the padded ids in `inputs` in place, and return them with their labels and attention mask."""
        masking = Masking(self, backend_of(inputs) or NUMPY)
        masked, labels, attention = _mask_and_attention(masking, Grid.of(inputs))
        backend = masking.backend_for(inputs)
        return *write_back(backend, inputs, masked, labels), backend.beside(attention, inputs)


def _mask_and_attention(masking: Masking, grid: Grid) -> tuple[Array, Array, Array]:
    special = Examples(grid, masking.tokenizer, tokens_only=False).special_or_padding()
    attention = grid.present() & (grid.ids != masking.tokenizer.pad_token_id)  # Upstream's hides the targets instead.
    return *masking.mask(grid, special), attention.astype(np.float32)

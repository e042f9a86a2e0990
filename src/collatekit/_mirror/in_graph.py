"""`collator.mask`: masking by example in the arrays' own framework, with nothing that a graph cannot trace."""

from typing import Any

from ..backends import NUMPY, Tensor, backend_of
from ..columns.values import to_numbers, to_python
from ..objectives.masking import Rates, corrupt
from ..objectives.vocabulary import Vocabulary, is_special
from ..randomness.epoch import check_epoch
from ..randomness.example import ExampleDraws
from ..tokenizer_protocol import Tokenizer


def mask_padded(
    tokenizer: Tokenizer, rates: Rates, seed: int, epoch: Any, input_ids: Tensor, attention_mask: Tensor
) -> tuple[Tensor, Tensor]:
    backend = backend_of(input_ids)
    if backend is None:
        backend, input_ids = NUMPY, to_numbers("input_ids", 0, input_ids)
    if "int" not in str(input_ids.dtype):
        raise ValueError(f"Column 'input_ids' has the dtype {input_ids.dtype}. Pass the tokenizer's integers.")
    if backend is NUMPY or backend_of(epoch) is not backend:  # the framework's own may have no value yet
        epoch = check_epoch(to_python(epoch))
    ops, vocabulary, pad_id = backend.ops, Vocabulary.of(tokenizer), tokenizer.pad_token_id
    ids = ops.token_ids(input_ids)
    real = ids == ids if pad_id is None else ids != pad_id
    if attention_mask is not None:
        real = real & (ops.cast_like(attention_mask, ids) != 0)
    draws = ExampleDraws.for_padded(ops, seed, epoch, ids, real)
    selected = draws.select(real & ~is_special(ids, vocabulary.special), rates.select)
    return corrupt(ops, draws, ids, selected, rates, vocabulary)

"""Which of upstream's names collatekit replaces."""

import functools

from .. import tokenization_utils_base
from ..data import data_collator

TOKENIZATION = "transformers.tokenization_utils_base"
COLLATORS = "transformers.data.data_collator"
TRAINER = "transformers.trainer"

MIRRORS = {TOKENIZATION: tokenization_utils_base, COLLATORS: data_collator}

# Ours alone, or type aliases, which need no replacing.
_NOT_SWAPPED = {"DataCollatorForCausalLM", "DataCollatorForSpanCorruption", "DataCollator", "InputDataClass"}

SWAPPED = {
    TOKENIZATION: ["BatchEncoding", "PreTrainedTokenizerBase.pad", "PreTrainedTokenizerBase._pad"],
    COLLATORS: [name for name in data_collator.__all__ if name not in _NOT_SWAPPED],
}


def resolve(module: object, dotted: str) -> object:
    """`None` if the name is not there."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted.split("."), module)

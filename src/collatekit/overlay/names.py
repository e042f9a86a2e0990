"""Which of upstream's names collatekit replaces, mirrors or leaves out."""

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

_LOADING = "serves loading and converting tokenizers, which stays with transformers"
_HELPER = "a helper of upstream's own implementation"
LEFT_OUT = {
    "import_protobuf_decode_error": _LOADING,
    "get_fast_tokenizer_file": _LOADING,
    "find_sentencepiece_model_file": _LOADING,
    "load_vocab_and_merges": _LOADING,
    "generate_merges": _LOADING,
    "SpecialTokensMixin": "part of PreTrainedTokenizerBase, as in 5.x",
    "flatten": _HELPER,
    "to_numpy": _HELPER,
    "tolist": _HELPER,
}

KEPT = dict.fromkeys(
    ["DataCollatorForSOP", "DataCollatorForWholeWordMask", "tf_default_data_collator", "_tf_collate_batch"],
    "programs written for 4.x use it",
)

# Of these classes, only the listed members are mirrored.
TRIMMED = {"PreTrainedTokenizerBase": ("pad", "_pad", "get_special_tokens_mask")}


def resolve(module: object, dotted: str) -> object:
    """`None` if the name is not there."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted.split("."), module)

"""The mirror of `transformers.tokenization_utils_base`, and a tokenizer to use it without transformers."""

from .alignment import CharSpan, TokenSpan
from .batch_encoding import BatchEncoding
from .enums import PaddingStrategy, TensorType, TruncationStrategy
from .tokenizer_base import PreTrainedTokenizerBase
from .tokenizer_fast import PreTrainedTokenizerFast

__all__ = [
    "BatchEncoding",
    "CharSpan",
    "PaddingStrategy",
    "PreTrainedTokenizerBase",
    "PreTrainedTokenizerFast",
    "TensorType",
    "TokenSpan",
    "TruncationStrategy",
]

# Pickles name the public path, so that the file behind it is free to move.
BatchEncoding.__module__ = __name__

"""The mirror of `transformers.data.data_collator`, and the collators that collatekit adds."""

import sys

from ..._mirror.calls import DataCollator, DataCollatorMixin, InputDataClass
from ..._mirror.padding.bare_rows import _numpy_collate_batch, _tf_collate_batch, _torch_collate_batch
from ..._mirror.padding.columns import convert_stored
from ..._mirror.padding.routes import pad_without_fast_tokenizer_warning
from ..._mirror.subclassing.overrides import helper_modules
from ...collators.causal import CausalSteps, DataCollatorForCausalLM
from ...collators.span_corruption import DataCollatorForSpanCorruption
from .default import (
    DefaultDataCollator,
    default_data_collator,
    numpy_default_data_collator,
    tf_default_data_collator,
    torch_default_data_collator,
)
from .flattening import DataCollatorWithFlattening
from .language_modeling import DataCollatorForLanguageModeling
from .multiple_choice import DataCollatorForMultipleChoice
from .padding import DataCollatorWithPadding
from .permutation import DataCollatorForPermutationLanguageModeling
from .sentence_order import DataCollatorForSOP
from .seq2seq import DataCollatorForSeq2Seq
from .token_classification import DataCollatorForTokenClassification
from .whole_word import DataCollatorForWholeWordMask

__all__ = [
    "DataCollator",
    "DataCollatorForCausalLM",
    "DataCollatorForLanguageModeling",
    "DataCollatorForMultipleChoice",
    "DataCollatorForPermutationLanguageModeling",
    "DataCollatorForSOP",
    "DataCollatorForSeq2Seq",
    "DataCollatorForSpanCorruption",
    "DataCollatorForTokenClassification",
    "DataCollatorForWholeWordMask",
    "DataCollatorMixin",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "DefaultDataCollator",
    "InputDataClass",
    "_numpy_collate_batch",
    "_tf_collate_batch",
    "_torch_collate_batch",
    "default_data_collator",
    "numpy_default_data_collator",
    "pad_without_fast_tokenizer_warning",
    "tf_default_data_collator",
    "torch_default_data_collator",
]


CausalSteps.convert_stored = convert_stored
helper_modules.append(sys.modules[__name__])

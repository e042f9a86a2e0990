"""Turn tokenized rows into batches: right, reproducible and fast. Importing this imports no framework."""

import _collatekit_startup

from . import migrations
from .chat.tokenize_chats import pairs_for_trl, tokenize_chats
from .collators.base import Collator
from .collators.batch import Batch
from .collators.fill_in_the_middle import DataCollatorForFillInTheMiddle
from .collators.masked_diffusion import DataCollatorForMaskedDiffusion
from .collators.preference import DataCollatorForPreference
from .collators.sequences import DataCollatorForSequences
from .data.data_collator import (
    DataCollator,
    DataCollatorForCausalLM,
    DataCollatorForLanguageModeling,
    DataCollatorForMultipleChoice,
    DataCollatorForPermutationLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForSOP,
    DataCollatorForSpanCorruption,
    DataCollatorForTokenClassification,
    DataCollatorForWholeWordMask,
    DataCollatorMixin,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    DefaultDataCollator,
    InputDataClass,
    default_data_collator,
    numpy_default_data_collator,
    pad_without_fast_tokenizer_warning,
    tf_default_data_collator,
    torch_default_data_collator,
)
from .errors import CollatekitWarning
from .inspection.audit import audit
from .inspection.report import Report
from .inspection.show import show
from .packing.blocks import pack
from .packing.dataset import PackedDataset
from .packing.sampler import TokenBudgetSampler
from .randomness.named import Random
from .rows.ragged import Ragged
from .tokenization_utils_base import (
    BatchEncoding,
    CharSpan,
    PaddingStrategy,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    TensorType,
    TokenSpan,
    TruncationStrategy,
)
from .trainer.callback import EpochCallback
from .trainer.unpad import unpad
from .version import __version__ as __version__

migrations.install()

# For a process that missed the start-up hook, such as a notebook kernel that was running during the install.
_collatekit_startup.install(late=True)

__all__ = [
    "Batch",
    "BatchEncoding",
    "CharSpan",
    "CollatekitWarning",
    "Collator",
    "DataCollator",
    "DataCollatorForCausalLM",
    "DataCollatorForFillInTheMiddle",
    "DataCollatorForLanguageModeling",
    "DataCollatorForMaskedDiffusion",
    "DataCollatorForMultipleChoice",
    "DataCollatorForPermutationLanguageModeling",
    "DataCollatorForPreference",
    "DataCollatorForSOP",
    "DataCollatorForSeq2Seq",
    "DataCollatorForSequences",
    "DataCollatorForSpanCorruption",
    "DataCollatorForTokenClassification",
    "DataCollatorForWholeWordMask",
    "DataCollatorMixin",
    "DataCollatorWithFlattening",
    "DataCollatorWithPadding",
    "DefaultDataCollator",
    "EpochCallback",
    "InputDataClass",
    "PackedDataset",
    "PaddingStrategy",
    "PreTrainedTokenizerBase",
    "PreTrainedTokenizerFast",
    "Ragged",
    "Random",
    "Report",
    "TensorType",
    "TokenBudgetSampler",
    "TokenSpan",
    "TruncationStrategy",
    "audit",
    "default_data_collator",
    "numpy_default_data_collator",
    "pack",
    "pad_without_fast_tokenizer_warning",
    "pairs_for_trl",
    "show",
    "tf_default_data_collator",
    "tokenize_chats",
    "torch_default_data_collator",
    "unpad",
]

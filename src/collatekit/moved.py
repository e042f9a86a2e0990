"""Keeps old pickles loading. A pickle names the module of each class and function, and some of those have moved."""

import pkgutil
import sys
from types import ModuleType

# The path inside `collatekit` that a release wrote into pickles, and the full path of that object today.
MOVED = {
    "display:show": "collatekit:show",
    "data.data_collator.base:DataCollatorMixin": "collatekit:DataCollatorMixin",
    "data.data_collator.tokenizer_padding:pad_without_fast_tokenizer_warning": (
        "collatekit:pad_without_fast_tokenizer_warning"
    ),
    "data.data_collator.bare_rows:_numpy_collate_batch": "collatekit.data.data_collator:_numpy_collate_batch",
    "data.data_collator.bare_rows:_tf_collate_batch": "collatekit.data.data_collator:_tf_collate_batch",
    "data.data_collator.bare_rows:_torch_collate_batch": "collatekit.data.data_collator:_torch_collate_batch",
    "columns.segments:Segments": "collatekit.columns.ragged:Rows",
}


def restore_old_paths() -> None:
    """Make each old path importable. Call this after the package has imported its modules."""
    for old, new in MOVED.items():
        module, name = f"collatekit.{old}".split(":")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, pkgutil.resolve_name(new))

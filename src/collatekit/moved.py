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
    "columns.segments:Segments": "collatekit.rows.ragged:Rows",
}

# Modules that moved as a whole.
MOVED_MODULES = {
    "_mirror.bare_rows": "_mirror.padding.bare_rows",
    "_mirror.options": "_mirror.subclassing.options",
    "_mirror.tokenizer_padding": "_mirror.padding.routes",
    "attention": "layout",
    "attention.forms": "layout.forms",
    "columns": "rows",
    "columns.batch": "collators.batch",
    "columns.errors": "errors",
    "integrations": "trainer",
    "integrations.trainer": "trainer.callback",
    "models.unpadding": "unpadding",
} | {f"columns.{name}": f"rows.{name}" for name in ("arrow", "datasets", "packed_rows", "ragged", "table", "values")}


def restore_old_paths() -> None:
    """Make each old path importable. Call this after the package has imported its modules."""
    for old, new in MOVED_MODULES.items():
        sys.modules[f"collatekit.{old}"] = pkgutil.resolve_name(f"collatekit.{new}")
    for old, new in MOVED.items():
        module, name = f"collatekit.{old}".split(":")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, pkgutil.resolve_name(new))

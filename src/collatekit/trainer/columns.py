"""`Trainer` removes the columns that its model does not take. This lets those through that our collators read."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..collators.masked_diffusion import DataCollatorForMaskedDiffusion
from ..collators.model_option import as_packing
from ..collators.preference import PAIR_TEXTS, DataCollatorForPreference
from ..collators.sequences import DataCollatorForSequences
from ..rows.conventions import mask_name
from ..rows.labels import looks_like_a_loss_mask


class KeptColumns(list[str]):
    """The names that `Trainer` keeps. A stream's names are not known beforehand, so loss masks are told by a rule."""

    with_loss_masks = False

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (self.with_loss_masks and looks_like_a_loss_mask(str(name)))


def _reads_loss_masks(collator: object) -> bool:
    return isinstance(collator, (DataCollatorForCausalLM, DataCollatorForMaskedDiffusion))


def _names_read_by(collator: object) -> list[str]:
    packing = as_packing(collator)
    if packing is None:
        return []
    options = packing.options
    names = ["seq_lengths", *filter(None, [options.id_column])]
    if isinstance(collator, Collator) or options.attention is not None:
        names.append("position_ids")
    if isinstance(collator, Collator):
        texts = [collator.main_column]
        texts += PAIR_TEXTS if isinstance(collator, DataCollatorForPreference) else ()
        texts += collator.columns if isinstance(collator, DataCollatorForSequences) else ()
        names += [*texts, *map(mask_name, texts), *(collator.concat_columns or ())]
    return [*names, "labels"] if _reads_loss_masks(collator) else names


@contextlib.contextmanager
def also_keeping_columns(trainer: Any, dataset: object) -> Iterator[None]:
    names = _names_read_by(trainer.data_collator)
    if not names or not trainer.args.remove_unused_columns:
        yield
        return
    trainer._set_signature_columns_if_needed()
    of_model, kept = trainer._signature_columns, KeptColumns(dict.fromkeys([*trainer._signature_columns, *names]))
    kept.with_loss_masks = _reads_loss_masks(trainer.data_collator)
    kept += [name for name in getattr(dataset, "column_names", None) or () if name in kept and not kept.count(name)]
    trainer._signature_columns = kept
    try:
        yield
    finally:
        trainer._signature_columns = of_model


def drop_kept_columns(plain: Callable[..., Any], trainer: Any, inputs: Any, *args: object, **kwargs: object) -> Any:
    """A collator applies `loss_mask` and passes it on. Unless the model or the user's loss takes it, it ends here."""
    inputs, of_model = plain(trainer, inputs, *args, **kwargs), trainer._signature_columns
    if not _reads_loss_masks(trainer.data_collator) or of_model is None or not isinstance(inputs, MutableMapping):
        return inputs
    if getattr(trainer.compute_loss, "__module__", "").partition(".")[0] in ("transformers", "trl"):
        for name in [name for name in inputs if looks_like_a_loss_mask(name) and name not in of_model]:
            del inputs[name]
    return inputs

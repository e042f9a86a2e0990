"""`Trainer` removes the columns that its model does not take. This lets those through that our collators read."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING

from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..collators.masked_diffusion import DataCollatorForMaskedDiffusion
from ..collators.model_option import as_packing
from ..collators.preference import PAIR_TEXTS, DataCollatorForPreference
from ..collators.sequences import DataCollatorForSequences
from ..guesses import is_stock
from ..models.facts import is_peft_wrapper, models_in
from ..packing.dataset import PackedDataset
from ..packing.wrappers import find_datasets
from ..rows.conventions import mask_name
from ..rows.image_files import IMAGES, holds_files
from ..rows.labels import looks_like_a_loss_mask
from ..rows.processors import is_processor

if TYPE_CHECKING:
    from transformers import Trainer


class KeptColumns(list[str]):
    """The names that `Trainer` keeps. A stream's names are not known beforehand, so loss masks are told by a rule."""

    with_loss_masks = False

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (self.with_loss_masks and looks_like_a_loss_mask(str(name)))


def _reads_loss_masks(collator: object) -> bool:
    return isinstance(collator, (DataCollatorForCausalLM, DataCollatorForMaskedDiffusion))


def _holds_image_files(dataset: object) -> bool:
    if isinstance(dataset, list):
        return any(isinstance(row, dict) and holds_files(row.get(IMAGES)) for row in dataset)
    features = getattr(dataset, "features", None)
    feature = features.get(IMAGES) if isinstance(features, dict) else None
    return getattr(getattr(feature, "feature", None), "decode", None) is False


def _names_read_by(collator: object, datasets: Iterable[object]) -> list[str]:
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
        # Without a processor the collator refuses such images, which Trainer would drop in silence.
        if is_processor(collator.tokenizer) or (not collator.concat_columns and any(map(_holds_image_files, datasets))):
            names.append(IMAGES)
    return [*names, "labels"] if _reads_loss_masks(collator) else names


@contextlib.contextmanager
def also_keeping_columns(trainer: "Trainer", dataset: object) -> Iterator[None]:
    names = _names_read_by(trainer.data_collator, [dataset, *datasets_of(trainer)])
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


def drop_kept_columns(
    plain: Callable[..., object], trainer: "Trainer", inputs: object, *args: object, **kwargs: object
) -> object:
    """A `loss_mask` and the extra columns of packed rows end here, unless the model or the user's loss takes them."""
    inputs, of_model = plain(trainer, inputs, *args, **kwargs), trainer._signature_columns
    if as_packing(trainer.data_collator) is None or of_model is None or not isinstance(inputs, MutableMapping):
        return inputs
    if is_stock(trainer.compute_loss):
        masks = filter(looks_like_a_loss_mask, inputs) if _reads_loss_masks(trainer.data_collator) else ()
        for name in {*masks, *_extra_columns(trainer, inputs)}.difference(of_model):
            del inputs[name]
    return inputs


def _extra_columns(trainer: "Trainer", inputs: Iterable[str]) -> set[str]:
    """`Trainer` removes no columns from a `PackedDataset`. One named "source" would break the model's loss."""
    packed = [found.dataset for one in datasets_of(trainer) for found in find_datasets(one, PackedDataset)]
    names = {name for one in packed for name in one._example_columns(one._names)}.intersection(inputs)
    forwards = [type(model).forward for model in models_in(trainer.model)] if names else []
    is_known = is_peft_wrapper(trainer.model) or is_stock(type(trainer.model).forward)
    if not (forwards and is_known and all(map(is_stock, forwards))):
        return set()  # The user's own model may read any keyword.
    return names.difference(*(inspect.signature(forward).parameters for forward in forwards))


def datasets_of(trainer: "Trainer") -> list[object]:
    held_out = trainer.eval_dataset
    return [trainer.train_dataset, *(held_out.values() if isinstance(held_out, dict) else [held_out])]

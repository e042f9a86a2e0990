"""Fitting a collator to the model that a `Trainer` really trains: with its adapters, dtype, autocast and attention."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..collators.model_option import as_packing
from ..layout.forms import FORMS, Form, needs_one_row
from ..models import runner_for
from ..packing.dataset import PackedDataset
from ..packing.wrappers import find_datasets
from .columns import also_keeping_columns, datasets_of, drop_kept_columns

if TYPE_CHECKING:
    from accelerate import Accelerator
    from transformers import Trainer

_PAD = "Pad instead: leave out padding_free and PackedDataset."
_plain_methods: dict[str, Callable[..., object]] = {}


def prepare_trainer(trainer: "Trainer") -> None:
    """Let the columns that our collators read reach them, and fit the collator now and whenever training starts."""
    patch_trainer()
    fit_to_trainer(trainer.data_collator, trainer)


def patch_trainer(trainer_class: type | None = None) -> None:
    """Wrap four methods of transformers' `Trainer`, once. For other collators than ours, the wrappers do nothing."""
    if _plain_methods:
        return
    if trainer_class is None:
        from transformers import Trainer

        return patch_trainer(Trainer)
    wrappers: dict[str, Callable[..., object]] = {
        "_remove_unused_columns": _prepare_data,
        "_get_collator_with_removed_columns": _prepare_data,
        "_inner_training_loop": _train,
        "_prepare_inputs": drop_kept_columns,
    }
    _plain_methods.update({name: getattr(trainer_class, name) for name in wrappers})
    for name, wrapper in wrappers.items():
        setattr(trainer_class, name, _wrapped(_plain_methods[name], wrapper))


def _wrapped(plain: Callable[..., object], wrapper: Callable[..., object]) -> Callable[..., object]:
    return functools.wraps(plain)(lambda trainer, *args, **kwargs: wrapper(plain, trainer, *args, **kwargs))


def _prepare_data(plain: Callable[..., object], trainer: "Trainer", *args: object, **kwargs: object) -> object:
    """`Trainer` calls this with the dataset or with the collator, for each loader that it builds."""
    given = args[0] if args else kwargs.get("dataset")
    if not getattr(trainer, "is_in_train", False):
        fit_to_trainer(trainer.data_collator, trainer, given)
    with also_keeping_columns(trainer, given):
        return plain(trainer, *args, **kwargs)


def _train(plain: Callable[..., object], trainer: "Trainer", *args: object, **kwargs: object) -> object:
    """The model is final here, but not yet wrapped or sharded."""
    fit_to_trainer(trainer.data_collator, trainer)
    if as_packing(trainer.data_collator) is None or not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return plain(trainer, *args, **kwargs)
    from transformers import TrainerCallback

    class FitAgain(TrainerCallback):  # type: ignore[misc]
        """These engines move and cast the model only as they wrap it."""

        def on_train_begin(self, *args: object, **kwargs: object) -> None:
            fit_to_trainer(trainer.data_collator, trainer)

    trainer.add_callback(FitAgain)
    try:
        return plain(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(FitAgain)


def fit_to_trainer(collator: object, trainer: "Trainer", dataset: object = None) -> None:
    """Try the trainer's model, and give the collator the form that is exact on it. Other collators are left alone.

    If the run is known to pack and cannot be exact, this raises a `ValueError`. Otherwise the first packed row does.
    """
    packing = as_packing(collator)
    if packing is None:
        return
    datasets = [dataset, *datasets_of(trainer)]
    runner, padding_free = runner_for(trainer.model), bool(packing.options.padding_free)
    packs = padding_free or any(map(_has_packed_rows, datasets))
    if runner is None or not (packs or packing.options.attention is not None):
        return
    with runner.autocast(autocast_dtype(trainer)):
        form = packing.form_for(
            trainer.model,
            with_router_loss=getattr(trainer, "aux_loss_enabled", False),  # trl asks for it in each call.
            with_neftune=trainer.args.neftune_noise_alpha is not None and trainer.train_dataset is not None,
        )
    if form.facts.refusal is None and (refusal := _reason_against_engine(trainer, datasets, form, padding_free)):
        form = Form("refused", form.facts._replace(refusal=refusal, tried_on=None))
    if packs and form.facts.refusal is not None and form.try_again is None:
        raise ValueError(form.facts.refusal)
    packing.use(form)


def _has_packed_rows(dataset: object) -> bool:
    """No row is read here, since that could use up a stream or move a transform's generator."""
    first = dataset[0] if type(dataset) is list and dataset else None
    names = first if isinstance(first, Mapping) else getattr(dataset, "column_names", None) or ()
    return "seq_lengths" in names or bool(find_datasets(dataset, PackedDataset))


def autocast_dtype(trainer: "Trainer") -> str | None:
    """Only accelerate knows it, since it may come from the environment. DeepSpeed casts the weights instead."""
    if not trainer.accelerator.native_amp:
        return None
    return "float16" if trainer.accelerator.mixed_precision == "fp16" else "bfloat16"


def _reason_against_engine(trainer: "Trainer", datasets: list[object], form: Form, padding_free: bool) -> str | None:
    """Some engines and options of `Trainer` take a batch apart in a way that packed examples do not survive."""
    args, is_flat = trainer.args, padding_free or needs_one_row(form)
    if args.n_gpu > 1 and is_flat:
        return (
            f"Trainer splits each batch between {args.n_gpu} GPUs with DataParallel, but a flat batch has one row and "
            "cannot be split. Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if getattr(getattr(args, "parallelism_config", None), "cp_size", 1) > 1:
        return f"Context parallelism drops the attention mask, so packed examples would attend to each other. {_PAD}"
    if getattr(args, "include_num_input_tokens_seen", None) == "non_padding" and FORMS[form.name].is_mask:
        return (
            'include_num_input_tokens_seen="non_padding" adds up the attention mask, which gives a wrong number for '
            'the mask of packed rows. Pass include_num_input_tokens_seen="all".'
        )
    has_switch = form.facts.has_cache and not trainer.accelerator.split_batches  # `use_cache=False` cannot be joined.
    if (is_flat or has_switch) and _joins_batches(trainer.accelerator, datasets):
        return (
            "accelerate joins the batches of streamed data and splits them again, which breaks packed batches. "
            'Pass accelerator_config={"dispatch_batches": False} to TrainingArguments.'
        )
    return None


def _joins_batches(accelerator: "Accelerator", datasets: list[object]) -> bool:
    import accelerate
    from packaging.version import Version
    from torch.utils.data import IterableDataset

    if accelerator.num_processes == 1 and Version(accelerate.__version__).release[:2] > (1, 12):
        return False  # It leaves a single batch as it is.
    if accelerator.dispatch_batches is None:
        return any(isinstance(dataset, IterableDataset) for dataset in datasets)
    return bool(accelerator.dispatch_batches)

"""Fitting a collator to the model that a `Trainer` really trains: with its adapters, dtype, autocast and attention."""

from collections.abc import Mapping
from typing import Any

from .._mirror.subclassing.options import set_option, settings_of
from ..collators.base import Collator
from ..collators.choice import CannotRunError, Request, tried_form
from ..data.data_collator import DataCollatorForLanguageModeling
from ..errors import warn_once
from ..layout.forms import FORMS, Form, facts_of, needs_one_row
from ..models import runner_for
from ..packing.dataset import PackedDataset
from ..packing.wrappers import find_datasets

_PAD = "Pad instead: leave out padding_free and PackedDataset."


def fit_to_trainer(collator: object, model: object, args: Any, dataset: object) -> None:
    """Try the trainer's model, and give the collator the form that is exact on it. Other collators are left alone.

    If the run is known to pack and cannot be exact, this raises a `ValueError`. Otherwise the first packed row does.
    """
    options: Any
    if isinstance(collator, Collator):
        options, predicts_next = collator._collatekit_steps.options_of(collator), collator.predicts_next
    elif isinstance(collator, DataCollatorForLanguageModeling):
        options, predicts_next = settings_of(collator), not collator.mlm
    else:
        return
    runner, form = runner_for(model), options.attention
    packs = bool(options.padding_free) or _has_packed_rows(dataset)
    if runner is None or not (packs or form is not None):
        return
    request, fitted = Request.of(options, predicts_next), None
    try:
        with runner.autocast(autocast_dtype(args)):
            form = fitted = tried_form(runner, request)
    except CannotRunError as error:
        if packs:
            warn_once(collator, f"The trainer's {runner.name} cannot be tried ({error}), so its packing is unchecked.")
    refusal = facts_of(form).refusal or _reason_against_arguments(args, form, bool(options.padding_free))
    if refusal is not None and packs:
        raise ValueError(refusal)
    if refusal is not None:
        fitted = Form.of("refused", facts_of(form)._replace(refusal=refusal, requested=request.form))
    if fitted is not None:
        assign = setattr if isinstance(collator, Collator) else set_option
        assign(collator, "attention", fitted)
        assign(collator, "position_ids_start", request.start or fitted.facts.start or 0)
    if packs and getattr(args, "neftune_noise_alpha", None):
        message = (
            "NEFTune scales its noise by the width of a row, so examples in packed rows get less noise than they "
            "would alone. Raise neftune_noise_alpha by the square root of how much wider the rows are, or pad instead."
        )
        warn_once(collator, message)


def _has_packed_rows(dataset: Any) -> bool:
    """No row is read here, since that could use up a stream or move a transform's generator."""
    first = dataset[0] if type(dataset) is list and dataset else None
    names = first if isinstance(first, Mapping) else getattr(dataset, "column_names", None) or ()
    return "seq_lengths" in names or bool(find_datasets(dataset, PackedDataset))


def autocast_dtype(args: Any) -> str | None:
    if getattr(args, "deepspeed", None):  # It casts the weights instead.
        return None
    return "bfloat16" if args.bf16 else "float16" if args.fp16 else None


def _reason_against_arguments(args: Any, form: str | None, padding_free: bool) -> str | None:
    """Some engines and options of `Trainer` take a batch apart in a way that packed examples do not survive."""
    if args.n_gpu > 1 and (padding_free or needs_one_row(form)):
        return (
            f"Trainer splits each batch between {args.n_gpu} GPUs with DataParallel, but a flat batch has one row and "
            "cannot be split. Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if getattr(getattr(args, "parallelism_config", None), "cp_size", 1) > 1:
        return f"Context parallelism drops the attention mask, so packed examples would attend to each other. {_PAD}"
    counts_by_mask = getattr(args, "include_num_input_tokens_seen", None) == "non_padding"
    if counts_by_mask and form in FORMS and FORMS[form].is_mask:
        return (
            'include_num_input_tokens_seen="non_padding" adds up the attention mask, which gives a wrong number for '
            'the mask of packed rows. Pass include_num_input_tokens_seen="all".'
        )
    return None

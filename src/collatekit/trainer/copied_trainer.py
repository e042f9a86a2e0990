"""A copy of a `Trainer`, which builds its own loaders and computes its own loss while the original stays as it is."""

import contextlib
import copy
import importlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.data_loader import SeedableRandomSampler
from packaging.version import Version

from ..guesses import package_of
from ..models import runner_for
from ..rows.conventions import IGNORED_LABEL
from .callback import collator_slot
from .copied_loader import LoaderCopy, format_of
from .copied_optimizer import Updates, missing_weight, try_updates
from .copied_state import copied_state, deep_copy, with_own_state
from .fitting import autocast_dtype, fit_to_trainer, patch_trainer

_PLAIN_LOADERS = ("torch", "torchdata", "accelerate")
_PLAIN_SAMPLERS = (torch.utils.data.RandomSampler, SeedableRandomSampler, torch.utils.data.SequentialSampler)
# The audit runs in one process, so it neither shards its loaders nor waits for other ranks.
_PASSING_THROUGH = ("prepare", "prepare_data_loader", "gather", "gather_for_metrics", "reduce", "pad_across_processes")


class _NoGradientError(Exception):
    """The user's loss asked for a gradient, and the audit keeps none."""


class _GradientWatch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        tensor = torch.Tensor
        try:
            return function(*args, **kwargs or {})
        except RuntimeError as error:
            if function in (torch.autograd.grad, tensor.backward, tensor.register_hook, tensor.retain_grad):
                raise _NoGradientError(error) from error
            raise


class TrainerCopy:
    def __init__(self, trainer: Any) -> None:
        if trainer.train_dataset is None and package_of(type(trainer).get_train_dataloader) in ("transformers", "trl"):
            raise ValueError("The trainer has no train_dataset. Call audit(dataset, trainer.data_collator) instead.")
        self._original, self.model, self.args = trainer, trainer.model, trainer.args
        self._made_loaders: dict[str | None, Any] = {}  # by the name of their evaluation set, or `None` for training
        patch_trainer()
        self.autocast_dtype = autocast_dtype(trainer)
        self._twin = twin = copy.copy(trainer)
        for name, value in vars(trainer).items():
            if getattr(value, "__self__", None) is trainer:
                vars(twin)[name] = value.__func__.__get__(twin)
            elif not name.endswith("dataset"):
                is_own_helper = package_of(type(value)) == package_of(type(trainer)) and not callable(value)
                vars(twin)[name] = with_own_state(value) if is_own_helper else copied_state(value)
        twin.state, twin.control = copy.deepcopy((trainer.state, trainer.control))
        twin.state.epoch, twin.state.max_steps = twin.state.epoch or 0.0, twin.state.max_steps or 1  # as in `train`
        twin.is_in_train = True  # Its loaders then leave the fitting of the collator to `_fit_collator`.
        twin.log = lambda *args, **kwargs: None
        twin.accelerator = copy.copy(trainer.accelerator)
        vars(twin.accelerator).update(dict.fromkeys(_PASSING_THROUGH, lambda value, *args, **kwargs: value))
        vars(twin).pop("_eval_dataloaders", None)
        vars(twin).setdefault("current_gradient_accumulation_steps", self.args.gradient_accumulation_steps)

        self.processor = getattr(trainer, "processing_class", None) or vars(trainer).get("tokenizer")
        self.has_own_loss = self._overrides("compute_loss") or getattr(trainer, "compute_loss_func", None) is not None
        # Since that release, `train` writes the tokenizer's pad and EOS ids into the model's configs.
        self.aligns_special_tokens = self.processor is not None and Version(transformers.__version__).release >= (4, 56)
        self.ignores_completion_mask = getattr(self.args, "completion_only_loss", None) is False  # trl's option
        self.reference = runner_for(getattr(trainer, "ref_model", None))  # trl's, which reads the same ids
        sets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        self.evaluation_rows = sum(len(one) for one in sets if isinstance(one, Sized))
        self.checkpoints = bool(self.args.gradient_checkpointing)
        # trl's trainers tokenize, cut and filter their rows when they are built.
        skips = (getattr(self.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
        self.prepares_rows = hasattr(trainer, "_prepare_dataset") and not skips
        self.prepares_rows &= not getattr(trainer, "_is_vision_dataset", False)
        self.max_length: int | None = getattr(self.args, "max_length", None)

    def generates(self, batch: object) -> bool:
        """Whether it samples answers to make the model's inputs from this batch of its loader."""
        if isinstance(batch, list):
            return package_of(self._original._prepare_inputs.__func__) != "transformers"
        has_own_step = package_of(self._original.training_step.__func__) != "transformers"
        has_labels = isinstance(batch, Mapping) and "labels" in batch
        return has_own_step and hasattr(self._original, "generation_config") and not has_labels

    def uncut(self, rows: Any, is_prepared: bool) -> Iterable[Any]:
        """The rows after the trainer's own preparation, without its truncation and its packing."""
        datasets = importlib.import_module("datasets")  # trl depends on it, and we do not.
        arguments = copy.copy(self.args)
        vars(arguments).update(max_length=None, shuffle_dataset=False)
        prepare = self._twin._prepare_dataset
        options = {"dataset_name": "audit", "packing": False, "formatting_func": None}
        options = {name: value for name, value in options.items() if name in inspect.signature(prepare).parameters}
        rows = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
        rows = rows.remove_columns(["input_ids", "labels"]) if is_prepared else rows  # Their text is still whole.
        # A stream writes nothing into the user's cache.
        stream = rows.to_iterable_dataset() if isinstance(rows, datasets.Dataset) else rows
        prepared: Iterable[Any] = prepare(stream, self.processor, arguments, **options)
        return prepared

    def long_rows(self, dataset: Any) -> tuple[Any, Any] | None:
        """The rows that reach `max_length`, before and after trl's filter. `None` if it kept no rows that it dropped.

        A filtered `Dataset` is the whole table with a list of the rows that passed.
        """
        if self.max_length is None or getattr(dataset, "_indices", None) is None:
            return None
        whole, names = type(dataset)(dataset.data), [name for name in dataset.column_names if name.endswith("_ids")]
        is_long = np.zeros(len(whole), bool)
        for name in names:
            is_long |= np.concatenate([part.value_lengths() for part in whole.data[name].chunks]) >= self.max_length
        passed = dataset._indices.column(0).to_numpy().astype(np.int64)
        before, after = np.flatnonzero(is_long), passed[is_long[passed]]
        return whole.select(before, keep_in_memory=True), whole.select(after, keep_in_memory=True)

    def missing_weight(self) -> str | None:
        return missing_weight(self._original)

    @property
    def shows_its_optimizer(self) -> bool:
        """Whether the arguments or a ready optimizer say how the weights will be updated."""
        makers = ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler")
        return not (any(map(self._overrides, makers)) or self._twin.is_deepspeed_enabled or self._twin.is_fsdp_enabled)

    def try_updates(self) -> list[Updates]:
        steps = self.args.max_steps
        if steps <= 0:
            batches = len(self._made_loaders[None]) / self.args.world_size
            steps = math.ceil(self.args.num_train_epochs * math.ceil(batches / self.args.gradient_accumulation_steps))
        return list(try_updates(self._original, steps))

    def reference_trains(self) -> bool:
        """Whether trl's reference model shares weights that training will change."""
        if self.reference is None or getattr(self.args, "precompute_ref_log_probs", False):
            return False
        trained = {id(weight) for weight in self.model.parameters() if weight.requires_grad}
        return not trained.isdisjoint(map(id, self.reference.model.parameters()))

    def _overrides(self, method: str) -> bool:
        return package_of(getattr(getattr(self._original, method), "__func__", None)) not in ("transformers", "trl")

    def may_need_training(self, error: type[Exception]) -> bool:
        """Whether a loss may have failed only because no training is under way, with its optimizer and gradients."""
        is_missing_state = issubclass(error, (AttributeError, _NoGradientError))
        return self._overrides("training_step") or (self.has_own_loss and is_missing_state)

    def packing_strategy(self, is_training: bool = True) -> str | None:
        """How trl packs the rows, or `None` if it does not."""
        packs = getattr(self.args, "packing", False) and (
            is_training or getattr(self.args, "eval_packing", None) is not False
        )
        return getattr(self.args, "packing_strategy", None) if packs else None

    def loss(self, batch: Mapping[str, Any], is_training: bool) -> torch.Tensor:
        """The loss of a training step. The caller has borrowed the model, and this borrows any other, as a teacher."""
        twin, was_training = self._twin, self.model.training
        with contextlib.ExitStack() as stack:
            for runner in filter(None, (runner_for(one) for one in vars(twin).values() if one is not self.model)):
                if runner.model is not self.model:
                    stack.enter_context(runner.borrowed())
            self.model.training = is_training  # A loss may ask. The layers stay without dropout.
            stack.callback(setattr, self.model, "training", was_training)
            inputs, counted = twin._prepare_inputs(dict(batch)), {}
            if hasattr(twin, "get_batch_samples"):
                counted["num_items_in_batch"] = self._count_targets(inputs)
            with (
                twin.compute_loss_context_manager(),
                _GradientWatch() if self.has_own_loss else contextlib.nullcontext(),
            ):
                loss: torch.Tensor = twin.compute_loss(self.model, inputs, **counted)
                return loss

    def _count_targets(self, inputs: Mapping[str, Any]) -> object:
        count = getattr(self._twin, "_get_num_items_in_batch", None)
        if count is not None:
            return count([inputs], self.args.device)
        return (inputs["labels"] != IGNORED_LABEL).sum() if "labels" in inputs else None

    def loaders(self, tokenizer: object, batch_size: int | None, in_order: bool) -> Iterator[LoaderCopy]:
        """The training set, and then each evaluation set. With `in_order`, plain shuffling is left out."""
        twin, sets = self._twin, self._original.eval_dataset
        copied = self._loader(twin.get_train_dataloader, None, tokenizer, batch_size, in_order)
        if self.args.max_steps > 0:
            batches = self.args.max_steps * self.args.gradient_accumulation_steps * self.args.world_size
            copied.most_rows = batches * copied.batch_size
        yield copied
        if isinstance(sets, dict):
            for name in sets:
                yield self._loader(lambda name=name: twin.get_eval_dataloader(name), name, tokenizer, None, in_order)
        elif sets is not None:
            yield self._loader(twin.get_eval_dataloader, "eval", tokenizer, None, in_order)

    def _loader(
        self, make_loader: Callable[..., Any], name: str | None, tokenizer: object, size: int | None, in_order: bool
    ) -> LoaderCopy:
        twin, shared = self._twin, (tokenizer, self.processor, self.model, self._original, self._twin)
        twin.data_collator = deep_copy(self._original.data_collator, shared)
        with self._noting_removed_columns() as originals:
            given = self._made_loaders[name] = make_loader()
        loader = getattr(given, "base_dataloader", given)
        is_plain = package_of(type(given).__iter__) in _PLAIN_LOADERS
        if not is_plain or getattr(loader, "batch_sampler", None) is None:
            return LoaderCopy.of_batches(given, name)

        holder, slot = collator_slot(loader)
        collator, dataset, sampler = getattr(holder, slot), loader.dataset, loader.batch_sampler
        kept = None if holder is loader else loader.collate_fn.signature_columns
        # A transform sees only the columns that are left, so those that were removed cannot be put back.
        if id(dataset) in originals and format_of(dataset) != "custom":
            dataset, kept = originals[id(dataset)], set(dataset.column_names)
        usual_size = size or getattr(sampler, "batch_size", None) or self.args.train_batch_size
        copied = LoaderCopy(dataset, deep_copy(collator, shared), usual_size, shared, name, kept)
        if copied.collator is not collator:
            copied.packing_problem = self._fit_collator(copied)
        only_shuffles = type(getattr(sampler, "sampler", None)) in _PLAIN_SAMPLERS
        copied.leaves_out_shuffling = copied.count(None) is not None and (
            size is not None or (in_order and only_shuffles)
        )
        copied.workers = loader.num_workers
        if copied.count(None) is not None and not copied.leaves_out_shuffling:
            copied.batch_sampler = deep_copy(sampler, (*shared, dataset, loader.dataset))
            if copied.batch_sampler is not sampler and getattr(sampler, "drop_last", False):
                vars(copied.batch_sampler)["drop_last"] = False  # Other epochs train on those rows.
        return copied

    def _fit_collator(self, copied: LoaderCopy) -> str | None:
        """Give the loader's collator the form that training will use. Return why its packing cannot be right, if so."""
        try:
            fit_to_trainer(copied.collator, self._twin, copied.dataset)
        except ValueError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _noting_removed_columns(self) -> Iterator[dict[int, Any]]:
        """Collect the datasets that `Trainer` removes columns from, by the `id` of what is left."""
        originals, remove = {}, self._twin._remove_unused_columns

        def remove_and_note(dataset: Any, *args: object, **kwargs: object) -> Any:
            left = remove(dataset, *args, **kwargs)
            originals[id(left)] = dataset
            return left

        self._twin._remove_unused_columns = remove_and_note
        try:
            yield originals
        finally:
            self._twin._remove_unused_columns = remove
